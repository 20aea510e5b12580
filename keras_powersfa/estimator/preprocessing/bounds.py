"""The range of input values that a fitted model accepts."""

from typing import NamedTuple

import numpy as np
from scipy import sparse


class Bounds(NamedTuple):
    """Per column or image channel, the arguments of `layers.BoundedInput`.

    A value outside [`missing_low`, `missing_high`] counts as missing, and becomes `fill`. Any other
    value is clipped to [`low`, `high`], which lies within that interval.
    """

    low: np.ndarray
    high: np.ndarray
    missing_low: np.ndarray
    missing_high: np.ndarray
    fill: np.ndarray

    def contains_rows(self, rows: np.ndarray) -> bool:
        return bool(((rows.min(axis=0) >= self.low) & (rows.max(axis=0) <= self.high)).all())

    def find_missing(self, rows: np.ndarray) -> np.ndarray:
        return (rows < self.missing_low) | (rows > self.missing_high)

    def find_exceeding(self, rows: np.ndarray) -> np.ndarray:
        return (rows < self.low) | (rows > self.high)


def apply_bounds(rows: np.ndarray, bounds: Bounds | None) -> np.ndarray:
    """Return `rows` itself if it lies within `bounds`, or else a bounded copy."""
    if bounds is None or bounds.contains_rows(rows):
        return rows
    return np.where(bounds.find_missing(rows), bounds.fill, np.clip(rows, bounds.low, bounds.high))


def apply_sparse_bounds(rows: sparse.csr_array, bounds: Bounds | None) -> sparse.csr_array:
    """Bound the stored values of `rows`."""
    if bounds is None or rows.nnz == 0:
        return rows
    (data,) = apply_bounds(rows.data[None], Bounds(*(part[rows.indices] for part in bounds)))
    return sparse.csr_array((data, rows.indices, rows.indptr), rows.shape)
