"""Separates outliers, which would dominate every covariance, from extreme values of the signal."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from keras_powersfa._data.chunking import sample_indices
from keras_powersfa._data.series.dataset import Series, get_unwindowed_series
from keras_powersfa._data.series.pair_index import PairIndex
from keras_powersfa._data.series.recordings import Recordings
from keras_powersfa.estimator.preprocessing.bounds import Bounds
from keras_powersfa.estimator.preprocessing.scaling import get_statistics_shape, group_by_channel
from keras_powersfa.estimator.preprocessing.tails import (
    EXTREME_WIDTHS,
    MIN_VALUE_COUNT,
    Extremes,
    Fences,
    compute_fences,
    scan_tails,
)

# New data is clipped this many widths beyond the range of the training data. Linear features
# can follow a drift, but a network extrapolates arbitrarily.
_NETWORK_CLIP_WIDTHS, _LINEAR_CLIP_WIDTHS = 0.5, 3
# This many consecutive extreme rows are a state of the system.
MIN_STATE_ROWS = 10
# The significance level at which extreme values count as clustered in time, per timescale.
_SIGNIFICANCE = 1e-4
# Files mark missing values by nines, such as -999 or 9999.9, or by at least this magnitude.
_MIN_HUGE_CODE = 1e20
_SAMPLE_VALUES = 1 << 21


class Outliers(NamedTuple):
    """The indices of the rows with a missing value, and two bounds that agree on the data."""

    rows: np.ndarray
    network_bounds: Bounds | None = None
    linear_bounds: Bounds | None = None


NO_OUTLIERS = Outliers(np.zeros(0, int))


def exclude_outliers(
    series: Series, *, per_value: bool, fitted_bounds: Bounds | None = None
) -> tuple[Series, Outliers]:
    """Drop the pairs that read a missing value, unless they are the majority.

    Values that are missing by `fitted_bounds` count too.
    """
    unwindowed, window = get_unwindowed_series(series), series.recordings.window
    outliers = find_outliers(unwindowed.recordings, unwindowed.pairs, per_value, window)
    rows = outliers.rows
    if fitted_bounds is not None:
        masks = map(fitted_bounds.find_missing, unwindowed.recordings.iter_chunks(unwindowed.pairs))
        is_missing = np.concatenate([mask.reshape(len(mask), -1).any(axis=1) for mask in masks])
        rows = np.union1d(rows, np.flatnonzero(is_missing))
    if rows.size:
        pairs = series.pairs.exclude_time_indices(unwindowed.pairs.get_time_indices(rows), window)
        if 2 * pairs.pair_count > series.pairs.pair_count:
            series = series._replace(pairs=pairs)
    return series, outliers._replace(rows=np.sort(unwindowed.pairs.get_rows(rows)))


def find_outliers(
    recordings: Recordings, pairs: PairIndex | None, per_value: bool, window: int = 1
) -> Outliers:
    """Scan the paired rows, or with `pairs=None` all rows, which then have no order in time."""
    row_count = recordings.row_count if pairs is None else pairs.row_count
    if row_count < MIN_VALUE_COUNT or recordings.dtype.kind == "b":
        return NO_OUTLIERS
    sample_size = max(
        _SAMPLE_VALUES // recordings.row_size, 4 * MIN_VALUE_COUNT if per_value else 16
    )
    rows = sample_indices(row_count, sample_size)
    sample = group_by_channel(
        recordings.take(rows if pairs is None else pairs.get_rows(rows)), per_value
    )
    fences = compute_fences(sample.reshape(-1, sample.shape[-1]))
    maxima, extremes = scan_tails(recordings, pairs, per_value, fences.extreme)

    signals = {tail: _drop_codes(found) for tail, found in extremes.items()}
    signal_tails = set(signals) if pairs is None else _find_clustered_tails(signals, row_count)
    is_white = np.zeros(len(maxima), bool)
    if pairs is not None and extremes:
        is_white = _find_white_tails(recordings, pairs, per_value, sample_size)
    limits, clips = np.full((2, len(maxima)), np.inf)
    missing_rows = [NO_OUTLIERS.rows]
    for tail, found in extremes.items():
        limit = _find_limit(signals[tail], fences, tail, is_signal=tail in signal_tails)
        is_outlier = found.values > limit
        maxima[tail] = found.values[~is_outlier].max(initial=maxima[tail])
        # Clipping keeps an unusual node of a graph unusual. In a window or in white noise it also
        # keeps frequent spikes, whose rate can be a signal too weak for the test.
        events = signals[tail].values[signals[tail].values > limit]
        spike_count = len(events) if window > 1 else is_white[tail] * len(np.unique(events))
        if pairs is None or spike_count >= MIN_STATE_ROWS:
            clip, limit = limit, max(limit, fences.gross[tail])
            is_clipped, is_outlier = is_outlier & (found.values <= limit), found.values > limit
            if is_clipped.any():
                clips[tail] = maxima[tail] = clip
        if is_outlier.any():
            limits[tail] = limit
            missing_rows.append(found.indices[is_outlier])

    widths = np.tile(np.add(*np.split(maxima, 2)), 2)
    widths[widths <= 0] = np.inf  # A constant column has no scale.
    shape = 2, *get_statistics_shape(recordings.row_shape, per_value)

    def make_bounds(width_count: float) -> Bounds:
        clip = np.min([clips, limits, maxima + width_count * widths], axis=0)
        limit = np.minimum(limits, np.maximum(fences.gross, clip))
        (high, low), (above, below) = clip.reshape(shape), limit.reshape(shape)
        return Bounds(-low, high, -below, above, fences.median.reshape(shape)[0])

    return Outliers(
        rows=np.unique(np.concatenate(missing_rows)),
        network_bounds=make_bounds(_NETWORK_CLIP_WIDTHS),
        linear_bounds=make_bounds(_LINEAR_CLIP_WIDTHS),
    )


def _drop_codes(extremes: Extremes) -> Extremes:
    """Drop the conventional codes for missing values, which are no state even if they persist."""
    magnitudes = np.abs(extremes.values)
    powers = 10 ** np.ceil(np.log10(np.maximum(magnitudes, 999)))
    is_nines = np.isclose(magnitudes[:, None], powers[:, None] - [1, 0.1], rtol=1e-7).any(axis=1)
    return extremes.filter_by_mask(~is_nines & (magnitudes < _MIN_HUGE_CODE * (1 - 1e-7)))


def _find_white_tails(
    recordings: Recordings, pairs: PairIndex, per_value: bool, pair_count: int
) -> np.ndarray:
    """Return the tails of the channels that have no significant autocorrelation of their signs."""
    earlier, later = (
        group_by_channel(recordings.take(rows), per_value).mean(axis=1, dtype=float)
        for rows in pairs.get_evenly_spaced_pairs(pair_count)
    )
    median = np.median(earlier, axis=0)
    products = np.sign(earlier - median) * np.sign(later - median)
    return np.tile(stats.norm.sf(products.sum(axis=0) / len(products) ** 0.5) > _SIGNIFICANCE, 2)


def _find_clustered_tails(extremes: dict[int, Extremes], row_count: int) -> set[int]:
    """Return the tails whose events have a varying rate, by themselves or all together.

    The test counts the pairs of events within each distance, on a circle to avoid edge effects.
    """
    distances = row_count // 2 ** np.arange(3, row_count.bit_length())
    counts = {}
    for tail, found in extremes.items():
        onsets = found.indices[found.find_onsets()]
        if len(onsets) >= MIN_STATE_ROWS:
            stops = np.searchsorted(np.r_[onsets, onsets + row_count], onsets + distances[:, None])
            observed = (stops - np.arange(len(onsets)) - 1).sum(axis=1)
            counts[tail] = observed, len(onsets) * (len(onsets) - 1) * distances / row_count

    def is_clustered(observed: np.ndarray, expected: np.ndarray) -> bool:
        return bool(stats.poisson.sf(observed - 1, expected).min() < _SIGNIFICANCE)

    clustered = {tail for tail, pair_counts in counts.items() if is_clustered(*pair_counts)}
    others = [pair_counts for tail, pair_counts in counts.items() if tail not in clustered]
    return set(counts) if others and is_clustered(*np.sum(others, axis=0)) else clustered


def _find_limit(extremes: Extremes, fences: Fences, tail: int, *, is_signal: bool) -> float:
    """Return the value above which a tail holds only outliers. States lie below it."""
    if not fences.has_scale[tail]:
        return float(extremes.values.max(initial=fences.extreme[tail]))
    is_in_state = extremes.compute_run_lengths() >= MIN_STATE_ROWS
    supported = np.sort(extremes.values if is_signal else extremes.values[is_in_state])
    if len(supported) < MIN_STATE_ROWS:
        return float(fences.extreme[tail])
    reference = supported[-MIN_STATE_ROWS]
    limit = reference + EXTREME_WIDTHS * (reference - fences.median[tail])
    return float(extremes.values[is_in_state].max(initial=limit))
