"""`PowerSFA` with its defaults against linear SFA, on the test half of several kinds of series.

Usage: python benchmarks/defaults.py
"""

import numpy as np
from series import SERIES_CONFIGS
from timing import print_header, print_row

from keras_powersfa import PowerSFA, delta_values
from keras_powersfa.baselines import LinearSFA


def compute_delta_ratios(config, seed):
    """Return the test Δ of each of two `PowerSFA` features, divided by that of linear SFA."""
    row_count = 2 * config.training_row_count
    x = config.make_series(np.random.default_rng(seed), row_count)
    train, test = np.split(x.reshape(row_count, -1), 2)
    models = PowerSFA(2, random_state=seed, verbose=False), LinearSFA(2)
    network_deltas, linear_deltas = (
        delta_values(model.fit(train).transform(test), whiten=True) for model in models
    )
    return network_deltas / linear_deltas


if __name__ == "__main__":
    print_header("series", "rows", "first feature's test Δ ÷ linear SFA's", "second feature's")
    for name, config in SERIES_CONFIGS.items():
        ratios_by_feature = np.transpose([compute_delta_ratios(config, seed) for seed in range(3)])
        cells = [", ".join(f"{ratio:.2f}" for ratio in ratios) for ratios in ratios_by_feature]
        print_row(name, f"{config.training_row_count:,}", *cells)
