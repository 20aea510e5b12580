"""Divides extreme values into missing-value codes, signal that recurs, and isolated spikes.

Codes and spikes would dominate every covariance, so `fit` excludes their pairs. Only codes are
ever replaced. A lower tail is handled as the upper tail of the negated values, so an array of tails
holds the upper tails of all columns or image channels, followed by the lower ones.
"""

import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from keras_powersfa._data.series.dataset import Series, get_unwindowed_series
from keras_powersfa._data.series.pair_index import PairIndex
from keras_powersfa._data.series.recordings import Recordings
from keras_powersfa.estimator.preprocessing.bounds import Bounds, apply_bounds, is_standard_code
from keras_powersfa.estimator.preprocessing.scaling import get_statistics_shape, group_by_channel

# A value is extreme this many widths beyond the central 98%: 16 standard deviations of a Gaussian.
_EXTREME_WIDTHS, _TAIL_FRACTION = 3, 0.01
# More outliers than that leave a gap, from 3 to 6 widths beyond the central 80%.
_WIDE_TAIL_FRACTION = 0.1
# A sparse column has one value in the central 80%, and fewer distinct values than this. Only
# integers then give a scale, and a rough one, so its fences are this many widths away.
_MIN_VALUE_COUNT, _SPARSE_WIDTHS = 50, 100
# A network extrapolates arbitrarily, so its input is clipped this many widths beyond the range of
# the training data.
_CLIP_WIDTHS = 0.5
# Extreme values are signal if there are this many, and they come in such runs or are frequent.
MIN_STATE_ROWS, _MIN_RUN_LENGTH = 10, 3
# They are frequent if a pair reads this many on average, so that excluding them would cost half of
# the pairs. Far fewer suffice in a column of white noise, which has no other signal to protect.
_MIN_COUNT_PER_PAIR, _MIN_COUNT_PER_PAIR_IN_NOISE = math.log(2), 0.01
# The standard errors by which a column's autocorrelation tells it from white noise.
_STANDARD_ERRORS = 4
_MIN_ROW_COUNT, _MIN_CODE_COUNT = 20, 3
# A repeated digit, the limit of a byte, or a round number from 10,000.
_CODE_PATTERN = re.compile(r"(\d)(\.?\1)+|255|\d{2,}000|\de\+\d+")
_SAMPLE_VALUES = 1 << 21
_NO_ROWS = np.zeros(0, int)


class Outliers(NamedTuple):
    """The bounds for a network, and the indices of outliers among the scanned rows."""

    bounds: Bounds | None
    code_indices: np.ndarray = _NO_ROWS
    spike_indices: np.ndarray = _NO_ROWS


def exclude_outliers(
    series: Series, *, per_value: bool, fitted_bounds: Bounds | None = None
) -> tuple[Series, Bounds | None, np.ndarray]:
    """Return `series` without the pairs that read an outlier, its bounds, and the outlier rows.

    If that would exclude most pairs, only spikes are excluded, or else nothing. Values that are
    missing by `fitted_bounds` count as codes too.
    """
    (recordings, pairs, *_), window = get_unwindowed_series(series), series.recordings.window
    bounds, codes, spikes = find_outliers(recordings, pairs, per_value, window)
    if fitted_bounds is not None:
        masks = map(fitted_bounds.find_missing, recordings.iter_chunks(pairs))
        is_missing = np.concatenate([mask.reshape(len(mask), -1).any(axis=1) for mask in masks])
        codes = np.union1d(codes, np.flatnonzero(is_missing))
    outliers = np.union1d(codes, spikes)
    for indices in filter(len, (outliers, spikes)):
        remaining = series.pairs.exclude_time_indices(pairs.get_time_indices(indices), window)
        if 2 * remaining.pair_count > series.pairs.pair_count:
            series = series._replace(pairs=remaining)
            break
    return series, bounds, np.sort(pairs.get_rows(outliers))


