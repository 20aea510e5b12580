"""Synthetic series on which `defaults.py` checks that the estimator's defaults generalise."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter

from keras_powersfa.datasets.drifting_window import drifting_window


def make_autoregressive(rng, row_count, autocorrelations):
    """Return Gaussian AR(1) sources of unit variance with these lag-1 `autocorrelations`."""
    columns = [
        lfilter([np.sqrt(1 - rho**2)], [1, -rho], rng.normal(size=row_count))
        for rho in autocorrelations
    ]
    return np.stack(columns, axis=1)


def make_linear_mixture(rng, row_count):
    sources = make_autoregressive(rng, row_count, [0.97, 0.95, *[0.2] * 8])
    return sources @ rng.normal(size=(10, 10))


def make_slow_amplitudes(rng, row_count):
    """Slow sources set only the radii of fast rotations, so no linear map recovers them."""
    radii = np.exp(0.3 * make_autoregressive(rng, row_count, [0.99, 0.985]))
    phases = rng.uniform(0, 2 * np.pi, (row_count, 2))
    return np.hstack([radii * np.cos(phases), radii * np.sin(phases)]) @ rng.normal(size=(4, 4))


def make_saturated_mixture(rng, row_count):
    sources = make_autoregressive(rng, row_count, [0.99, 0.985, 0.3, 0.3, 0.3])
    signal = np.tanh(sources @ rng.normal(size=(5, 12)))
    return signal + 0.02 * rng.normal(size=signal.shape)


def make_rare_state_mixture(rng, row_count):
    """A linear mixture that enters a distant state twice in each half, for 1% of all rows."""
    x = make_linear_mixture(rng, row_count)
    offset = 8 * rng.normal(size=10)
    for start in ((np.arange(4) + rng.uniform(0, 0.9, 4)) * row_count / 4).astype(int):
        x[start : start + row_count // 400] += offset
    return x


def simulate_lorenz_system(rng, row_count):
    states = np.empty((5 * row_count, 3))
    x, y, z = rng.normal(size=3) + np.array([0, 0, 25])
    for step in range(len(states)):
        x, y, z = (
            x + 0.05 * (y - x),
            y + 0.005 * (x * (28 - z) - y),
            z + 0.005 * (x * y - 8 / 3 * z),
        )
        states[step] = x, y, z
    return states[::5] + 0.3 * rng.normal(size=(row_count, 3))


def make_drifting_window(rng, row_count):
    frames, _ = drifting_window(row_count, seed=int(rng.integers(1000)))
    return frames


class SeriesConfig(NamedTuple):
    make_series: Callable  # Takes `(rng, row_count)`.
    training_row_count: int  # The test data has the same number of rows.


SERIES_CONFIGS = {
    "linear mixture": SeriesConfig(make_linear_mixture, 10_000),
    "linear mixture, short": SeriesConfig(make_linear_mixture, 300),
    "rare state": SeriesConfig(make_rare_state_mixture, 4_000),
    "saturated mixture": SeriesConfig(make_saturated_mixture, 10_000),
    "saturated mixture, short": SeriesConfig(make_saturated_mixture, 600),
    "slow amplitudes": SeriesConfig(make_slow_amplitudes, 10_000),
    "noisy Lorenz system": SeriesConfig(simulate_lorenz_system, 10_000),
    "drifting window": SeriesConfig(make_drifting_window, 20_000),
}
