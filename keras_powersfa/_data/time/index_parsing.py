"""Extracts timestamps and group codes from a pandas index or from xarray coordinates."""

from typing import Any

import numpy as np

from keras_powersfa._data.time.time_level import find_time_level
from keras_powersfa._data.time.timestamps import contains_timestamps, convert_to_vector


def is_multi_index(values: Any) -> bool:
    return getattr(values, "nlevels", 1) > 1


def get_row_index(recording: Any, source_name: str) -> Any:
    """Return the `MultiIndex` or the timestamps that label the rows of `recording`, or None.

    `source_name` names `recording` in error messages.
    """
    if isinstance(recording, np.ndarray):
        return None
    if hasattr(recording, "coords") and hasattr(recording, "dims"):
        return _get_xarray_row_index(recording, source_name)
    index = getattr(recording, "index", None)
    is_used = hasattr(index, "nlevels") and (is_multi_index(index) or contains_timestamps(index))
    return index if is_used else None


def _get_xarray_row_index(array: Any, source_name: str) -> Any:
    row_dimension = array.dims[0]
    if "time" in array.dims[1:]:
        raise ValueError(
            f"Time must be the first axis, but {source_name} has the dimensions {array.dims}. Pass "
            f'`x.transpose("time", ...)`, or `list(x)` if each {row_dimension!r} is a recording.'
        )
    if is_multi_index(index := array.indexes.get(row_dimension)):
        return index
    for name in (row_dimension, *array.coords):
        is_row_coordinate = name in array.coords and array[name].dims == (row_dimension,)
        if is_row_coordinate and (name == "time" or contains_timestamps(array[name])):
            return array[name]
    return None


def parse_multi_index(index: Any, times: Any = None) -> tuple[Any, np.ndarray | None]:
    """Return the timestamps, and one group code per row for the levels beside the time level.

    `times` overrides the timestamps. If it equals a level, that one is the time level.
    """
    time_level = None if times is None else _find_equal_level(index, times)
    # `times=arange(len(x))` can equal a row counter, without making the time level a group label.
    if time_level is None or _is_row_counter(index, time_level):
        time_level = find_time_level(index, default=time_level)
    codes = None
    for level in range(index.nlevels):
        if level == time_level or _is_row_counter(index, level):
            continue
        level_codes = index.codes[level].astype(np.int64)
        if (level_codes < 0).any():
            raise ValueError(f"The index has a missing label at row {np.argmax(level_codes < 0)}.")
        codes = level_codes if codes is None else codes * len(index.levels[level]) + level_codes
    if times is None and time_level is not None:
        times = index.get_level_values(time_level)
    return times, codes


def _find_equal_level(index: Any, values: Any) -> int | None:
    vector = convert_to_vector(values)
    for level in range(index.nlevels)[::-1]:
        labels = convert_to_vector(index.levels[level])
        is_comparable = (labels.dtype.kind in "iuf") == (vector.dtype.kind in "iuf")
        if is_comparable and np.array_equal(labels[index.codes[level]], vector):
            return level
    return None


def _is_row_counter(index: Any, level: int) -> bool:
    """Whether `level` differs in every row. After slicing, `index.levels` has unused labels too."""
    return len(index.levels[level]) >= len(index) == len(np.unique(index.codes[level]))
