"""Finds rare states, which cross-validation cannot confirm if the series visits them only once.

A state needs no validation if an empty gap along a linear feature separates it from all other
rows: a step function in that gap has no parameter with which to overfit.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from keras_powersfa._closed_form.moments import compute_series_moments
from keras_powersfa.estimator.datasets import SeriesDataset
from keras_powersfa.estimator.preprocessing.outliers import MIN_STATE_ROWS
from keras_powersfa.estimator.preprocessing.pca import Projection

# A state with a larger fraction of the rows spans several validation groups.
_MAX_STATE_FRACTION = 0.125
# In interquartile ranges. A continuous tail of many rows has no such gap.
_MIN_GAP = 0.5
# Across the gap, the sigmoid rises from 0.0003 to 0.9997.
_LOGIT_RANGE = 16
# The slowest linear features are searched, as many as fit in this many values.
_MAX_VALUES, MAX_FEATURES = 1 << 24, 32


class _Gap(NamedTuple):
    """An empty interval along the combination `weights` of the linear features."""

    weights: np.ndarray
    center: float
    width: float
    relative_width: float
    is_in_state: np.ndarray


def find_states(dataset: SeriesDataset, directions: np.ndarray) -> Projection:
    """Return one logit per rare state, given linear features of the scaled rows, slowest first."""
    directions = directions[: np.clip(_MAX_VALUES // dataset.row_count, 1, MAX_FEATURES)]
    gaps: list[_Gap] = []
    if int(_MAX_STATE_FRACTION * dataset.row_count) > MIN_STATE_ROWS:
        projection = directions.T.astype(np.float32)
        features = np.vstack([inputs @ projection for inputs in dataset.iter_flat_inputs()])
        for axis, feature in zip(np.eye(len(directions)), features.T, strict=True):
            for gap in _iter_gaps(axis, feature):
                if gap.relative_width > _MIN_GAP and _is_persistent(gap.is_in_state, dataset):
                    gap = _widen_gap(gap, features)
                    if not any(np.array_equal(gap.is_in_state, g.is_in_state) for g in gaps):
                        gaps.append(gap)
    matrix = [gap.weights @ directions * _LOGIT_RANGE / gap.width for gap in gaps]
    bias = [-gap.center * _LOGIT_RANGE / gap.width for gap in gaps]
    return Projection(np.reshape(matrix, (-1, dataset.recordings.row_size)), np.array(bias))


def _iter_gaps(weights: np.ndarray, feature: np.ndarray) -> Iterator[_Gap]:
    """Yield the widest gap in the upper tail of `feature`, and that in the lower tail."""
    ascending = np.sort(feature)
    interquartile_range = ascending[3 * len(ascending) // 4] - ascending[len(ascending) // 4]
    for sign, descending in ((1, ascending[::-1]), (-1, -ascending)):
        tail = descending[MIN_STATE_ROWS - 1 : int(_MAX_STATE_FRACTION * len(ascending))]
        index = np.argmax(tail[:-1] - tail[1:])
        width, center = tail[index] - tail[index + 1], (tail[index] + tail[index + 1]) / 2
        relative_width = width / interquartile_range if interquartile_range > 0 else 0.0
        yield _Gap(sign * weights, center, width, relative_width, sign * feature > center)


def _widen_gap(gap: _Gap, features: np.ndarray) -> _Gap:
    """Use the direction of the state's mean if its gap is wider, so that later visits clear it."""
    direction = features[gap.is_in_state].mean(axis=0) - features.mean(axis=0)
    candidate = next(_iter_gaps(direction, features @ direction))
    is_same_state = candidate.is_in_state[gap.is_in_state].mean() > 0.5
    return candidate if is_same_state and candidate.relative_width > gap.relative_width else gap


def _is_persistent(is_in_state: np.ndarray, dataset: SeriesDataset) -> bool:
    """Return whether visits average `MIN_STATE_ROWS` rows, or half of them outlast a longer lag."""
    moments = compute_series_moments([is_in_state[:, None].astype(np.float32)], dataset.pairs)
    exit_probability = moments.step_covariance[0, 0] / moments.covariance[0, 0] / 2
    return bool(exit_probability <= min(dataset.pairs.lag / MIN_STATE_ROWS, 0.5))
