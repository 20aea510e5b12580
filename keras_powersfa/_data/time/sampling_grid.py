"""Estimates the sampling interval from timestamps, and finds gaps.

`intervals` has one entry per row of all recordings: the row's timestamp minus that of the previous
row. It is NaN for the first row of a recording or group, and for rows without timestamps.
"""

from collections.abc import Callable

import numpy as np
from scipy import ndimage

from keras_powersfa._data.chunking import sample_indices

# An interval is regular if it differs from the sampling interval by less than this fraction.
# Months of unequal length are regular; the interval across one dropped row is not.
_INTERVAL_TOLERANCE = 0.5
# Timestamps are rejected if a smaller fraction of intervals is regular, or a larger one is zero.
_MIN_REGULAR_FRACTION = _MAX_DUPLICATE_FRACTION = 0.25
# A dropped row gives at least 2 sampling intervals. Many irregular intervals below this multiple
# indicate a continuous distribution of intervals, not a grid with gaps.
_MIN_GAP_RATIO = 1.7
_MAX_SHORT_GAP_FRACTION = 0.03
# Minimum sample sizes for the tests of regularity and of timestamp noise.
_MIN_INTERVAL_COUNT = 20
_MIN_NOISY_INTERVAL_COUNT = 64
# Timestamps on a grid coarser than this resolution count as exact, unless at least this fraction
# of the intervals is double, which rounding explains better than dropped rows.
_MAX_ROUNDING_RESOLUTION = 1.001e-3
_MIN_ROUNDED_FRACTION = 0.3
# Window of the level shift test. Noise alone puts 16 timestamp errors all above the previous 16
# about once in 1e9 rows.
_SHIFT_WINDOW = 16
# An interval within this many standard deviations of the mean counts as jitter.
_MAX_JITTER_STDS = 4
# Blocks of `_RATE_BLOCK_ROWS` rows have different sampling rates if their mean intervals differ by
# more than the fraction `_RATE_TOLERANCE` plus `_RATE_STANDARD_ERRORS` standard errors.
_RATE_BLOCK_ROWS = 1000
_RATE_TOLERANCE = 0.05
_RATE_STANDARD_ERRORS = 6
_SECONDS_PER_DAY = 86_400.0
_INTERVAL_SAMPLE_SIZE = 1 << 14


def compute_intervals(timestamps: np.ndarray) -> np.ndarray:
    """Return each timestamp minus the previous one, with NaN first; in seconds for datetimes."""
    if timestamps.dtype.kind in "Mm" and np.datetime_data(timestamps.dtype)[0] in "YM":
        timestamps = timestamps.astype(f"{timestamps.dtype.kind}8[s]")
    # Subtract as signed integers: converting nanosecond timestamps to float would round them.
    timestamps = timestamps.astype(np.int64) if timestamps.dtype.kind in "bu" else timestamps
    intervals = np.empty(len(timestamps))
    intervals[0] = np.nan
    has_time_dtype = timestamps.dtype.kind in "Mm"
    ticks = timestamps.view(np.int64) if has_time_dtype else timestamps
    np.subtract(ticks[1:], ticks[:-1], out=intervals[1:])
    if has_time_dtype:
        intervals *= np.ones((), f"m{timestamps.dtype.str[2:]}") / np.timedelta64(1, "s")
    return intervals


def compute_mean_interval(intervals: np.ndarray) -> float:
    """Return the mean absolute interval, or 1 if all are NaN. Gaps must already be NaN.

    Intervals of 2.5 times the median or more, such as weekends, are excluded.
    """
    known_indices = np.flatnonzero(~np.isnan(intervals[: 4 * _INTERVAL_SAMPLE_SIZE]))
    sizes = np.abs(intervals[known_indices if known_indices.size else ~np.isnan(intervals)])
    return float(sizes[sizes < 2.5 * np.median(sizes)].mean()) if sizes.size else 1.0


