"""Sorts rows by group and time, and splits them into segments.

A *segment* is a range of rows of one recording and group, without a gap in the timestamps.
A *row index* refers to the input order. A *time index* refers to the order in which each segment
is contiguous and runs forward in time.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_powersfa._data.time import sampling_grid
from keras_powersfa._data.time.index_parsing import get_row_index, is_multi_index, parse_multi_index
from keras_powersfa._data.time.timestamps import convert_timestamps, encode_labels

_UINT16_VALUE_COUNT = 1 << 16


class Segmentation(NamedTuple):
    """The segments of all recordings.

    Attributes:
        segments: The start and stop time index of each segment, with shape (segments, 2).
        row_order: The row index at each time index; None if the two are equal.
        gap_count: The number of segment boundaries caused by the timestamps.
        time_step: The mean sampling interval, in `time_unit`.
        time_unit: `"s"` for datetimes, None for numeric timestamps, `"rows"` without timestamps.
        metadata_effects: For `"times"` and `"groups"`, if given as arguments or by an index,
            whether they split or reorder the rows.
    """

    segments: np.ndarray
    row_order: np.ndarray | None
    gap_count: int = 0
    time_step: float = 1.0
    time_unit: str | None = "rows"
    metadata_effects: Mapping[str, bool] = {}

    def get_rows(self, time_indices: np.ndarray) -> np.ndarray:
        """Convert time indices to row indices."""
        return time_indices if self.row_order is None else self.row_order[time_indices]


def find_segments(
    x: Any, recording_starts: np.ndarray, is_list: bool, times: Any = None, groups: Any = None
) -> Segmentation:
    """Split the rows of `x` at the boundaries of recordings and groups, and at gaps in time.

    Args:
        x: The input data. Only its pandas index or xarray coordinates are read.
        recording_starts: The first row index of each recording, followed by the total row count.
        is_list: Whether `x`, `times` and `groups` are lists with one entry per recording.
        times: One timestamp per row. Overrides the timestamps in the index of `x`.
        groups: One label per row. Overrides the labels in the index of `x`.
    """
    row_count = int(recording_starts[-1])
    recordings = x if is_list else [x]
    are_arrays = all(issubclass(kind, np.ndarray) for kind in set(map(type, recordings)))
    if are_arrays and times is None and groups is None:
        bounds = np.stack([recording_starts[:-1], recording_starts[1:]], axis=1)
        return Segmentation(bounds[bounds[:, 0] < bounds[:, 1]], None)
    times = _split_by_recording(times, "times", len(recordings), is_list)
    groups = _split_by_recording(groups, "groups", len(recordings), is_list)

    intervals = np.full(row_count, np.nan)
    row_order: np.ndarray | None = None
    starts_by_recording, resolution = [], 0.0
    time_unit: str | None = "rows"
    has_groups = False
    for index, recording in enumerate(recordings):
        start, stop = recording_starts[index : index + 2].tolist()
        if stop == start:
            continue
        name, length = f"recording {index}", stop - start
        row_times, codes = _read_metadata(recording, length, times[index], groups[index], name)
        order, starts = (None, None) if codes is None else _sort_by_group(codes)
        has_groups |= codes is not None
        starts_by_recording.append([start] if starts is None else start + starts)
        if order is not None:
            row_order = np.arange(row_count) if row_order is None else row_order
            row_order[start:stop] = start + order
        if row_times is not None:
            timestamps = convert_timestamps(row_times, length, name)
            timestamps = timestamps if order is None else timestamps[order]
            intervals[start:stop] = _compute_group_intervals(timestamps, starts, row_times)
            time_unit = "s" if timestamps.dtype.kind in "Mm" else None
            spacing = sampling_grid.get_float32_resolution(timestamps, intervals[start:stop])
            resolution = max(resolution, spacing)
    group_starts = np.concatenate(starts_by_recording)

    def describe_group(group_index: int) -> str:
        start = group_starts[group_index]
        row = start if row_order is None else row_order[start]
        recording = np.searchsorted(recording_starts, row, side="right") - 1
        if len(group_starts) == len(starts_by_recording):
            return f"recording {recording}"
        return f"the group of row {row - recording_starts[recording]} of recording {recording}"

    gaps = sampling_grid.find_gaps(intervals, group_starts, describe_group, resolution)
    boundaries = np.sort(np.concatenate([group_starts, gaps, [row_count]]))
    segments = np.stack([boundaries[:-1], boundaries[1:]], axis=1)
    intervals[gaps] = np.nan
    metadata_effects = {}
    if has_groups:
        metadata_effects["groups"] = len(group_starts) > len(starts_by_recording)
    if time_unit != "rows":
        metadata_effects["times"] = bool(len(gaps) or (intervals < 0).any())
    row_order = _reverse_descending_segments(segments, intervals, row_order)
    time_step = sampling_grid.compute_mean_interval(intervals)
    return Segmentation(segments, row_order, len(gaps), time_step, time_unit, metadata_effects)


def _reverse_descending_segments(
    segments: np.ndarray, intervals: np.ndarray, row_order: np.ndarray | None
) -> np.ndarray | None:
    """Return `row_order` with each segment reversed whose timestamps descend."""
    is_descending = intervals[segments[:, 1] - 1] < 0
    if not is_descending.any():
        return row_order
    lengths, indices = np.diff(segments)[:, 0], np.arange(len(intervals))
    reversed_indices = np.repeat(segments.sum(axis=1) - 1, lengths) - indices
    indices = np.where(np.repeat(is_descending, lengths), reversed_indices, indices)
    return indices if row_order is None else row_order[indices]


def _split_by_recording(values: Any, name: str, recording_count: int, is_list: bool) -> list[Any]:
    """Return the argument `name` as a list with one entry per recording."""
    if values is None or not is_list:
        return [values] * recording_count
    if len(values) != recording_count:
        raise ValueError(
            f"`{name}` must be a list with an array for each of the {recording_count} recordings. "
            f"Received {len(values)} entries."
        )
    return list(values)


def _read_metadata(
    recording: Any, row_count: int, times: Any, groups: Any, source_name: str
) -> tuple[Any, np.ndarray | None]:
    """Return the times and the group codes of one recording, from the arguments or its index."""
    index, group_codes = get_row_index(recording, source_name), None
    if is_multi_index(times):
        times, group_codes = parse_multi_index(times)
    elif not is_multi_index(index):
        times = index if times is None else times
    elif times is None or groups is None:
        times, group_codes = parse_multi_index(index, times)
    if groups is not None:
        group_codes = encode_labels(groups, "groups")
    if group_codes is not None and len(group_codes) != row_count:
        raise ValueError(
            f"`groups` needs one label per row: {source_name} has {row_count} rows, and "
            f"{len(group_codes)} labels."
        )
    return times, group_codes


def _compute_group_intervals(
    timestamps: np.ndarray, group_starts: np.ndarray | None, times: Any
) -> np.ndarray:
    """Return the intervals of `timestamps`, converted from `times`, with NaN at `group_starts`."""
    intervals = sampling_grid.compute_intervals(timestamps)
    has_frequency = timestamps.dtype.kind == "M" and getattr(times, "freq", None) is not None
    if group_starts is not None:
        intervals[group_starts] = np.nan
    elif has_frequency and (intervals[1:] != intervals[-1]).any():
        # A pandas `freq` guarantees that no row is missing, even across a night or a holiday.
        intervals[1:] = np.copysign(sampling_grid.compute_mean_interval(intervals), intervals[-1])
    return intervals


def _sort_by_group(codes: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
    """Return the stable permutation that makes each group contiguous, and the group starts.

    Groups are ordered by first appearance. The permutation is None if it is the identity.
    """
    run_starts = _find_run_starts(codes)
    min_code = codes.min()
    fits_uint16 = int(codes.max()) - int(min_code) < _UINT16_VALUE_COUNT
    # With more runs than possible codes, some group has several runs: skip `np.unique`.
    may_be_contiguous = len(run_starts) <= _UINT16_VALUE_COUNT or not fits_uint16
    if may_be_contiguous and len(np.unique(codes[run_starts])) == len(run_starts):
        return None, run_starts
    # NumPy sorts 16-bit integers in linear time.
    sort_keys = (codes - min_code).astype(np.uint16) if fits_uint16 else codes
    code_order = np.argsort(sort_keys, kind="stable")
    sorted_starts = _find_run_starts(codes[code_order])
    appearance_order = np.argsort(code_order[sorted_starts])
    group_sizes = np.diff(sorted_starts, append=len(codes))[appearance_order]
    group_starts = np.cumsum(group_sizes) - group_sizes
    offsets = np.repeat(sorted_starts[appearance_order] - group_starts, group_sizes)
    return code_order[np.arange(len(codes)) + offsets], group_starts


def _find_run_starts(codes: np.ndarray) -> np.ndarray:
    """Return the first index of each run of equal values."""
    return np.flatnonzero(np.concatenate([[True], codes[1:] != codes[:-1]]))
