"""Chooses the level of a pandas `MultiIndex` that contains the timestamps."""

import re
from collections.abc import Collection
from datetime import time, timedelta
from typing import Any

import numpy as np

from keras_powersfa._data.time.timestamps import contains_timestamps

_TIME_WORDS = {
    *("t", "time", "timestamp", "timestep", "timepoint", "datetime"),
    *("step", "frame", "tick"),
}
# Finest first. Such a level can also label recordings, so it ranks below `_TIME_WORDS`.
_UNIT_WORDS = ("ms", "second", "minute", "hour", "day", "date", "week", "month", "quarter", "year")
_COUNTER_WORDS = {"sample", "row", "index", "offset"}
_LABEL_WORDS = {
    *("id", "subject", "participant", "patient", "user", "device", "sensor", "unit", "group"),
    *("recording", "session", "trial", "run", "episode", "trajectory"),
}


def find_time_level(index: Any, default: int | None = None) -> int | None:
    """Return the level with datetimes, else with a name like "time", else with a step counter.

    Raises:
        ValueError: If several levels are equally plausible, and `default` is None.
    """
    levels = range(index.nlevels)
    numeric_levels = [n for n in levels if index.levels[n].dtype.kind in "iuf"]
    candidates = [n for n in levels if contains_timestamps(index.levels[n])] or [
        n for n in numeric_levels if _contains_word(index.names[n], _TIME_WORDS)
    ]
    if candidates:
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
    time_words = {*_TIME_WORDS, *_UNIT_WORDS}

    def may_count_steps(other: int) -> bool:
        name = index.names[other]
        if index.levels[other].dtype.kind not in "iuf":
            return _is_named_only_by(name, time_words)
        is_counter = other > level and (name is None or _is_named_only_by(name, _COUNTER_WORDS))
        is_row_counter = len(np.unique(index.codes[other])) == len(index)
        return not is_row_counter and (is_counter or _contains_word(name, time_words))

    return [
        n
        for n in range(index.nlevels)
        if n != level and may_count_steps(n) and not _is_refinement(index, level, n)
    ]


def _find_clearer_levels(index: Any, level: int) -> list[int]:
    """Return the levels whose names suggest the time more clearly than that of numeric `level`."""
    name, time_words = index.names[level], {*_TIME_WORDS, *_UNIT_WORDS}
    is_innermost = level == index.nlevels - 1
    is_plausible = name is None or _contains_word(name, time_words)
    if _is_named_only_by(name, time_words) or (is_innermost and is_plausible):
        return []
    return [n for n in range(index.nlevels) if _is_named_only_by(index.names[n], time_words)]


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
