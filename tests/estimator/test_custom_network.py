import keras
import numpy as np
import pytest
from oracles import (
    compute_correlations,
    make_autoregressive,
    make_slow_mixture,
    solve_reference_sfa,
)
from sklearn.base import clone

from keras_powersfa import PowerSFA
from keras_powersfa._backend import private
from keras_powersfa.datasets.known import hidden_sine
from keras_powersfa.estimator import ensemble

X, _ = make_slow_mixture()


@pytest.mark.core
@pytest.mark.filterwarnings("ignore:Slowness was still")
@pytest.mark.slow
def test_images_with_a_network_that_is_not_modified():
    rng = np.random.default_rng(0)
    stripes = np.sin(0.03 * np.arange(1500))
    frames = (
        128 + 30 * stripes[:, None, None] * (-1) ** np.arange(6) + rng.normal(0, 8, (1500, 6, 6))
    )
    network = keras.Sequential(
        [keras.Input((6, 6, 1)), keras.layers.Conv2D(2, 3, activation="elu")]
    )
    weights = network.get_weights()
    sfa = clone(PowerSFA(1, network=network, random_state=0, max_epochs=3, batch_size=128))
    assert (
        compute_correlations(sfa.fit_transform(frames.astype("uint8")), stripes[:, None])[0] > 0.99
    )
    np.testing.assert_equal(sfa.network.get_weights(), weights)


class Square(keras.Layer):
    def call(self, x):
        return keras.ops.concatenate([x, x * x], axis=1)


@pytest.mark.filterwarnings("ignore:Slowness was still")
def test_network_with_adapted_lambda_and_unregistered_layers():
    x, slow = hidden_sine(4000)
    scaling = keras.layers.Normalization()
    scaling.adapt(100 * x + 1e4)
    inner = keras.Sequential([keras.layers.Lambda(lambda x: 2 * x), Square()])
    network = keras.Sequential([keras.Input((2,)), scaling, inner])
    sfa = clone(
        PowerSFA(1, network=network, scale=False, learning_rate=0.03, max_epochs=3, random_state=0)
    )
    assert compute_correlations(sfa.fit_transform(100 * x + 1e4), slow)[0] > 0.99


class WithoutConfiguration(keras.Model):
    def __init__(self):
        super().__init__()


@pytest.mark.parametrize("network", ["mlp", WithoutConfiguration()])
def test_a_network_that_cannot_be_copied_is_rejected(network):
    with pytest.raises(TypeError, match="`network`"):
        PowerSFA(network=network).fit(X)


@pytest.mark.filterwarnings("ignore:Slowness was still")
def test_a_network_that_cannot_be_linear_is_not_worse_than_linear():
    train, test = np.split(make_autoregressive(8000, [0.99, 0.5, 0, 0]), 2)
    network = keras.Sequential([keras.layers.Lambda(keras.ops.abs), keras.layers.Dense(8, "tanh")])
    sfa = PowerSFA(1, network=network, random_state=0, max_epochs=2).fit(train)
    assert (
        -sfa.score(test)
        < 1.02 * solve_reference_sfa(test @ solve_reference_sfa(train)[1][:, :1])[0][0]
    )


@pytest.mark.core
@pytest.mark.filterwarnings("ignore:Slowness was still")
def test_constraints_regularizers_and_state_apply_to_each_network(monkeypatch):
    monkeypatch.setattr(ensemble, "has_gain", lambda *arguments, **options: True)
    network = keras.Sequential(
        [
            keras.layers.Dense(8, kernel_constraint="non_neg", bias_initializer="ones", name="a"),
            keras.layers.BatchNormalization(momentum=0.9, name="b"),
            keras.layers.Dropout(0.1),
            keras.layers.Dense(
                4, bias_initializer="ones", bias_regularizer=keras.regularizers.L2(1.0), name="c"
            ),
        ]
    )
    sfa = PowerSFA(1, network=network, n_splits=2, max_epochs=1, learning_rate=0.04, random_state=0)
    nested = private.get_nested_layers(sfa.fit(X).model_)
    constrained, normalizations, regularized = ([x for x in nested if x.name == n] for n in "abc")
    assert len(constrained) == 2
    assert all(layer.get_weights()[0].min() >= 0 for layer in constrained)
    assert all(layer.get_weights()[2].mean() > 0.5 for layer in normalizations), "moving means"
    assert all(abs(layer.get_weights()[1]).max() < 0.2 for layer in regularized)


class TwoLayers(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.base = keras.layers.Dense(8, "tanh", name="base")
        self.head = keras.layers.Dense(4, name="head")

    def call(self, x):
        return self.head(self.base(x))


@pytest.mark.filterwarnings("ignore:Slowness was still")
def test_frozen_parts_of_a_subclassed_network_stay_frozen(monkeypatch):
    monkeypatch.setattr(ensemble, "has_gain", lambda *arguments, **options: True)
    (network := TwoLayers())(X[:2])
    network.base.trainable = network.head.bias.trainable = False
    model = PowerSFA(1, network=network, max_epochs=1, random_state=0).fit(X).model_
    (trained,) = (x for x in private.get_nested_layers(model) if isinstance(x, TwoLayers))
    is_equal = map(np.array_equal, trained.get_weights(), network.get_weights())
    assert list(is_equal) == [True, True, False, True]


@pytest.mark.core
@pytest.mark.skipif(keras.backend.backend() != "torch", reason="needs torch")
def test_torch_modules_are_rejected():
    import torch

    network = keras.Sequential([keras.layers.TorchModuleWrapper(torch.nn.Linear(X.shape[1], 4))])
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        PowerSFA(1, network=network).fit(X)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Slowness was still")
def test_the_default_float_type_does_not_matter():
    x, slow = hidden_sine(4000)
    keras.config.set_floatx("float64")
    try:
        y = PowerSFA(1, max_epochs=3, random_state=0).fit_transform(x)
    finally:
        keras.config.set_floatx("float32")
    assert compute_correlations(y, slow)[0] > 0.99
