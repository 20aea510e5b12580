"""These tests fail if Keras changes what `fit` reads, or renames one of its local variables."""

from typing import ClassVar

import keras
import numpy as np
import pytest
from oracles import build_linear_model, make_slow_mixture

from keras_powersfa import SeriesBatches, SlownessLoss, Whitening
from keras_powersfa._backend import BACKEND
from keras_powersfa._backend.fit_hook import attach_fit_callback

pytestmark = pytest.mark.core
X, _ = make_slow_mixture(600)


@pytest.fixture
def recorder():
    """A callback class whose `finished` lists its instances at the end of each `fit`."""

    class Recorder(keras.callbacks.Callback):
        finished: ClassVar[list] = []

        def __init__(self, x, adapter):
            super().__init__()
            self.x, self.adapter = x, adapter

        def insert_into(self, callbacks):
            self.other_callbacks = callbacks
            return [*callbacks, self]

        def on_train_end(self, logs=None):
            self.finished.append(self)

    return Recorder


def test_nothing_is_attached_outside_fit():
    attach_fit_callback(None)  # Instantiating the class would raise.


def test_the_callback_gets_the_model_the_data_and_the_callbacks(recorder, monkeypatch):
    monkeypatch.setattr(Whitening, "fit_callback_class", recorder)
    # For a few steps, eager execution is faster than compiling, except on JAX.
    model = build_linear_model(6, 2, run_eagerly=BACKEND != "jax")
    batches = SeriesBatches(X, 64, steps=1)
    model.fit(batches, verbose=0)
    (callback,) = recorder.finished
    assert callback.model is model
    assert callback.x is batches
    assert next(callback.adapter.get_numpy_iterator())[0].shape == (64, 6)
    assert model.history in callback.other_callbacks


@pytest.mark.parametrize("property_name", ["metrics", "weights"])
def test_each_layer_property_attaches_one_callback_per_fit(property_name, recorder):
    def get_value(layer):
        attach_fit_callback(recorder)
        return getattr(keras.layers.Dense, property_name).fget(layer)

    layer_class = type("HookedDense", (keras.layers.Dense,), {property_name: property(get_value)})
    model = keras.Sequential([keras.Input((6,)), layer_class(6)])
    model.compile("sgd", "mse")
    for fit_count in (1, 2):  # The second `fit` traces nothing.
        model.fit(X[:4], X[:4], epochs=2, verbose=0)
        assert len(recorder.finished) == fit_count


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
