"""Accuracy and run time of windows, distinct sources and timescales, against known solutions.

Usage: python benchmarks/tasks.py [--seeds 3] [phones] [sources] [kinetics] [sizes]

`phones` and `kinetics` require POWERSFA_DATA.
"""

import argparse
import os
import time
import warnings

import numpy as np
from problems import TEST_SEED_OFFSET, load_alanine
from scipy.stats import spearmanr
from sklearn.linear_model import LogisticRegression
from timing import compare_times, measure_peak_megabytes, print_header, print_row

from keras_powersfa import PowerSFA, SeriesBatches
from keras_powersfa.baselines import LinearSFA
from keras_powersfa.datasets import known
from keras_powersfa.inspection import implied_timescales, input_importance


def time_fit(x, component_count, seed, groups=None, **options):
    """Return a fitted `PowerSFA`, and the fit time in seconds."""
    start = time.perf_counter()
    sfa = PowerSFA(component_count, random_state=seed, verbose=False, **options)
    sfa.fit(x, groups=groups)
    return sfa, time.perf_counter() - start


def measure_phones_accuracy(sfa):
    """Fit `sfa` on people 1 to 10, and return the percentage of activities right on the others.

    With None, the features are each window's means and log standard deviations.
    """
    data = dict(np.load(f"{os.environ['POWERSFA_DATA']}/phones.npz"))
    x, activity, recording = data["sensors_milli"], data["activity"], data["recording"]
    is_training_row = data["person"] <= 10
    # Classify windows of 64 rows that start and end in the same one of the activities 1 to 6.
    ends = np.arange(63, len(x), 16)
    ends = ends[np.isin(activity[ends], range(1, 7)) & (activity[ends - 63] == activity[ends])]
    is_training, labels = is_training_row[ends], activity[ends]
    if sfa is None:
        windows = x[ends[:, None] - np.arange(64)] / 1000
        features = np.c_[windows.mean(1), np.log(windows.std(1))]
    else:
        sfa.fit(x[is_training_row], groups=recording[is_training_row])
        features = sfa.transform(x, groups=recording)[ends]
    model = LogisticRegression(max_iter=3000).fit(features[is_training], labels[is_training])
    return 100 * model.score(features[~is_training], labels[~is_training])


def run_phones_benchmark(seed_count):
    print_header("features", "accuracy on people 11 to 14, %")
    print_row("means and log standard deviations", measure_phones_accuracy(None))
    for seed in range(seed_count):
        sfa = PowerSFA(16, window=64, random_state=seed, verbose=False)
        print_row(f"seed {seed}", measure_phones_accuracy(sfa))


def make_long_box_walk(seed):
    """A random walk in a box of 5 by 1. The positions are both the input and the true sources."""
    steps = np.random.default_rng(seed).normal(0, [0.02, 0.1], (50_000, 2))
    positions = np.arccos(np.cos(np.pi * steps.cumsum(axis=0))) * [5, 1]
    return positions, positions


def run_sources_benchmark(seed_count):
    print_header("series", "minimum rank correlation per seed", "`fit`, s")
    for name, make_data, options in [
        ("two mixed sources", known.two_sources, {"distinct": True}),
        ("box of 5 by 1", make_long_box_walk, {"distinct": True}),
        ("logistic map", known.driven_logistic_map, {"window": 10}),
    ]:
        min_correlations, fit_times = [], []
        for seed in range(seed_count):
            x_train, _ = make_data(seed=seed)
            x_test, sources = make_data(seed=seed + TEST_SEED_OFFSET)
            sfa, seconds = time_fit(x_train, sources.shape[1], seed, **options)
            column_pairs = zip(sfa.transform(x_test).T, sources.T, strict=True)
            min_correlations.append(min(abs(spearmanr(*pair).statistic) for pair in column_pairs))
            fit_times.append(seconds)
        print_row(name, ", ".join(f"{r:.3f}" for r in min_correlations), np.median(fit_times))


def run_kinetics_benchmark(seed_count):
    exact_timescales, coverage_counts = np.array([229.4, 33.2, 16.6]), 0
    for seed in range(seed_count):
        x, _ = known.four_wells(seed=seed)
        scan = implied_timescales(PowerSFA(3, random_state=seed, verbose=False), x, [1, 5])
        coverage_counts += (scan.low < exact_timescales) & (exact_timescales < scan.high)
    print_header("four wells, lag", "seeds whose interval covers each timescale")
    for lag, counts in zip(scan.lags, coverage_counts, strict=True):
        print_row(lag, counts.tolist())
    runs, _ = load_alanine(os.environ["POWERSFA_DATA"])
    scan = implied_timescales(PowerSFA(1, random_state=0, verbose=False), runs, [1, 5, 10, 20, 40])
    print_header("alanine, lag", "slowest timescale", "low", "high")
    for row in zip(scan.lags, scan.timescales[:, 0], scan.low[:, 0], scan.high[:, 0], strict=True):
        print_row(*row)
    print_header("components", "slowest `timescales_` at lag 10")
    for component_count in (1, 2, 3, 10):
        sfa, _ = time_fit(runs, component_count, 0, lag=10)
        print_row(component_count, sfa.timescales_[0])


def report_relative_costs(row_count, column_count):
    x = np.random.default_rng(0).standard_normal((row_count, column_count), "float32")
    sfa, batches = LinearSFA(3).fit(x), SeriesBatches(x, window=64)
    windows, _ = batches[0]
    timings = [
        compare_times(lambda: implied_timescales(sfa, x, [1]), lambda: sfa.fit(x), min_rounds=1),
        compare_times(lambda: input_importance(sfa, x), lambda: sfa.transform(x), min_rounds=1),
        compare_times(lambda: batches[0], windows.copy),
    ]
    cells = [f"{1e3 * seconds:.1f} ms ({seconds / baseline:.1f})" for seconds, baseline in timings]
    peak_megabytes = measure_peak_megabytes(lambda: SeriesBatches(x, window=64)[0])
    print_row(f"{row_count:,} × {column_count}", *cells, peak_megabytes)


def run_sizes_benchmark(_):
    titles = "`implied_timescales` (÷ `fit`)", "`input_importance` (÷ `transform`)"
    print_header(
        "rows × columns", *titles, "a batch of windows (÷ a copy)", "its sampler's peak MB"
    )
    report_relative_costs(10_000, 4)
    report_relative_costs(2_000_000, 64)


BENCHMARKS = {
    "phones": run_phones_benchmark,
    "sources": run_sources_benchmark,
    "kinetics": run_kinetics_benchmark,
    "sizes": run_sizes_benchmark,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="*", default=list(BENCHMARKS))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in options.benchmarks:
        BENCHMARKS[name](options.seeds)
