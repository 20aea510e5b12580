"""Exact linear SFA of the input: the solution that a network has to beat."""

from typing import NamedTuple

import numpy as np

from keras_powersfa._closed_form.moments import Moments, compute_series_moments
from keras_powersfa._closed_form.slowness import (
    compute_feature_deltas,
    compute_whitening_matrix,
    get_rounding_error,
    solve_linear_sfa,
    solve_readout_sfa,
)
from keras_powersfa._data.series.dataset import Series
from keras_powersfa._data.series.pair_index import PairIndex
from keras_powersfa.estimator.scaling import Scaling

# The network sees centred rows in float32, so it cannot use any finer direction.
_RESOLUTION = 1e-5
# With fewer rows per dimension, some of the slowest directions can be chance.
_SAFE_ROWS_PER_DIMENSION = 20
# A direction whose Δ grows by more than this on unseen rows was chance.
_LARGEST_GROWTH = 2.0


class Linear(NamedTuple):
    """Linear SFA of the scaled, flattened rows: one Δ-value and matrix row per unit of rank."""

    deltas: np.ndarray
    matrix: np.ndarray
    moments: Moments


def _moments(series: Series, pairs: PairIndex) -> Moments:
    chunks = (rows.reshape(len(rows), -1) for rows in series.recordings.iter_chunks(pairs))
    return compute_series_moments(chunks, pairs)


def _scaled(moments: Moments, series: Series, scaling: Scaling) -> Moments:
    mean, factor = (
        np.broadcast_to(a, series.recordings.row_shape).ravel()
        for a in (scaling.mean, scaling.factor)
    )
    moments.scatter *= np.outer(factor, factor)
    moments.step_scatter *= np.outer(factor, factor)
    moments.mean, moments.head = (moments.mean - mean) * factor, (moments.head - mean) * factor
    return moments


def solve_linear(series: Series, scaling: Scaling) -> Linear:
    moments = _moments(series, series.pairs)
    factor = np.broadcast_to(scaling.factor, series.recordings.row_shape).ravel()
    # What the scaling treats as constant must not enter the solution.
    moments.scatter *= np.outer(factor > 0, factor > 0)
    noise = get_rounding_error(series.recordings.dtype, computed=False)
    white = compute_whitening_matrix(moments, noise, _RESOLUTION)
    if len(white) == 0:
        raise ValueError("All columns of the data are constant: its rank is 0.")
    deltas, matrix = solve_linear_sfa(moments, white)
    matrix = matrix / np.where(factor > 0, factor, np.inf)
    return Linear(deltas, matrix, _scaled(moments, series, scaling))


def reliable_directions(
    linear: Linear | None, count: int, series: Series, scaling: Scaling, held: PairIndex
) -> np.ndarray:
    """Up to `count` of the slowest directions, without those that are slow only by chance."""
    if linear is None:
        return np.zeros((0, series.recordings.row_size))
    if (
        series.pairs.row_count >= _SAFE_ROWS_PER_DIMENSION * len(linear.matrix)
        or not held.pair_count
    ):
        return linear.matrix[:count]
    unseen = _scaled(_moments(series, held), series, scaling).project(linear.matrix)
    seen = linear.moments.project(linear.matrix).subtract(unseen)
    if seen.pair_count < len(linear.matrix):
        return linear.matrix[:0]
    deltas, matrix = (part[:count] for part in solve_readout_sfa(seen))
    holds = compute_feature_deltas(unseen.project(matrix)) < _LARGEST_GROWTH * deltas
    return matrix[holds] @ linear.matrix
