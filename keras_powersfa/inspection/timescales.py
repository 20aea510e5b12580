"""Timescales over a range of lags, with their uncertainty."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from sklearn.base import clone

from keras_powersfa._closed_form.kinetics import KineticsEstimator
from keras_powersfa._data.io.tensors import convert_to_numpy
from keras_powersfa._data.series.dataset import Series, read_series
from keras_powersfa._data.validation import validate_choice, validate_integer
from keras_powersfa.plots import get_or_create_axes

_AXIS_MARGIN = 1.25
# Infinite bounds are drawn this far above the axis, so that they survive a change of its limits.
_OFF_SCALE = 1e6
_SECONDS_PER_UNIT = {"ms": 1e-3, "s": 1, "min": 60, "h": 3600, "d": 86_400}


@dataclass
class ImpliedTimescales:
    """The result of `implied_timescales`.

    Attributes:
        lags: The lags, in rows.
        timescales: Of shape (lags, components), slowest first, in `unit`. For an oscillation
            it is the decay time of the amplitude. It is infinite where the data shows no decay.
        low: The lower bounds of their 95% intervals.
        high: The upper bounds; infinite where the data cannot tell a process from a constant.
        time_step: The time from one row to the next, in `unit`.
        unit: `"s"` for datetimes, `"rows"` without times, and None for times that are numbers.
        periods: The period beside each of `timescales`; infinite without a significant oscillation.

    Example:
        >>> scan = implied_timescales(LinearSFA(2), two_sources()[0], [1, 5, 20])
        >>> scan.timescales.shape, scan.unit
        ((3, 2), 'rows')
        >>> axes = scan.plot()
    """

    lags: np.ndarray
    timescales: np.ndarray
    low: np.ndarray
    high: np.ndarray
    time_step: float
    unit: str | None
    periods: np.ndarray | None = None

    def plot(self, *, unit: str | None = None, ax: Axes | None = None) -> Axes:
        """Draws the timescales against the lag, and shades those too short for it to resolve.

        Infinite timescales are triangles at the top, and the legend gives the periods.

        Args:
            unit: For datetimes, the unit to convert to: `"ms"`, `"s"`, `"min"`, `"h"` or `"d"`.
                Otherwise, the name of the unit of the times.
            ax: Where to draw.
        """
        unit, scale = unit or self.unit, 1.0
        if self.unit == "s":
            validate_choice("unit", unit, _SECONDS_PER_UNIT)
            scale /= _SECONDS_PER_UNIT[str(unit)]
        ax, order = get_or_create_axes(ax), np.argsort(self.lags)
        lags, suffix = scale * self.lags[order] * self.time_step, f" ({unit})" if unit else ""
        values = scale * np.stack([self.timescales, self.low, self.high])
        visible = values[np.isfinite(values) & (values > 0)]
        visible = visible if visible.size else lags
        bottom, top = visible.min() / _AXIS_MARGIN, visible.max() * _AXIS_MARGIN
        for index, (timescales, low, high) in enumerate(values[:, order].transpose(2, 0, 1)):
            period = np.inf if self.periods is None else scale * np.median(self.periods[:, index])
            label = f"Feature {index + 1}" + (f", period {period:.3g}" if period < np.inf else "")
            (line,) = ax.plot(lags, timescales, "o-", label=label)
            color, is_infinite = line.get_color(), np.isinf(timescales)
            high = high.clip(max=_OFF_SCALE * top)
            ax.fill_between(lags, low, high, color=color, alpha=0.25, linewidth=0)
            style: Any = {"marker": "^", "color": color, "transform": ax.get_xaxis_transform()}
            ax.scatter(lags[is_infinite], np.ones(is_infinite.sum()), clip_on=False, **style)
        ax.set(xlabel=f"Lag{suffix}", ylabel=f"Timescale{suffix}", yscale="log")
        grid = np.linspace(lags[0], lags[-1], 200)
        ax.fill_between(grid, 1e-6 * grid, grid, color="0.85", zorder=0, label="Below the lag")
        ax.set_ylim(bottom, top)
        ax.legend(frameon=False)
        return ax


def implied_timescales(
    estimator: Any,
    X: Any,
    lags: Sequence[int],
    *,
    times: Any = None,
    groups: Any = None,
    sample_weight: Any = None,
) -> ImpliedTimescales:
    """Fit a clone of the estimator at each lag, and find the timescales of its features.

    A real process shows as a plateau. The timescales come from regressing later features on
    earlier ones, so runs may start out of equilibrium. The intervals come from the spread of 50
    blocks of consecutive pairs. They leave out noise in the features themselves, which shortens
    timescales and matters less as the lag grows; `PowerSFA.timescales_` corrects for it.

    SFA misses an oscillation at a lag where its phase is reversed. So features that oscillate are
    also evaluated at the longer lags, and replace those fitted there if they decay more slowly.

    Args:
        estimator: `PowerSFA` or a baseline for series, fitted or not.
        X: The series, as for `SeriesBatches`.
        lags: The lags to try, in rows.
        times: Timestamps, as for `SeriesBatches`. The result is in their unit, or that of a time
            index; datetimes give seconds.
        groups: A label per row, as for `SeriesBatches`.
        sample_weight: A weight per row, as for `SeriesBatches`. Weights correct the distribution
            of a biased simulation, but its timescales remain those of the biased dynamics.

    Example:
        >>> state = np.cumsum(np.random.default_rng(0).random(100_000) < 0.01) % 2
        >>> scan = implied_timescales(LinearSFA(1), state, [1, 10])
        >>> bool((scan.low < 49.5).all() and (scan.high > 49.5).all())
        True
    """
    if not hasattr(estimator, "read_series"):
        raise TypeError(
            "`estimator` must be `PowerSFA` or a baseline for series. Apply the earlier steps of a "
            f"pipeline to `X` first. Received a {type(estimator).__name__}."
        )
    lag_list = [validate_integer("lags", lag) for lag in np.ravel(convert_to_numpy(lags)).tolist()]
    if not lag_list:
        raise ValueError("`lags` is empty.")
    series_arguments = {"times": times, "groups": groups, "sample_weight": sample_weight}
    # Reject a lag that is too long before any fit.
    window = getattr(estimator, "window", 1)
    series = read_series(X, max(lag_list), **series_arguments, window=window, ignore="nan")
    time_step, unit = series.segmentation.time_step, series.segmentation.time_unit
    results: dict[int, np.ndarray] = {}
    oscillating_fits = list[Any]()
    for lag in sorted(set(lag_list)):
        fits = [*oscillating_fits, clone(estimator).set_params(lag=lag).fit(X, **series_arguments)]
        series = fits[-1].read_series(X, **series_arguments)
        tables = [_estimate_at_lag(fitted, series) for fitted in fits]
        with np.errstate(divide="ignore"):
            best = np.argmax([np.exp(-2 * lag / table[0]).sum() for table in tables])
        timescales, *_, periods = table = tables[best]
        oscillating_fits = [fits[best]] if np.isfinite(periods).any() else []
        results[lag] = time_step * table[:, np.argsort(-timescales, kind="stable")]
    timescales, low, high, periods = np.stack([results[lag] for lag in lag_list], axis=1)
    return ImpliedTimescales(np.array(lag_list), timescales, low, high, time_step, unit, periods)


def _estimate_at_lag(fitted: Any, series: Series) -> np.ndarray:
    paired_rows = series.pairs.get_rows(np.arange(series.pairs.row_count))
    features = fitted.compute_features(series.recordings)[paired_rows]
    return KineticsEstimator(features, series.pairs, series.recordings.window).estimate_at_lag()