def find_outliers(
    recordings: Recordings, pairs: PairIndex | None, per_value: bool, window: int = 1
) -> Outliers:
    """Scan the paired rows, or with `pairs=None` all rows, which then have no order in time."""
    row_count = recordings.row_count if pairs is None else pairs.row_count
    open_bounds = make_open_bounds(recordings, pairs, per_value)
    if row_count < _MIN_ROW_COUNT or recordings.dtype.kind == "b":
        return Outliers(open_bounds)
    sample = _sample_values(recordings, pairs, per_value)
    median, fences, is_sparse, has_scale = _compute_fences(sample)
    chunks = (apply_bounds(rows, open_bounds) for rows in recordings.iter_chunks(pairs))
    pixels = (group_by_channel(rows, per_value) for rows in chunks)
    maxima, extremes, code_indices = _scan_tails(pixels, fences)

    # Other codes show only in a time series of columns: equal pixels or nodes are common.
    codes, limits = np.full((2, len(fences)), np.inf)
    for tail, (indices, values) in extremes.items():
        if pairs is not None and sample.shape[1] == recordings.row_size and not is_sparse[tail]:
            codes[tail] = _find_code(indices, values)
            is_code = values == codes[tail]
            code_indices = np.union1d(code_indices, indices[is_code])
            extremes[tail] = indices[~is_code], values[~is_code]

    extreme_rows = np.unique(np.concatenate([_NO_ROWS, *(e[0] for e in extremes.values())]))
    pair_fraction = 2 * window / row_count  # The fraction of the pairs that read one given row.
    min_counts, spike_indices = np.zeros(len(fences)), _NO_ROWS
    if pairs is not None and 0 < pair_fraction * len(extreme_rows) < _MIN_COUNT_PER_PAIR:
        is_white = np.tile(_find_white_channels(recordings, pairs, per_value), 2)
        min_counts = np.where(is_white, _MIN_COUNT_PER_PAIR_IN_NOISE / pair_fraction, np.inf)
    for tail, (indices, values) in extremes.items():
        # A burst of vibration alternates between the two tails.
        opposite, _ = extremes.get((tail + sample.shape[1]) % len(fences), (indices, values))
        is_persistent = np.isin(indices, _find_persistent(np.union1d(indices, opposite)))
        signal, limit = values[is_persistent | (len(values) >= min_counts[tail])], fences[tail]
        if len(signal) >= MIN_STATE_ROWS:
            level = max(np.sort(signal)[-MIN_STATE_ROWS], np.median(signal))
            limit = level + _EXTREME_WIDTHS * (level - median[tail])
        is_spike = (values > limit) & has_scale[tail]
        maxima[tail] = values.max(where=~is_spike, initial=maxima[tail])
        if is_spike.any():
            limits[tail], spike_indices = limit, np.union1d(spike_indices, indices[is_spike])

    widths = maxima + np.roll(maxima, sample.shape[1])
    widths[widths <= 0] = np.inf  # A constant column has no scale.
    tails = np.minimum(limits, maxima + _CLIP_WIDTHS * widths), np.maximum(fences, maxima), codes
    bounds = _make_bounds(recordings, per_value, median[: sample.shape[1]], tails)
    return Outliers(bounds, code_indices, spike_indices)


def make_open_bounds(
    recordings: Recordings, pairs: PairIndex | None, per_value: bool
) -> Bounds | None:
    """Return bounds that change only the ignored columns, or None if there are none."""
    if recordings.ignored_columns is None:
        return None
    fill = np.median(_sample_values(recordings, pairs, per_value), axis=0)
    return _make_bounds(recordings, per_value, fill, np.full((3, 2 * len(fill)), np.inf))


def _make_bounds(recordings: Recordings, per_value: bool, fill: np.ndarray, tails: Any) -> Bounds:
    """Convert three arrays of `tails`: the limits of clipping and of missing values, and codes."""
    shape = get_statistics_shape(recordings.row_shape, per_value)
    high, low, missing_high, missing_low, upper_code, lower_code = np.reshape(tails, (6, *shape))
    fill, is_ignored = fill.reshape(shape), recordings.ignored_columns
    if is_ignored is not None:
        low, high = np.where(is_ignored, -fill, low), np.where(is_ignored, fill, high)
    limits = -low, high, -missing_low, missing_high
    *parts, upper_code, lower_code = np.broadcast_arrays(*limits, fill, upper_code, -lower_code)
    return Bounds._make([*parts, np.stack([upper_code, lower_code])])


