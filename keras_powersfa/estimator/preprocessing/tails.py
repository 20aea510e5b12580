"""Finds the extreme values of each column or image channel.

A lower tail is handled as the upper tail of the negated values, so arrays of tails hold all upper
tails, followed by all lower tails.
"""

from typing import NamedTuple

import numpy as np

from keras_powersfa._data.series.pair_index import PairIndex
from keras_powersfa._data.series.recordings import Recordings
from keras_powersfa.estimator.preprocessing.scaling import group_by_channel

# A value is extreme this many widths beyond the central 98%: 16 standard deviations of a Gaussian.
EXTREME_WIDTHS, _EXTREME_TAIL = 3, 0.01
# A value is gross this many widths beyond the central 80%: 260 standard deviations.
_GROSS_WIDTHS, _GROSS_TAIL = 100, 0.1
# Fewer values do not determine a central range.
MIN_VALUE_COUNT = 50


class Fences(NamedTuple):
    """Per tail, the median, and the thresholds of extreme and of gross values.

    Attributes:
        has_scale: False where the sample has too few values to tell what is large.
    """

    median: np.ndarray
    extreme: np.ndarray
    gross: np.ndarray
    has_scale: np.ndarray


class Extremes(NamedTuple):
    """The extreme values of one tail, and their ascending indices among the scanned rows."""

    indices: np.ndarray
    values: np.ndarray

    def filter_by_mask(self, mask: np.ndarray) -> "Extremes":
        return Extremes(self.indices[mask], self.values[mask])

    def find_onsets(self) -> np.ndarray:
        """Return which values begin a run of consecutive extreme rows."""
        return np.diff(self.indices, prepend=-2) > 1

    def compute_run_lengths(self) -> np.ndarray:
        run_ids = np.cumsum(self.find_onsets())
        return np.bincount(run_ids)[run_ids]


def compute_fences(sample: np.ndarray) -> Fences:
    """Use quantiles of each column's distinct values, which no repeated value can determine."""
    ascending = np.sort(sample, axis=0).astype(float)
    gaps, last = np.diff(ascending, axis=0), len(sample) - 1
    ranks, min_gap = np.cumsum(gaps > 0, axis=0), gaps.min(axis=0, where=gaps > 0, initial=np.inf)

    def compute_fence(tail_fraction: float, width_count: int) -> np.ndarray:
        trimmed = np.minimum(np.maximum(tail_fraction * ranks[-1], 2).astype(int), ranks[-1] // 2)
        first = np.minimum((ranks < trimmed).sum(axis=0) + (trimmed > 0), last // 4)
        stop = np.maximum((ranks <= ranks[-1] - trimmed).sum(axis=0), last - last // 4)
        low, high = np.take_along_axis(ascending, np.array([first, stop]), axis=0)
        margin = width_count * np.maximum(high - low, min_gap)
        return np.concatenate([high + margin, margin - low])

    def count_values_beyond(fence: np.ndarray) -> np.ndarray:
        upper, lower = np.split(fence, 2)
        return np.concatenate([(ascending > upper).sum(axis=0), (ascending < -lower).sum(axis=0)])

    gross = compute_fence(_GROSS_TAIL, _GROSS_WIDTHS)
    extreme = compute_fence(_EXTREME_TAIL, EXTREME_WIDTHS)
    # Gross values that reach into the central 98% are extreme only if a gap separates them.
    near = compute_fence(_GROSS_TAIL, EXTREME_WIDTHS)
    has_gap = count_values_beyond(near) == count_values_beyond(gross)
    extreme = np.where(has_gap, np.minimum(extreme, gross), extreme)
    gross = np.maximum(gross, extreme)

    # A mostly constant column has few other values. Only for integers do those give a scale.
    tail_count = int(_GROSS_TAIL * last)
    is_sparse = (ascending[tail_count] == ascending[-1 - tail_count]) & (
        ranks[-1] < MIN_VALUE_COUNT
    )
    return Fences(
        median=np.concatenate([ascending[last // 2], -ascending[last // 2]]),
        extreme=np.where(np.tile(is_sparse, 2), gross, extreme),
        gross=gross,
        has_scale=np.tile(~is_sparse | (ascending == np.rint(ascending)).all(axis=0), 2),
    )


def scan_tails(
    recordings: Recordings, pairs: PairIndex | None, per_value: bool, fences: np.ndarray
) -> tuple[np.ndarray, dict[int, Extremes]]:
    """Return each tail's maximum within `fences`, and by tail each row's maximum beyond them."""
    maxima, parts, start = np.full(len(fences), -np.inf), [], 0
    for rows in recordings.iter_chunks(pairs):
        pixels = group_by_channel(rows, per_value)
        chunk_maxima = np.r_[pixels.max(axis=(0, 1)), -pixels.min(axis=(0, 1)).astype(float)]
        tails = np.flatnonzero(chunk_maxima > fences)
        is_lower, channels = np.divmod(tails, pixels.shape[-1])
        values = pixels[..., channels] * (1.0 - 2 * is_lower)
        chunk_maxima[tails] = values.max((0, 1), where=values <= fences[tails], initial=-np.inf)
        row_maxima = values.max(axis=1)
        indices, columns = np.nonzero(row_maxima > fences[tails])
        parts.append((tails[columns], indices + start, row_maxima[indices, columns]))
        maxima, start = np.maximum(maxima, chunk_maxima), start + len(rows)
    tails, indices, values = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(tails, kind="stable")
    found_tails, starts = np.unique(tails[order], return_index=True)
    groups = zip(found_tails, np.split(order, starts)[1:], strict=True)
    return maxima, {tail: Extremes(indices[group], values[group]) for tail, group in groups}
