"""Time and peak memory at a typical data size and at ten times that size.

Usage: python benchmarks/scale.py

Writes 1.2 GB to a temporary directory.
"""

import tempfile
from functools import partial

import h5py
import keras
import numpy as np
from scipy import sparse
from timing import measure_peak_megabytes, measure_seconds, print_header, print_row

from keras_powersfa import GraphBatches, SeriesBatches, SlownessLoss, Whitening, calibrate

RNG = np.random.default_rng(0)


def report_costs(name, column_count, make_batches):
    """Print the time and peak memory to validate the data, train one epoch and calibrate."""
    model = keras.Sequential([keras.Input((column_count,)), keras.layers.Dense(4), Whitening()])
    model.compile("adam", SlownessLoss())

    def fit_and_calibrate(steps=None):
        batches = make_batches(steps=steps)
        model.fit(batches, verbose=0)
        calibrate(model, batches)

    fit_and_calibrate(steps=2)  # Warm up, to exclude compilation from the measurements.
    seconds = measure_seconds(fit_and_calibrate)
    print_row(name, seconds, measure_peak_megabytes(lambda: fit_and_calibrate(steps=50)))


def report_series_costs(name, x, lag=1):
    column_count = (x[0] if isinstance(x, list) else x).shape[1]
    report_costs(name, column_count, partial(SeriesBatches, x, lag=lag))


def report_graph_costs(node_count):
    """Measure a ring graph with four random chords from each node: five edges per node."""
    nodes = np.arange(node_count)
    targets = np.c_[np.roll(nodes, 1), RNG.integers(node_count, size=(node_count, 4))].ravel()
    edges = sparse.csr_array((np.ones(len(targets)), (nodes.repeat(5), targets)))
    x, adjacency = RNG.standard_normal((node_count, 16), "float32"), edges + edges.T
    report_costs(f"graph of {node_count:,} nodes", 16, partial(GraphBatches, x, adjacency))


def main(directory):
    print_header("data", "seconds", "peak MB")
    frames = np.memmap(f"{directory}/frames", "uint8", "w+", shape=(300_000, 4096))
    for start in range(0, len(frames), 10_000):
        frames[start : start + 10_000] = RNG.integers(256, size=(10_000, 4096), dtype="uint8")
    frames.flush()
    report_series_costs("uint8 memmap, 30,000 × 4,096 (0.12 GB)", frames[:30_000])
    report_series_costs("uint8 memmap, 300,000 × 4,096 (1.2 GB)", frames)
    with h5py.File(f"{directory}/frames.h5", "w") as file:
        dataset = file.create_dataset("frames", data=frames[:30_000])
        report_series_costs("HDF5, 30,000 × 4,096", dataset)
    table = np.memmap(f"{directory}/table", "float32", "w+", shape=(500_000, 16))
    table[:] = RNG.standard_normal(table.shape, "float32")
    for recording_count in (1_000, 10_000):
        recordings = np.split(table[: 50 * recording_count], recording_count)
        report_series_costs(f"{recording_count:,} memmaps of 50 rows", recordings)
    for lag in (1, 10_000, 100_000):
        report_series_costs(f"memmap of 500,000 rows, lag {lag:,}", table, lag)
    report_graph_costs(100_000)
    report_graph_costs(1_000_000)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(temporary_directory)
