import gc
import weakref

import keras
import numpy as np
import pytest
from keras.layers import Dense
from oracles import (
    build_linear_model,
    compute_backend_gradient,
    compute_correlations,
    compute_covariance,
    compute_finite_differences,
    compute_reference_whitening,
    compute_whiteness_error,
    make_slow_mixture,
    solve_reference_sfa,
    to_numpy,
)

from keras_powersfa import (
    Calibrate,
    SeriesBatches,
    Slowness,
    Whitening,
    calibrate,
    delta_values,
    solve_readout,
)

pytestmark = pytest.mark.core
X, SOURCES = make_slow_mixture()


def build_functional_model(backbone):
    inputs = keras.Input((6,))
    return keras.Model(inputs, backbone(inputs))


def build_whitened_model(method="cholesky"):
    return keras.Sequential([Dense(6, kernel_initializer="orthogonal"), Whitening(method)])


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.backbone = build_whitened_model()

    def call(self, x):
        return self.backbone(x)


MODEL_BUILDERS = {
    "sequential": build_whitened_model,
    "power": lambda: build_whitened_model("power"),
    "functional": lambda: build_functional_model(lambda x: Whitening("zca")(Dense(6)(x))),
    "nested": lambda: build_functional_model(
        lambda x: build_functional_model(build_whitened_model())(x * 2)
    ),
    "subclassed": Subclassed,
    "two layers": lambda: build_functional_model(
        lambda x: build_whitened_model()(build_whitened_model("zca")(x))
    ),
    "named output": lambda: build_functional_model(
        lambda x: keras.layers.Identity()(build_whitened_model()(x))
    ),
}


@pytest.mark.parametrize("model_type", MODEL_BUILDERS)
def test_outputs_are_the_closed_form_solution(model_type):
    keras.utils.set_random_seed(0)
    model, recordings = MODEL_BUILDERS[model_type](), np.split(X, [700, 701, 1900])
    deltas = calibrate(model, SeriesBatches(recordings, 256, lag=2))
    y = to_numpy(model(X))
    paired = np.delete(y, 700, axis=0)
    assert compute_whiteness_error(paired) < 1e-4
    assert np.abs(paired.mean(0)).max() < 1e-4
    np.testing.assert_allclose(deltas, solve_reference_sfa(recordings, lag=2)[0], rtol=1e-4)
    # The sign rule makes the first large excursion positive, as it is in each source.
    assert compute_correlations(y[:, :3], SOURCES).min() > 0.99


@pytest.mark.parametrize("method", ["cholesky", "zca", "power", "power_zca"])
def test_call_in_training_mode_keeps_the_order(method):
    keras.utils.set_random_seed(0)
    model = build_whitened_model(method)
    calibrate(model, SeriesBatches(X))
    expected, rows = to_numpy(model(X)), slice(None, None, 7)
    y = to_numpy(model(X[rows], training=True))
    if method != "power":  # Algorithm 1 draws new signs in each call.
        assert compute_correlations(y, expected[rows]).min() > 0.98
    assert compute_correlations(to_numpy(model(X)), expected).min() > 0.999


@pytest.mark.parametrize("method", ["cholesky", "zca"])
def test_gradient_after_calibration_matches_finite_differences(method):
    layer, x, upstream = Whitening(method), X[:900:30], X[1000:1030]
    calibrate(keras.Sequential([layer]), SeriesBatches(X))
    rotation = layer.rotation.numpy()

    def compute_reference(x):
        matrix = rotation @ compute_reference_whitening(compute_covariance(x), method)
        return np.vdot((x - x.mean(0)) @ matrix.T, upstream)

    actual = compute_backend_gradient(
        lambda x: keras.ops.vdot(layer(x, training=True), upstream), x
    )
    np.testing.assert_allclose(actual, compute_finite_differences(compute_reference, x), atol=5e-4)


def test_signs_are_kept_between_models_that_share_the_layer():
    dense, layer = Dense(6), Whitening()
    calibrate(keras.Sequential([dense, layer]), SeriesBatches(X))
    expected = to_numpy(layer(dense(X)))[:, :3]
    dense.set_weights([np.random.default_rng(0).normal(size=w.shape) for w in dense.weights])
    clip_model = keras.Sequential([keras.Input((4, 6)), dense, layer])
    calibrate(clip_model, X[160:].reshape(-1, 4, 6), time_axis=1)
    assert compute_correlations(to_numpy(layer(dense(X)))[:, :3], expected).min() > 0.99


def test_layer_that_feeds_a_decoder_is_not_reordered_and_warns():
    def backbone(x):
        code = Whitening()(Dense(3)(x))
        return [code, Dense(6)(code)]

    model = build_functional_model(backbone)
    before = to_numpy(model(X, training=True)[1])
    with pytest.warns(UserWarning, match="not reordered"):
        deltas = calibrate(model, SeriesBatches(X))
    code, after = map(to_numpy, model(X))
    np.testing.assert_allclose(after, before, atol=1e-3)
    np.testing.assert_allclose(deltas, delta_values(code), rtol=1e-4)


def insert_nan(rows):
    return np.where(rows == X[2500], np.nan, rows)