def get_float32_resolution(timestamps: np.ndarray, intervals: np.ndarray) -> float:
    """Return the float32 spacing at the largest timestamp if all are float32 values, else 0.

    The values are tested, not the dtype, since they may have been cast to float64 afterwards.

    Raises:
        ValueError: If rounding to float32 has made consecutive timestamps equal.
    """
    if timestamps.dtype.kind != "f" or (timestamps.astype(np.float32) != timestamps).any():
        return 0.0
    max_timestamp = np.abs(timestamps).max()
    resolution = float(np.spacing(np.float32(max_timestamp)))
    duplicate_count = np.count_nonzero(intervals == 0)
    sizes = np.abs(intervals)
    if duplicate_count and resolution >= sizes.min(where=sizes > 0, initial=np.inf):
        raise ValueError(
            f"The timestamps were rounded to float32, whose resolution is {resolution:g} near "
            f"{max_timestamp:g}: {duplicate_count} rows repeat the timestamp of the previous row. "
            "Read them as float64 or as integers, or pass `times=numpy.arange(len(x))`."
        )
    return resolution


def find_gaps(
    intervals: np.ndarray,
    group_starts: np.ndarray,
    describe_group: Callable[[int], str],
    resolution: float,
) -> np.ndarray:
    """Return the indices of the rows that follow a gap or a reset of the timestamps.

    Args:
        intervals: One per row; see the module docstring.
        group_starts: The first index of each group, or of each non-empty recording without groups.
        describe_group: Maps an index into `group_starts` to a name for error messages.
        resolution: The result of `get_float32_resolution`.

    Raises:
        ValueError: If the timestamps do not lie on a grid with one sampling rate.
    """
    min_interval, max_interval = np.fmin.reduce(intervals), np.fmax.reduce(intervals)
    is_constant = min_interval > 0 and max_interval <= (1 + _RATE_TOLERANCE) * min_interval
    if is_constant or np.isnan(min_interval):
        return np.zeros(0, int)
    if min_interval < 0:
        # Slowness is invariant under time reversal, so a group may be stored in descending order.
        sign_sums = np.add.reduceat(np.nan_to_num(np.sign(intervals)), group_starts)
        group_sizes = np.diff([*group_starts, len(intervals)])
        intervals = intervals * np.repeat(np.where(sign_sums < 0, -1, 1), group_sizes)
    is_known = ~np.isnan(intervals)
    known_count = int(np.count_nonzero(is_known))
    if min_interval <= 0:
        _require_few_duplicates(np.count_nonzero(intervals == 0) / known_count)
    sampling_interval = _estimate_sampling_interval(_sample_positive_intervals(intervals))
    lower_bound = (1 - _INTERVAL_TOLERANCE) * sampling_interval
    upper_bound = (1 + _INTERVAL_TOLERANCE) * sampling_interval
    if max_interval > upper_bound or min_interval < 0:
        intervals = _collapse_weekends(intervals, sampling_interval)
    is_regular = (intervals > lower_bound) & (intervals < upper_bound)
    is_gap = is_known & ~is_regular
    denoised = _classify_noisy_intervals(intervals, sampling_interval, is_gap, resolution)
    is_regular = is_regular if denoised is None else denoised
    _require_single_rate(intervals, is_known, is_regular, group_starts, describe_group)
    if denoised is None:
        _require_regular_grid(intervals[is_gap] / sampling_interval, known_count, sampling_interval)
    return np.flatnonzero(is_known & ~is_regular)


def _require_few_duplicates(duplicate_fraction: float) -> None:
    if duplicate_fraction >= _MAX_DUPLICATE_FRACTION:
        raise ValueError(
            f"{duplicate_fraction:.0%} of the rows repeat the timestamp of the previous row. If "
            "the table interleaves several series, pass their labels as `groups=`. If the "
            "timestamps are coarser than the sampling interval, pass `times=numpy.arange(len(x))`."
        )


def _sample_positive_intervals(intervals: np.ndarray) -> np.ndarray:
    """Return a sorted sample of the positive intervals."""
    positive = intervals[intervals > 0]
    return np.sort(positive[sample_indices(len(positive), _INTERVAL_SAMPLE_SIZE)])


