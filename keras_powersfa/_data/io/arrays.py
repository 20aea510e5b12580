"""Converts one recording of any supported type to a validated numeric array."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from keras_powersfa._data.chunking import get_chunk_size
from keras_powersfa._data.io.dataframes import get_xarray_columns, read_dataframe
from keras_powersfa._data.io.dtypes import contains_text
from keras_powersfa._data.io.out_of_core import SparseArray, make_lazy_array
from keras_powersfa._data.io.tensors import convert_to_numpy

_MAX_FLOAT32 = np.finfo(np.float32).max


def is_named_inputs(x: Any) -> bool:
    """Whether `x` maps input names to arrays. Excludes SciPy's DOK matrices, which are dicts."""
    return isinstance(x, Mapping) and not hasattr(x, "shape")


def convert_to_array(recording: Any, source_name: str) -> tuple[Any, list[Any] | None]:
    """Return `recording` as a NumPy array or a `LazyArray`, and its column names or None.

    `source_name` names `recording` in error messages.
    """
    recording, columns = convert_to_numpy(recording), get_xarray_columns(recording)
    if np.ma.isMaskedArray(recording):
        array: Any = np.ma.filled(recording.astype(float), np.nan)
    elif (dataframe := read_dataframe(recording, source_name)) is not None:
        array, columns = dataframe
    elif (lazy_array := make_lazy_array(recording)) is not None:
        array = lazy_array
    else:
        try:
            array = np.asarray(recording)
        except ValueError as error:
            raise ValueError(
                f"The rows of {source_name} differ in length. For several recordings, pass a list "
                "of arrays with two or more axes each: "
                "`[np.reshape(r, (len(r), -1)) for r in x]`. Flatten a list of lists of recordings "
                "first."
            ) from error
    if is_named_inputs(recording):
        raise TypeError("Only the samplers take a dict of inputs. Join its columns into one table.")
    if not array.shape:
        raise TypeError(
            f"Expected an array with time first for {source_name}. Received: {recording!r}"
        )
    if contains_text(array):
        raise ValueError(
            f"Found text in {source_name}. Convert it to numbers, or drop those columns."
        )
    if array.dtype.kind == "c":
        raise ValueError(
            f"Complex data not supported: split {source_name} into real and imaginary columns."
        )
    if array.dtype == object or (array.dtype.kind == "V" and array.dtype.name == "bfloat16"):
        array = array[:].astype(float)
    if array.dtype.kind not in "biuf":
        raise ValueError(
            f"Expected numbers in {source_name}. Received values of type {array.dtype}."
        )
    if 0 in array.shape[1:]:
        raise ValueError(
            f"Found 0 feature(s) (shape={array.shape}) while a minimum of 1 is required in "
            f"{source_name}."
        )
    return array, columns


def is_finite_in_float32(values: np.ndarray) -> bool:
    return bool(values.min(initial=0) >= -_MAX_FLOAT32 and values.max(initial=0) <= _MAX_FLOAT32)


def _iter_chunks(array: Any) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the index of each chunk's first row, and the chunk with at least two axes."""
    chunk_size = get_chunk_size(math.prod(array.shape[1:]))
    for start in range(0, len(array), chunk_size):
        chunk = np.asarray(array[start : start + chunk_size])
        yield start, chunk[:, None] if chunk.ndim == 1 else chunk


def find_nan_columns(arrays: Sequence[Any]) -> np.ndarray | None:
    """Return the mask of the columns that are NaN in every row; None if that is none or all."""
    is_nan: Any = np.True_
    for array in arrays:
        for _, chunk in _iter_chunks(array):
            if not (is_nan := is_nan & np.isnan(chunk).all(axis=0)).any():
                return None
    return None if is_nan.all() else is_nan


def require_finite(
    array: Any, source_name: str, columns: list[Any] | None, is_ignored: np.ndarray | None
) -> None:
    """Raise a ValueError that locates the first value that is NaN or infinite in float32."""
    if array.dtype.kind != "f" or (
        isinstance(array, SparseArray) and is_finite_in_float32(array.source.data)
    ):
        return
    for start, chunk in _iter_chunks(array):
        chunk = chunk if is_ignored is None else np.where(is_ignored, 0, chunk)
        if is_finite_in_float32(chunk):
            continue
        row, *column_index = np.argwhere(~(np.abs(chunk) <= _MAX_FLOAT32))[0].tolist()
        value = chunk[(row, *column_index)]
        column = column_index[0] if len(column_index) == 1 else tuple(column_index)
        text = "NaN (a missing value)" if np.isnan(value) else f"{value} (infinity in float32)"
        raise ValueError(
            f"Found {text} in {source_name}, row {start + row}, column "
            f"{columns[column_index[0]] if columns else column!r}. Impute such values (for "
            "example with `DataFrame.interpolate`), or drop their rows and pass `times=`, so that "
            "no pair spans the gap."
        )
