"""The time of `transform` for one row, and the cost of inputs of new lengths. Requires Linux.

Usage: KERAS_BACKEND=... python benchmarks/latency.py
"""

import warnings
from functools import partial

import numpy as np
from timing import compare_times, get_resident_megabytes, measure_seconds, print_header, print_row

from keras_powersfa import PowerSFA
from keras_powersfa.baselines import LinearSFA
from keras_powersfa.datasets.known import driven_logistic_map, hidden_sine

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print_header(
        "window", "one row, ms", "÷ `LinearSFA`'s", "new length ÷ repeated", "MB per new length"
    )
    for window, x in ((1, hidden_sine()[0]), (10, driven_logistic_map()[0])):
        sfa = PowerSFA(1, window=window, max_epochs=2, random_state=0, verbose=False).fit(x)
        assert not sfa.is_linear_
        linear = LinearSFA(1, window=window).fit(x)
        seconds, linear_seconds = compare_times(
            partial(sfa.transform, x[:window]), partial(linear.transform, x[:window])
        )
        calls = [partial(sfa.transform, x[:length]) for length in range(100, 2000, 97)]
        initial_megabytes = get_resident_megabytes()
        new, repeated = (np.median(list(map(measure_seconds, calls))) for _ in range(2))
        megabytes = (get_resident_megabytes() - initial_megabytes) / len(calls)
        print_row(window, 1000 * seconds, seconds / linear_seconds, new / repeated, megabytes)
