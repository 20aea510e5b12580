"""Extracts timestamps and group codes from a pandas index or from xarray coordinates."""

import re
from collections.abc import Collection
from datetime import time, timedelta
from typing import Any

import numpy as np

from keras_powersfa._data.io.dtypes import contains_timestamps
from keras_powersfa._data.time.timestamps import convert_to_vector

_TIME_WORDS = {
    *("t", "time", "timestamp", "timestep", "timepoint", "datetime"),
    *("step", "frame", "tick"),
}
# Finest first. Such a level can also label recordings, so it ranks below `_TIME_WORDS`.
_UNIT_WORDS = ("ms", "second", "minute", "hour", "day", "date", "week", "month", "quarter", "year")
_TEMPORAL_WORDS = {*_TIME_WORDS, *_UNIT_WORDS}
_COUNTER_WORDS = {"sample", "row", "index", "offset"}
_LABEL_WORDS = {
    *("id", "subject", "participant", "patient", "user", "device", "sensor", "unit", "group"),
    *("recording", "session", "trial", "run", "episode", "trajectory"),
}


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
        time_level = _find_time_level(index, default=time_level)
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


def _find_time_level(index: Any, default: int | None) -> int | None:
    """Return the level with datetimes, else with a name like "time", else with a step counter.

    Raises:
        ValueError: If several levels are equally plausible, and `default` is None.
    """
    levels = range(index.nlevels)
    numeric_levels = [n for n in levels if index.levels[n].dtype.kind in "iuf"]
    named_levels = [n for n in numeric_levels if _contains_word(index.names[n], _TIME_WORDS)]
    if candidates := [n for n in levels if contains_timestamps(index.levels[n])] or named_levels:
        *outer_levels, level = candidates
        is_certain = all(_is_refinement(index, level, outer) for outer in outer_levels)
    elif numeric_levels and index.is_unique:
        candidates = numeric_levels
        level, is_certain = _find_counter_level(index.names, numeric_levels)
    else:  # In an index with duplicate entries, numeric levels are labels, not step counters.
        return None
    has_timestamps = contains_timestamps(index.levels[level])
    find_other_candidates = _find_step_levels if has_timestamps else _find_clearer_levels
    if other_candidates := find_other_candidates(index, level):
        candidates, is_certain = sorted({level, *other_candidates}), False
    if not is_certain and default is None:
        names = [n if index.names[n] is None else index.names[n] for n in candidates]
        raise ValueError(
            f"The index is ambiguous: it is unclear which level of {names} is the time. Pass "
            "`times=x.index.get_level_values(name)`, and the other levels serve as groups; or pass "
            "both `times=` and `groups=`."
        )
    return level if is_certain else default


def _find_step_levels(index: Any, level: int) -> list[int]:
    """Return the levels that may count steps within each of the timestamps of `level`."""

    def may_count_steps(other: int) -> bool:
        name = index.names[other]
        if index.levels[other].dtype.kind not in "iuf":
            return _is_named_only_by(name, _TEMPORAL_WORDS)
        is_counter = other > level and (name is None or _is_named_only_by(name, _COUNTER_WORDS))
        is_plausible = is_counter or _contains_word(name, _TEMPORAL_WORDS)
        return is_plausible and not _is_row_counter(index, other)

    others = [n for n in range(index.nlevels) if n != level]
    return [n for n in others if may_count_steps(n) and not _is_refinement(index, level, n)]


def _find_clearer_levels(index: Any, level: int) -> list[int]:
    """Return the levels whose names suggest the time more clearly than that of numeric `level`."""
    name = index.names[level]
    is_innermost = level == index.nlevels - 1
    is_plausible = name is None or _contains_word(name, _TEMPORAL_WORDS)
    if _is_named_only_by(name, _TEMPORAL_WORDS) or (is_innermost and is_plausible):
        return []
    return [n for n in range(index.nlevels) if _is_named_only_by(index.names[n], _TEMPORAL_WORDS)]


def _find_counter_level(names: list[Any], numeric_levels: list[int]) -> tuple[int, bool]:
    """Return the numeric level that counts steps, and whether the names leave no doubt."""
    levels = [n for n in numeric_levels if not _contains_word(names[n], _LABEL_WORDS)]
    if levels and _contains_word(names[levels[-1]], _UNIT_WORDS):
        by_unit = (n for unit in _UNIT_WORDS for n in levels if _contains_word(names[n], [unit]))
        return next(by_unit), True
    innermost = numeric_levels[-1]
    # `concat` and `groupby` leave the original row index as an unnamed innermost level.
    return innermost, levels == [innermost] or names[innermost] is None


def _match_words(name: Any, words: Collection[str]) -> list[bool]:
    """For each word of `name`, in snake or camel case, whether it or its singular is in `words`."""
    name_words = map(str.lower, re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", str(name)))
    return [word in words or word.removesuffix("s") in words for word in name_words]


def _contains_word(name: Any, words: Collection[str]) -> bool:
    return any(_match_words(name, words))


def _is_named_only_by(name: Any, words: Collection[str]) -> bool:
    return set(_match_words(name, words)) == {True}


def _is_refinement(index: Any, level: int, outer_level: int) -> bool:
    """Whether `level` is an offset from `outer_level`, or each of its values has only one there."""
    if outer_level < level and isinstance(index.levels[level][0], time | timedelta):
        return True
    codes, outer_codes = index.codes[level], index.codes[outer_level]
    outer_by_code = np.zeros(len(index.levels[level]), outer_codes.dtype)
    outer_by_code[codes] = outer_codes
    return np.array_equal(outer_by_code[codes], outer_codes)
