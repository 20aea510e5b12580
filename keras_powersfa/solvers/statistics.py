"""The mean and covariance of a batch, factorized so that float32 is accurate enough.

A well-conditioned covariance is factorized directly. But a float32 covariance loses directions with
under 1e-6 of the largest variance. So other rows are first whitened approximately by a
preconditioner, and the rest is computed in that basis, where the covariance is near the identity
(as in shifted Cholesky QR). No gradient flows through this module.
"""

import math
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_powersfa._backend import Tensor
from keras_powersfa._backend.ops import (
    MIN_DIRECT_CHOLESKY_SIZE,
    cholesky,
    matmul,
    native,
    run_conditional,
    transpose,
    try_cholesky,
)
from keras_powersfa._backend.replicas import get_replica_count, sum_over_replicas
from keras_powersfa.solvers.triangular import compute_symmetrized_gram, multiply_triangular

# Ridges in units of the dtype's epsilon. The preconditioner's must exceed any rounding error; the
# refinement's only has to keep an almost white covariance positive definite.
_PRECONDITIONER_RIDGE = 400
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


class Ridge(NamedTuple):
    """The regularization that `factorize` applied. Both fields have shape (features, 1).

    Attributes:
        diagonal: The values added to the diagonal of the covariance.
        is_varying: False for constant features.
    """

    diagonal: Tensor
    is_varying: Tensor


class MovingCovariance(NamedTuple):
    """The root of the moving covariance, and the weight of the new batch in its update."""

    root: Tensor
    update_weight: Tensor


class BatchStatistics(NamedTuple):
    """Statistics of the rows of all replicas, and this replica's whitened rows.

    Attributes:
        count: The number of rows.
        mean: Their mean.
        factor: The factor of the covariance, which is mixed with the previous one if gamma > 0.
        white: This replica's rows, whitened by `factor.inverse`.
        variance: The variance of each whitened feature: 1, or less if the rank is deficient.
        batch_weight: The weight of this batch in the covariance, 1 − gamma.
        previous_root: The root of the covariance that has the weight gamma, or None.
        moving_factor: The factor of the updated moving covariance.
        moving_root: The root for the next update, in which constant features stay 0.
    """

    count: Tensor
    mean: Tensor
    factor: Factor
    white: Tensor
    variance: Tensor
    batch_weight: Tensor
    previous_root: Tensor
    moving_factor: Factor
    moving_root: Tensor


def compute_gram_matrix(a: Tensor, b: Tensor) -> Tensor:
    """Return `aᵀ b`, summed over the replicas."""
    return sum_over_replicas(matmul(transpose(a), b))


def compute_covariance_from_root(root: Tensor) -> Tensor:
    return matmul(root, transpose(root))


def get_epsilon(x: Tensor) -> float:
    """Return the machine epsilon of the dtype of `x`."""
    return float(np.finfo(keras.backend.standardize_dtype(x.dtype)).eps)


def factorize(covariance: Tensor, *, preconditioner_ridge: Tensor = None) -> tuple[Factor, Ridge]:
    """Return the Cholesky factor of `covariance` plus a ridge, and that ridge.

    The ridge keeps the matrix positive definite. It is relative to each feature's variance, so
    units do not matter, and grows with a bound on the largest eigenvalue of the correlation matrix.
    Constant features get a ridge of 1, so that they are not rescaled.

    Args:
        covariance: Must be near unit scale unless `preconditioner_ridge` is given.
        preconditioner_ridge: Replaces `_REFINEMENT_RIDGE`, and disables the variance floor.
    """
    identity = ops.eye(covariance.shape[0], dtype=covariance.dtype)
    variance = ops.sum(covariance * identity, axis=1, keepdims=True)
    if preconditioner_ridge is None:
        base_ridge, variance_floor = _REFINEMENT_RIDGE, _REFINEMENT_VARIANCE_FLOOR
    else:
        base_ridge, variance_floor = preconditioner_ridge, _MAX_CONSTANT_VARIANCE
    floored_variance = variance + variance_floor
    scale = ops.rsqrt(floored_variance)
    eigenvalue_bound = ops.max(scale * matmul(ops.abs(covariance), scale))
    relative_ridge = base_ridge + _RIDGE_PER_EIGENVALUE * eigenvalue_bound
    is_varying = variance > _MAX_CONSTANT_VARIANCE
    diagonal = ops.where(
        is_varying, get_epsilon(covariance) * relative_ridge * floored_variance, 1.0
    )
    root = cholesky(covariance + identity * diagonal)
    factor = Factor(root, ops.solve_triangular(root, identity, lower=True))
    return factor, Ridge(diagonal, is_varying)


def compute_retained_variance(factor: Factor, ridge: Ridge) -> Tensor:
    """Return the variance of each whitened feature: 1 minus the contribution of `ridge`."""
    return 1 - matmul(ops.square(factor.inverse), ridge.diagonal)[:, 0]


def compute_lost_variance(retained_variance: Tensor) -> Tensor:
    """Return the degree of collapse of each feature, from 0 (none) to 1 (constant)."""
    return native.relu(1 - retained_variance / _MIN_FULL_RANK_VARIANCE)


def compute_whiteness_error(matrix: Tensor, factor: Factor) -> Tensor:
    """Return max |C − I| for the covariance C after `matrix`, clipped to the range of float32."""
    covariance = compute_covariance_from_root(matmul(matrix, factor.root))
    error = ops.max(ops.abs(covariance - ops.eye(matrix.shape[0], dtype=matrix.dtype)))
    return ops.clip(error, 1e-7, 1e30)


