"""Converts timestamps and group labels of any supported type to NumPy arrays."""

from datetime import date, datetime, timedelta
from numbers import Real
from typing import Any

import numpy as np

from keras_powersfa._data.io.dataframes import normalize_arrow
from keras_powersfa._data.io.dtypes import is_missing_label
from keras_powersfa._data.io.tensors import convert_to_numpy

_EPOCH = datetime(1970, 1, 1)


def convert_to_vector(values: Any) -> np.ndarray:
    """Return an array. Time zones are converted to UTC, so daylight saving causes no gaps."""
    if isinstance(values := convert_to_numpy(values), np.ndarray):
        return values
    dtype = getattr(values := normalize_arrow(values), "dtype", None)
    if hasattr(dtype, "freq") or hasattr(dtype, "tz"):
        # The pandas extension array of an xarray, an index or a series.
        array = values.to_index().array if hasattr(values, "coords") else values
        array = getattr(array, "array", array)
        if hasattr(dtype, "freq"):  # Use the ordinals of periods.
            return np.where(array.isna(), np.nan, array.asi8)
        return np.asarray(array, f"datetime64[{array.unit}]")
    if isinstance(dtype, np.dtype) and hasattr(values, "to_numpy"):
        return values.to_numpy()
    return np.asarray(values)


def _normalize_timestamp(timestamp: Any) -> Any:
    """Return a value without a time zone that NumPy can convert to datetime64."""
    if isinstance(timestamp, datetime) and timestamp.tzinfo is not None:
        return timestamp.replace(tzinfo=None) - (timestamp.utcoffset() or timedelta())
    if isinstance(timestamp, date) or not hasattr(timestamp, "isoformat"):
        return timestamp
    if hasattr(timestamp, "calendar"):  # cftime, which climate models use
        calendar_epoch = timestamp.replace(year=1970, month=1, day=1, hour=0, minute=0)
        return _EPOCH + (timestamp - calendar_epoch)
    return datetime.combine(_EPOCH, timestamp.replace(tzinfo=None))


def convert_timestamps(times: Any, row_count: int, source_name: str) -> np.ndarray:
    """Return `times` as a validated array with one number, datetime64 or timedelta64 per row."""
    timestamps = convert_to_vector(times)
    if timestamps.shape != (row_count,):
        raise ValueError(
            f"`times` needs one timestamp per row: {source_name} has {row_count} rows, "
            f"and `times` has shape {timestamps.shape}."
        )
    if timestamps.dtype.kind in "OUS":
        first = timestamps[0]
        try:
            if isinstance(first, Real):
                timestamps = timestamps.astype(float)
            elif isinstance(first, timedelta):
                timestamps = timestamps.astype("timedelta64[us]")
            elif hasattr(getattr(first, "freq", None), "n"):
                timestamps = np.array([period.ordinal for period in timestamps])
            else:
                timestamps = np.array([*map(_normalize_timestamp, timestamps)], "datetime64[us]")
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"The timestamps of {source_name} must be numbers or datetimes ({error}). "
                "Parse them first, for example with `pandas.to_datetime`."
            ) from error
    if timestamps.dtype.kind in "fMm" and not np.isfinite(timestamps).all():
        row = np.argmin(np.isfinite(timestamps))
        raise ValueError(f"The timestamps of {source_name} have no value at row {row}.")
    return timestamps


def encode_labels(labels: Any, name: str) -> np.ndarray:
    """Return one integer code per row, equal for equal labels. Raises for a missing label."""
    labels = normalize_arrow(convert_to_numpy(labels))
    if hasattr(labels, "factorize"):  # pandas hashes, which is faster than sorting text.
        codes = np.asarray(labels.factorize()[0])
        is_missing = codes < 0
    else:
        # NumPy would turn the NaN in a list of strings into the text "nan".
        is_list = isinstance(labels, list | tuple)
        values = np.array(labels, object) if is_list else convert_to_vector(labels)
        if values.ndim != 1 or values.size == 0:
            raise ValueError(f"`{name}` needs one label per row. Received shape {values.shape}.")
        if values.dtype.kind in "iu":
            codes, is_missing = values, np.zeros(len(values), bool)
        elif values.dtype.kind in "OUST":
            distinct = dict.fromkeys(items := values.tolist())
            code_by_label = {label: code for code, label in enumerate(distinct)}
            codes = np.array([code_by_label[label] for label in items])
            is_missing = np.array([*map(is_missing_label, code_by_label)])[codes]
        else:
            codes, is_missing = np.unique(values, return_inverse=True)[1], values != values
        is_missing |= np.ma.getmask(labels)
    if is_missing.any():
        raise ValueError(f"`{name}` has a missing value at row {np.argmax(is_missing)}.")
    return codes
