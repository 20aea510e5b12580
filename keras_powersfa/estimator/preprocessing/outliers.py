"""Divides extreme values into missing-value codes, signal that recurs, and isolated spikes.

Codes and spikes would dominate every covariance, so `fit` excludes their pairs. Only codes are
ever replaced.
"""

import math
import re
from typing import NamedTuple

import numpy as np

from keras_powersfa._data.chunking import sample_indices
from keras_powersfa._data.series.dataset import Series, get_unwindowed_series
from keras_powersfa._data.series.pair_index import PairIndex
from keras_powersfa._data.series.recordings import Recordings
from keras_powersfa.estimator.preprocessing.bounds import Bounds, apply_bounds, is_standard_code
from keras_powersfa.estimator.preprocessing.scaling import get_statistics_shape, group_by_channel
from keras_powersfa.estimator.preprocessing.tails import (
    EXTREME_WIDTHS,
    MIN_VALUE_COUNT,
    Extremes,
    Fences,
    compute_fences,
    find_persistent,
    scan_tails,
)

# A network extrapolates arbitrarily, so its input is clipped this many widths beyond the range of
# the training data.
_CLIP_WIDTHS = 0.5
# Extreme values are signal if there are this many, and they persist or are frequent.
MIN_STATE_ROWS = 10
_MIN_RUN_LENGTH = 3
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
    fences = compute_fences(sample)
    chunks = (apply_bounds(rows, open_bounds) for rows in recordings.iter_chunks(pairs))
    maxima, extremes, code_indices = scan_tails(
        (group_by_channel(rows, per_value) for rows in chunks), fences.threshold
    )

    # Other codes show only in a time series of columns: equal pixels or nodes are common.
    codes = np.full(len(maxima), np.inf)
    if pairs is not None and sample.shape[1] == recordings.row_size:
        for tail in filter(lambda tail: not fences.is_sparse[tail], extremes):
            indices, values = extremes[tail]
            codes[tail] = _find_code(extremes[tail])
            is_code = values == codes[tail]
            code_indices = np.union1d(code_indices, indices[is_code])
            extremes[tail] = Extremes(indices[~is_code], values[~is_code])

    extreme_rows = np.unique(np.concatenate([_NO_ROWS, *(e.indices for e in extremes.values())]))
    pair_fraction = 2 * window / row_count  # The fraction of the pairs that read one given row.
    min_counts = np.zeros(len(maxima))
    if pairs is not None and 0 < pair_fraction * len(extreme_rows) < _MIN_COUNT_PER_PAIR:
        is_white = np.tile(_find_white_channels(recordings, pairs, per_value), 2)
        min_counts = np.where(is_white, _MIN_COUNT_PER_PAIR_IN_NOISE / pair_fraction, np.inf)
    limits, spike_indices = np.full(len(maxima), np.inf), _NO_ROWS
    for tail, (indices, values) in extremes.items():
        limit = _find_signal_limit(extremes, fences, tail, len(values) >= min_counts[tail])
        maxima[tail] = values.max(where=values <= limit, initial=maxima[tail])
        if (values > limit).any():
            limits[tail], spike_indices = limit, np.union1d(spike_indices, indices[values > limit])

    widths = np.tile(np.add(*np.split(maxima, 2)), 2)
    widths[widths <= 0] = np.inf  # A constant column has no scale.
    shape = 2, *get_statistics_shape(recordings.row_shape, per_value)
    high, low = np.minimum(limits, maxima + _CLIP_WIDTHS * widths).reshape(shape)
    missing_high, missing_low = np.maximum(fences.threshold, maxima).reshape(shape)
    fill = fences.median.reshape(shape)[0]
    upper_code, lower_code = codes.reshape(shape)
    bounds = Bounds(
        -low, high, -missing_low, missing_high, fill, np.stack([upper_code, -lower_code])
    )
    return Outliers(_ignore_columns(bounds, recordings), code_indices, spike_indices)


