"""Defines which rows form pairs, and which rows enter the statistics.

Two rows form a pair if they are `lag` apart in one segment. A *paired row* belongs to at least one
pair, and counts once. No other row may enter a mean, a covariance or a batch: it adds nothing to
the loss, so a feature could put all its variance there. If pairs have weights, each of a pair's
two rows receives half of its weight.

There are three kinds of index:

- A *row index* refers to the input order.
- A *time index* refers to the order in which each segment is contiguous and runs forward in time.
- A *paired row index* enumerates only the paired rows, in the order of their time indices.
"""

from functools import cached_property

import numpy as np

_MIN_PAIR_COUNT = 20
# Short data, such as a worked example, needs only one pair per this many rows.
_MAX_ROWS_PER_PAIR = 10


def has_too_few_pairs(pair_count: float, max_segment_length: int) -> bool:
    """Whether `pair_count` is too small for data whose longest segment has the given length."""
    return pair_count < min(_MIN_PAIR_COUNT, max_segment_length / _MAX_ROWS_PER_PAIR)


def _locate_in_ranges(
    range_starts: np.ndarray, indices: np.ndarray
) -> tuple[np.ndarray | int, np.ndarray]:
    """Return the last range that starts at or before each index, and the offset from its start.

    The offset is negative for an index before the first range.
    """
    ranges = 0 if len(range_starts) == 1 else np.searchsorted(range_starts[1:], indices, "right")
    return ranges, indices - range_starts[ranges]


