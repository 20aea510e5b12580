"""Converts pandas, polars and pyarrow dataframes and series to arrays, and reads column names."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from keras_powersfa._data.io.dtypes import contains_text, contains_timestamps


def normalize_arrow(values: Any) -> Any:
    """Return a `RecordBatch` as a `Table`, and an array as a `ChunkedArray` without a dictionary.

    `to_numpy` would read a null in a dictionary-encoded array as one of the dictionary's values.
    The array may be wrapped by pandas. Other types are returned unchanged.
    """
    if (pyarrow := nw.dependencies.get_pyarrow()) is None:
        return values
    if isinstance(values, pyarrow.RecordBatch):
        return pyarrow.Table.from_batches([values])
    pandas_type = getattr(getattr(values, "dtype", None), "pyarrow_dtype", None)
    if isinstance(pandas_type, pyarrow.DictionaryType):
        values = pyarrow.array(values)
    if isinstance(values, pyarrow.Array):
        values = pyarrow.chunked_array([values])
    if isinstance(values, pyarrow.ChunkedArray) and pyarrow.types.is_dictionary(values.type):
        return values.cast(values.type.value_type)
    return values


def read_dataframe(recording: Any, source_name: str) -> tuple[np.ndarray, list[Any] | None] | None:
    """Return the 2-D values and the column names of a dataframe or series; None for other types.

    A series has no column names. Missing values become NaN.

    Raises:
        ValueError: If a column contains times or text. `source_name` names `recording` there.
    """
    if isinstance(recording, np.ndarray):
        return None
    if nw.dependencies.is_pandas_dataframe(recording):
        # Fast path: for a small dataframe, the narwhals wrapper costs more than the conversion.
        values, names = recording.to_numpy(), recording.columns.tolist()
        if values.dtype.kind in "biufc":
            return values, names
        # narwhals selects columns by name, which fails for a name such as NaN.
        columns = [column for _, column in recording.items()]
    else:
        frame = nw.from_native(normalize_arrow(recording), pass_through=True, allow_series=True)
        if isinstance(frame, nw.LazyFrame):
            frame = frame.collect()
        if isinstance(frame, nw.Series):
            return _read_column(frame.to_native(), frame.name, source_name)[:, None], None
        if not isinstance(frame, nw.DataFrame):
            return None
        recording, names = frame, frame.columns
        columns = [column.to_native() for column in frame.iter_columns()]
    arrays = [_read_column(c, name, source_name) for c, name in zip(columns, names, strict=True)]
    return np.stack(arrays, axis=1) if arrays else np.empty((len(recording), 0)), names


def get_xarray_columns(recording: Any) -> list[Any] | None:
    """Return the labels of the second dimension of a 2-D `DataArray`, or None."""
    is_data_array = all(hasattr(recording, name) for name in ("coords", "dims", "shape"))
    if not is_data_array or len(recording.dims) != 2:
        return None
    dimension = recording.dims[1]
    for name in (dimension, *recording.coords):
        if name in recording.coords and recording[name].dims == (dimension,):
            labels = recording[name].values
            if name == dimension or contains_text(labels):
                return labels.tolist()
    return None


def _read_column(native_column: Any, name: Any, source_name: str) -> np.ndarray:
    column = nw.from_native(normalize_arrow(native_column), series_only=True)
    values = column.to_numpy()
    if values.dtype.kind in "biufc":
        return values
    has_periods = hasattr(getattr(native_column, "dtype", None), "freq")
    if column.dtype.is_temporal() or has_periods or contains_timestamps(values):
        raise ValueError(
            f"Column {name!r} of {source_name} contains timestamps, not measurements. Drop it and "
            f"pass it as `times=`, or in pandas make it the index with `set_index({name!r})`."
        )
    if contains_text(values):
        raise ValueError(
            f"Column {name!r} of {source_name} contains text. If it identifies the recording, drop "
            "it and pass it as `groups=`. Otherwise convert it to numbers, or encode it, for "
            "example with `get_dummies`."
        )
    return np.where(column.is_null().to_numpy(), np.nan, values).astype(float)
