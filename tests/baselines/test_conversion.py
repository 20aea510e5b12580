"""The Keras models of fitted baselines, against MDP's own outputs."""

import pickle

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import to_numpy
from sklearn.exceptions import NotFittedError

from keras_powersfa import Whitening
from keras_powersfa.baselines import (
    HierarchicalSFA,
    LayerwiseSFA,
    LinearSFA,
    QuadraticSFA,
    convert_to_keras,
)


def make_series(seed=0):
    """Return four columns with different means and scales, and one that is constant."""
    rng = np.random.default_rng(seed)
    sources = np.sin(np.arange(600)[:, None] / [50, 17, 7, 3]) + rng.normal(0, 0.2, (600, 4))
    return np.c_[sources * [1, 100, 0.01, 3] + [5, -300, 0, 1], np.full(600, 2.0)]


@pytest.mark.parametrize(
    "baseline",
    [
        LayerwiseSFA(2, widths=[3, 3]),
        LayerwiseSFA(2, widths=[3, 3], unit_norm=True),
        LayerwiseSFA(2, nonlinearity="tanh"),
        LinearSFA(3),
        QuadraticSFA(1),
    ],
    ids=repr,
)
def test_outputs_equal_the_baselines_on_new_data(baseline):
    model = convert_to_keras(pickle.loads(pickle.dumps(baseline.fit(make_series()))))
    x = make_series(seed=1)
    assert_allclose(to_numpy(model(x)), baseline.transform(x), atol=2e-4)


def test_windows_and_rows_with_several_axes_keep_their_shape():
    x = make_series()[:, :4].reshape(-1, 2, 2)
    baseline = LayerwiseSFA(2, window=3, widths=[3]).fit(x)
    windows = np.stack([x[:-2], x[1:-1], x[2:]], axis=1)
    outputs = to_numpy(convert_to_keras(baseline)(windows))
    assert_allclose(outputs, baseline.transform(x)[2:], atol=2e-4)


@pytest.mark.core
def test_float64_is_accurate_at_a_large_mean(float64_mode):
    x = make_series() + 1e4
    baseline = LayerwiseSFA(2, widths=[3], unit_norm=True).fit(x)
    model = convert_to_keras(baseline, dtype="float64")
    outputs = to_numpy(model(keras.ops.convert_to_tensor(x, "float64")))
    assert_allclose(outputs, baseline.transform(x), atol=1e-7)


@pytest.mark.core
@pytest.mark.skipif(keras.config.x64_mode() != "off", reason="Keras computes in float64")
def test_float64_raises_if_keras_would_compute_in_float32():
    with pytest.raises(ValueError, match="set_x64_mode"):
        convert_to_keras(LinearSFA().fit(make_series()), dtype="float64")


@pytest.mark.parametrize("method", ["cholesky", "power", "power_zca"])
def test_a_saved_model_has_the_same_outputs_with_any_whitening(method, tmp_path):
    x = make_series()
    baseline = LayerwiseSFA(2, widths=[3]).fit(x)
    convert_to_keras(baseline, whitening=Whitening(method)).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert model.layers[-1].method == method
    assert len(model.trainable_weights) == 4
    assert_allclose(to_numpy(model(x)), baseline.transform(x), atol=2e-4)


def test_invalid_arguments_raise():
    with pytest.raises(TypeError, match="received HierarchicalSFA"):
        convert_to_keras(HierarchicalSFA())
    with pytest.raises(NotFittedError):
        convert_to_keras(LayerwiseSFA())
    baseline = LinearSFA().fit(make_series())
    with pytest.raises(ValueError, match="`dtype`"):
        convert_to_keras(baseline, dtype="float16")
    used_layer = convert_to_keras(baseline).layers[-1]
    for whitening in ("zca", used_layer, Whitening(dtype="float64")):
        with pytest.raises(ValueError, match="`whitening`"):
            convert_to_keras(baseline, whitening=whitening)
