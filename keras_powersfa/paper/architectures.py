"""The paper's networks that several experiments share, for training by gradient descent."""

import math

import keras

from keras_powersfa.layers.quadratic import QuadraticExpansion
from keras_powersfa.layers.whitening import Whitening

# In standard deviations: 93% of Gaussian activations are then positive.
_INITIAL_OFFSET = 1.5


def build_power_whitening(
    n_iterations: int, seed: int | None = None, method: str = "power"
) -> Whitening:
    """Builds the paper's Algorithm 1, without this package's error check and collapse penalty."""
    return Whitening(
        method, n_iterations=n_iterations, seed=seed, max_error=math.inf, collapse_penalty=0
    )


def build_linear_network(
    n_inputs: int = 100, n_outputs: int = 5, *, constraint: keras.layers.Layer | None = None
) -> keras.Sequential:
    """Builds the linear model of Figures 1, 2, 8 and 9.

    Args:
        n_inputs: The number of input columns.
        n_outputs: The number of slow features.
        constraint: The last layer; by default `Whitening()`.

    Returns:
        The model, not yet compiled.
    """
    return _build_network("linear_network", n_inputs, [], n_outputs, constraint)


def quadratic_network(
    n_inputs: int = 100,
    n_outputs: int = 5,
    *,
    constraint: keras.layers.Layer | None = None,
    input_dropout: float = 0.0,
) -> keras.Sequential:
    """Builds Table 2: three 33-unit linear layers, each with a unit-norm quadratic expansion.

    Args:
        n_inputs: The number of input columns.
        n_outputs: The number of slow features.
        constraint: The last layer; by default `Whitening()`.
        input_dropout: The dropout rate on the inputs. The paper uses 0.

    Returns:
        The model, not yet compiled.
    """
    hidden_layers = _build_dropout_layers(input_dropout)
    for _ in range(3):
        hidden_layers += [keras.layers.Dense(33), QuadraticExpansion(unit_norm=True)]
    return _build_network("quadratic_network", n_inputs, hidden_layers, n_outputs, constraint)


def tanh_network(
    n_inputs: int = 100,
    n_outputs: int = 5,
    *,
    constraint: keras.layers.Layer | None = None,
    input_dropout: float = 0.0,
    width: int = 100,
) -> keras.Sequential:
    """Builds Table 3: a perceptron with three tanh layers.

    Args:
        n_inputs: The number of input columns.
        n_outputs: The number of slow features.
        constraint: The last layer; by default `Whitening()`.
        input_dropout: The dropout rate on the inputs. The paper uses 0.
        width: The units per layer: 100 in the review version, and 500 in the published one.

    Returns:
        The model, not yet compiled.
    """
    hidden_layers = _build_dropout_layers(input_dropout) + [
        keras.layers.Dense(width, "tanh") for _ in range(3)
    ]
    return _build_network("tanh_network", n_inputs, hidden_layers, n_outputs, constraint)


def build_mobilenet(shape: tuple[int, ...], depth_multiplier: int = 2) -> keras.Model:
    """Builds the MobileNet of section 6.3, with random weights, up to its pooled features."""
    return keras.applications.MobileNet(
        shape,
        alpha=0.5,
        depth_multiplier=depth_multiplier,
        include_top=False,
        weights=None,
        pooling="avg",
    )


def initialize_near_linear(network: keras.Model) -> keras.Model:
    """Offsets each batch normalisation, so that a ReLU after it starts in its linear range.

    With Keras's offset of 0, MobileNet's 27 ReLUs make its initial outputs a chaotic function of
    the image. They are then about as fast as noise, and the gradient holds little signal.
    """
    for layer in network.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.beta.assign(keras.ops.full_like(layer.beta, _INITIAL_OFFSET))
    return network


def _build_dropout_layers(rate: float) -> list[keras.layers.Layer]:
    return [keras.layers.Dropout(rate)] if rate else []


def _build_network(
    name: str,
    n_inputs: int,
    hidden_layers: list[keras.layers.Layer],
    n_outputs: int,
    constraint: keras.layers.Layer | None,
) -> keras.Sequential:
    output_layers = [
        keras.layers.Dense(n_outputs),
        Whitening() if constraint is None else constraint,
    ]
    return keras.Sequential([keras.Input((n_inputs,)), *hidden_layers, *output_layers], name=name)
