"""`PowerSFA` with its defaults on real data and on inputs that invite overfitting or underfitting.

Usage: python benchmarks/robustness.py [--seeds 5] [PROBLEM ...]

The Müller-Brown potential, alanine dipeptide and the hippocampus require POWERSFA_DATA.
"""

import argparse
import os
import time
import warnings
from functools import partial

import numpy as np
from problems import load_alanine
from scipy import linalg
from sklearn.neighbors import KNeighborsRegressor
from timing import print_header, print_row

from keras_powersfa import PowerSFA, delta_values
from keras_powersfa.datasets.known import hidden_sine
from keras_powersfa.datasets.maze import generate_maze


def load_arrays(name):
    return np.load(f"{os.environ['POWERSFA_DATA']}/{name}.npz")


def score_mueller_brown(make_estimator, seed):
    """Return the two Δ-values on the rows from 10,000 on."""
    training, test = np.split(load_arrays("mueller_brown")["xy"], [10_000])
    return delta_values(make_estimator(2).fit(training).transform(test), whiten=True)


def score_alanine(make_estimator, seed):
    """Return the summed Δ on two test runs. Each seed holds out a different two."""
    runs, start = load_alanine(os.environ["POWERSFA_DATA"])[0], 2 * (seed % 5)
    sfa = make_estimator(3).fit(runs[:start] + runs[start + 2 :])
    return [delta_values(sfa.transform(runs[start : start + 2]), whiten=True).sum()]


def score_hippocampus(make_estimator, seed):
    """Return the median position error in pixels on the last quarter."""
    data = load_arrays("hippocampus")
    counts, position, split = data["counts"], data["position"], len(data["counts"]) * 3 // 4
    y = make_estimator(8, window=10).fit(counts[:split]).transform(counts)
    predicted = KNeighborsRegressor(25).fit(y[:split], position[:split]).predict(y[split:])
    return [np.median(np.linalg.norm(predicted - position[split:], axis=1))]


def score_flag(make_estimator, seed):
    """Return the correlation with the hidden sine, beside a flag that is set for 300 rows."""
    x, sine = hidden_sine(seed=seed)
    is_set = np.isin(np.arange(len(x)), range(4000, 4300))
    y = make_estimator(1).fit_transform(np.c_[x, is_set])
    return [abs(np.corrcoef(y.T, sine.T)[0, 1])]


def score_categories(make_estimator, seed):
    """Return the test Δ of the hidden sine (0.0004) beside 60 one-hot columns, mostly rare."""

    def make_rows(data_seed):
        x, weights = hidden_sine(seed=data_seed)[0], np.arange(1.0, 61) ** -2
        codes = np.random.default_rng(data_seed + 31).choice(60, len(x), p=weights / weights.sum())
        return np.c_[x, np.eye(60)[codes]]

    y = make_estimator(1).fit(make_rows(seed)).transform(make_rows(seed + 100))
    return delta_values(y, whiten=True)


def score_maze(size, make_estimator, seed):
    """Return the mean cosine to ten exact eigenvectors: ours, and that of the tabular solution."""
    rng = np.random.default_rng(seed)
    cells, successors = generate_maze(size, rng)
    states = [rng.integers(len(cells), size=20_000)]
    for _ in range(50):
        states.append(successors[states[-1], rng.integers(4, size=20_000)])
    episodes = np.array(states).T

    def solve_laplacian(starts, ends):
        counts = np.zeros((len(cells), len(cells)))
        np.add.at(counts, (starts, ends), 1)
        degrees = np.diag(counts.sum(axis=0) + counts.sum(axis=1))
        return linalg.eigh(degrees - counts - counts.T, degrees)[1][:, 1:11]

    exact = solve_laplacian(np.arange(len(cells))[:, None], successors)
    ours = make_estimator(10).fit(list(cells[episodes])).transform(cells)
    tabular = solve_laplacian(episodes[:, :-1], episodes[:, 1:])
    return [
        np.cos(linalg.subspace_angles(y - y.mean(axis=0), exact)).mean() for y in (ours, tabular)
    ]


PROBLEMS = {
    "Müller-Brown": score_mueller_brown,
    "alanine": score_alanine,
    "hippocampus": score_hippocampus,
    "flag": score_flag,
    "categories": score_categories,
    "maze 15": partial(score_maze, 15),
    "maze 23": partial(score_maze, 23),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", default=list(PROBLEMS))
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print_header("problem", "seed", "scores", "seconds")
    for name in options.problems:
        for seed in range(options.seeds):
            start = time.perf_counter()
            scores = PROBLEMS[name](partial(PowerSFA, random_state=seed, verbose=False), seed)
            print_row(
                name, seed, ", ".join(f"{s:.3g}" for s in scores), time.perf_counter() - start
            )
