"""Time to read a series and index its pairs, relative to one copy of the same values.

Usage: python benchmarks/inputs.py
"""

from functools import partial

import numpy as np
import pandas as pd
from timing import compare_times, print_header, print_row

from keras_powersfa import SeriesBatches


def make_sampler_factories(x, group_count, rng):
    """Return, for each input format, a function that builds a sampler on the values of `x`."""
    row_count = len(x)
    indices = np.arange(row_count)
    timestamps = pd.date_range("2020", periods=row_count // group_count, freq="s")
    table = pd.DataFrame(x, pd.MultiIndex.from_product([range(group_count), timestamps]))
    times_with_gaps = np.cumsum(1 + (rng.random(row_count) < 0.01))
    jittered_times = indices + rng.uniform(-0.45, 0.45, row_count)
    arrays = np.split(x, group_count)
    tables = [pd.DataFrame(array, timestamps) for array in arrays]
    return {
        "array": partial(SeriesBatches, x),
        "times with gaps": partial(SeriesBatches, x, times=times_with_gaps),
        "jittered times": partial(SeriesBatches, x, times=jittered_times),
        "list of arrays": partial(SeriesBatches, arrays),
        "list of tables": partial(SeriesBatches, tables),
        "(unit, time) index": partial(SeriesBatches, table),
        "list of transitions": partial(SeriesBatches, list(x.reshape(-1, 2, x.shape[1]))),
        "transitions as groups": partial(SeriesBatches, x, groups=indices % (row_count // 2)),
        "interleaved groups": partial(SeriesBatches, x, groups=indices % group_count),
    }


def measure_input_formats(row_count, group_count):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((row_count, 8), "float32")
    cells = {}
    for name, make_sampler in make_sampler_factories(x, group_count, rng).items():
        sampler_seconds, copy_seconds = compare_times(make_sampler, x.copy, min_rounds=2)
        cells[name] = f"{sampler_seconds:.3f} s ({sampler_seconds / copy_seconds:.1f})"
    return cells


if __name__ == "__main__":
    small = measure_input_formats(1_000_000, 10_000)
    large = measure_input_formats(10_000_000, 100_000)
    print_header("time (÷ one copy)", "1,000,000 rows, 10,000 groups", "ten times that")
    for name in small:
        print_row(name, small[name], large[name])
