"""Detects non-numeric values: text, dates, times of day, durations and missing labels."""

from datetime import timedelta
from typing import Any

import numpy as np

from keras_powersfa._data.io.tensors import convert_to_numpy

# Only this many leading values of an object array are tested for time types.
_MAX_INSPECTED_VALUES = 100


def contains_text(values: Any) -> bool:
    if values.dtype == object:
        return any(isinstance(value, str | bytes) for value in np.asarray(values).flat)
    return values.dtype.kind in "UST"


def is_missing_label(label: Any) -> bool:
    """Whether `label` is None, NaN, NaT or `pandas.NA`, whose comparison returns no bool."""
    equals_itself = label == label
    return label is None or not (isinstance(equals_itself, bool | np.bool_) and equals_itself)


def contains_timestamps(values: Any) -> bool:
    """Whether the container `values` contains dates, times of day, durations or pandas periods."""
    dtype = getattr(values := convert_to_numpy(values), "dtype", None)
    if hasattr(dtype, "freq"):
        return True
    if getattr(dtype, "kind", "O") == "O":  # Also a list, or a polars or pyarrow column.
        is_list = isinstance(values, list | tuple)
        values = np.asarray(values[:_MAX_INSPECTED_VALUES] if is_list else values)
    if values.dtype.kind != "O":
        return values.dtype.kind in "Mm"
    head = values.flat[:_MAX_INSPECTED_VALUES]
    return any(isinstance(value, timedelta) or hasattr(value, "isoformat") for value in head)
