"""Muon (Jordan et al., 2024) for stacked weights, whose first axis is the network.

It follows `keras.optimizers.Muon`, which would treat a stack of matrices as a vector.
"""

import math

from keras import ops

from keras_powersfa._backend.ops import Tensor, transpose
from keras_powersfa.estimator.settings import TrainingConfig

_ADAM_DECAYS, _EPSILON = (0.9, 0.99), 1e-7
# The update's root mean square, which is then about that of Adam.
_UPDATE_SCALE = 0.2
# The Newton-Schulz iteration, with the coefficients of its quintic.
_ITERATION_COUNT, _COEFFICIENTS = 4, (3.4445, -4.7750, 2.0315)


def update_matrices(
    weights: Tensor, gradient: Tensor, moments: list[Tensor], rate: Tensor, config: TrainingConfig
) -> tuple[Tensor, list[Tensor]]:
    """Step along the orthogonalised Nesterov momentum. Return the new weights and moments."""
    momentum = config.momentum * moments[0] + gradient
    direction = _orthogonalize_matrices(gradient + config.momentum * momentum)
    scale = _UPDATE_SCALE * math.sqrt(max(weights.shape[1:]))
    decayed = weights * (1 - rate * (config.weight_decay or 0.0))
    return decayed - direction * (rate * scale), [momentum]


def update_vectors(
    weights: Tensor, gradient: Tensor, moments: list[Tensor], rate: Tensor, step_number: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """Take a step of Adam. Return the new weights and moments."""
    first_decay, second_decay = _ADAM_DECAYS
    first = first_decay * moments[0] + (1 - first_decay) * gradient
    second = second_decay * moments[1] + (1 - second_decay) * gradient * gradient
    correction = ops.sqrt(1 - second_decay**step_number) / (1 - first_decay**step_number)
    return weights - first * (rate * correction) / (ops.sqrt(second) + _EPSILON), [first, second]


def _orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Move the singular values of each matrix close to 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return transpose(_orthogonalize_matrices(transpose(matrices)))
    x = matrices / (ops.sqrt(ops.sum(matrices * matrices, (1, 2), keepdims=True)) + _EPSILON)
    linear, cubic, quintic = _COEFFICIENTS
    for _ in range(_ITERATION_COUNT):
        gram = x @ transpose(x)
        x = linear * x + (cubic * gram + quintic * gram @ gram) @ x
    return x
