"""The mean and covariance of a batch, factorized so that float32 is accurate enough.

A well-conditioned covariance is factorized directly. But a float32 covariance loses directions with
under 1e-6 of the largest variance. So other rows are first whitened approximately by a
preconditioner, and the rest is computed in that basis, where the covariance is near the identity
(as in shifted Cholesky QR). No gradient flows through this module.
"""

import math
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_powersfa._backend.ops import (
    Tensor,
    cholesky,
    get_identity,
    invert_triangular,
    is_branching_cheap,
    matmul,
    native,
    run_fast_path_if,
    transpose,
    try_cholesky,
    zero_masked_rows,
)
from keras_powersfa._backend.replicas import count_rows, get_replica_count, sum_over_replicas
from keras_powersfa.solvers.triangular import compute_symmetrized_gram, multiply_triangular

# Ridges in units of the dtype's epsilon. The preconditioner's must exceed any rounding error; the
# refinement's only has to keep an almost white covariance positive definite.
PRECONDITIONER_RIDGE = 400
_REFINEMENT_RIDGE = 8
_RIDGE_PER_EIGENVALUE = 16
# The refinement ridge is proportional to a feature's variance plus this floor. Without it, the
# rounding noise that remains of a duplicated feature would be amplified to unit variance.
_REFINEMENT_VARIANCE_FLOOR = 1e-2
# A feature with at most this variance is constant.
_MAX_CONSTANT_VARIANCE = 1e-32
# A covariance is well conditioned if whitening amplifies its rounding errors by less than this.
_MAX_ERROR_GAIN = 600
# A feature that has not collapsed retains at least this variance despite the ridge.
_MIN_FULL_RANK_VARIANCE = 0.999
# Above this row count, the error of a float32 matrix product grows with it in some libraries.
_MAX_ACCURATE_ROW_COUNT = 16384


class Factor(NamedTuple):
    """Lower triangular `root` with `root rootᵀ` = covariance, and its inverse, which whitens."""

    root: Tensor
    inverse: Tensor


class History(NamedTuple):
    """The covariances of earlier batches, as Cholesky roots, with which a batch's own is mixed.

    Attributes:
        moving_root: The moving covariance, in whose update the batch has `update_weight`.
        previous_root: The covariance that whitened the previous batch, or None. It has the weight
            `gamma` in whitening this one (section 7 of the paper).
    """

    moving_root: Tensor
    update_weight: Tensor
    previous_root: Tensor = None
    gamma: Tensor = 0.0

    def mix_with_previous(self, covariance: Tensor, basis: Tensor = None) -> Tensor:
        if self.previous_root is None:
            return covariance
        previous = compute_covariance_from_root(self.previous_root, basis)
        return (1 - self.gamma) * covariance + self.gamma * previous

    def mix_with_moving(self, covariance: Tensor, count: Tensor, basis: Tensor = None) -> Tensor:
        """Update the moving covariance, leaving out the batch mean's distance from the moving mean.

        That is mostly drift from training the preceding layers, and can be many standard
        deviations. Bessel's correction accounts for the part that is sampling noise.
        """
        retention = 1 - self.update_weight
        weight = self.update_weight * (1 + retention / native.clip(count - 1, 1.0, math.inf))
        moving = compute_covariance_from_root(self.moving_root, basis)
        return weight * covariance + retention * moving


class BatchStatistics(NamedTuple):
    """Statistics of the rows of all replicas, and this replica's whitened rows.

    Attributes:
        mask: False for the rows that do not count, in shape (rows, 1); or None.
        count: The number of other rows.
        mean: Their mean.
        factor: The factor of the covariance, which is mixed with the previous one if gamma > 0.
        white: This replica's rows, whitened by `factor.inverse`.
        lost_variance: How many features have collapsed, as the rank is deficient.
        moving_factor: The factor of the updated moving covariance.
        moving_root: The root for the next update, in which constant features stay 0.
    """

    mask: Tensor
    count: Tensor
    mean: Tensor
    factor: Factor
    white: Tensor
    lost_variance: Tensor
    history: History
    moving_factor: Factor
    moving_root: Tensor


def compute_gram_matrix(a: Tensor, b: Tensor) -> Tensor:
    """Return `aᵀ b`, summed over the replicas."""
    return sum_over_replicas(matmul(transpose(a), b))


def compute_covariance_from_root(root: Tensor, basis: Tensor = None) -> Tensor:
    root = root if basis is None else matmul(basis, root)
    return matmul(root, transpose(root))


def get_epsilon(x: Tensor) -> float:
    """Return the machine epsilon of the dtype of `x`."""
    return float(np.finfo(keras.backend.standardize_dtype(x.dtype)).eps)


def factorize_covariance(
    covariance: Tensor, *, preconditioner_ridge: Tensor = None
) -> tuple[Factor, Tensor]:
    """Return the Cholesky factor of `covariance` plus a ridge, and that ridge as a column.

    The ridge keeps the matrix positive definite. It is relative to each feature's variance, so
    units do not matter, and grows with a bound on the largest eigenvalue of the correlation matrix.
    Constant features get a ridge of 1, so that they are not rescaled.

    Args:
        covariance: One or a stack; near unit scale unless `preconditioner_ridge` is given.
        preconditioner_ridge: Replaces `_REFINEMENT_RIDGE`, and disables the variance floor.
    """
    identity = get_identity(covariance)
    variance = native.sum(covariance * identity, axis=-1)[..., None]
    if preconditioner_ridge is None:
        base_ridge, variance_floor = _REFINEMENT_RIDGE, _REFINEMENT_VARIANCE_FLOOR
    else:
        base_ridge, variance_floor = preconditioner_ridge, _MAX_CONSTANT_VARIANCE
    floored_variance = variance + variance_floor
    scale = native.rsqrt(floored_variance)
    eigenvalue_bound = native.amax(scale * matmul(native.abs(covariance), scale), -2)[..., None]
    relative_ridge = base_ridge + _RIDGE_PER_EIGENVALUE * eigenvalue_bound
    ridge = get_epsilon(covariance) * relative_ridge * floored_variance
    ridge = native.where(variance > _MAX_CONSTANT_VARIANCE, ridge, 1.0)
    root = cholesky(covariance + identity * ridge)
    return Factor(root, invert_triangular(root)), ridge


