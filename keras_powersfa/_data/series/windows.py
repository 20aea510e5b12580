"""Sliding windows over recordings, assembled on access so that the data is not copied."""

import copy

import numpy as np

from keras_powersfa._data.series.pair_index import PairIndex
from keras_powersfa._data.series.recordings import Recordings


class Windows(Recordings):
    """Recordings whose row t is the `window` rows of `unwindowed` that end at t, oldest first.

    The first `window - 1` rows of a segment take its first complete window. The windows of a
    shorter segment are padded and meaningless: see `find_rows_without_window`.

    Args:
        unwindowed: The underlying rows.
        window: The number of rows per window.
        segments: The start and stop time index of each segment. Together they cover all rows.
        row_order: The row index at each time index; None if the two are equal.
    """

    def __init__(
        self,
        unwindowed: Recordings,
        window: int,
        segments: np.ndarray,
        row_order: np.ndarray | None,
    ) -> None:
        self._unwindowed, self.window = unwindowed, window
        self.is_list, self.starts = unwindowed.is_list, unwindowed.starts
        self.columns, self.dtype = unwindowed.columns, unwindowed.dtype
        self.row_count = unwindowed.row_count
        self.row_shape = (window, *unwindowed.row_shape)
        self.row_size = window * unwindowed.row_size
        self._segments, self._row_order = segments, row_order
        self._segment_starts = np.ascontiguousarray(segments[:, 0])
        self._time_indices = None if row_order is None else np.argsort(row_order)
        self._jitter: np.ndarray | None = None
        self._lag = 0

    @property
    def unwindowed(self) -> Recordings:
        return self._unwindowed

    @property
    def first_window_ends(self) -> np.ndarray:
        """The time index at which each segment's first complete window ends."""
        return self._segment_starts + self.window - 1

    def add_lag_jitter(self, max_lag_jitter: int, lag: int) -> "Windows":
        """Return a copy in which each window ends 0 to `max_lag_jitter` rows earlier.

        The shifts are random with a fixed seed. No window moves before its segment's first
        complete window, or across the time index `lag` rows after that one.
        """
        jittered = copy.copy(self)
        jittered.max_lag_jitter, jittered._lag = max_lag_jitter, lag
        jittered._jitter = np.random.default_rng(0).integers(
            max_lag_jitter + 1, size=self.row_count, dtype="int32"
        )
        return jittered

    def read_range(self, start: int, stop: int) -> np.ndarray:
        return self.take_rows(np.arange(start, min(stop, self.row_count)))

    def take_rows(self, rows: np.ndarray, *, copy: bool = False) -> np.ndarray:
        end_indices = rows if self._time_indices is None else self._time_indices[rows]
        segment_indices = np.searchsorted(self._segment_starts, end_indices, side="right") - 1
        starts, stops = self._segments[segment_indices].T
        min_end_indices = np.minimum(starts + self.window, stops) - 1
        if self._jitter is not None:
            min_end_indices += self._lag * (end_indices >= min_end_indices + self._lag)
            end_indices = end_indices - self._jitter[end_indices]
        end_indices = np.maximum(end_indices, min_end_indices)
        offsets = np.arange(1 - self.window, 1)
        time_indices = np.maximum(end_indices[:, None] + offsets, starts[:, None]).ravel()
        row_indices = time_indices if self._row_order is None else self._row_order[time_indices]
        return self.unwindowed.take_rows(row_indices, copy=True).reshape(len(rows), *self.row_shape)

    def find_rows_without_window(self) -> np.ndarray:
        lengths = np.diff(self._segments)[:, 0]
        time_indices = np.flatnonzero(np.repeat(lengths < self.window, lengths))
        return time_indices if self._row_order is None else np.sort(self._row_order[time_indices])

    def apply_windows(self, other: Recordings) -> Recordings:
        return Windows(other, self.window, self._segments, self._row_order)

    def get_unwindowed_pairs(self) -> PairIndex:
        """Return the lag-1 pairs of `unwindowed`, in the segments longer than `window`."""
        is_long = self._segments[:, 1] - self._segments[:, 0] > self.window
        return PairIndex(self._segments[is_long], 1, self._row_order)
