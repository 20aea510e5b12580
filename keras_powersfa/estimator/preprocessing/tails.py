"""Finds the extreme values of each column or image channel.

A lower tail is handled as the upper tail of the negated values, so arrays of tails hold all upper
tails, followed by all lower tails.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from keras_powersfa.estimator.preprocessing.bounds import is_standard_code

# A value is extreme this many widths beyond the central 98%: 16 standard deviations of a Gaussian.
EXTREME_WIDTHS, _TAIL_FRACTION = 3, 0.01
# More outliers than that leave a gap, from 3 to 6 widths beyond the central 80%.
_WIDE_TAIL_FRACTION = 0.1
# Fewer distinct values determine a central range only roughly.
MIN_VALUE_COUNT = 50
# A sparse column has one value in the central 80%, and few others. Only integers then give a
# scale, and a rough one, so its fences are this many widths away.
_SPARSE_WIDTHS = 100


class Fences(NamedTuple):
    """Per tail, the median, and the threshold of extreme values.

    Attributes:
        is_sparse: Whether the column is mostly constant.
        has_scale: False where the sample has too few values to tell what is large.
    """

    median: np.ndarray
    threshold: np.ndarray
    is_sparse: np.ndarray
    has_scale: np.ndarray


class Extremes(NamedTuple):
    """The extreme values of one tail, and their ascending indices among the scanned rows."""

    indices: np.ndarray
    values: np.ndarray


class Scan(NamedTuple):
    """The result of `scan_tails`. Standard codes count only in `code_indices`.

    Attributes:
        maxima: Each tail's maximum within its fence.
        extremes: By tail, each row's maximum beyond the fence.
        code_indices: The rows with a standard code beyond a fence.
    """

    maxima: np.ndarray
    extremes: dict[int, Extremes]
    code_indices: np.ndarray


def find_persistent(indices: np.ndarray, min_length: int) -> np.ndarray:
    """Return those of the ascending `indices` that are in a run of at least `min_length`."""
    run_ids = np.cumsum(np.diff(indices, prepend=-2) > 1)
    return indices[np.bincount(run_ids)[run_ids] >= min_length]


def compute_fences(sample: np.ndarray) -> Fences:
    """Use quantiles of each column's distinct values, which no repeated value can determine."""
    ascending = np.sort(sample, axis=0).astype(float)
    gaps, last = np.diff(ascending, axis=0), len(sample) - 1
    ranks, min_gap = np.cumsum(gaps > 0, axis=0), gaps.min(axis=0, where=gaps > 0, initial=np.inf)

    def compute_fence(tail_fraction: float, width_count: int) -> np.ndarray:
        trimmed = np.minimum(np.maximum(tail_fraction * ranks[-1], 2).astype(int), ranks[-1] // 2)
        # The range includes the quartiles, so a value in over a quarter of the rows is within it.
        first = np.minimum((ranks < trimmed).sum(axis=0) + (trimmed > 0), last // 4)
        stop = np.maximum((ranks <= ranks[-1] - trimmed).sum(axis=0), last - last // 4)
        low, high = np.take_along_axis(ascending, np.array([first, stop]), axis=0)
        margin = width_count * np.maximum(high - low, min_gap)
        return np.concatenate([high + margin, margin - low])

    def count_values_beyond(fence: np.ndarray) -> np.ndarray:
        upper, lower = np.split(fence, 2)
        return np.concatenate([(ascending > upper).sum(axis=0), (ascending < -lower).sum(axis=0)])

    near, far = (compute_fence(_WIDE_TAIL_FRACTION, n * EXTREME_WIDTHS) for n in (1, 2))
    has_gap = count_values_beyond(near) == count_values_beyond(far)
    threshold = np.minimum(
        compute_fence(_TAIL_FRACTION, EXTREME_WIDTHS), np.where(has_gap, far, np.inf)
    )
    tail_count = int(_WIDE_TAIL_FRACTION * last)
    is_sparse = (ascending[tail_count] == ascending[-1 - tail_count]) & (
        ranks[-1] < MIN_VALUE_COUNT
    )
    sparse_threshold = compute_fence(_TAIL_FRACTION, _SPARSE_WIDTHS)
    return Fences(
        median=np.concatenate([ascending[last // 2], -ascending[last // 2]]),
        threshold=np.where(np.tile(is_sparse, 2), sparse_threshold, threshold),
        is_sparse=np.tile(is_sparse, 2),
        has_scale=np.tile(~is_sparse | (ascending == np.rint(ascending)).all(axis=0), 2),
    )


def scan_tails(chunks: Iterable[np.ndarray], fences: np.ndarray) -> Scan:
    """Scan `chunks` of shape (rows, pixels, channels)."""
    maxima, parts, code_indices, start = np.full(len(fences), -np.inf), [], [], 0
    for pixels in chunks:
        chunk_maxima = np.r_[pixels.max(axis=(0, 1)), -pixels.min(axis=(0, 1)).astype(float)]
        tails = np.flatnonzero(chunk_maxima > fences)
        is_lower, channels = np.divmod(tails, pixels.shape[-1])
        values = pixels[..., channels] * (1.0 - 2 * is_lower)
        is_extreme = values > fences[tails]
        chunk_maxima[tails] = values.max((0, 1), where=~is_extreme, initial=-np.inf)
        is_code = is_extreme.copy()
        is_code[is_extreme] = is_standard_code(values[is_extreme])
        code_indices.append(start + np.flatnonzero(is_code.any(axis=(1, 2))))
        row_maxima = values.max(axis=1, where=~is_code, initial=-np.inf)
        indices, columns = np.nonzero(row_maxima > fences[tails])
        parts.append((tails[columns], indices + start, row_maxima[indices, columns]))
        maxima, start = np.maximum(maxima, chunk_maxima), start + len(pixels)
    tails, indices, values = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(tails, kind="stable")
    found_tails, starts = np.unique(tails[order], return_index=True)
    groups = zip(found_tails, np.split(order, starts)[1:], strict=True)
    extremes = {tail: Extremes(indices[group], values[group]) for tail, group in groups}
    return Scan(maxima, extremes, np.concatenate(code_indices))
