"""The decay time and the period of each slow feature, in rows.

Each feature is treated as a mode whose autocorrelation changes by one complex factor per shift.
White noise scales the autocorrelation at all shifts above 0 alike, so it cancels between two.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from keras_powersfa._closed_form.autocorrelation import Signal, TimeGrid
from keras_powersfa._closed_form.moments import compute_pair_covariance, compute_series_moments
from keras_powersfa._closed_form.slowness import compute_feature_deltas
from keras_powersfa._data.series.pair_index import PairIndex

# Noise, rotation and a start out of equilibrium are significant beyond this many standard errors.
_STANDARD_ERRORS = 3
# Thresholds on the squared t statistic of a decay rate. The i-th slowest process needs i times as
# much, as it is selected from at least i. A timescale is finite beyond two standard errors; its
# upper bound needs about the 95% quantile of a random walk, which is higher.
_MIN_ESTIMATE_STATISTIC, _MIN_BOUND_STATISTIC = 4, 8
_NORMAL_QUANTILE = 1.96
# The feature of rank i needs i + this many cycles in the data. Without any oscillation, the slowest
# features of random walks resemble cosines with i / 2 cycles.
_MIN_EXTRA_CYCLES = 2
# A longer decay adds more sampling error of the signal than it removes error of the noise.
_MAX_DECAY = 0.25
# Any timescale that the duration resolves has shown that decay at this fraction of it.
_MAX_SHIFT_FRACTION = _MAX_DECAY / _MIN_ESTIMATE_STATISTIC


class Kinetics(NamedTuple):
    """One entry per feature. A period is infinite where there is no significant oscillation."""

    timescales: np.ndarray
    periods: np.ndarray


class _Decay(NamedTuple):
    """An amplitude that falls by `factor` ± `error` in `shift` rows."""

    factor: float
    error: float
    shift: int
    period: float = np.inf


def compute_timescales(autocorrelations: np.ndarray, lag: float | np.ndarray) -> np.ndarray:
    """Return the 1/e time of an exponential decay: 0 for autocorrelations ≤ 0, infinite for ≥ 1."""
    with np.errstate(divide="ignore"):
        return lag / np.abs(np.log(np.clip(autocorrelations, 0, 1)))


class KineticsEstimator:
    """Estimates the kinetics of `features`: about white, ordered by Δ, a row per paired row."""

    @np.errstate(divide="ignore", invalid="ignore")
    def __init__(self, features: np.ndarray, pairs: PairIndex, window: int = 1) -> None:
        self._features, self._pairs, self._window = features, pairs, window
        self._grid, count = TimeGrid(pairs), features.shape[1]
        self._duration = pairs.pair_count + (pairs.lag - 1) * pairs.segment_count
        self._symmetric = 1 - compute_feature_deltas(compute_series_moments([features], pairs)) / 2
        # Unlike Δ, the regression of later on earlier features needs no equilibrium.
        joint = compute_pair_covariance(features, pairs)
        self._covariance, self._cross = joint[:count, :count], joint[:count, count:]
        values, vectors = np.linalg.eig(np.linalg.pinv(self._covariance) @ self._cross)
        order = linear_sum_assignment(np.abs(vectors) ** 2, maximize=True)[1]
        self._eigenvalues, self._vectors = values[order], vectors[:, order]
        before, after = (
            np.sum(vectors.conj() * (block @ vectors), axis=0).real[order]
            for block in (self._covariance, joint[count:, count:])
        )
        self._residual_variances = np.abs(after / before - np.abs(self._eigenvalues) ** 2)
        self._peaks = [self._grid.find_first_peak(values, window) for values in features.T]
        self._decays = list(map(self._measure_decay, range(count)))

    @np.errstate(divide="ignore", invalid="ignore")
    def estimate_kinetics(self) -> Kinetics:
        """Use the decay between two shifts where there is noise, and else that over one lag.

        For the latter, 1 − Δ/2 is more precise, unless segments start out of equilibrium.
        """
        pairs, symmetric, decays = self._pairs, self._symmetric, []
        errors = np.sqrt(pairs.lag * np.abs(1 - symmetric**2) / pairs.pair_count)
        slopes = np.diag(self._cross) / np.diag(self._covariance)
        is_relaxing = (np.abs(slopes - symmetric) > _STANDARD_ERRORS * errors).any()
        for index, decay in enumerate(self._decays):
            if np.isinf(decay.period) and (pairs.segment_count == 1 or not is_relaxing):
                decay = decay._replace(factor=symmetric[index])
            decays.append(self._remove_noise(index, decay))
        factors, _, shifts, periods = np.transpose(decays)
        timescales = compute_timescales(factors, shifts)
        timescales[self._find_unresolved(timescales, _MIN_ESTIMATE_STATISTIC)] = np.inf
        return Kinetics(timescales, periods)

    def estimate_at_lag(self) -> np.ndarray:
        """Return rows of the regression's timescales, their 95% bounds, and the periods."""
        factors, errors, shifts, periods = np.transpose(self._decays)
        bounds = factors + np.outer([0, -_NORMAL_QUANTILE, _NORMAL_QUANTILE], errors)
        timescales, low, high = compute_timescales(bounds, shifts)
        high[self._find_unresolved(timescales, _MIN_BOUND_STATISTIC)] = np.inf
        timescales[self._find_unresolved(timescales, _MIN_ESTIMATE_STATISTIC)] = np.inf
        # The errors omit the selection bias that makes a random walk look slower than the data.
        low = np.minimum(low, self._duration / (2 * _MIN_ESTIMATE_STATISTIC))
        return np.stack([timescales, low, high, periods])

    def _make_mode(self, index: int) -> Signal:
        return self._grid.make_signal(self._features @ np.real_if_close(self._vectors[:, index]))

    def _measure_decay(self, index: int) -> _Decay:
        """Return the decay from shift 0, which includes the loss of any noise.

        Two features that rotate into each other give complex eigenvalues. A feature without such
        a partner oscillates only in its own autocorrelation function. Shifts below `window` are
        no evidence: overlapping windows of white noise oscillate too.
        """
        eigenvalue, lag, mode = self._eigenvalues[index], self._pairs.lag, self._make_mode(index)
        error = self._grid.fit_slope(mode(0), mode(lag))[1]
        max_period = self._duration / (index + 1 + _MIN_EXTRA_CYCLES)
        # Blocks underestimate the error if they are shorter than the lag. The eigenvalues of white
        # noise have a radius of √(features) errors.
        max_error = max(error, np.sqrt(self._residual_variances[index] * lag / self._duration))
        min_rotation = (_STANDARD_ERRORS + np.sqrt(len(self._vectors))) * max_error
        if lag >= self._window and abs(eigenvalue.imag) > min_rotation:
            period = 2 * np.pi / abs(self._measure_frequency(mode, eigenvalue, lag))
            if period <= max_period:
                return _Decay(abs(eigenvalue), error / np.sqrt(2), lag, period)
        if (peak := self._peaks[index]) and peak[0] <= max_period:
            period, height = peak
            error = np.sqrt(abs(1 - height**2) * period / self._duration)
            return _Decay(height, error, round(period), period)
        return _Decay(eigenvalue.real, error, lag)

    def _remove_noise(self, index: int, decay: _Decay) -> _Decay:
        """Return the decay between two shifts, or `decay` if there is no noise or no such shift."""
        base, period = max(self._pairs.lag, self._window), decay.period
        signal = feature = self._grid.make_signal(self._features[:, index])
        distance, frequency = float(base), 0.0
        if np.isfinite(period) and (peak := self._peaks[index]):
            # Two delays cancel the negative frequency. Whole periods keep harmonics in phase.
            distance, frequency, delay = peak[0], 2 * np.pi / peak[0], round(peak[0] / 4)
            base, weight = self._window + delay, np.exp(-1j * frequency * delay)

            def signal(shift: int) -> np.ndarray:
                return feature(shift + delay) - weight * feature(shift)
        elif np.isfinite(period):
            signal = self._make_mode(index)
            frequency = self._measure_frequency(signal, self._eigenvalues[index], self._pairs.lag)
        elif not self._has_noise(signal, base):
            return decay
        origin, start = signal(0), signal(base)
        # The error from the noise is small once the signal has lost as much as at the first shift.
        min_decay = np.clip(1 - abs(self._grid.fit_slope(origin, start)[0]), 0, _MAX_DECAY)
        while True:
            shift = round(distance)
            slope, error = self._grid.fit_slope(start, signal(base + shift), instrument=origin)
            if np.isnan(slope):
                return decay
            if frequency:
                frequency = _unwrap_frequency(frequency, slope, shift)
                slope, period = abs(slope), 2 * np.pi / abs(frequency)
            is_significant = 1 - slope.real > _NORMAL_QUANTILE * error
            decay = _Decay(slope.real if is_significant else 1, error, shift, period)
            if 1 - decay.factor > min_decay or shift > _MAX_SHIFT_FRACTION * self._duration:
                return decay
            distance *= 2

    def _measure_frequency(self, mode: Signal, factor: complex, shift: int) -> float:
        angle_per_row = np.angle(self._grid.fit_slope(mode(0), mode(1))[0])
        return _unwrap_frequency(float(angle_per_row), factor, shift)

    def _has_noise(self, signal: Signal, shift: int) -> bool:
        """Whether the autocorrelation at `shift` and the partial one at twice that are positive."""
        first, middle, last = signal(0), signal(shift), signal(2 * shift)
        slope, error = self._grid.fit_slope(first, middle)
        partial = self._grid.fit_slope(first - slope * middle, last - slope * middle)
        return all(a.real > _STANDARD_ERRORS * b for a, b in [(slope, error), partial])

    @np.errstate(divide="ignore", invalid="ignore")
    def _find_unresolved(self, timescales: np.ndarray, min_statistic: float) -> np.ndarray:
        """Return which features cannot be told from a process that never decays.

        In equilibrium, the squared t statistic of a decay rate is duration / (2 timescale). It is
        lower if the variance grows, as in random walks that start at one point.
        """
        eigenvalues, is_real = self._eigenvalues.real, np.isinf([d.period for d in self._decays])
        longest = compute_timescales(np.maximum(self._symmetric, eigenvalues), self._pairs.lag)
        stationarity = (1 - np.clip(eigenvalues, 0, 1) ** 2) / self._residual_variances
        corrected = np.maximum(timescales, longest) / np.fmin(stationarity, 1)
        statistics = self._duration / (2 * np.where(is_real, corrected, timescales))
        is_unresolved = statistics < min_statistic
        order = [index for index in np.argsort(statistics) if is_real[index]]
        thresholds = min_statistic * np.arange(1, len(order) + 1)
        is_unresolved[order] = np.logical_and.accumulate(statistics[order] < thresholds)
        return is_unresolved


def _unwrap_frequency(frequency: float, factor: complex, shift: int) -> float:
    """Return the frequency nearest to `frequency` that gives the angle of `factor` in `shift`."""
    return frequency + float(np.angle(factor * np.exp(-1j * frequency * shift))) / shift
