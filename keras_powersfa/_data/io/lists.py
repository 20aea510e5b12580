"""Recognizes lists of recordings, and converts them to arrays with the same columns."""

from collections.abc import Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from keras_powersfa._data.io.arrays import convert_to_array, is_finite_in_float32
from keras_powersfa._data.io.dtypes import is_missing_label

# In-memory recordings are concatenated up to this total size, or this mean size: one array is much
# faster to index.
_MAX_CONCATENATED_BYTES = 1 << 27
_MAX_MEAN_CONCATENATED_BYTES = 1 << 12


def _is_recording(x: Any) -> bool:
    return len(getattr(x, "shape", ())) >= 2 or nw.dependencies.is_polars_lazyframe(x)


def is_list_of_recordings(x: Any) -> bool:
    return isinstance(x, list | tuple) and len(x) > 0 and all(map(_is_recording, x))


def require_no_nested_recordings(x: Any) -> None:
    """Reject a list of lists of recordings, which NumPy would stack if their shapes are equal."""
    depth = 0
    while isinstance(x, list | tuple) and x:
        x, depth = x[0], depth + 1
    if depth > 1 and _is_recording(x):
        raise ValueError(
            "Received a list of lists of recordings. Flatten it to one list: "
            "`[trial for trials in x for trial in trials]`. If each inner list is the frames of "
            "one recording, pass `[numpy.stack(frames) for frames in x]`."
        )


def concatenate_if_valid(inputs: Sequence[Any]) -> np.ndarray | None:
    """Return several numeric NumPy arrays as one, if they are valid and small enough to copy."""
    if len(inputs) < 2 or set(map(type, inputs)) != {np.ndarray}:
        return None
    max_bytes = max(_MAX_CONCATENATED_BYTES, _MAX_MEAN_CONCATENATED_BYTES * len(inputs))
    is_numeric = all(dtype.kind in "biuf" for dtype in {array.dtype for array in inputs})
    if not is_numeric or sum(array.nbytes for array in inputs) > max_bytes:
        return None
    try:
        array = np.concatenate(inputs)
    except ValueError:  # The shapes differ.
        return None
    return array if array.size and is_finite_in_float32(array) else None


def _normalize_label(label: Any) -> Any:
    """Replace missing values by None, since NaN differs from itself."""
    if isinstance(label, tuple):
        is_plain = set(map(type, label)) <= {str, int}
        return label if is_plain else tuple(map(_normalize_label, label))
    return None if is_missing_label(label) else label


def require_same_columns(actual: Sequence[Any], expected: Sequence[Any], source_name: str) -> None:
    if _normalize_label(tuple(actual)) != _normalize_label(tuple(expected)):
        raise ValueError(
            f"The columns of {source_name} differ in names or order: expected {list(expected)}, "
            f"received {list(actual)}. Select them in that order with `frame[columns]`."
        )


def convert_recordings(inputs: Sequence[Any]) -> tuple[Sequence[Any], list[Any] | None]:
    """Return an array for each input, and their common column names or None."""
    names = [f"recording {index}" for index in range(len(inputs))]
    arrays, columns = zip(*map(convert_to_array, inputs, names), strict=True)
    first_columns = next(filter(None, columns), None)
    for array, array_columns, name in zip(arrays, columns, names, strict=True):
        if array.shape[1:] != arrays[0].shape[1:]:
            raise ValueError(
                f"All recordings need rows of one shape, with time first: recording 0 has "
                f"shape {arrays[0].shape}, {name} has shape {array.shape}."
            )
        if first_columns and array_columns:
            require_same_columns(array_columns, first_columns, name)
    return arrays, first_columns
