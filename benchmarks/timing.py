"""Timing and reporting shared by the benchmarks."""

import mmap
import time
import tracemalloc
from pathlib import Path

import numpy as np


def measure_seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def compare_times(*functions, min_seconds=1.0, min_rounds=3):
    """Return the median seconds per call of each function, after one warm-up call.

    Calls are interleaved, so that drift in the machine's speed affects all functions equally. They
    repeat for at least `min_rounds` rounds and `min_seconds` in total.
    """
    for function in functions:
        function()
    rounds = []
    while len(rounds) < min_rounds or np.sum(rounds) < min_seconds:
        rounds.append([measure_seconds(function) for function in functions])
    return np.median(rounds, axis=0)


def measure_peak_megabytes(function):
    """Return the peak memory that Python and NumPy allocate during the call."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def get_resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6


def print_header(*titles):
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))


def print_row(*cells):
    """Print one row of a Markdown table, with floats rounded to three significant digits."""
    texts = [f"{float(f'{c:.3g}'):g}" if isinstance(c, float | np.floating) else c for c in cells]
    print("|", " | ".join(map(str, texts)), "|", flush=True)
