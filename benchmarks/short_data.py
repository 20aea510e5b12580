"""`PowerSFA` against PCA and linear SFA on short series, scored on rows that none was fitted to.

Usage: python benchmarks/short_data.py [--seeds 5] [PROBLEM ...]

The temperatures and the plant require POWERSFA_DATA.
"""

import argparse
import os
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from scipy.signal import lfilter
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from timing import print_header, print_row

from keras_powersfa import PowerSFA, delta_values
from keras_powersfa.baselines import LinearSFA
from keras_powersfa.datasets.known import unexplained_variance


def get_data_path(name):
    return Path(os.environ["POWERSFA_DATA"], name)


def make_decays(rng, row_count, timescales):
    """Return stationary AR(1) columns of unit variance."""
    columns = []
    for rho in np.exp(-1 / np.array(timescales)):
        innovations, start = np.sqrt(1 - rho**2) * rng.normal(size=row_count), rng.normal()
        columns.append(lfilter([1], [1, -rho], innovations, zi=[start])[0])
    return np.transpose(columns)


def compute_test_deltas(model, x, lag=1):
    features = model.transform(x)
    return delta_values(features, lag) / features.var(axis=0)


def score_temperatures(fit, seed):
    """Return the slowest Δ of the last six years, and the R² of their Niño 3.4 index."""
    data = np.load(get_data_path("sea_surface_temperature.npz"))
    celsius = data["celsius"].astype("float32").reshape(18, 12, 28, 128)
    grids = (celsius - celsius[:12].mean(axis=0)).reshape(216, 28, 128)
    is_in_region = np.outer(abs(data["latitude"]) <= 5, abs(data["longitude"] - 215) <= 25)
    index = np.nanmean(grids[:, is_in_region], axis=1)
    # Only `PowerSFA` takes the grid.
    x = grids if isinstance(fit, partial) else grids[:, ~np.isnan(grids[0])]
    y = fit(x[:144], 4).transform(x)
    r_squared = LinearRegression().fit(y[:144], index[:144]).score(y[144:], index[144:])
    return [delta_values(y[144:], whiten=True)[0], r_squared]


def score_wide_table(fit, seed):
    """Return the unexplained variance of two sources, from 300 rows of 100 noisy columns."""
    rng = np.random.default_rng(seed)
    sources, noise = make_decays(rng, 20_300, [100, 20]), make_decays(rng, 20_300, [1.5] * 100)
    x = sources @ rng.normal(0, 0.3, (2, 100)) + noise
    return [unexplained_variance(sources[300:], fit(x[:300], 2).transform(x[300:])).mean()]


def score_plant(fit, seed):
    """Return the Δ-values of the first three of 33 features, on another normal run."""
    training, test = (
        np.loadtxt(get_data_path(f"tennessee_eastman/{name}.dat")) for name in ("d00_te", "d00")
    )
    continuous = np.r_[:22, 41:52]
    return compute_test_deltas(fit(training[:, continuous], 33), test.T[:, continuous])[:3]


def score_white_noise(window, fit, seed):
    """Return the lowest Δ on the training rows, for a true 2."""
    x = np.random.default_rng(seed).normal(size=(3000, 10))
    return [compute_test_deltas(fit(x, 2, window=window), x, window).min()]


def score_independent_columns(fit, seed):
    """Return the lowest Δ that is reported for new rows, or else the training Δ, for a true 1."""
    x = make_decays(np.random.default_rng(seed), 900, [1 / np.log(2)] * 120)
    model = fit(x, 2, distinct=True, max_epochs=3)
    return [getattr(model, "held_out_delta_values_", compute_test_deltas(model, x)).min()]


PROBLEMS = {
    "temperatures": score_temperatures,
    "wide table": score_wide_table,
    "plant": score_plant,
    "white noise": partial(score_white_noise, 1),
    "white noise, window": partial(score_white_noise, 12),
    "independent columns": score_independent_columns,
}


def fit_power_sfa(x, count, results, **options):
    start = time.process_time()
    sfa = PowerSFA(count, verbose=False, **options).fit(x)
    results.append((sfa.is_linear_, time.process_time() - start))
    return sfa


def fit_pca(x, count, **_):
    return PCA(count, random_state=0).fit(x)


def fit_linear_sfa(x, count, window=1, **_):
    return LinearSFA(count, window=window).fit(x)


def format_ranges(scores):
    limits = zip(np.min(scores, axis=0), np.max(scores, axis=0), strict=True)
    return "; ".join(" to ".join(dict.fromkeys(f"{v:.3g}" for v in pair)) for pair in limits)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", default=list(PROBLEMS))
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    seeds = range(options.seeds)
    print_header("problem", "`PowerSFA`", "PCA", "`LinearSFA`", "linear results", "seconds")
    for name in options.problems:
        results, score = [], PROBLEMS[name]
        scores = [
            [score(partial(fit_power_sfa, results=results, random_state=s), s) for s in seeds],
            *([score(fit, seed) for seed in seeds] for fit in (fit_pca, fit_linear_sfa)),
        ]
        is_linear, seconds = np.transpose(results)
        print_row(name, *map(format_ranges, scores), int(is_linear.sum()), np.median(seconds))
    x = make_decays(np.random.default_rng(0), 10_000, np.geomspace(1, 100, 50))
    fit_power_sfa(x, 5, results := [], network="linear")
    print(f'\n`network="linear"` on 10,000 rows by 50 columns: {results[0][1]:.2f} s')