@pytest.mark.parametrize(
    ("hidden_width", "transform", "message"),
    [(3, None, "only 3 independent features"), (8, insert_nan, "NaN or infinity for row 2500")],
)
def test_failure_leaves_the_weights_unchanged(hidden_width, transform, message):
    layers = [Whitening("zca"), Dense(hidden_width, "tanh"), Dense(8), Whitening()]
    model = keras.Sequential([keras.Input((6,)), *layers])
    model(X[:100], training=True)
    weights = model.get_weights()
    with pytest.raises(ValueError, match=message):
        calibrate(model, SeriesBatches(X, transform=transform))
    np.testing.assert_equal(model.get_weights(), weights)


def test_invalid_arguments_raise():
    with pytest.raises(TypeError, match="SeriesBatches"):
        calibrate(build_whitened_model(), X)
    with pytest.raises(ValueError, match="no `Whitening`"):
        calibrate(build_functional_model(Dense(2)), SeriesBatches(X))
    shared = build_whitened_model()
    with pytest.raises(ValueError, match="several times"):
        calibrate(build_functional_model(lambda x: shared(x) + shared(-x)), SeriesBatches(X))


def test_the_mean_is_zero_at_a_large_offset():
    model, x = keras.Sequential([Whitening()]), X + np.float32(1e4)
    calibrate(model, SeriesBatches(x))
    assert np.abs(to_numpy(model(x)).mean(0)).max() < 1e-6


def test_readapted_normalization_invalidates_the_probe():
    scaling = keras.layers.Normalization()
    model = keras.Sequential([keras.Input((6,)), scaling, Whitening()])
    for x in (X, 3 * X + 1):
        scaling.adapt(x)
        calibrate(model, SeriesBatches(x))
        assert compute_whiteness_error(to_numpy(model(x))) < 1e-4


def test_probe_cache_detects_added_layers_and_holds_no_model_reference():
    model, batches = build_whitened_model(), SeriesBatches(X)
    calibrate(model, batches)
    model.add(Dense(2))
    model.add(Whitening())
    assert len(calibrate(model, batches)) == 2
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.slow
def test_checkpoints_and_restored_weights_hold_exact_statistics(tmp_path):
    model, batches = build_linear_model(6, 3, metrics=[Slowness()]), SeriesBatches(X, seed=0)
    path = str(tmp_path / "{epoch}.weights.h5")
    callbacks = [
        keras.callbacks.ModelCheckpoint(path, save_weights_only=True),
        # `mode="max"` selects the worst epoch, so earlier weights are restored.
        keras.callbacks.EarlyStopping("val_loss", 0, 2, mode="max", restore_best_weights=True),
        Calibrate(batches),
    ]
    history = model.fit(batches, validation_data=batches, epochs=9, callbacks=callbacks, verbose=0)
    assert len(history.epoch) == 3
    restored = to_numpy(model(X))
    np.testing.assert_allclose(callbacks[2].delta_values, delta_values(restored), rtol=1e-4)
    for epoch in (3, 2, 1):
        model.load_weights(path.format(epoch=epoch))
        assert compute_whiteness_error(to_numpy(model(X))) < 1e-4
    np.testing.assert_allclose(to_numpy(model(X)), restored, atol=1e-5)


@pytest.mark.parametrize("function", [calibrate, solve_readout])
def test_signs_follow_the_previous_calibration(function):
    dense, rng = Dense(6), np.random.default_rng(0)
    model = keras.Sequential([keras.Input((6,)), dense, Whitening()])
    calibrate(model, SeriesBatches(X))
    expected = to_numpy(model(X))[:, :3]
    # In the reversed and shifted series, the first large excursions have other signs.
    for x, changes_basis in [(X[::-1], False), (X[100:], True), (X[160:], True)]:
        if changes_basis:
            dense.set_weights([rng.normal(size=(6, 6)), rng.normal(size=6)])
        function(model, SeriesBatches(x, 64))
        assert compute_correlations(to_numpy(model(X))[:, :3], expected).min() > 0.99


def test_signs_follow_a_loaded_calibration_through_fit(tmp_path):
    source = build_linear_model(6, 6)
    calibrate(source, SeriesBatches(X))
    source.optimizer.build(source.trainable_variables)
    source.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    model.fit(SeriesBatches(X, steps=1), verbose=0)
    model.layers[0].set_weights([-weight for weight in model.layers[0].get_weights()])
    calibrate(model, SeriesBatches(X[160:]))
    assert compute_correlations(to_numpy(model(X)), to_numpy(source(X)))[:3].min() > 0.99


def test_signs_follow_a_loaded_calibration_through_a_call_in_training_mode():
    source, model = build_linear_model(6, 6), build_linear_model(6, 6)
    calibrate(source, SeriesBatches(X))
    model.set_weights(source.get_weights())
    model(X, training=True)
    calibrate(model, SeriesBatches(X[160:]))
    assert compute_correlations(to_numpy(model(X)), to_numpy(source(X)))[:3].min() > 0.99


def test_rank_error_names_narrow_layers_only_if_there_are_any():
    with pytest.raises(ValueError, match="rank 1") as error:
        calibrate(keras.Sequential([Whitening()]), SeriesBatches(X[:, [0, 0]]))
    assert "These layers" not in str(error.value)
    with pytest.raises(ValueError, match="under 3 units: 'narrow'"):
        calibrate(
            keras.Sequential([Dense(2, name="narrow"), Dense(3), Whitening()]), SeriesBatches(X)
        )
