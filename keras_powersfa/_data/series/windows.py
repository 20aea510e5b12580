"""Sliding windows over recordings, assembled on access so that the data is not copied."""

import copy

import numpy as np

from keras_powersfa._data.series.recordings import Recordings
from keras_powersfa._data.time.segmentation import Segmentation


class Windows(Recordings):
    """Recordings whose row t is the `window` rows of `unwindowed` that end at t, oldest first.

    The first `window - 1` rows of a segment take its first complete window. The windows of a
    shorter segment are padded and meaningless: see `find_rows_without_window`.

    Args:
        unwindowed: The underlying rows.
        window: The number of rows per window.
        segmentation: The segments of `unwindowed`.
    """

    def __init__(self, unwindowed: Recordings, window: int, segmentation: Segmentation) -> None:
        self._unwindowed, self.window, self.segmentation = unwindowed, window, segmentation
        self.is_list, self.starts = unwindowed.is_list, unwindowed.starts
        self.columns, self.dtype = unwindowed.columns, unwindowed.dtype
        self.row_count = unwindowed.row_count
        self.row_shape = (window, *unwindowed.row_shape)
        self.row_size = window * unwindowed.row_size
        row_order = segmentation.row_order
        self._segment_starts = np.ascontiguousarray(segmentation.segments[:, 0])
        self._time_indices = None if row_order is None else np.argsort(row_order)
        self._jitter: np.ndarray | None = None
        self._lag = 0

    @property
    def unwindowed(self) -> Recordings:
        return self._unwindowed

    def add_lag_jitter(self, max_lag_jitter: int, lag: int) -> "Windows":
        """Return a copy in which each window ends 0 to `max_lag_jitter` rows earlier.

        The shifts are random with a fixed seed. No window moves before its segment's first
        complete window, or across the time index `lag` rows after that one.
        """
        jittered = copy.copy(self)
        jittered.max_lag_jitter, jittered._lag = max_lag_jitter, lag
        rng = np.random.default_rng(0)
        jittered._jitter = rng.integers(max_lag_jitter + 1, size=self.row_count, dtype="int32")
        return jittered

    def read_range(self, start: int, stop: int) -> np.ndarray:
        return self.take_rows(np.arange(start, min(stop, self.row_count)))

    def take_rows(self, rows: np.ndarray, *, copy: bool = False) -> np.ndarray:
        end_indices = rows if self._time_indices is None else self._time_indices[rows]
        segment_indices = np.searchsorted(self._segment_starts, end_indices, side="right") - 1
        starts, stops = self.segmentation.segments[segment_indices].T
        min_end_indices = np.minimum(starts + self.window, stops) - 1
        if self._jitter is not None:
            min_end_indices += self._lag * (end_indices >= min_end_indices + self._lag)
            end_indices = end_indices - self._jitter[end_indices]
        end_indices = np.maximum(end_indices, min_end_indices)
        offsets = np.arange(1 - self.window, 1)
        time_indices = np.maximum(end_indices[:, None] + offsets, starts[:, None]).ravel()
        row_indices = self.segmentation.get_rows(time_indices)
        return self.unwindowed.take_rows(row_indices, copy=True).reshape(len(rows), *self.row_shape)

    def find_rows_without_window(self) -> np.ndarray:
        lengths = np.diff(self.segmentation.segments)[:, 0]
        time_indices = np.flatnonzero(np.repeat(lengths < self.window, lengths))
        return np.sort(self.segmentation.get_rows(time_indices))

    def apply_windows(self, other: Recordings) -> Recordings:
        return Windows(other, self.window, self.segmentation)
