"""The gradient of the slowness of whitened outputs, for all networks of a stack at once.

It equals that of a `Whitening` layer followed by the loss, in a fraction of the operations.
"""

from keras import ops

from keras_powersfa._backend.ops import Tensor, get_identity, matmul, transpose
from keras_powersfa.solvers.statistics import PRECONDITIONER_RIDGE, factorize_covariance

# Added to the whitened step covariance, whose logarithm would otherwise be unbounded.
_MIN_DELTA = 4e-7


def compute_output_gradient(outputs: Tensor, pair_weights: Tensor, is_logarithmic: bool) -> Tensor:
    """Return the gradient in `outputs` of the summed Δ-values, or of their summed logarithms.

    With covariance C and step covariance S, those are tr(C⁻¹S) and log det S − log det C.

    Args:
        outputs: Shape (networks, rows, features).
        pair_weights: Shape (networks, rows), for the pair of each row and the next.
        is_logarithmic: Whether the loss is `LogSlownessLoss`, and not `SlownessLoss`.
    """
    row_count = outputs.shape[1]
    centered = outputs - ops.mean(outputs, axis=1, keepdims=True)
    # The loss is the same in any basis, and float32 resolves a small Δ only in a white one.
    covariance = matmul(transpose(centered), centered) / row_count
    basis = factorize_covariance(covariance, preconditioner_ridge=PRECONDITIONER_RIDGE)[0].inverse
    rows = matmul(centered, transpose(basis))
    steps = ops.roll(rows, -1, axis=1) - rows
    weights = ops.divide_no_nan(pair_weights, ops.sum(pair_weights, axis=1, keepdims=True))
    weighted_steps = steps * weights[..., None]
    step_covariance = matmul(transpose(steps), weighted_steps)
    precision = _invert_matrices(matmul(transpose(rows), rows) / row_count)
    if is_logarithmic:
        step_factor = _invert_matrices(step_covariance + _MIN_DELTA * get_identity(step_covariance))
        row_factor = precision
    else:
        step_factor, row_factor = precision, matmul(matmul(precision, step_covariance), precision)
    step_gradient = matmul(weighted_steps, matmul(2 * step_factor, basis))
    row_gradient = matmul(rows, matmul(row_factor * (2 / row_count), basis))
    return ops.roll(step_gradient, 1, axis=1) - step_gradient - row_gradient


def _invert_matrices(covariances: Tensor) -> Tensor:
    inverse_roots = factorize_covariance(covariances)[0].inverse
    return matmul(transpose(inverse_roots), inverse_roots)