def make_open_bounds(
    recordings: Recordings, pairs: PairIndex | None, per_value: bool
) -> Bounds | None:
    """Return bounds that change only the ignored columns, or None if there are none."""
    if recordings.ignored_columns is None:
        return None
    shape = get_statistics_shape(recordings.row_shape, per_value)
    fill = np.median(_sample_values(recordings, pairs, per_value), axis=0).reshape(shape)
    high = np.full(shape, np.inf)
    bounds = Bounds(-high, high, -high, high, fill, np.stack([high, -high]))
    return _ignore_columns(bounds, recordings)


def _ignore_columns(bounds: Bounds, recordings: Recordings) -> Bounds:
    if (is_ignored := recordings.ignored_columns) is None:
        return bounds
    assert bounds.codes is not None
    low, high = (np.where(is_ignored, bounds.fill, limit) for limit in (bounds.low, bounds.high))
    upper_code, lower_code = bounds.codes
    parts = bounds.missing_low, bounds.missing_high, bounds.fill, upper_code, lower_code
    missing_low, missing_high, fill, *codes = (np.broadcast_to(p, low.shape) for p in parts)
    return Bounds(low, high, missing_low, missing_high, fill, np.stack(codes))


def _get_sample_size(recordings: Recordings, per_value: bool) -> int:
    return max(_SAMPLE_VALUES // recordings.row_size, 4 * MIN_VALUE_COUNT if per_value else 16)


def _find_white_channels(recordings: Recordings, pairs: PairIndex, per_value: bool) -> np.ndarray:
    """Return which channels have no significant autocorrelation of their signs."""
    earlier, later = (
        group_by_channel(recordings.take(rows), per_value).mean(axis=1, dtype=float)
        for rows in pairs.get_evenly_spaced_pairs(_get_sample_size(recordings, per_value))
    )
    median = np.median(earlier, axis=0)
    products = np.sign(earlier - median) * np.sign(later - median)
    return products.sum(axis=0) < _STANDARD_ERRORS * math.sqrt(len(products))


def _sample_values(recordings: Recordings, pairs: PairIndex | None, per_value: bool) -> np.ndarray:
    """Return (values, channels), with standard codes and ignored pixels replaced by the median."""
    size = _get_sample_size(recordings, per_value)
    indices = (
        sample_indices(recordings.row_count, size) if pairs is None else pairs.sample_rows(size)
    )
    rows = recordings.take(indices)
    is_missing = is_standard_code(rows)
    if recordings.ignored_columns is not None:
        is_missing |= recordings.ignored_columns
    channel_count = math.prod(get_statistics_shape(recordings.row_shape, per_value))
    sample, is_missing = rows.reshape(-1, channel_count), is_missing.reshape(-1, channel_count)
    if not is_missing.any():
        return sample
    medians = np.ma.median(np.ma.array(sample, mask=is_missing), axis=0).filled(0)
    return np.where(is_missing, medians, sample)


def _find_signal_limit(
    extremes: dict[int, Extremes], fences: Fences, tail: int, is_frequent: bool
) -> float:
    """Return the value above which `tail` holds only spikes."""
    if not fences.has_scale[tail]:
        return np.inf
    (indices, values), tail_count = extremes[tail], len(fences.threshold)
    # A burst of vibration alternates between the two tails.
    opposite = extremes.get((tail + tail_count // 2) % tail_count, extremes[tail])
    persistent = find_persistent(np.union1d(indices, opposite.indices), _MIN_RUN_LENGTH)
    signal = values[is_frequent | np.isin(indices, persistent)]
    if len(signal) < MIN_STATE_ROWS:
        return float(fences.threshold[tail])
    level = max(np.sort(signal)[-MIN_STATE_ROWS], np.median(signal))
    return float(level + EXTREME_WIDTHS * (level - fences.median[tail]))


def _find_code(extremes: Extremes) -> float:
    """Return the exact value that most of a tail consists of, or infinity.

    A value that persists is a set point or a shutdown instead, unless it is written like a code.
    """
    values, counts = np.unique(extremes.values, return_counts=True)
    value, count = float(values[counts.argmax()]), counts.max()
    persistent = find_persistent(extremes.indices[extremes.values == value], _MIN_RUN_LENGTH)
    is_state = 2 * len(persistent) >= count and not _CODE_PATTERN.fullmatch(f"{abs(value):.7g}")
    is_code = count >= _MIN_CODE_COUNT and 2 * count > len(extremes.values) and not is_state
    return value if is_code else np.inf
