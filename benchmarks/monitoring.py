"""`SlowFeatureMonitor` and PCA on the Tennessee Eastman plant, fitted on the run d00_te.

Usage: python benchmarks/monitoring.py

It uses the faults in POWERSFA_DATA/tennessee_eastman, or else downloads all 21.
"""

import os
from pathlib import Path

import numpy as np
from scipy import stats
from sklearn.decomposition import PCA
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from timing import compare_times, print_header, print_row

from keras_powersfa.datasets import load_tennessee_eastman
from keras_powersfa.monitoring import SlowFeatureMonitor


def fit_pca_statistics(x):
    """Return a function that gives Hotelling's T² and the squared residual Q of rows."""
    scaler, pca = make_pipeline(StandardScaler(), PCA(17, whiten=True)).fit(x)

    def compute_statistics(rows):
        scores = pca.transform(scaled := scaler.transform(rows))
        residuals = scaled - pca.inverse_transform(scores)
        return np.c_[np.sum(scores**2, axis=1), np.sum(residuals**2, axis=1)]

    return compute_statistics


def fit_pca_alarms(x):
    """Use gamma limits from five held-out blocks, as the monitor does."""
    held_out = np.vstack([fit_pca_statistics(x[a])(x[b]) for a, b in KFold().split(x)])
    scale, compute_statistics = held_out.var(0) / held_out.mean(0), fit_pca_statistics(x)
    limits = stats.gamma.isf(0.01 / 2, held_out.mean(0) / scale, scale=scale)
    return lambda rows: (compute_statistics(rows) > limits).any(axis=1)


def fit_monitor_alarms(x, window):
    monitor = SlowFeatureMonitor(window=window).fit(x)
    return lambda rows: monitor.predict(rows) == -1


def main():
    directory = faults = None
    if data_directory := os.environ.get("POWERSFA_DATA"):
        directory = Path(data_directory, "tennessee_eastman")
        faults = [int(path.name[1:3]) for path in directory.glob("d*_te.dat")]
    data = load_tennessee_eastman(directory, faults=faults)
    x, runs = data["sensors"][:, data["is_continuous"]], data["run"]
    is_training, numbers = runs == "d00_te", np.unique(data["fault"])[1:]
    titles = "false alarms on d00, %", "on all unseen normal rows", "detected, %"
    print_header("model", *titles, *(f"fault {number}" for number in numbers), "`fit`, s")
    for name, fit in {
        "PCA": lambda: fit_pca_alarms(x[is_training]),
        "`window=1`": lambda: fit_monitor_alarms(x[is_training], 1),
        "`window=3`": lambda: fit_monitor_alarms(x[is_training], 3),
    }.items():
        find_alarms = fit()
        alarms = 100 * np.concatenate([find_alarms(x[runs == run]) for run in np.unique(runs)])
        rates = [alarms[data["fault"] == number].mean() for number in numbers]
        normal_rates = (
            alarms[runs == "d00"].mean(),
            alarms[~is_training & (data["fault"] == 0)].mean(),
        )
        print_row(name, *normal_rates, np.mean(rates), *rates, *compare_times(fit))


if __name__ == "__main__":
    main()