def _compose_factors(first: Factor, second: Factor) -> Factor:
    """Return the factor that whitens by `first` and then by `second`."""
    return Factor(matmul(first.root, second.root), matmul(second.inverse, first.inverse))


def _factorize_directly(covariance: Tensor) -> tuple[Factor, Tensor]:
    """Return the factor of `covariance` without a ridge, and whether it is accurate."""
    factor, variance = Factor(*try_cholesky(covariance)), native.diag(covariance)
    error_gains = native.sum(factor.inverse * factor.inverse * variance, axis=1)
    # Compare before reducing: XLA's maximum can drop the NaN of a failed factorization.
    return factor, native.all((error_gains < _MAX_ERROR_GAIN) & (variance > _MAX_CONSTANT_VARIANCE))


def _center_rows(x: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    """Return the centred rows and their mean."""
    # Subtract one row first, so that a large mean does not cost precision in the variance.
    origin = x[:1]
    if get_replica_count() > 1:  # In the last batch of an epoch, a replica can have no rows.
        origin = sum_over_replicas(ops.sum(origin, axis=0)) / sum_over_replicas(
            ops.cast(ops.shape(origin)[0], x.dtype)
        )
    centered = x - origin
    offset = sum_over_replicas(native.sum(centered, axis=0)) / count
    centered -= offset
    return centered, native.reshape(origin + offset, (-1,))


def compute_batch_statistics(
    x: Tensor, moving: MovingCovariance, previous_root: Tensor = None, gamma: Tensor = 0.0
) -> BatchStatistics:
    """Compute the statistics of the rows `x`, whiten them exactly, and update `moving`.

    With `previous_root`, the covariance is mixed with the previous one, which has the weight
    `gamma` (section 7 of the paper).

    The difference between the batch's mean and the moving mean is not added to the moving
    covariance: it is mostly drift from training the preceding layers, and can be many standard
    deviations. Bessel's correction accounts for the part that is sampling noise.
    """
    x = ops.stop_gradient(x)
    count = sum_over_replicas(ops.cast(ops.shape(x)[0], x.dtype))
    centered, mean = _center_rows(x, count)
    covariance = sum_over_replicas(compute_symmetrized_gram(centered, centered)) / count
    retention = 1 - moving.update_weight
    corrected_weight = moving.update_weight * (
        1 + retention / native.clip(count - 1, 1.0, math.inf)
    )

    def transform_root(root: Tensor, basis: Tensor) -> Tensor:
        return compute_covariance_from_root(root if basis is None else matmul(basis, root))

    def mix_with_previous(covariance: Tensor, basis: Tensor = None) -> Tensor:
        if previous_root is None:
            return covariance
        return (1 - gamma) * covariance + gamma * transform_root(previous_root, basis)

    def mix_with_moving(covariance: Tensor, basis: Tensor = None) -> Tensor:
        return corrected_weight * covariance + retention * transform_root(moving.root, basis)

    mixed_covariance = mix_with_previous(covariance)
    is_direct = False
    if x.shape[1] >= MIN_DIRECT_CHOLESKY_SIZE:
        direct_factor, is_accurate = _factorize_directly(mixed_covariance)
        direct_moving_factor, is_moving_accurate = _factorize_directly(mix_with_moving(covariance))
        is_direct = is_accurate & is_moving_accurate & (count <= _MAX_ACCURATE_ROW_COUNT)

    def precondition() -> tuple[Factor, Tensor]:
        ridge = _PRECONDITIONER_RIDGE * ops.maximum(count / _MAX_ACCURATE_ROW_COUNT, 1.0)
        factor, _ = factorize(mixed_covariance, preconditioner_ridge=ridge)
        rows = multiply_triangular(centered, transpose(factor.inverse), is_lower=False)
        return factor, compute_symmetrized_gram(rows, rows)

    # TensorFlow allows no sum over replicas inside a branch, so there are two conditionals.
    preconditioner, scatter = run_conditional(
        is_direct, lambda: (direct_factor, covariance), precondition
    )
    scatter = sum_over_replicas(scatter)

    def get_direct_factors() -> tuple[Factor, Tensor, Factor, Tensor]:
        variance = native.ones_like(mean)
        return direct_factor, variance, direct_moving_factor, direct_moving_factor.root

    def refine() -> tuple[Factor, Tensor, Factor, Tensor]:
        factor, ridge = factorize(mix_with_previous(scatter / count, preconditioner.inverse))
        pooled, pooled_ridge = factorize(mix_with_moving(scatter / count, preconditioner.inverse))
        pooled = _compose_factors(preconditioner, pooled)
        return (
            _compose_factors(preconditioner, factor),
            compute_retained_variance(factor, ridge),
            pooled,
            pooled.root * ops.cast(pooled_ridge.is_varying[:, 0], x.dtype),
        )

    factor, variance, moving_factor, moving_root = run_conditional(
        is_direct, get_direct_factors, refine
    )
    return BatchStatistics(
        count=count,
        mean=mean,
        factor=factor,
        white=multiply_triangular(centered, transpose(factor.inverse), is_lower=False),
        variance=variance,
        batch_weight=ops.convert_to_tensor(1 - gamma, x.dtype),
        previous_root=previous_root,
        moving_factor=moving_factor,
        moving_root=moving_root,
    )
