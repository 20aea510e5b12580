import keras
import numpy as np
import pytest
from keras import ops
from sklearn.preprocessing import PolynomialFeatures

from keras_powersfa.layers.quadratic import QuadraticExpansion

pytestmark = pytest.mark.core


def compute_reference_expansion(x, unit_norm):
    rows = PolynomialFeatures(2, include_bias=False).fit_transform(
        x.reshape(-1, x.shape[-1]).astype("float64")
    )
    if unit_norm:
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    return rows.reshape(*x.shape[:-1], -1)


def make_normal_array(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


@pytest.mark.parametrize("unit_norm", [False, True])
@pytest.mark.parametrize("shape", [(4, 33), (4, 1), (2, 3, 5)])
def test_matches_scikit_learn(shape, unit_norm):
    x, layer = make_normal_array(*shape), QuadraticExpansion(unit_norm)
    expected = compute_reference_expansion(x, unit_norm)
    np.testing.assert_allclose(ops.convert_to_numpy(layer(x)), expected, rtol=1e-5)
    assert layer.compute_output_shape(shape) == expected.shape


@pytest.mark.parametrize(("scale", "dtype"), [(1e-30, None), (1e30, None), (1e3, "mixed_float16")])
def test_unit_norm_neither_overflows_nor_underflows(scale, dtype):
    x = make_normal_array(4, 33) * np.float32(scale)
    y = ops.convert_to_numpy(QuadraticExpansion(unit_norm=True, dtype=dtype)(x))
    np.testing.assert_allclose(
        y, compute_reference_expansion(x, True), atol=1e-3 if dtype else 1e-6
    )


def test_gradient_matches_finite_differences_with_a_zero_row():
    x, target = (
        make_normal_array(6, 3) * np.float32([[0.1], [0.1], [1], [5], [5], [0]]),
        make_normal_array(6, 9),
    )
    model = keras.Sequential(
        [keras.Input((3,)), keras.layers.Dense(3, use_bias=False), QuadraticExpansion(True)]
    )
    model.set_weights([np.eye(3)])
    model.compile(keras.optimizers.SGD(1.0), "mse")
    assert not ops.convert_to_numpy(model(x))[-1].any()
    model.train_on_batch(x, target)

    def compute_loss(kernel):
        return (
            np.sum((compute_reference_expansion(x[:-1] @ kernel, True) - target[:-1]) ** 2)
            / target.size
        )

    steps = 1e-6 * np.eye(9).reshape(9, 3, 3)
    expected = [
        (compute_loss(np.eye(3) + step) - compute_loss(np.eye(3) - step)) / 2e-6 for step in steps
    ]
    np.testing.assert_allclose((np.eye(3) - model.get_weights()[0]).ravel(), expected, atol=1e-5)


def test_saved_model_predicts_the_same(tmp_path):
    keras.Sequential([keras.Input((3,)), QuadraticExpansion(True)]).save(tmp_path / "model.keras")
    loaded, x = keras.saving.load_model(tmp_path / "model.keras"), make_normal_array(4, 3)
    np.testing.assert_allclose(
        loaded.predict(x, verbose=0), compute_reference_expansion(x, True), rtol=1e-5
    )


@pytest.mark.parametrize("shape", [(None,), (156 * 156,), ()])
def test_unknown_or_excessive_width_raises(shape):
    with pytest.raises(ValueError, match="Dense layer in front"):
        QuadraticExpansion()(keras.Input(shape))
