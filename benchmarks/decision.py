"""The error of PCA, `network="linear"` and the default `PowerSFA` against the number of rows.

Usage: python benchmarks/decision.py [--seeds 3] [--figure docs/figures/decision.png]

The error is the unexplained variance of the true features, on 20,000 rows of another trajectory.
"""

import argparse
import time
import warnings

import matplotlib.pyplot as plt
import numpy as np
from scipy.signal import lfilter
from sklearn.decomposition import PCA
from timing import print_header, print_row

from keras_powersfa import PowerSFA
from keras_powersfa.datasets.known import box_walk, unexplained_variance

ROW_COUNTS = (100, 300, 1000, 3000, 10_000, 30_000)
TEST_ROW_COUNT, TEST_SEED = 20_000, 1000
LINE_STYLES = {
    "PCA": {"color": "0.45", "marker": "s"},
    'network="linear"': {"color": "tab:orange", "marker": "o", "markersize": 9},
    "default": {"color": "tab:blue", "marker": "o", "markersize": 4, "linestyle": "--"},
}


def make_linear_mixture(row_count, *, seed):
    """Return 50 noisy mixtures of two slow sources and five weaker white ones, and the slow two."""
    rng, mixing = np.random.default_rng(seed), np.random.default_rng(0).normal(size=(7, 50))
    sources = rng.normal(size=(row_count, 7))
    for column, rho in zip(sources.T, np.exp([-1 / 30, -1 / 20]), strict=False):
        column[1:] *= np.sqrt(1 - rho**2)
        column[:] = lfilter([1], [1, -rho], column)
    amplitudes = np.array([1, 1, 0.7, 0.7, 0.7, 0.7, 0.7])
    return sources * amplitudes @ mixing + rng.normal(size=(row_count, 50)), sources[:, :2]


PROBLEMS = {
    "Linear mixture, 2 features": make_linear_mixture,
    "Nonlinear mixture (box_walk), 4 features": box_walk,
}


def measure_errors(make_problem, seed_count):
    """Return the errors, of shape (row counts, seeds, methods), and print their medians."""
    test_rows, truth = make_problem(TEST_ROW_COUNT, seed=TEST_SEED)
    component_count = truth.shape[1]
    errors = np.empty((len(ROW_COUNTS), seed_count, len(LINE_STYLES)))
    seconds = np.empty_like(errors)
    print_header("rows", *LINE_STYLES, "networks kept", *(f"{name}, s" for name in LINE_STYLES))
    for row_index, row_count in enumerate(ROW_COUNTS):
        network_count = 0
        for seed in range(seed_count):
            rows, _ = make_problem(row_count, seed=seed)
            default = PowerSFA(component_count, random_state=seed, verbose=False)
            models = PCA(component_count), PowerSFA(component_count, network="linear"), default
            for model_index, model in enumerate(models):
                index, start = (row_index, seed, model_index), time.process_time()
                model.fit(rows)
                seconds[index] = time.process_time() - start
                errors[index] = unexplained_variance(truth, model.transform(test_rows)).mean()
            network_count += not default.is_linear_
        median_errors, median_seconds = np.median([errors[row_index], seconds[row_index]], axis=1)
        print_row(row_count, *median_errors, network_count, *median_seconds)
    return errors


def plot_errors(errors_by_problem):
    figure, all_axes = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    for axes, (title, errors) in zip(all_axes, errors_by_problem.items(), strict=True):
        for values, (label, style) in zip(errors.T, LINE_STYLES.items(), strict=True):
            axes.loglog(ROW_COUNTS, np.median(values, axis=0), label=label, **style)
            limits = values.min(axis=0), values.max(axis=0)
            axes.fill_between(ROW_COUNTS, *limits, color=style["color"], alpha=0.15, linewidth=0)
        axes.set(title=title, xlabel="Training rows")
        axes.set_xticks(ROW_COUNTS, [f"{row_count:,}" for row_count in ROW_COUNTS])
        axes.yaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3)
    all_axes[0].set_ylabel("Unexplained variance on test rows")
    all_axes[0].legend()
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--figure", help="path of the PNG file to write")
    arguments = parser.parse_args()
    # The shortest series cause the warnings about overfitting that the errors quantify.
    warnings.simplefilter("ignore", UserWarning)
    errors_by_problem = {}
    for title, make_problem in PROBLEMS.items():
        print(f"\n{title}")
        errors_by_problem[title] = measure_errors(make_problem, arguments.seeds)
    if arguments.figure:
        plot_errors(errors_by_problem).savefig(arguments.figure, dpi=110)


if __name__ == "__main__":
    main()
