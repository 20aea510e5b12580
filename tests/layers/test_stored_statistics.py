"""The statistics that the layer stores for inference, and their serialization."""

import keras
import numpy as np
import pytest
from oracles import (
    build_linear_model,
    compute_covariance,
    compute_reference_whitening,
    make_conditioned,
    make_slow_mixture,
    to_numpy,
)

from keras_powersfa import Calibrate, SeriesBatches, Slowness, SlownessLoss, Whitening, calibrate
from keras_powersfa.datasets.known import hidden_sine

pytestmark = pytest.mark.core
# For a few steps, eager execution is faster than compiling, except on JAX.
RUN_EAGERLY = keras.backend.backend() != "jax"


@pytest.mark.parametrize("method", ["cholesky", "zca", "power"])
def test_moving_statistics_are_those_of_the_pooled_batches(method):
    layer = Whitening(method, momentum=0.7)
    batches = [make_conditioned(5000, 4, 30) * np.float32(1 + n / 4) + n for n in range(4)]
    for batch in batches:
        layer(batch, training=True)
    x, weights = np.concatenate(batches), 0.7 ** np.arange(3, -1, -1)
    # The layer applies Bessel's correction for the part of each batch's mean that it does not keep.
    corrections = 1 + (1 - 0.3 / (1 - 0.7 ** np.arange(1, 5))) / 4999
    covariances = np.array([*map(compute_covariance, batches)]) * corrections[:, None, None]
    pooled = np.average(covariances, 0, weights)
    expected = (x - np.average(x, 0, weights.repeat(5000))) @ compute_reference_whitening(
        pooled, method
    ).T
    y = to_numpy(layer(x))
    if method == "power":  # the principal axes, largest first, up to sign
        y, expected = np.abs(y), np.abs(expected @ np.linalg.eigh(pooled)[1][:, ::-1])
    np.testing.assert_allclose(y, expected, atol=1e-3)


@pytest.mark.parametrize(
    "transform", [lambda x: x * 1e-4, lambda x: x + 1e5], ids=["tiny", "offset"]
)
@pytest.mark.slow
def test_outputs_are_standardised_after_fit_although_their_mean_drifts(transform):
    keras.utils.set_random_seed(0)
    x, hidden = transform(hidden_sine()[0]), keras.layers.Dense(32, "elu")
    model = keras.Sequential([keras.Input((2,)), hidden, keras.layers.Dense(1), Whitening()])
    model.compile(keras.optimizers.Nadam(0.01), SlownessLoss())
    model.fit(SeriesBatches(x, 1024), epochs=30, verbose=0)
    y = to_numpy(model(x))
    assert (y.mean(), y.std()) == pytest.approx((0, 1), abs=0.25)


def test_end_of_fit_keeps_a_mean_from_set_statistics():
    layer = Whitening()
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2), layer])
    model.compile("adam", SlownessLoss(), run_eagerly=RUN_EAGERLY)
    set_statistics = keras.callbacks.LambdaCallback(
        on_train_end=lambda logs: layer.set_statistics(np.full(2, 64.0), np.eye(2))
    )
    model.fit(SeriesBatches(hidden_sine()[0], steps=1), callbacks=[set_statistics], verbose=0)
    np.testing.assert_array_equal(layer.mean.numpy(), 64)


def test_end_of_fit_keeps_a_calibration_on_other_data():
    x = hidden_sine()[0]
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2), Whitening()])
    model.compile("adam", SlownessLoss(), run_eagerly=RUN_EAGERLY)
    model.fit(SeriesBatches(x, steps=1), callbacks=[Calibrate(SeriesBatches(x + 10))], verbose=0)
    np.testing.assert_allclose(to_numpy(model(x + 10)).mean(axis=0), 0, atol=1e-4)


def test_is_calibrated_is_set_by_exact_statistics_and_cleared_by_training():
    layer, x = Whitening(), make_conditioned(100, 4, 30)
    layer.build(x.shape)
    assert layer.is_calibrated.numpy() == 0
    layer.set_statistics(np.zeros(4), np.eye(4))
    layer(x)
    assert layer.is_calibrated.numpy() == 1
    assert not layer.mean_remainder.numpy().any()
    layer(x, training=True)
    assert layer.is_calibrated.numpy() == 0


def test_inference_and_frozen_layers_ignore_the_batch():
    layer, x = Whitening(), make_conditioned(100, 4, 30)
    layer(x, training=True)
    weights, y = layer.get_weights(), to_numpy(layer(x))
    np.testing.assert_allclose(to_numpy(layer(x[:1])), y[:1], atol=1e-6)
    layer.trainable = False
    np.testing.assert_allclose(to_numpy(layer(x[:2], training=True)), y[:2], atol=1e-6)
    np.testing.assert_equal(layer.get_weights(), weights)


def test_constant_feature_is_not_amplified():
    layer, x = Whitening(), make_conditioned(100, 3, 3) * [1, 1, 0]
    for _ in range(20):
        layer(x, training=True)
    assert to_numpy(layer(x + np.array([0, 0, 1])))[:, 2] == pytest.approx(1)


@pytest.mark.parametrize(
    "options", [{"gamma": 0.2}, {"method": "power", "n_iterations": 64, "seed": 1}], ids=str
)
@pytest.mark.slow
def test_saved_model_predicts_the_same_and_resumes_training(options, tmp_path):
    x, _ = make_slow_mixture()
    model = build_linear_model(6, 3, Whitening(**options))
    model.compile("adam", SlownessLoss([1, 1, 1]), metrics=[Slowness()], run_eagerly=RUN_EAGERLY)
    batches = SeriesBatches(x, steps=3, seed=0)
    model.fit(batches, verbose=0)
    calibrate(model, batches)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.layers[-1].get_config() == model.layers[-1].get_config()
    np.testing.assert_array_equal(to_numpy(loaded(x)), to_numpy(model(x)))
    for candidate in (model, loaded):
        candidate.fit(SeriesBatches(x, steps=3, seed=1), verbose=0, shuffle=False)
    np.testing.assert_allclose(loaded.get_weights()[0], model.get_weights()[0], atol=1e-4)


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="steps differ by backend")
def test_model_with_custom_train_step_needs_no_call_method():
    class Wrapper(keras.Model):
        def __init__(self):
            super().__init__()
            self.whitening = Whitening()

        def train_step(self, data):
            return {"mean": keras.ops.mean(self.whitening(data[0], training=True))}

    model = Wrapper()
    model.compile()
    assert abs(model.fit(SeriesBatches(hidden_sine()[0]), verbose=0).history["mean"][0]) < 1e-4
