"""Building blocks of the networks."""

import random

import keras
import numpy as np
from keras import KerasTensor, layers

from keras_powersfa.layers import PreciseDense

Bias = np.ndarray | float


def count_units(tensors: list[KerasTensor]) -> int:
    return sum(tensor.shape[1] for tensor in tensors)


def draw_seed(rng: random.Random) -> int:
    return rng.randint(1, 10**9)


def make_dense(
    rng: random.Random,
    name: str,
    width: int,
    activation: str | None = None,
    use_bias: bool = True,
    gain: float = 1.0,
) -> PreciseDense:
    """Return a trainable layer with seeded Glorot weights, multiplied by `gain`."""
    initializer = keras.initializers.VarianceScaling(gain**2, "fan_avg", "uniform", draw_seed(rng))
    return PreciseDense(
        width, activation, use_bias, kernel_initializer=initializer, dtype="float32", name=name
    )


def flatten_units(x: KerasTensor) -> KerasTensor:
    return x if len(x.shape) == 2 else layers.Flatten("channels_last", dtype="float32")(x)


def concatenate_units(tensors: list[KerasTensor]) -> KerasTensor:
    return layers.Concatenate(dtype="float32")(tensors)


def project_units(
    name: str, x: KerasTensor, matrix: np.ndarray, bias: Bias = 0.0, activation: str | None = None
) -> KerasTensor:
    """Apply `activation(matrix @ x + bias)` in a frozen layer."""
    options = {"kernel_initializer": "zeros", "trainable": False, "dtype": "float32"}
    layer = PreciseDense(len(matrix), activation, name=name, **options)
    outputs = layer(x)
    layer.set_weights([matrix.T, np.zeros(len(matrix)) + bias])
    return outputs


def build_linear_units(
    name: str, x: KerasTensor, matrix: np.ndarray, bias: Bias = 0.0
) -> list[KerasTensor]:
    """Return the projection of the flattened `x`, or an empty list if `matrix` has no rows."""
    return [project_units(name, flatten_units(x), matrix, bias)] if len(matrix) else []


def build_linear_model(
    row_shape: tuple[int, ...], matrix: np.ndarray, bias: Bias = 0.0, activation: str | None = None
) -> keras.Model:
    inputs = keras.Input(row_shape, dtype="float32")
    outputs = project_units("linear", flatten_units(inputs), matrix, bias, activation)
    return keras.Model(inputs, outputs)
