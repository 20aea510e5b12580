"""Validated rows of one or several recordings, read in chunks or by index."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from keras_powersfa._data.chunking import get_chunk_size, iter_index_chunks, sample_indices
from keras_powersfa._data.io import lists
from keras_powersfa._data.io.arrays import find_nan_columns, require_finite
from keras_powersfa._data.io.out_of_core import MemmapArray, SparseArray
from keras_powersfa._data.io.tensors import convert_to_numpy
from keras_powersfa._data.series.pair_index import PairIndex

IgnoredColumns = np.ndarray | Literal["nan"] | None


class Recordings:
    """Validated rows of one or several recordings, indexed consecutively from 0.

    On-disk and sparse data is read on demand, and all data keeps its dtype.

    Args:
        x: One recording, or a list of them.
        ignore: The mask of the columns or pixels that are not validated and read as 0, or `"nan"`
            for those that are NaN in every row.
        columns: The column names that a dataframe must have.

    Attributes:
        row_count: The total number of rows.
        row_shape: The shape of one row; `(1,)` for a one-dimensional series.
        input_row_shape: The shape of one row in the input; `()` for a one-dimensional series.
        row_size: The number of values in one row.
        columns: The column names of dataframes, else None.
        ignored_columns: The mask that results from `ignore`, or None.
        is_list: Whether the input was a list of recordings.
        starts: The first row index of each recording, followed by `row_count`.
        window: The number of input rows in each row; 1 except in `Windows`.
        max_lag_jitter: The maximum number of rows by which a window is shifted backward.
    """

    window, max_lag_jitter = 1, 0
    ignored_columns: np.ndarray | None = None

    def __init__(self, x: Any, ignore: IgnoredColumns = None, columns: Any = None) -> None:
        self.is_list = lists.is_list_of_recordings(x)
        lists.require_no_nested_recordings(x)
        inputs = x if self.is_list else [x]
        self.columns: list[Any] | None = None
        # Fast path: for many short arrays, such as transitions, a loop would take seconds.
        if (concatenated := lists.concatenate_if_valid(inputs)) is not None:
            arrays, self._arrays = inputs, [concatenated]
        else:
            arrays, self.columns = lists.convert_recordings(inputs)
            concatenated = lists.concatenate_if_valid(arrays)
            self._arrays = list(arrays) if concatenated is None else [concatenated]
        if self.columns and columns:  # First, since `ignore` assumes this order.
            lists.require_same_columns(self.columns, columns, "the data")
        self.input_row_shape: tuple[int, ...] = tuple(arrays[0].shape[1:])
        self.row_shape = self.input_row_shape or (1,)
        if isinstance(ignore, np.ndarray) and ignore.shape == self.row_shape:
            self.ignored_columns = ignore
        elif ignore is not None:  # The transformer reports a mask of another shape.
            self.ignored_columns = find_nan_columns(self._arrays)
        if concatenated is None:
            for index, array in enumerate(arrays):
                require_finite(array, f"recording {index}", self.columns, self.ignored_columns)
        self.row_size = math.prod(self.row_shape)
        self.starts = np.cumsum([0, *map(len, arrays)])
        self.row_count = int(self.starts[-1])
        if self.row_count == 0:
            raise ValueError("The data has no rows (0 samples).")
        self.dtype = np.result_type(*{array.dtype for array in self._arrays}).newbyteorder("=")
        self._array_starts = np.cumsum([0, *map(len, self._arrays)])

    @property
    def unwindowed(self) -> "Recordings":
        """The rows of the input; `self` except in `Windows`."""
        return self

    @property
    def is_sparse(self) -> bool:
        return self.window == 1 and all(isinstance(array, SparseArray) for array in self._arrays)

    def read_range(self, start: int, stop: int) -> np.ndarray:
        """Return the rows in `range(start, stop)`, possibly as a view."""
        starts = self._array_starts
        first = int(np.searchsorted(starts, start, side="right")) - 1
        last = min(int(np.searchsorted(starts, stop)), len(self._arrays))
        parts = [
            self._arrays[i][max(start - starts[i], 0) : stop - starts[i]]
            for i in range(first, last)
        ]
        return self._format_rows(parts[0] if len(parts) == 1 else np.concatenate(parts))

    def take_rows(self, rows: np.ndarray, *, copy: bool = False) -> np.ndarray:
        """Return the rows at the indices `rows`. Unless `copy` is set, this may be a view."""
        if not copy and rows[-1] - rows[0] == len(rows) - 1 and (np.diff(rows) == 1).all():
            return self.read_range(rows[0], rows[-1] + 1)
        array = self._arrays[0]
        array = array.source if isinstance(array, MemmapArray) else array
        if len(self._arrays) == 1 and isinstance(array, np.ndarray):
            # `take` is faster than indexing, but would first copy all of a non-contiguous array.
            values = array.take(rows, 0) if array.flags.c_contiguous else array[rows]
            return self._format_rows(values)
        # HDF5 requires strictly increasing indices.
        unique_rows, inverse = np.unique(rows, return_inverse=True)
        array_indices = np.searchsorted(self._array_starts, unique_rows, side="right") - 1
        offsets = unique_rows - self._array_starts[array_indices]
        boundaries = [0, *(np.flatnonzero(np.diff(array_indices)) + 1).tolist(), len(unique_rows)]
        parts = [
            self._arrays[array_indices[start]][offsets[start:stop]]
            for start, stop in pairwise(boundaries)
        ]
        return self._format_rows(np.concatenate(parts)[inverse])

    def _format_rows(self, values: np.ndarray) -> np.ndarray:
        rows = values.astype(self.dtype, copy=False).reshape(len(values), *self.row_shape)
        if self.ignored_columns is None:
            return rows
        return np.where(self.ignored_columns, self.dtype.type(0), rows)

    def iter_chunks(
        self, pairs: PairIndex | None = None, size: int | None = None
    ) -> Iterator[np.ndarray]:
        """Yield chunks of `size` rows: all rows in input order, or those of `pairs` by time."""
        return map(self.take_rows, self.iter_row_indices(pairs, size))

    def iter_row_indices(
        self, pairs: PairIndex | None, size: int | None = None
    ) -> Iterator[np.ndarray]:
        """Yield the row indices of each chunk of `iter_chunks`."""
        size = size or get_chunk_size(self.row_size)
        if pairs is None:
            return iter_index_chunks(self.row_count, size)
        return map(pairs.get_rows, iter_index_chunks(pairs.row_count, size))

    def sample_row_indices(self, pairs: PairIndex | None, count: int) -> np.ndarray:
        """Return up to `count` of the indices of `iter_row_indices`, sampled with a fixed seed."""
        indices = sample_indices((pairs or self).row_count, count)
        return indices if pairs is None else pairs.get_rows(indices)

    def split_rows(self, y: np.ndarray) -> np.ndarray | list[np.ndarray]:
        """Split `y`, which has one entry per row, by recording if the input was a list."""
        return [y[a:b] for a, b in pairwise(self.starts.tolist())] if self.is_list else y

    def align_values(self, values: Any, name: str) -> "Recordings":
        """Read the argument `name`, and validate that its `values` have one entry per row."""
        is_split = self.is_list and isinstance(values, list) and len(values) == len(self.starts) - 1
        if are_vectors := is_split and np.ndim(convert_to_numpy(values[0])) == 1:
            values = [np.asarray(convert_to_numpy(vector))[:, None] for vector in values]
        try:
            other = Recordings(values)
        except ValueError as error:
            raise ValueError(f"In {name}: {error}") from error
        if other.row_count != self.row_count or (
            other.is_list and not np.array_equal(other.starts, self.starts)
        ):
            raise ValueError(
                f"{name} needs one entry per row: the data has {np.diff(self.starts)} rows, and "
                f"it has {np.diff(other.starts)}."
            )
        other.input_row_shape = () if are_vectors else other.input_row_shape
        return other

    def apply_windows(self, other: "Recordings") -> "Recordings":
        """Return `other`, a result of `align_values`, with the same windows as `self`, if any."""
        return other

    def find_rows_without_window(self) -> np.ndarray:
        """Return the ascending indices of the rows whose segment is shorter than `window`."""
        return np.zeros(0, int)