def _estimate_sampling_interval(sorted_intervals: np.ndarray) -> float:
    """Return the median of the lowest cluster of intervals, searching from the 10th percentile.

    The overall median would be twice too large if half of the rows were dropped.
    """
    estimate = sorted_intervals[len(sorted_intervals) // 10]
    for _ in range(20):
        bounds = [(1 - _INTERVAL_TOLERANCE) * estimate, (1 + _INTERVAL_TOLERANCE) * estimate]
        start, stop = np.searchsorted(sorted_intervals, bounds)
        estimate = sorted_intervals[(start + stop - 1) // 2]
    return float(estimate)


def _collapse_weekends(intervals: np.ndarray, sampling_interval: float) -> np.ndarray:
    """Replace the intervals across weekends by `sampling_interval`.

    Applies only to daily data that omits the same one or two days of every week.
    """
    if abs(sampling_interval / _SECONDS_PER_DAY - 1) > 0.05:
        return intervals
    interval_days = np.rint(np.nan_to_num(intervals) / _SECONDS_PER_DAY).astype(np.int64)
    # `day` has an unknown offset in each group, so the working days are determined per group.
    group = np.cumsum(np.isnan(intervals)) - 1
    day = np.cumsum(interval_days)
    is_workday = np.zeros((group[-1] + 1, 7), bool)
    is_workday[group, day % 7] = True
    workdays_per_week = is_workday.sum(axis=1)[group]
    workday = day // 7 * workdays_per_week + is_workday.cumsum(axis=1)[group, day % 7]
    interval_workdays = np.diff(workday, prepend=0)
    is_weekend = (interval_workdays == 1) & (interval_days > 1) & (workdays_per_week >= 5)
    # A dropped row in a short group resembles a weekend. Require 2 weekends, and one per 14 days.
    has_weekly_pattern = 2 <= is_weekend.sum() >= interval_days.sum() / 14
    return np.where(is_weekend, sampling_interval, intervals) if has_weekly_pattern else intervals


def _classify_noisy_intervals(
    intervals: np.ndarray, sampling_interval: float, is_irregular: np.ndarray, resolution: float
) -> np.ndarray | None:
    """Return a mask of the regular intervals if timestamp noise explains `is_irregular`, else None.

    Rounding or jitter in a timestamp lengthens one interval and shortens the next, so the errors
    do not accumulate over many intervals. Those of uneven sampling and of dropped rows do.
    """
    irregular_ratios = intervals[is_irregular] / sampling_interval
    if not ((irregular_ratios > 0) & (irregular_ratios < 2 + _INTERVAL_TOLERANCE)).any():
        return None
    sample = _sample_positive_intervals(intervals)
    ratios = sample / sampling_interval
    is_on_grid = np.allclose(ratios, np.rint(ratios), atol=0.01, rtol=0)
    is_coarse = sampling_interval > max(_MAX_ROUNDING_RESOLUTION, resolution)
    double_fraction = np.mean(np.rint(ratios) == 2)
    if is_on_grid and is_coarse and double_fraction < _MIN_ROUNDED_FRACTION:
        return None
    mean = 1.01 * np.median(sample)
    for _ in range(3):
        mean = sample[sample < 2 * mean].mean()
    max_jitter = _MAX_JITTER_STDS * sample[sample < 2 * mean].std() / mean
    max_ratio = 2 if is_on_grid else 1 + np.clip(max_jitter, _INTERVAL_TOLERANCE, 1)
    is_regular = (intervals > 0) & (intervals < mean * max_ratio)
    regular_count = np.count_nonzero(is_regular)
    if regular_count < _MIN_NOISY_INTERVAL_COUNT:
        return None

    # Variance ratio test: a sum of `span` independent errors would have `span` times the variance.
    errors = np.where(is_regular, intervals / intervals[is_regular].mean() - 1, 0)
    drift, segment_ids = np.cumsum(errors), np.cumsum(~is_regular)
    span = int(np.clip(min(regular_count // 25, regular_count // segment_ids[-1] // 2), 4, 32))
    error_sums = (drift[span:] - drift[:-span])[segment_ids[span:] == segment_ids[:-span]]
    max_variance = 0.5 * span * (errors @ errors) / regular_count
    if not error_sums.size or np.mean(error_sums**2) > max_variance:
        return None
    is_regular[_SHIFT_WINDOW:-_SHIFT_WINDOW] &= ~_detect_level_shifts(drift, segment_ids)
    return is_regular


def _detect_level_shifts(drift: np.ndarray, segment_ids: np.ndarray) -> np.ndarray:
    """Return a mask of the upward steps in `drift`, without `_SHIFT_WINDOW` rows at either end.

    Noise can mask a dropped row in a single interval, but all later timestamps are shifted.
    """
    window = _SHIFT_WINDOW
    forward_origin, backward_origin = -(window // 2), (window - 1) // 2
    min_after = ndimage.minimum_filter1d(drift, window, origin=forward_origin, mode="nearest")[1:]
    max_before = ndimage.maximum_filter1d(drift, window, origin=backward_origin, mode="nearest")
    mean_after = ndimage.uniform_filter1d(drift, window, origin=forward_origin, mode="nearest")
    shift = mean_after[1:] - mean_after[np.maximum(np.arange(1, len(drift)) - window, 0)]
    is_shifted = (min_after > max_before[:-1]) & (shift > _INTERVAL_TOLERANCE)
    is_within_segment = segment_ids[2 * window - 1 : -1] == segment_ids[: -2 * window]
    return is_shifted[window - 1 : -window] & is_within_segment


def _require_single_rate(
    intervals: np.ndarray,
    is_known: np.ndarray,
    is_regular: np.ndarray,
    group_starts: np.ndarray,
    describe_group: Callable[[int], str],
) -> None:
    """Raise if groups, or blocks of `_RATE_BLOCK_ROWS` rows, differ in sampling rate."""
    block_starts = np.union1d(group_starts, np.arange(0, len(intervals), _RATE_BLOCK_ROWS))
    block_groups = np.searchsorted(group_starts, block_starts, side="right") - 1
    regular_intervals = np.where(is_regular, intervals, 0)
    counts = np.add.reduceat(is_regular, block_starts, dtype=np.int64)
    means = np.add.reduceat(regular_intervals, block_starts) / np.maximum(counts, 1)
    reference_block = int(np.argmax(counts))
    reference_interval = means[reference_block]

    def describe_block(block: int) -> str:
        row = block_starts[block] - group_starts[block_groups[block]]
        return describe_group(block_groups[block]) + (f" from row {row}" if row else "")

    def raise_rate_mismatch(block: int, interval: float) -> None:
        raise ValueError(
            f"The timestamps have two sampling rates: an interval of {reference_interval:.4g} in "
            f"{describe_block(reference_block)}, and of {interval:.4g} in {describe_block(block)}. "
            "`lag` counts rows and would span different durations, so resample all data to one "
            "rate."
        )

    has_timestamps = is_known[np.minimum(group_starts + 1, len(intervals) - 1)]
    known_counts = (np.diff(group_starts, append=len(intervals)) - 1) * has_timestamps
    regular_fractions = np.bincount(block_groups, counts) / np.maximum(known_counts, 1)
    is_uneven = (known_counts >= _MIN_INTERVAL_COUNT) & (regular_fractions < _MIN_REGULAR_FRACTION)
    if is_uneven.any():
        group = int(np.argmax(is_uneven))
        group_intervals = intervals[group_starts[group] + 1 :][: known_counts[group]]
        median = np.median(group_intervals)
        is_near_median = np.abs(group_intervals - median) < _INTERVAL_TOLERANCE * median
        if len(group_starts) > 1 and np.mean(is_near_median) > 0.9:
            raise_rate_mismatch(int(np.searchsorted(block_starts, group_starts[group])), median)
        raise ValueError(
            f"The timestamps of {describe_group(group)} are not evenly spaced: only "
            f"{regular_fractions[group]:.0%} of its intervals are near the sampling interval of "
            f"{reference_interval:g}. Sort the rows by time, and resample them to one rate."
        )
    degrees_of_freedom = counts.sum() - np.count_nonzero(counts)
    if degrees_of_freedom > 0:
        sum_of_squares = max(regular_intervals @ regular_intervals - counts @ means**2, 0)
        variance = sum_of_squares / degrees_of_freedom
        errors = np.sqrt(variance / np.maximum(counts, 1) + variance / counts[reference_block])
        excess = np.abs(means - reference_interval) - _RATE_STANDARD_ERRORS * errors
        has_other_rate = (counts > 1) & (excess > _RATE_TOLERANCE * reference_interval)
        if has_other_rate.any():
            block = int(np.argmax(has_other_rate * counts))
            raise_rate_mismatch(block, means[block])


def _require_regular_grid(
    gap_ratios: np.ndarray, interval_count: int, sampling_interval: float
) -> None:
    """Raise if too many gaps, in units of `sampling_interval`, are too short for a dropped row."""
    short_gap_count = np.count_nonzero((gap_ratios > 0) & (gap_ratios < _MIN_GAP_RATIO))
    if short_gap_count > _MAX_SHORT_GAP_FRACTION * max(interval_count, 100):
        raise ValueError(
            f"The timestamps are not evenly spaced: {len(gap_ratios)} of {interval_count} "
            f"intervals are far from the sampling interval of {sampling_interval:.3g}. Resample "
            "the rows to one rate, or pass `times=numpy.arange(len(x))` to ignore the timestamps."
        )
