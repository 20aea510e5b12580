"""Detects non-numeric values: text, dates, times of day, durations and missing labels."""

from datetime import timedelta
from typing import Any

import numpy as np

# Only this many leading values of an object array are tested for time types.
MAX_INSPECTED_VALUES = 100


def contains_text(values: Any) -> bool:
    if values.dtype == object:
        return any(isinstance(value, str | bytes) for value in np.asarray(values).flat)
    return values.dtype.kind in "UST"


def is_missing_label(label: Any) -> bool:
    """Whether `label` is None, NaN, NaT or `pandas.NA`, whose comparison returns no bool."""
    equals_itself = label == label
    return label is None or not (isinstance(equals_itself, bool | np.bool_) and equals_itself)


def is_time_dtype(dtype: Any) -> bool:
    """Whether `dtype` is a datetime, timedelta or pandas period dtype."""
    return hasattr(dtype, "freq") or getattr(dtype, "kind", None) in ("M", "m")


def is_time_array(array: np.ndarray) -> bool:
    """Whether `array` has a time dtype, or contains date, time or timedelta objects."""
    if array.dtype != object:
        return is_time_dtype(array.dtype)
    return any(
        isinstance(value, timedelta) or hasattr(value, "isoformat")
        for value in array.flat[:MAX_INSPECTED_VALUES]
    )