class PairIndex:
    """The pairs within a set of segments, computed on demand from the segment bounds.

    Args:
        segments: The start and stop time index of each segment, in ascending order. Segments may
            share rows, but no pairs.
        lag: The distance in rows between the two rows of a pair.
        row_order: The row index at each time index; None if the two are equal.
        weights: For each row index, the weight of the pair that starts there.

    Attributes:
        row_count: The number of paired rows.
        pair_count: The number of pairs.
        segment_count: The number of segments that contain a pair.
    """

    def __init__(
        self,
        segments: np.ndarray,
        lag: int,
        row_order: np.ndarray | None = None,
        weights: np.ndarray | None = None,
    ) -> None:
        self.lag, self._row_order, self.weights = lag, row_order, weights
        self._segments = segments[segments[:, 1] - segments[:, 0] > lag]
        self._pair_counts = self._segments[:, 1] - self._segments[:, 0] - lag
        self.segment_count, self.pair_count = len(self._segments), int(self._pair_counts.sum())
        # The paired rows are the union of each segment's earlier rows and its later rows.
        starts, stops = self._segments.T
        range_starts = np.sort(np.r_[starts, starts + lag], kind="stable")
        range_stops = np.sort(np.r_[stops - lag, stops], kind="stable")
        gaps = np.maximum(range_starts - np.r_[0, range_stops][:-1], 0)
        is_new_range = (gaps > 0) | (np.arange(len(gaps)) == 0)
        # For each contiguous range of paired rows, its first time index and paired row index.
        self._time_starts = range_starts[is_new_range]
        self._paired_starts = self._time_starts - np.cumsum(gaps)[is_new_range]
        self.row_count = int(stops.max(initial=0) - gaps.sum())
        # The paired row indices of each segment's first pair. Their distance holds for all its
        # pairs, and is less than `lag` if there are unpaired rows in between.
        self._earlier_starts = self._get_paired_row_indices(starts)
        self._later_starts = self._get_paired_row_indices(starts + lag)
        self._paired_lags = self._later_starts - self._earlier_starts

    def _get_paired_row_indices(self, time_indices: np.ndarray) -> np.ndarray:
        ranges, offsets = _locate_in_ranges(self._time_starts, time_indices)
        return self._paired_starts[ranges] + offsets

    def get_rows(self, paired_row_indices: np.ndarray) -> np.ndarray:
        """Convert paired row indices to row indices."""
        time_indices = self.get_time_indices(paired_row_indices)
        return time_indices if self._row_order is None else self._row_order[time_indices]

    def get_time_indices(self, paired_row_indices: np.ndarray) -> np.ndarray:
        """Convert paired row indices to time indices."""
        ranges, offsets = _locate_in_ranges(self._paired_starts, paired_row_indices)
        return self._time_starts[ranges] + offsets

    def get_evenly_spaced_pairs(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the earlier and the later row indices of up to `count` evenly spaced pairs."""
        indices = np.unique(np.linspace(0, self.row_count - 1, count, dtype=int))
        earlier, later = self.find_pairs_ending_at(indices)
        return self.get_rows(earlier), self.get_rows(later)

    def find_pairs_ending_at(self, paired_row_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the earlier and the later paired row index of each pair that ends at one given."""
        segment, offsets = _locate_in_ranges(self._later_starts, paired_row_indices)
        is_pair_end = (offsets >= 0) & (offsets < self._pair_counts[segment])
        earlier = self._earlier_starts[segment] + offsets
        return earlier[is_pair_end], paired_row_indices[is_pair_end]

    def find_pairs_starting_at(
        self, paired_row_indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return whether a pair starts at each paired row index, and where it would end."""
        segment, offsets = _locate_in_ranges(self._earlier_starts, paired_row_indices)
        return offsets < self._pair_counts[segment], paired_row_indices + self._paired_lags[segment]

    def get_pair_weights(self, paired_row_indices: np.ndarray) -> np.ndarray | None:
        """Return the weight of the pair that starts at each index, or 0; None if unweighted."""
        if self.weights is None:
            return None
        is_pair_start, _ = self.find_pairs_starting_at(paired_row_indices)
        return self.weights[self.get_rows(paired_row_indices)] * is_pair_start

    def get_row_weights(self, paired_row_indices: np.ndarray) -> np.ndarray | None:
        """Return the weight of each paired row, given ascending indices; None if unweighted."""
        if (weights := self.get_pair_weights(paired_row_indices)) is None:
            return None
        earlier, later = self.find_pairs_ending_at(paired_row_indices)
        weights[np.searchsorted(paired_row_indices, later)] += self.get_pair_weights(earlier)
        return weights / 2

    def apply_weights(self, weights: np.ndarray) -> "PairIndex":
        """Return the pairs whose entry in `weights` is nonzero, with weights scaled to mean 1."""
        is_zero = (weights if self._row_order is None else weights[self._row_order]) == 0
        zero_ranges = np.flatnonzero(np.diff(is_zero, prepend=False, append=False)).reshape(-1, 2)
        pairs = self.filter_by_start_index(zero_ranges, inside=False)
        if pairs.pair_count:
            earlier, _ = pairs.find_pairs_ending_at(np.arange(pairs.row_count))
            pair_weights = weights[pairs.get_rows(earlier)]
            max_weight = pair_weights.max()
            pairs.weights = weights / max_weight / (pair_weights / max_weight).mean()
        return pairs

    def get_chained_rows(self, chain_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the row index at each of `chain_indices`, and whether a pair starts there.

        `chain_indices` refer to the order of the paired rows in which every pair is adjacent: each
        segment's rows 0, lag, 2 lag, …, then 1, lag + 1, and so on.
        """
        if self._chain_order is not None:
            indices = self._chain_order[chain_indices]
            return self.get_rows(indices), self.find_pairs_starting_at(indices)[0]
        segment, offsets = _locate_in_ranges(self._earlier_starts, chain_indices)
        pair_count, chain_count = self._pair_counts[segment], self._paired_lags[segment]
        if self.lag > 1:
            # The first `long_chain_count` chains have one row more than `short_length`.
            short_length, long_chain_count = np.divmod(pair_count + chain_count, chain_count)
            chain, index_in_chain = np.where(
                offsets < long_chain_count * (short_length + 1),
                np.divmod(offsets, short_length + 1),
                np.divmod(offsets - long_chain_count, short_length),
            )
            offsets = chain + index_in_chain * chain_count
        is_pair_start = np.broadcast_to(offsets < pair_count, chain_indices.shape)
        return self.get_rows(self._earlier_starts[segment] + offsets), is_pair_start

    @cached_property
    def _chain_order(self) -> np.ndarray | None:
        """The paired row index at each chain index, if chains cross segments; else None."""
        if (self._segments[1:, 0] >= self._segments[:-1, 1]).all():
            return None
        return np.argsort(self.get_time_indices(np.arange(self.row_count)) % self.lag, stable=True)

    def get_start_indices(self, pair_indices: np.ndarray) -> np.ndarray:
        """Return the time index at which each pair starts. Pairs are enumerated in time order."""
        first_pair_indices = np.cumsum(self._pair_counts) - self._pair_counts
        segment = np.searchsorted(first_pair_indices, pair_indices, side="right") - 1
        return self._segments[segment, 0] + pair_indices - first_pair_indices[segment]

    def slice_pairs(self, start: int, stop: int) -> "PairIndex":
        """Return the pairs from number `start` up to `stop`, in time order."""
        first, last = self.get_start_indices(np.array([start, stop - 1]))
        return self.filter_by_start_index(np.array([[first, last + 1]]), inside=True)

    def filter_by_start_index(self, intervals: np.ndarray, *, inside: bool) -> "PairIndex":
        """Return the pairs that start in one of `intervals` or, with `inside=False`, in none.

        `intervals` has rows of (start, stop) time indices. If fewer than `lag` consecutive pairs
        are removed, the segments on either side overlap.
        """
        start_ranges = self._segments - [0, self.lag]
        boundaries = np.union1d(start_ranges, intervals)

        def is_covered_by(ranges: np.ndarray) -> np.ndarray:
            """For each range between adjacent `boundaries`, whether one of `ranges` contains it."""
            start_count, stop_count = (
                np.searchsorted(np.sort(bounds), boundaries[:-1], "right") for bounds in ranges.T
            )
            return start_count > stop_count

        is_kept = is_covered_by(start_ranges) & (is_covered_by(intervals) == inside)
        kept_bounds = boundaries[np.flatnonzero(np.diff(is_kept, prepend=False, append=False))]
        segments = kept_bounds.reshape(-1, 2) + np.array([0, self.lag])
        return PairIndex(segments, self.lag, self._row_order, self.weights)

    def exclude_time_indices(self, time_indices: np.ndarray, window: int = 1) -> "PairIndex":
        """Return the pairs in which neither window of `window` rows contains `time_indices`."""
        starts = np.concatenate([time_indices, time_indices - self.lag])
        return self.filter_by_start_index(starts[:, None] + np.array([0, window]), inside=False)

    def add_lag_jitter(self, max_lag_jitter: int, extendable_starts: np.ndarray) -> "PairIndex":
        """Return pairs that stay `lag` apart if either row moves up to `max_lag_jitter` rows back.

        A segment whose start is in `extendable_starts` is extended backward and keeps all its
        pairs. Any other segment loses the pairs that could move out of it.
        """
        segments = self._segments.copy()
        is_extendable = np.isin(segments[:, 0], extendable_starts)
        segments[:, 0] += np.where(is_extendable, -max_lag_jitter, max_lag_jitter)
        weights = None
        if self.weights is not None:
            # Each pair keeps its later row and starts earlier, so its weight moves with the start.
            rows = np.arange(len(self.weights)) if self._row_order is None else self._row_order
            weights = np.zeros_like(self.weights)
            weights[rows[:-max_lag_jitter]] = self.weights[rows[max_lag_jitter:]]
        return PairIndex(segments, self.lag + max_lag_jitter, self._row_order, weights)
