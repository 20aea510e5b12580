"""Standardises the input."""

from dataclasses import dataclass, replace

import numpy as np

from keras_powersfa._closed_form.moments import compute_column_moments
from keras_powersfa._closed_form.slowness import get_rounding_error
from keras_powersfa._data.series.pair_index import PairIndex
from keras_powersfa._data.series.recordings import Recordings
from keras_powersfa.estimator.preprocessing.bounds import Bounds, apply_bounds

# An image whose first axis is at most this long has its channels first.
_MAX_LEADING_CHANNELS = 4
# Rows with a shorter side, such as (atoms, 3), are tables.
_MIN_IMAGE_SIDE = 8


@dataclass
class Scaling:
    """Bounds, centres and scales rows in float64, so that a large offset costs no precision."""

    mean: np.ndarray
    factor: np.ndarray
    bounds: Bounds | None = None

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        centered = apply_bounds(rows, self.bounds) - self.mean
        return np.multiply(centered, self.factor, out=np.empty(centered.shape, np.float32))

    def scale_by_range(self, recordings: Recordings) -> "Scaling":
        """Give each column a range of 4. Unit variance would amplify one that is mostly zero."""
        low, high = self.mean, self.mean
        for rows in recordings.iter_chunks():
            bounded = apply_bounds(rows, self.bounds)
            low, high = np.minimum(low, bounded.min(axis=0)), np.maximum(high, bounded.max(axis=0))
        factor = np.divide(4, high - low, out=np.zeros_like(low), where=self.factor > 0)
        return replace(self, factor=factor)

    def scale_uniformly(self) -> "Scaling":
        """Use one factor for all columns, which preserves the ratios of distances between rows."""
        varies = self.factor > 0
        return replace(self, factor=varies / np.sqrt(np.mean(self.factor[varies] ** -2.0)))


def is_channels_first(row_shape: tuple[int, ...]) -> bool:
    return len(row_shape) == 3 and row_shape[0] <= _MAX_LEADING_CHANNELS < min(row_shape[1:])


def is_image(row_shape: tuple[int, ...]) -> bool:
    sides = row_shape[1:] if is_channels_first(row_shape) else row_shape[:2]
    return len(row_shape) in (2, 3) and min(sides) >= _MIN_IMAGE_SIDE


def get_statistics_shape(row_shape: tuple[int, ...], per_value: bool) -> tuple[int, ...]:
    # Images are scaled per channel: per pixel, the noise of static pixels would be amplified.
    if per_value or len(row_shape) == 1:
        return row_shape
    return row_shape[-1:] if len(row_shape) > 2 and not is_channels_first(row_shape) else (1,)


def group_by_channel(rows: np.ndarray, per_value: bool) -> np.ndarray:
    """Reshape to (rows, pixels, channels). Each column of a table is a channel with one pixel."""
    return rows.reshape(len(rows), -1, np.prod(get_statistics_shape(rows.shape[1:], per_value)))


def fit_standard_scaling(
    recordings: Recordings, pairs: PairIndex | None, per_value: bool, bounds: Bounds | None = None
) -> Scaling:
    """Scale to zero mean and unit variance: each value of a row, or else each image channel."""
    chunks = (apply_bounds(rows, bounds) for rows in recordings.iter_chunks(pairs))
    moments = compute_column_moments(group_by_channel(rows, per_value) for rows in chunks)
    mean, deviation = moments.mean, np.sqrt(moments.covariance)
    varies = deviation > get_rounding_error(recordings.dtype, computed=False) * np.abs(mean)
    if not varies.any():
        raise ValueError("All columns of the data are constant: its rank is 0.")
    shape = get_statistics_shape(recordings.row_shape, per_value)
    factor = np.divide(1, deviation, out=np.zeros_like(mean), where=varies)
    return Scaling(mean.reshape(shape), factor.reshape(shape), bounds)
