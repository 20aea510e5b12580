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
from keras_powersfa.datasets.known import hidden_sine

X, _ = make_slow_mixture()


@pytest.mark.core
@pytest.mark.filterwarnings("ignore:Slowness was still")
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
