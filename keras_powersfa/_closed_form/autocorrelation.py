"""Relates a feature to its own later values, at any shift within a segment."""

from collections.abc import Callable

import numpy as np
from scipy import fft

from keras_powersfa._data.series.pair_index import PairIndex

# Maps a shift to the value so many rows after the start of each pair; NaN outside its segment.
Signal = Callable[[int], np.ndarray]

_BLOCK_COUNT = 50
# A regression needs this fraction of the pairs to reach its longest shift.
_MIN_PAIR_FRACTION = 0.25
# Autocorrelation functions are computed on this many leading rows.
_MAX_FFT_ROWS = 1 << 19
# The trough and the peak of an autocorrelation function must each exceed this many.
_PEAK_STANDARD_ERRORS = 4


class TimeGrid:
    """Places the paired rows on one time axis, with a gap after each segment."""

    def __init__(self, pairs: PairIndex) -> None:
        indices = np.arange(pairs.row_count)
        is_start, later = pairs.find_pairs_starting_at(indices)
        is_joined = np.maximum.accumulate(later * is_start)[:-1] > indices[:-1]
        steps = np.diff(pairs.get_time_indices(indices)) * is_joined
        # Gaps of the mean segment length at most double the size of the grid.
        self._max_shift = int(steps.sum() // (1 + np.sum(~is_joined)))
        self._positions = np.append(0, np.cumsum(np.where(is_joined, steps, self._max_shift + 1)))
        self._starts = self._positions[is_start]
        self._weights = pairs.get_pair_weights(indices[is_start])
        self._counts = self._sum_products(np.ones(len(indices))[:_MAX_FFT_ROWS]).round().clip(1)

    def make_signal(self, values: np.ndarray) -> Signal:
        grid = np.full(self._positions[-1] + 2, np.nan, np.result_type(values, float))
        grid[self._positions] = values
        # Clipped indices read the last entry, which is NaN.
        return lambda shift: grid[shift if shift <= self._max_shift else -1 :].take(
            self._starts, mode="clip"
        )

    def fit_slope(
        self, predictor: np.ndarray, target: np.ndarray, instrument: np.ndarray | None = None
    ) -> tuple[complex, float]:
        """Return the slope of `target` on `predictor` and its standard error, or NaN for both.

        Noise in `predictor` does not shrink the slope if it is independent of `instrument`.
        """
        columns = [predictor, target] if instrument is None else [instrument, predictor, target]
        is_valid = np.logical_and.reduce([np.isfinite(column) for column in columns])
        if np.count_nonzero(is_valid) < _MIN_PAIR_FRACTION * len(is_valid):
            return np.nan, np.nan
        weights = None if self._weights is None else self._weights[is_valid]
        columns = [column[is_valid] for column in columns]
        for column in columns:
            column -= np.average(column, weights=weights)
        x, y, z = *columns[-2:], columns[0].conj() * (1 if weights is None else weights)
        slope = (z @ y) / (z @ x)
        # Sums over blocks capture heavy tails and the overlap of pairs.
        edges = np.unique(np.arange(_BLOCK_COUNT) * len(z) // _BLOCK_COUNT)
        return slope, np.linalg.norm(np.add.reduceat(z * (y - slope * x), edges)) / abs(z @ x)

    def _sum_products(self, values: np.ndarray) -> np.ndarray:
        positions = self._positions[: len(values)]
        shift_count = min(self._max_shift, positions[-1]) + 1
        padded = np.zeros(fft.next_fast_len(int(positions[-1] + shift_count), real=True))
        padded[positions] = values
        return fft.irfft(np.abs(fft.rfft(padded)) ** 2, len(padded))[:shift_count]

    def find_first_peak(self, values: np.ndarray, min_shift: int) -> tuple[float, float] | None:
        """Return the period and the autocorrelation there, after a significant trough and peak."""
        head = values[:_MAX_FFT_ROWS]
        covariances = self._sum_products(head - head.mean()) / self._counts
        if not (covariances < 0).any():
            return None
        curve, first = covariances / covariances[0], int(np.argmax(covariances < 0))
        quarter_period = first - curve[first] / (curve[first] - curve[first - 1])
        start = int(3 * quarter_period) + 1
        if quarter_period < 1 or start <= min_shift or start >= len(curve):
            return None
        trough = min_shift + np.argmin(curve[min_shift:start])
        peak = start + np.argmax(curve[start : int(5 * quarter_period) + 1])
        # Bartlett's standard error, for a process whose correlation ends after the trough. It
        # applies to Fisher's transform of the noiseless part, whose amplitude may be near 1.
        min_margins = _PEAK_STANDARD_ERRORS / np.sqrt(self._counts[[trough, peak]])
        margins = min_margins * np.sqrt(2 * np.sum(curve[:start] ** 2) - 1)
        amplitude = np.abs(curve[min_shift:start]).max()
        margins = np.maximum(amplitude * np.tanh(margins / amplitude), np.tanh(min_margins))
        third = peak + np.argmax(curve[peak:] < 0)
        if third == peak or (curve[[trough, peak]] * [-1, 1] < margins).any():
            return None
        # Neither damping nor white noise moves the zero crossings. Interpolate them as a sine's.
        period, crossings = 4 * quarter_period, np.array([first, third])
        before, after = curve[crossings - 1], curve[crossings]
        for _ in range(2):
            frequency = 2 * np.pi / period
            angles = np.arctan2(before * np.sin(frequency), before * np.cos(frequency) - after)
            period = np.diff(crossings + angles / frequency).item()
        shift = round(period)
        return period, curve[shift] / np.cos(frequency * (shift - period))
