"""Time and resident memory over 100 fits with one input shape, as in a lag scan. Requires Linux.

Usage: python benchmarks/refits.py
"""

import warnings

from timing import get_resident_megabytes, measure_seconds, print_header, print_row

from keras_powersfa import PowerSFA
from keras_powersfa.datasets.known import hidden_sine

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    x, _ = hidden_sine()
    print_header("fit", "seconds", "resident MB")
    for fit_number in range(1, 101):
        sfa = PowerSFA(
            1, lag=1 + fit_number % 10, max_epochs=3, random_state=fit_number, verbose=False
        )
        fit_seconds = measure_seconds(lambda sfa=sfa: sfa.fit(x))
        if fit_number in (1, 2, 10, 50, 100):
            print_row(fit_number, fit_seconds, f"{get_resident_megabytes():.0f}")
