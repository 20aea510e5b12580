"""The range of input values that a fitted model accepts."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from keras_powersfa.layers.bounded_input import STANDARD_CODES


def is_standard_code(values: np.ndarray) -> np.ndarray:
    """Compare in float32, as the layer does."""
    codes = np.array(STANDARD_CODES, np.float32)
    return np.isin(np.minimum(np.abs(values.astype(np.float32)), codes[-1]), codes)


class Bounds(NamedTuple):
    """Per column or image channel, the weights of `layers.BoundedInput`.

    A missing value becomes `fill`, and any other is clipped to [`low`, `high`]. For an ignored
    column, those three are equal.

    Attributes:
        codes: For the upper and the lower tail, the code that the training data had there, or
            infinity. It is None in estimators of format 3, where any value outside
            [`missing_low`, `missing_high`] is missing.
    """

    low: np.ndarray
    high: np.ndarray
    missing_low: np.ndarray
    missing_high: np.ndarray
    fill: np.ndarray
    codes: np.ndarray | None = None

    @property
    def is_ignored(self) -> np.ndarray:
        return self.low == self.high

    def contains_rows(self, rows: np.ndarray) -> bool:
        """Return True if no value of `rows` can be missing or clipped, but for ignored columns."""
        is_inside = rows.min(axis=0) >= np.maximum(self.low, self.missing_low)
        is_inside &= rows.max(axis=0) <= np.minimum(self.high, self.missing_high)
        return bool((is_inside | self.is_ignored).all())

    def find_missing(self, rows: np.ndarray) -> np.ndarray:
        is_missing = ((rows < self.missing_low) | (rows > self.missing_high)) & ~self.is_ignored
        if self.codes is not None and is_missing.any():
            values, (upper, lower) = rows.astype(np.float32), self.codes.astype(np.float32)
            is_missing &= is_standard_code(values) | (values == upper) | (values == lower)
        return is_missing

    def find_changed(self, rows: np.ndarray) -> np.ndarray:
        """Return which values are missing or clipped."""
        is_clipped = ((rows < self.low) | (rows > self.high)) & ~self.is_ignored
        return is_clipped | self.find_missing(rows)

    def remove_clipping(self) -> "Bounds":
        low = np.where(self.is_ignored, self.low, -np.inf)
        return self._replace(low=low, high=np.where(self.is_ignored, self.high, np.inf))


def apply_bounds(rows: np.ndarray, bounds: Bounds | None) -> np.ndarray:
    """Return `rows` itself if `bounds` cannot change it, or else a bounded copy."""
    if bounds is None:
        return rows
    if bounds.contains_rows(rows):
        return np.where(bounds.is_ignored, bounds.fill, rows) if bounds.is_ignored.any() else rows
    is_replaced = bounds.find_missing(rows) | bounds.is_ignored
    return np.where(is_replaced, bounds.fill, np.clip(rows, bounds.low, bounds.high))


def apply_sparse_bounds(rows: sparse.csr_array, bounds: Bounds | None) -> sparse.csr_array:
    """Bound the stored values of `rows`."""
    if bounds is None or rows.nnz == 0:
        return rows
    per_value = Bounds(*(np.take(part, rows.indices, axis=-1) for part in bounds))  # type: ignore[arg-type]
    (data,) = apply_bounds(rows.data[None], per_value)
    return sparse.csr_array((data, rows.indices, rows.indptr), rows.shape)
