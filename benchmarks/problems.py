"""The problems of `accuracy.py`. Each has training data, and an error measured on test data."""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import linalg

from keras_powersfa import delta_values
from keras_powersfa.datasets import known

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from alanine import load_alanine

# The test data is generated with the training seed plus this offset.
TEST_SEED_OFFSET = 100


class Problem(NamedTuple):
    runs: list[np.ndarray]  # The training recordings.
    n_features: int
    compute_error: Callable  # Takes a fitted function from rows to features.
    lag: int = 1


def compute_timescales(features, lag=1):
    return -lag / np.log(np.maximum(1 - delta_values(features, lag, whiten=True) / 2, 1e-300))


def make_variance_problem(make_data, n_features, seed):
    """The error is the mean unexplained variance of the true slow features."""
    x_train, _ = make_data(seed=seed)
    x_test, true_features = make_data(seed=seed + TEST_SEED_OFFSET)

    def compute_error(transform):
        return known.unexplained_variance(true_features, transform(x_test)).mean()

    return Problem([x_train], n_features, compute_error)


def make_four_wells_problem(seed):
    """The error is the largest relative error of the three timescales."""
    x_train, _ = known.four_wells(seed=seed)
    x_test, true_features = known.four_wells(seed=seed + TEST_SEED_OFFSET)

    def compute_error(transform):
        ratios = compute_timescales(transform(x_test)) / compute_timescales(true_features)
        return np.abs(ratios - 1).max()

    return Problem([x_train], 3, compute_error)


def make_prinz_problem(seed, lag=5):
    """The error is the relative error of the slowest timescale."""
    from deeptime.data import prinz_potential

    x_train, x_test = (
        prinz_potential().trajectory(np.zeros(1), 200_000, seed=data_seed + 1)
        for data_seed in (seed, seed + TEST_SEED_OFFSET)
    )
    # The reference is a reversible Markov model on 100 bins of `x_test`.
    bin_indices = np.digitize(x_test[:, 0], np.linspace(-1, 1, 101))
    _, states = np.unique(bin_indices, return_inverse=True)
    counts = np.zeros((states.max() + 1,) * 2)
    np.add.at(counts, (states[:-lag], states[lag:]), 1)
    counts += counts.T
    expected_timescale = -lag / np.log(linalg.eigvalsh(counts, np.diag(counts.sum(axis=1)))[-2])

    def compute_error(transform):
        return abs(compute_timescales(transform(x_test), lag)[0] / expected_timescale - 1)

    return Problem([x_train], 3, compute_error, lag)


def make_outlier_problem(seed):
    """The error is the larger of unexplained variance and |std - 1|, on the training inliers."""
    x, true_features = known.hidden_sine(seed=seed)
    outlier_row = 3333
    x[outlier_row, 1] = [30, 300, 1e4, 1e5, 1e6][seed % 5]
    is_inlier = np.arange(len(x)) != outlier_row

    def compute_error(transform):
        y = transform(x[is_inlier])
        return max(known.unexplained_variance(true_features[is_inlier], y)[0], abs(y.std() - 1))

    return Problem([x], 1, compute_error)


def make_alanine_problem(seed):
    """The error is the sum of the Δ-values on the last two of the ten runs."""
    runs, _ = load_alanine(os.environ["POWERSFA_DATA"])

    def compute_error(transform):
        return delta_values([transform(run) for run in runs[8:]], whiten=True).sum()

    return Problem(runs[:8], 3, compute_error)


# Each value takes a seed and returns a `Problem`.
PROBLEMS = {
    "box 4": partial(make_variance_problem, known.box_walk, 4),
    "box 16": partial(make_variance_problem, partial(known.box_walk, 50_000, 16), 16),
    "box 48": partial(make_variance_problem, partial(known.box_walk, 100_000, 48), 48),
    "bent": partial(make_variance_problem, known.bent_gaussian, 5),
    "wells": make_four_wells_problem,
    "prinz": make_prinz_problem,
    "sine, correlated": partial(
        make_variance_problem, partial(known.hidden_sine, n_correlated=2), 2
    ),
    "sine, noise": partial(make_variance_problem, partial(known.hidden_sine, n_noise=38), 30),
    "sine, outlier": make_outlier_problem,
    "carrier": partial(make_variance_problem, known.carrier, 1),
    "alanine": make_alanine_problem,
}
