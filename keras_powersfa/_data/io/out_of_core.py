"""Wrappers that read rows of on-disk and sparse arrays without loading the whole array."""

import mmap
import os
from typing import Any

import numpy as np
from scipy import sparse


class LazyArray:
    """Wraps an array, such as a zarr array, that is indexed by slices or ascending row indices."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self.shape, self.dtype = tuple(source.shape), source.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> np.ndarray:
        return np.asarray(self.source[rows])


class SparseArray(LazyArray):
    """A SciPy sparse array, of which only the requested rows are made dense."""

    def __init__(self, source: Any) -> None:
        super().__init__(sparse.csr_array(source if source.ndim == 2 else source.reshape(-1, 1)))

    def __getitem__(self, rows: Any) -> np.ndarray:
        return self.source[rows].toarray()


class MemmapArray(LazyArray):
    """A view of a memmap. It is pickled as a file path, so that the data is not copied."""

    def __init__(self, source: np.ndarray) -> None:
        # Indexing an `ndarray` view is several times faster than indexing the `np.memmap`.
        super().__init__(np.asarray(source))

    def __reduce__(self) -> tuple[Any, ...]:
        view, base = self.source, _find_base_memmap(self.source)
        # Changes to a copy-on-write map, and a deleted file, exist only in this process.
        if base is None or base.mode == "c" or not os.path.exists(base.filename or ""):
            return np.asarray, (view,)
        offset = base.offset + view.ctypes.data - base.ctypes.data
        return _reopen_memmap, (base.filename, view.shape, view.dtype, offset, view.strides)


def _find_base_memmap(array: Any) -> np.memmap | None:
    """Return the memmap of which `array` is a view, or None."""
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
            return array
        array = array.base
    return None


def _reopen_memmap(path: str, shape: Any, dtype: Any, offset: int, strides: Any) -> MemmapArray:
    return MemmapArray(np.ndarray(shape, dtype, np.memmap(path, mode="r"), offset, strides))


class Hdf5Array(LazyArray):
    """An h5py dataset. It is pickled as a file path, since h5py objects cannot be pickled."""

    def __init__(self, source: Any) -> None:
        super().__init__(source)
        self._path = os.path.abspath(source.file.filename)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.source.file.driver in ("core", "fileobj"):  # There is no path to reopen.
            return np.asarray, (self.source[()],)
        self.source.file.flush()
        return _reopen_hdf5, (self._path, self.source.name, os.getpid())


def _reopen_hdf5(path: str, name: str, owner_pid: int) -> Hdf5Array:
    import h5py

    # Other processes disable locking, since the owner's file lock would block them. The owner must
    # reopen the file with the default setting, with which it is already open.
    file = h5py.File(path, "r", locking=None if owner_pid == os.getpid() else False)
    return Hdf5Array(file[name])


def make_lazy_array(recording: Any) -> LazyArray | None:
    """Return a `LazyArray` if `recording` is on disk or sparse, else None."""
    if isinstance(recording, np.ndarray):
        return MemmapArray(recording) if _find_base_memmap(recording) is not None else None
    if sparse.issparse(recording):
        return SparseArray(recording)
    if hasattr(recording, "read_direct"):
        return Hdf5Array(recording)
    is_chunked = hasattr(recording, "chunks") and hasattr(recording, "dtype")
    return LazyArray(recording) if is_chunked and not hasattr(recording, "coords") else None