def _get_sample_size(recordings: Recordings, per_value: bool) -> int:
    return max(_SAMPLE_VALUES // recordings.row_size, 4 * _MIN_VALUE_COUNT if per_value else 16)


def _sample_values(recordings: Recordings, pairs: PairIndex | None, per_value: bool) -> np.ndarray:
    """Return (values, channels), with standard codes and ignored pixels replaced by the median."""
    size = _get_sample_size(recordings, per_value)
    rows = recordings.take_rows(recordings.sample_row_indices(pairs, size))
    is_missing = is_standard_code(rows)
    if recordings.ignored_columns is not None:
        is_missing |= recordings.ignored_columns
    channel_count = math.prod(get_statistics_shape(recordings.row_shape, per_value))
    sample = np.ma.array(rows, mask=is_missing).reshape(-1, channel_count)
    if not is_missing.any():
        return sample.data
    return np.where(sample.mask, np.ma.median(sample, axis=0).filled(0), sample.data)


def _compute_fences(sample: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return per tail: the median, the fence, whether it is sparse, and whether it has a scale.

    The fences use quantiles of the distinct values, which no repeated value can determine.
    """
    ascending, last = np.sort(sample, axis=0).astype(float), len(sample) - 1
    median = np.r_[ascending[last // 2], -ascending[last // 2]]
    gaps = np.diff(ascending, axis=0)
    min_gap = np.tile(gaps.min(axis=0, where=gaps > 0, initial=np.inf), 2)
    ranks = np.cumsum(np.hstack([gaps > 0, gaps[::-1] > 0]), axis=0, dtype=np.int32)
    del gaps  # On very wide rows, these arrays set the peak memory of `fit`.
    ascending = np.hstack([ascending, -ascending[::-1]])

    def compute_fence(tail_fraction: float, width_count: int) -> np.ndarray:
        trimmed = np.minimum(np.maximum(tail_fraction * ranks[-1], 2).astype(int), ranks[-1] // 2)
        # The range includes the quartiles, so a value in over a quarter of the rows is within it.
        index = np.maximum((ranks <= ranks[-1] - trimmed).sum(axis=0), last - last // 4)
        edge = ascending[index, np.arange(len(index))]
        return edge + width_count * np.maximum(edge + np.roll(edge, sample.shape[1]), min_gap)

    near, far = (compute_fence(_WIDE_TAIL_FRACTION, n * _EXTREME_WIDTHS) for n in (1, 2))
    far[((ascending > near) & (ascending <= far)).any(axis=0)] = np.inf  # There is no gap.
    count = int(_WIDE_TAIL_FRACTION * last)
    is_sparse = (ascending[count] == ascending[-1 - count]) & (ranks[-1] < _MIN_VALUE_COUNT)
    fences = np.minimum(compute_fence(_TAIL_FRACTION, _EXTREME_WIDTHS), far)
    fences = np.where(is_sparse, compute_fence(_TAIL_FRACTION, _SPARSE_WIDTHS), fences)
    return median, fences, is_sparse, ~is_sparse | (ascending == np.rint(ascending)).all(axis=0)


def _scan_tails(chunks: Iterable[np.ndarray], fences: np.ndarray) -> tuple[Any, ...]:
    """Scan `chunks` of shape (rows, pixels, channels).

    Returns:
        Each tail's maximum within its fence; by tail, the ascending indices and the maxima of the
        rows beyond it, without standard codes; and the indices of the rows with such a code.
    """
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
    extremes = {tail: (indices[group], values[group]) for tail, group in groups}
    return maxima, extremes, np.concatenate(code_indices)


def _find_persistent(indices: np.ndarray) -> np.ndarray:
    """Return those of the ascending `indices` that are in a run of at least `_MIN_RUN_LENGTH`."""
    run_ids = np.cumsum(np.diff(indices, prepend=-2) > 1)
    return indices[np.bincount(run_ids)[run_ids] >= _MIN_RUN_LENGTH]


def _find_white_channels(recordings: Recordings, pairs: PairIndex, per_value: bool) -> np.ndarray:
    """Return which channels have no significant autocorrelation of their signs."""
    pair_rows = pairs.get_evenly_spaced_pairs(_get_sample_size(recordings, per_value))
    pixels = (group_by_channel(recordings.take_rows(rows), per_value) for rows in pair_rows)
    earlier, later = (values.mean(axis=1, dtype=float) for values in pixels)
    median = np.median(earlier, axis=0)
    products = np.sign(earlier - median) * np.sign(later - median)
    return products.sum(axis=0) < _STANDARD_ERRORS * math.sqrt(len(products))


def _find_code(indices: np.ndarray, values: np.ndarray) -> float:
    """Return the exact value that most of the extreme `values` of a tail equal, or infinity.

    A value that persists is a set point or a shutdown instead, unless it is written like a code.
    """
    distinct, counts = np.unique(values, return_counts=True)
    value, count = distinct[counts.argmax()], counts.max()
    is_persistent = 2 * len(_find_persistent(indices[values == value])) >= count
    is_state = is_persistent and not _CODE_PATTERN.fullmatch(f"{abs(value):.7g}")
    return np.inf if is_state or count < _MIN_CODE_COUNT or 2 * count <= len(values) else value
