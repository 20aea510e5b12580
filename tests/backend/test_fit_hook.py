"""These tests fail if Keras changes what `fit` reads, or renames one of its local variables."""

import keras
import numpy as np
import pytest
from oracles import build_linear_model, make_slow_mixture

from keras_powersfa import SeriesBatches, SlownessLoss, Whitening
from keras_powersfa._backend import BACKEND
from keras_powersfa._backend.fit_hook import FitCallback, attach_fit_callback, find_running_fit

pytestmark = pytest.mark.core
X, _ = make_slow_mixture(600)


def record_running_fit(fits):
    return keras.callbacks.LambdaCallback(on_train_end=lambda _: fits.append(find_running_fit()))


def test_there_is_no_running_fit_outside_fit():
    assert find_running_fit() is None


def test_running_fit_has_the_model_the_data_and_the_callbacks():
    # For a few steps, eager execution is faster than compiling, except on JAX.
    model, fits = build_linear_model(6, 2, run_eagerly=BACKEND != "jax"), []
    batches = SeriesBatches(X, 64, steps=1)
    model.fit(batches, callbacks=[record_running_fit(fits)], verbose=0)
    (fit,) = fits
    assert fit.model is model
    assert fit.x is batches
    assert next(fit.adapter.get_numpy_iterator())[0].shape == (64, 6)
    assert model.history in fit.callback_list.callbacks


@pytest.mark.parametrize("property_name", ["metrics", "weights"])
def test_each_layer_property_attaches_one_callback_per_fit(property_name):
    def get_value(layer):
        attach_fit_callback()
        return getattr(keras.layers.Dense, property_name).fget(layer)

    layer_class = type("HookedDense", (keras.layers.Dense,), {property_name: property(get_value)})
    model, fits = keras.Sequential([keras.Input((6,)), layer_class(6)]), []
    model.compile("sgd", "mse")
    for _ in range(2):  # The second `fit` traces nothing.
        model.fit(X[:4], X[:4], epochs=2, callbacks=[record_running_fit(fits)], verbose=0)
    counts = [sum(isinstance(c, FitCallback) for c in fit.callback_list.callbacks) for fit in fits]
    assert counts == [1, 1]


def test_whitening_adds_no_metric():
    model = keras.Sequential([keras.Input((6,)), Whitening("power")])
    model.compile("sgd", SlownessLoss())
    assert model.metrics_names == ["loss"]
    assert len(model.metrics) == 1


def test_fit_of_another_model_does_not_check_the_layer():
    layer, model = Whitening("power"), keras.Sequential([keras.Input((6,)), keras.layers.Dense(6)])
    layer.build(X.shape)
    layer.log_error.assign(5.0)
    model.compile("sgd", "mse", run_eagerly=BACKEND != "jax")
    read_weights = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: layer.weights)
    assert np.isfinite(model.fit(X[:4], X[:4], callbacks=[read_weights], verbose=0).history["loss"])
