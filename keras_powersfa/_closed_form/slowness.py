"""Linear SFA of given moments, with the package's one rank threshold and sign convention."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg
from scipy.linalg import lapack

from keras_powersfa._closed_form.moments import SIGN_ROW_COUNT, Moments

# The upper bound of Δ at unit variance. A collapsed feature counts as this.
MAX_DELTA = 4.0
# Differences of float32 features resolve no smaller Δ.
MIN_DELTA = 1e-12
# The relative error of a float32 sum, which accumulates several roundings.
FLOAT32_ERROR = 1e-6
# Resolutions are standard deviations of a direction, relative to those of the features.
# This is the smallest that a float64 covariance distinguishes from zero.
_RESOLUTION = 2e-7
# The error of a float64 eigenvalue, relative to the largest.
_EIGENVALUE_ERROR = 1e-15
# A float32 readout of a smaller direction would keep only four significant digits.
_READOUT_RESOLUTION = 1e-3
# At lower precision, a direction must exceed the rounding error by this factor.
_READOUT_MARGIN = 10
# The first value that reaches this fraction of a feature's peak is made positive.
_SIGN_THRESHOLD = 0.6


def get_rounding_error(dtype: np.dtype | str, *, computed: bool) -> float:
    """Return the relative error of values of `dtype` that were `computed`, or else only stored."""
    name = dtype if isinstance(dtype, str) else dtype.name
    # Half precision is summed in float32 and rounded once, like stored data.
    float32_error = FLOAT32_ERROR if computed else 6e-8
    errors = {"float32": float32_error, "float16": 5e-4, "tensorfloat32": 1e-3, "bfloat16": 4e-3}
    return errors.get(name, 1e-14)


def compute_whitening_matrix(
    moments: Moments, rounding_error: float, resolution: float = _RESOLUTION
) -> np.ndarray:
    """Return a whitening matrix with one row per direction that exceeds the rounding error.

    Args:
        moments: The moments of the features.
        rounding_error: The error of the values relative to their magnitude, mean included.
        resolution: The smallest standard deviation to keep, relative to those of the features.
    """
    covariance = moments.covariance
    variance = np.diag(covariance)
    threshold = rounding_error**2 * (variance + moments.mean**2) + resolution**2 * variance
    scale = np.divide(1, np.sqrt(threshold), out=np.zeros_like(threshold), where=variance > 0)
    scaled = covariance * scale * scale[:, None]
    # If every direction is kept, Cholesky factors prove that in a fifth of the time of `eigh`.
    shift = max(1.0, _EIGENVALUE_ERROR * np.trace(scaled)) * np.eye(len(scaled))
    if lapack.dpotrf(scaled - shift)[1] == 0:
        return lapack.dtrtri(np.linalg.cholesky(scaled), lower=True)[0] * scale
    values, vectors = np.linalg.eigh(scaled)
    is_kept = values > max(1.0, _EIGENVALUE_ERROR * values[-1])
    return (vectors[:, is_kept] / np.sqrt(values[is_kept])).T * scale


def solve_linear_sfa(
    moments: Moments, whitening: np.ndarray, eigh: Callable[[np.ndarray], Any] = np.linalg.eigh
) -> tuple[np.ndarray, np.ndarray]:
    """Rotate `whitening` so that the slowest feature comes first; return Δ-values and matrix."""
    if moments.pair_count < len(whitening) and not moments.allows_few_pairs:
        raise ValueError(
            f"There are too few pairs: {moments.pair_count:.0f} for {len(whitening)} independent "
            "dimensions, so some direction would have Δ = 0. Lower `lag`, or use more rows or "
            "fewer dimensions."
        )
    deltas, rotation = eigh(whitening @ moments.step_covariance @ whitening.T)
    matrix = rotation.T @ whitening
    signs = compute_canonical_signs((moments.head - moments.mean) @ matrix.T)
    return np.maximum(deltas, 0), signs[:, None] * matrix


def solve_readout_sfa(moments: Moments, dtype: str = "float32") -> tuple[np.ndarray, np.ndarray]:
    """Solve linear SFA over the directions that a `Dense` of `dtype` computes accurately."""
    error = get_rounding_error(dtype, computed=True)
    resolution = max(_READOUT_RESOLUTION, _READOUT_MARGIN * error)
    return solve_linear_sfa(moments, compute_whitening_matrix(moments, error, resolution))


def solve_regularized_sfa(
    moments: Moments, floor: float, count: int, exempt_count: int = 0, dtype: str = "float32"
) -> np.ndarray:
    """Return the `count` slowest readouts, white and ordered, under a ridge on their weights.

    The ridge is subtracted from a feature's variance. It therefore penalises small differences of
    large units, which is the form that overfitting takes, by a fraction of Δ at any Δ.

    Args:
        moments: The moments of a hidden layer.
        floor: The ridge per unit, as a fraction of the mean variance of the units.
        count: The number of readouts.
        exempt_count: The number of leading units that are not penalised.
        dtype: The dtype of the layer.
    """
    deltas, features = solve_readout_sfa(moments, dtype)
    if not floor:
        return features[:count]
    weights = features[:, exempt_count:]
    penalty = floor * np.diag(moments.covariance)[exempt_count:].mean() * weights @ weights.T
    scale = np.maximum(deltas, MIN_DELTA) ** -0.5
    inverse_deltas = (np.eye(len(deltas)) - penalty) * scale * scale[:, None]
    basis = np.linalg.qr(np.linalg.eigh(inverse_deltas)[1][:, ::-1][:, :count] * scale[:, None])[0]
    return solve_linear_sfa(moments, basis.T @ features)[1]


class LinearSolution(NamedTuple):
    """The white features `matrix @ x - mean`, slowest first."""

    deltas: np.ndarray
    matrix: np.ndarray
    mean: np.ndarray


def iter_ridge_solutions(
    moments: Moments,
    whitening: np.ndarray,
    ridges: Iterable[float],
    count: int,
    metric: np.ndarray | None = None,
) -> Iterator[LinearSolution]:
    """For each ridge λ, yield the features w with the lowest wᵀ(S + λ m I)w / wᵀCw.

    S is the step covariance, C the covariance, and m the mean of its nonzero eigenvalues. The
    `count` features, or fewer for a lower rank, are then rotated to be ordered by Δ.

    Args:
        moments: The moments of the columns.
        whitening: A result of `compute_whitening_matrix`.
        ridges: The values of λ.
        count: The number of features.
        metric: If given, this matrix replaces I.
    """
    rank, covariance = len(whitening), moments.covariance
    if rank == 0:
        yield from (LinearSolution(np.zeros(0), whitening, np.zeros(0)) for _ in ridges)
        return
    if rank < len(covariance):
        # Of the weights that agree on these rows, the ridge selects those in the rows' span.
        span = linalg.qr(covariance @ whitening.T, mode="economic")[0]
        whitening = whitening @ span @ span.T
    steps = whitening @ moments.step_covariance @ whitening.T
    weighted = whitening if metric is None else whitening @ metric
    penalty = weighted @ whitening.T * (np.trace(covariance) / rank)
    for ridge in ridges:
        axes = linalg.eigh(steps + ridge * penalty, subset_by_index=(0, min(count, rank) - 1))[1]
        deltas, matrix = solve_linear_sfa(moments, axes.T @ whitening)
        yield LinearSolution(deltas, matrix, matrix @ moments.mean)


def compute_whitened_deltas(moments: Moments, rounding_error: float) -> np.ndarray:
    """Return the Δ-values after whitening, padded with `MAX_DELTA` if the rank is deficient."""
    deltas = solve_linear_sfa(moments, compute_whitening_matrix(moments, rounding_error))[0]
    return np.pad(deltas, (0, len(moments.mean) - len(deltas)), constant_values=MAX_DELTA)


def compute_feature_deltas(moments: Moments) -> np.ndarray:
    """Return each feature's Δ at unit variance, or `MAX_DELTA` for a constant feature."""
    variance, deltas = np.diag(moments.covariance), np.full(len(moments.mean), MAX_DELTA)
    return np.divide(np.diag(moments.step_covariance), variance, out=deltas, where=variance > 0)


def compute_canonical_signs(features: np.ndarray) -> np.ndarray:
    """Return signs that make the first large value of each centred feature positive.

    The first value or the skewness would be arbitrary for a sine wave.
    """
    head = features[:SIGN_ROW_COUNT]
    first = np.argmax(np.abs(head) >= _SIGN_THRESHOLD * np.abs(head).max(axis=0), axis=0)
    return np.where(head[first, np.arange(head.shape[1])] < 0, -1.0, 1.0)
