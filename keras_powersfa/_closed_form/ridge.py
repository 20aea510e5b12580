"""Regularised linear SFA, which moves from exact SFA to PCA as its ridge grows."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import linalg

from keras_powersfa._closed_form.moments import Moments
from keras_powersfa._closed_form.slowness import solve_linear_sfa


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
