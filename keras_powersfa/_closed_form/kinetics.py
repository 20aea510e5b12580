"""The decay time and the period of each slow feature, in rows."""

from typing import NamedTuple

import numpy as np

from keras_powersfa._closed_form.moments import compute_series_moments
from keras_powersfa._closed_form.oscillations import find_oscillations, get_duration
from keras_powersfa._closed_form.regression import (
    bootstrap_eigenvalues,
    compute_covariances,
    compute_pair_sums,
    solve_modes,
)
from keras_powersfa._closed_form.slowness import compute_feature_deltas
from keras_powersfa._data.series.pair_index import PairIndex

# The symmetric estimate and the regression differ significantly beyond this many standard errors.
_RELAXATION_STANDARD_ERRORS = 3
# Thresholds on the squared t statistic of a decay rate. The i-th slowest process needs i times as
# much, as it is selected from at least i. A timescale is finite beyond two standard errors; its
# upper bound needs about the 95% quantile of a random walk, which is higher.
_MIN_ESTIMATE_STATISTIC, _MIN_BOUND_STATISTIC = 4, 8
_NORMAL_QUANTILE = 1.96


class Kinetics(NamedTuple):
    """One entry per feature. A period is infinite where there is no significant oscillation."""

    timescales: np.ndarray
    periods: np.ndarray


def compute_timescales(autocorrelations: np.ndarray, lag: float | np.ndarray) -> np.ndarray:
    """Return the 1/e time of an exponential decay: 0 for autocorrelations ≤ 0, infinite for ≥ 1."""
    with np.errstate(divide="ignore"):
        return lag / np.abs(np.log(np.clip(autocorrelations, 0, 1)))


class KineticsEstimator:
    """Estimates the kinetics of `features`: about white, ordered by Δ, a row per paired row."""

    def __init__(self, features: np.ndarray, pairs: PairIndex, window: int = 1) -> None:
        self._pairs, self._sums = pairs, compute_pair_sums(features, pairs)
        self._modes = solve_modes(self._sums)
        self._symmetric = 1 - compute_feature_deltas(compute_series_moments([features], pairs)) / 2
        self._oscillations = find_oscillations(features, pairs, self._modes, window)

    def estimate(self) -> Kinetics:
        """Use 1 − Δ/2, which is more precise, unless segments start out of equilibrium."""
        pairs, symmetric = self._pairs, self._symmetric
        variance, cross = map(np.diag, compute_covariances(self._sums.sum(axis=0)))
        error = np.sqrt(pairs.lag * np.abs(1 - symmetric**2) / pairs.pair_count) * variance
        is_relaxing = np.abs(cross - symmetric * variance) > _RELAXATION_STANDARD_ERRORS * error
        if pairs.segment_count > 1 and is_relaxing.any():
            return self.estimate_by_regression()
        return self._build_kinetics(symmetric)

    def estimate_by_regression(self) -> Kinetics:
        return self._build_kinetics(self._modes.eigenvalues.real)

    def compute_intervals(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and upper 95% bounds of the timescales of `estimate_by_regression`."""
        ranks = np.argsort(np.argsort(-self._modes.eigenvalues.real))
        lower, upper = bootstrap_eigenvalues(self._sums)[:, ranks]
        low = self._compute_timescales(lower, -_NORMAL_QUANTILE)
        high = self._compute_timescales(upper, _NORMAL_QUANTILE)
        # Resampling keeps the selection bias that makes a random walk look slower than the data.
        max_timescale = get_duration(self._pairs) / (2 * _MIN_ESTIMATE_STATISTIC)
        high[self._find_unresolved(_MIN_BOUND_STATISTIC)] = np.inf
        return np.minimum(low, max_timescale), high

    def _build_kinetics(self, autocorrelations: np.ndarray) -> Kinetics:
        timescales = self._compute_timescales(autocorrelations)
        timescales[self._find_unresolved(_MIN_ESTIMATE_STATISTIC)] = np.inf
        periods = np.full(len(timescales), np.inf)
        for index, oscillation in self._oscillations.items():
            periods[index] = oscillation.period
        return Kinetics(timescales, periods)

    def _compute_timescales(
        self, autocorrelations: np.ndarray, standard_errors: float = 0
    ) -> np.ndarray:
        """Oscillating features take the decay of their amplitude, plus `standard_errors`."""
        decays, shifts = (
            autocorrelations.copy(),
            np.full(len(autocorrelations), float(self._pairs.lag)),
        )
        for index, oscillation in self._oscillations.items():
            decays[index] = oscillation.decay + standard_errors * oscillation.error
            shifts[index] = oscillation.shift
        return compute_timescales(decays, shifts)

    def _find_unresolved(self, min_statistic: float) -> np.ndarray:
        """Return which features cannot be told from a process that never decays.

        In equilibrium, the squared t statistic of a decay rate is duration / (2 timescale). It is
        lower if the variance grows, as in random walks that start at one point.
        """
        eigenvalues, duration = self._modes.eigenvalues.real, get_duration(self._pairs)
        is_oscillating = np.isin(np.arange(len(eigenvalues)), list(self._oscillations))
        timescales = self._compute_timescales(np.maximum(self._symmetric, eigenvalues))
        with np.errstate(divide="ignore", invalid="ignore"):
            stationarity = (1 - np.clip(eigenvalues, 0, 1) ** 2) / self._modes.residual_variances
            statistics = duration / (2 * timescales)
            statistics *= np.where(is_oscillating, 1, np.fmin(stationarity, 1))
        is_unresolved = statistics < min_statistic
        order = [index for index in np.argsort(statistics) if not is_oscillating[index]]
        thresholds = min_statistic * np.arange(1, len(order) + 1)
        is_unresolved[order] = np.logical_and.accumulate(statistics[order] < thresholds)
        return is_unresolved