def compute_lost_variance(factor: Factor, ridge: Tensor) -> Tensor:
    """Return the degree of collapse of each feature, from 0 (none) to 1 (only `ridge` is left)."""
    retained_variance = 1 - matmul(native.square(factor.inverse), ridge)[:, 0]
    return native.relu(1 - retained_variance / _MIN_FULL_RANK_VARIANCE)


def compute_whiteness_error(matrix: Tensor, factor: Factor) -> Tensor:
    """Return max |C − I| for the covariance C after `matrix`, clipped to the range of float32."""
    covariance = compute_covariance_from_root(factor.root, matrix)
    error = ops.max(ops.abs(covariance - get_identity(matrix)))
    return ops.clip(error, 1e-7, 1e30)


def _compose_factors(first: Factor, second: Factor) -> Factor:
    """Return the factor that whitens by `first` and then by `second`."""
    return Factor(matmul(first.root, second.root), matmul(second.inverse, first.inverse))


def _factorize_directly(covariance: Tensor) -> tuple[Factor, Tensor]:
    """Return the factor of `covariance` without a ridge, and whether it is accurate."""
    root, variance = try_cholesky(covariance), native.diag(covariance)
    factor = Factor(root, invert_triangular(root))
    error_gains = native.sum(factor.inverse * factor.inverse * variance, axis=1)
    # Compare before reducing: XLA's maximum can drop the NaN of a failed factorization.
    return factor, native.all((error_gains < _MAX_ERROR_GAIN) & (variance > _MAX_CONSTANT_VARIANCE))


def _center_rows(x: Tensor, mask: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    """Return the centred rows, which are 0 where masked, and their mean."""
    # Subtract one row first, so that a large mean does not cost precision in the variance.
    origin = x[:1]
    if mask is not None or get_replica_count() > 1:  # The first row can be masked, or missing.
        origin = sum_over_replicas(ops.sum(x, axis=0)) / count
    centered = zero_masked_rows(x - origin, mask)
    offset = sum_over_replicas(native.sum(centered, axis=0)) / count
    centered -= offset
    return zero_masked_rows(centered, mask), native.reshape(origin + offset, (-1,))


def _precondition_rows(x: Tensor, covariance: Tensor, count: Tensor) -> tuple[Factor, Tensor]:
    """Return an approximate factor of `covariance`, and the scatter of `x` whitened by it."""
    ridge = PRECONDITIONER_RIDGE * native.clip(count / _MAX_ACCURATE_ROW_COUNT, 1.0, math.inf)
    factor, _ = factorize_covariance(covariance, preconditioner_ridge=ridge)
    rows = multiply_triangular(x, transpose(factor.inverse), is_lower=False)
    return factor, compute_symmetrized_gram(rows, rows)


def _refine_factors(first: Factor, scatter: Tensor, count: Tensor, history: History) -> Any:
    """Return the factors of both mixtures, given the `scatter` of rows whitened by `first`."""
    second, ridge = factorize_covariance(history.mix_with_previous(scatter / count, first.inverse))
    pooled = history.mix_with_moving(scatter / count, count, first.inverse)
    moving = _compose_factors(first, factorize_covariance(pooled)[0])
    moving_root = moving.root * ops.cast(native.diag(pooled) > _MAX_CONSTANT_VARIANCE, pooled.dtype)
    lost_variance = native.sum(compute_lost_variance(second, ridge))
    return _compose_factors(first, second), lost_variance, moving, moving_root


def compute_batch_statistics(x: Tensor, history: History, mask: Tensor = None) -> BatchStatistics:
    """Compute the statistics of the rows `x`, which are 0 where masked, and whiten them exactly."""
    x = ops.stop_gradient(x)
    count = native.clip(count_rows(x, mask, x.dtype), 1.0, math.inf)
    centered, mean = _center_rows(x, mask, count)
    covariance = sum_over_replicas(compute_symmetrized_gram(centered, centered)) / count
    mixed = history.mix_with_previous(covariance)

    is_direct = False
    if is_branching_cheap(x):
        direct, is_accurate = _factorize_directly(mixed)
        pooled, is_pooled_accurate = _factorize_directly(history.mix_with_moving(covariance, count))
        is_direct = is_accurate & is_pooled_accurate & (count <= _MAX_ACCURATE_ROW_COUNT)
    # TensorFlow allows no sum over replicas inside a branch, so there are two conditionals.
    preconditioner, scatter = run_fast_path_if(
        is_direct, lambda: (direct, covariance), lambda: _precondition_rows(centered, mixed, count)
    )
    scatter = sum_over_replicas(scatter)
    factor, lost_variance, moving_factor, moving_root = run_fast_path_if(
        is_direct,
        lambda: (direct, native.zeros_like(count), pooled, pooled.root),
        lambda: _refine_factors(preconditioner, scatter, count, history),
    )
    white = multiply_triangular(centered, transpose(factor.inverse), is_lower=False)
    return BatchStatistics(
        mask, count, mean, factor, white, lost_variance, history, moving_factor, moving_root
    )
