"""Building blocks of the networks."""

import random

import keras
import numpy as np
from keras import KerasTensor, layers

from keras_powersfa.layers import PreciseDense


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
    name: str, x: KerasTensor, matrix: np.ndarray, bias: np.ndarray | float = 0.0
) -> KerasTensor:
    """Apply `matrix @ x + bias` in a frozen layer."""
    layer = PreciseDense(
        len(matrix), kernel_initializer="zeros", trainable=False, dtype="float32", name=name
    )
    outputs = layer(x)
    layer.set_weights([matrix.T, np.zeros(len(matrix)) + bias])
    return outputs


def build_linear_units(
    name: str, x: KerasTensor, matrix: np.ndarray, bias: np.ndarray | float = 0.0
) -> list[KerasTensor]:
    """Return the projection of the flattened `x`, or an empty list if `matrix` has no rows."""
    return [project_units(name, flatten_units(x), matrix, bias)] if len(matrix) else []


def build_state_model(
    row_shape: tuple[int, ...], matrix: np.ndarray, bias: np.ndarray
) -> keras.Model:
    inputs = keras.Input(row_shape, dtype="float32")
    logits = project_units("states", flatten_units(inputs), matrix, bias)
    return keras.Model(inputs, layers.Activation("sigmoid", dtype="float32")(logits))


def build_linear_model(
    row_shape: tuple[int, ...], matrix: np.ndarray, bias: np.ndarray | float = 0.0
) -> keras.Model:
    inputs = keras.Input(row_shape, dtype="float32")
    return keras.Model(inputs, project_units("linear", flatten_units(inputs), matrix, bias))
