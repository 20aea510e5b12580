"""`Series`, the validated rows of a time series with their pairs, and `read_series`."""

from typing import Any, NamedTuple

import numpy as np

from keras_powersfa._data.caller_warnings import warn
from keras_powersfa._data.series.pair_index import PairIndex, has_too_few_pairs
from keras_powersfa._data.series.recordings import IgnoredColumns, Recordings
from keras_powersfa._data.series.windows import Windows
from keras_powersfa._data.time.segmentation import Segmentation, find_segments
from keras_powersfa._data.validation import validate_integer

# Time is probably the second axis if the autocorrelation is below the first threshold along axis
# 0, and above the second along axis 1.
_MAX_UNORDERED_CORRELATION = 0.1
_MIN_ORDERED_CORRELATION = 0.5
_AXIS_CHECK_PAIR_COUNT = 64


class Series(NamedTuple):
    """A validated time series.

    Attributes:
        recordings: The rows; a `Windows` instance if `window` exceeds 1.
        pairs: The pairs of rows that are `lag` apart within a segment.
        segmentation: The segments of the input, and its time step; empty in a derived series.
    """

    recordings: Recordings
    pairs: PairIndex
    segmentation: Segmentation = Segmentation(np.zeros((0, 2), int), None)


def make_series(
    recordings: Recordings, segmentation: Segmentation, lag: int, window: int
) -> Series:
    """Return the windows within the segments, and the pairs of those that are complete."""
    segments = segmentation.segments + np.array([window - 1, 0])
    windows = recordings if window == 1 else Windows(recordings, window, segmentation)
    return Series(windows, PairIndex(segments, lag, segmentation.row_order), segmentation)


def read_series(
    x: Any,
    lag: int | None,
    times: Any = None,
    groups: Any = None,
    sample_weight: Any = None,
    window: int = 1,
    ignore: IgnoredColumns = None,
    columns: list[Any] | None = None,
) -> Series:
    """Validate a time series and find its pairs. Every interface that needs pairs calls this.

    The arguments are those of `SeriesBatches` and `Recordings`. `lag=None` means `lag=window`.
    """
    window = validate_integer("window", window)
    lag = window if lag is None else validate_integer("lag", lag)
    recordings = Recordings(x, ignore, columns)
    segmentation = find_segments(x, recordings.starts, recordings.is_list, times, groups)
    series = make_series(recordings, segmentation, lag, window)
    segments, pairs = segmentation.segments, series.pairs
    gap_advice = (
        f" `times` (or the time index) splits the data into {len(segments)} segments: resample it "
        "to one rate, or pass `times=numpy.arange(len(x))` to ignore the timestamps."
    )
    segment_lengths = np.diff(segments)[:, 0]
    max_segment_length = segment_lengths.max()
    if has_too_few_pairs(pairs.pair_count, max_segment_length):
        raise ValueError(
            f"The series is too short for lag={lag}: it has too few pairs ({pairs.pair_count}), as "
            f"each needs {lag + window} consecutive rows and the longest segment has "
            f"{max_segment_length} sample(s). Lower `lag`, and check that time is the first "
            f"axis.{gap_advice if segmentation.gap_count else ''}"
        )
    # The input rows that are in a window of some pair.
    lengths = segment_lengths[segment_lengths >= lag + window]
    used_row_count = np.minimum(lengths, 2 * (lengths - lag)).sum()
    if 2 * used_row_count < recordings.row_count:
        warn(
            f"Only {used_row_count} of {recordings.row_count} rows belong to a pair at lag={lag}; "
            f"the other rows are excluded. A pair needs {lag + window} consecutive rows, and "
            f"{len(segments) - len(lengths)} of {len(segments)} segment(s) have fewer. "
            f"Lower `lag`{' or `window`' if window > 1 else ''}."
            f"{gap_advice if segmentation.gap_count else ''}"
        )
    if len(recordings.row_shape) == 2 and not recordings.is_list:
        _warn_if_time_is_second_axis(recordings, pairs)
    if sample_weight is not None:
        row_weights = recordings.align_values(sample_weight, "`sample_weight`")
        pairs = _apply_sample_weight(pairs, row_weights, max_segment_length)
    if lag < window:
        warn(
            f"With lag={lag} and window={window}, the two windows of a pair share rows, so even "
            "noise has slow features. Omit `lag`, or make it at least `window`."
        )
    return series._replace(pairs=pairs)


def get_unwindowed_series(series: Series) -> Series:
    """Return the rows underlying the windows, paired at lag 1; `series` if it has no windows."""
    if not isinstance(windows := series.recordings, Windows):
        return series
    segments, row_order, *_ = windows.segmentation
    is_long = segments[:, 1] - segments[:, 0] > windows.window
    return Series(windows.unwindowed, PairIndex(segments[is_long], 1, row_order))


def _apply_sample_weight(
    pairs: PairIndex, sample_weight: Recordings, max_segment_length: int
) -> PairIndex:
    if sample_weight.row_size != 1:
        raise ValueError(
            "`sample_weight` needs one number per row. "
            f"Received rows of shape {sample_weight.row_shape}."
        )
    weights = sample_weight.read_range(0, sample_weight.row_count).ravel().astype(float)
    if weights.min() < 0:
        raise ValueError(
            f"`sample_weight` is negative at row {np.argmax(weights < 0)}. If the values are "
            "logarithms, pass `numpy.exp(w - w.max())`."
        )
    pairs = pairs.apply_weights(weights)
    kept = pairs.get_pair_weights(np.arange(pairs.row_count))
    effective_pair_count = 0 if kept is None else kept.sum() ** 2 / (kept @ kept)
    if has_too_few_pairs(effective_pair_count, max_segment_length):
        raise ValueError(
            "`sample_weight` leaves too few pairs: nearly all weights are zero or negligible "
            "relative to the largest, so the effective sample size is only "
            f"{effective_pair_count:.1f} pairs."
        )
    return pairs


def _warn_if_time_is_second_axis(recordings: Recordings, pairs: PairIndex) -> None:
    """Distinguish (trials, time, channels) from a grayscale video by autocorrelation per axis."""
    pair_rows = pairs.get_evenly_spaced_pairs(_AXIS_CHECK_PAIR_COUNT)
    if len(pair_rows[0]) < 2 or recordings.row_shape[0] < 2:
        return
    earlier, later = (recordings.take_rows(rows).astype(np.float32) for rows in pair_rows)
    mean = (earlier + later).mean(axis=0) / 2
    centered = later - mean
    variance = np.mean(centered**2 + (earlier - mean) ** 2, axis=(0, 1)) / 2
    if not variance.any():
        return
    first_correlations, second_correlations = (
        1 - np.mean(differences**2, axis=(0, 1))[variance > 0] / variance[variance > 0] / 2
        for differences in (later - earlier, np.diff(centered, axis=1))
    )
    is_unordered = first_correlations.mean() < _MAX_UNORDERED_CORRELATION
    if is_unordered and second_correlations.max() > _MIN_ORDERED_CORRELATION:
        warn(
            f"The data of shape {(recordings.row_count, *recordings.row_shape)} changes slowly "
            "along its second axis, but time must be the first. If it is (trials, time, channels) "
            "or (transitions, 2, channels), pass `list(x)` of the array, which makes each one a "
            "recording."
        )
