"""The paper's networks that several experiments share, for training by gradient descent."""

import math
from collections.abc import Iterable
from typing import Any

import keras

from keras_powersfa.layers import QuadraticExpansion, Whitening

# In standard deviations: 93% of Gaussian activations are then positive.
_INITIAL_OFFSET = 1.5


def build_constraint(name: str, n_iterations: int | None, seed: int | None = None) -> keras.Layer:
    """Builds a network's last layer: "unconstrained", "unit_variance", "exact" or a power method.

    Only the power methods use `n_iterations` and `seed`. As the paper's Algorithm 1, they lack this
    package's error check and collapse penalty.
    """
    if name == "unconstrained":
        return keras.layers.Identity()
    if name == "unit_variance":
        # The default epsilon would let the variance fall well below 1.
        return keras.layers.BatchNormalization(center=False, scale=False, epsilon=1e-12)
    if name == "exact":
        return Whitening()
    return Whitening(
        name, n_iterations=n_iterations, seed=seed, max_error=math.inf, collapse_penalty=0
    )


def build_network(
    n_inputs: int = 100,
    n_outputs: int = 5,
    *,
    hidden_layers: Iterable[keras.Layer] = (),
    constraint: keras.Layer | None = None,
    input_dropout: float = 0.0,
    name: str = "linear_network",
) -> keras.Sequential:
    """Builds a network for tables; by default the linear model of Figures 1, 2, 8 and 9.

    Args:
        n_inputs: The number of input columns.
        n_outputs: The number of slow features.
        hidden_layers: The layers before the last `Dense`.
        constraint: The last layer; by default `Whitening()`.
        input_dropout: The dropout rate on the inputs. The paper uses 0.
        name: The model's name.

    Returns:
        The model, not yet compiled.
    """
    layers = [keras.layers.Dropout(input_dropout)] if input_dropout else []
    layers += [*hidden_layers, keras.layers.Dense(n_outputs), constraint or Whitening()]
    return keras.Sequential([keras.Input((n_inputs,)), *layers], name=name)


def build_quadratic_network(*sizes: int, **options: Any) -> keras.Sequential:
    """Builds Table 2: three 33-unit linear layers, each with a unit-norm quadratic expansion.

    The arguments are those of `build_network`.
    """
    stages = ((keras.layers.Dense(33), QuadraticExpansion(unit_norm=True)) for _ in range(3))
    layers = (layer for stage in stages for layer in stage)
    return build_network(*sizes, hidden_layers=layers, name="quadratic_network", **options)


def build_tanh_network(*sizes: int, width: int = 100, **options: Any) -> keras.Sequential:
    """Builds Table 3: a perceptron with three tanh layers, from the arguments of `build_network`.

    A layer's `width` is 100 in the review version, and 500 in the published one.
    """
    layers = (keras.layers.Dense(width, "tanh") for _ in range(3))
    return build_network(*sizes, hidden_layers=layers, name="tanh_network", **options)


def build_mobilenet(shape: tuple[int, ...], depth_multiplier: int | None = 2) -> keras.Model:
    """Builds the MobileNet of section 6.3, with random weights, up to its pooled features.

    The paper cites MobileNetV2, which has no `depth_multiplier` in Keras: `None` selects it.
    """
    options = {"alpha": 0.5, "include_top": False, "weights": None, "pooling": "avg"}
    if depth_multiplier is None:
        return keras.applications.MobileNetV2(shape, **options)
    return keras.applications.MobileNet(shape, depth_multiplier=depth_multiplier, **options)


def initialize_near_linear(network: keras.Model) -> keras.Model:
    """Offsets each batch normalisation, so that a ReLU after it starts in its linear range.

    With Keras's offset of 0, MobileNet's 27 ReLUs make its initial outputs a chaotic function of
    the image. They are then about as fast as noise, and the gradient holds little signal.
    """
    for layer in network.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.beta.assign(keras.ops.full_like(layer.beta, _INITIAL_OFFSET))
    return network
