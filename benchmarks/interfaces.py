"""Time of each public interface, for a small and a large model, on the backend in KERAS_BACKEND.

Usage: python benchmarks/interfaces.py
"""

import subprocess
import sys
from functools import partial

import keras
import numpy as np
from scipy import sparse
from timing import compare_times, measure_seconds, print_header, print_row

from keras_powersfa import GraphBatches, SeriesBatches, SlownessLoss, Whitening, calibrate
from keras_powersfa.baselines import LinearSFA


def build_mlp(input_count, hidden_width, output_count, *, whiten, clip_length=None):
    hidden = [keras.layers.Dense(hidden_width, "elu") for _ in range(3)]
    head = [keras.layers.Dense(output_count), *([Whitening()] if whiten else [])]
    shape = (input_count,) if clip_length is None else (clip_length, input_count)
    model = keras.Sequential([keras.Input(shape), *hidden, *head])
    model.compile("adam", SlownessLoss(time_axis=None if clip_length is None else 1))
    return model


def measure_interfaces(*, input_count, hidden_width, output_count, batch_size, steps):
    row_count = batch_size * steps
    x = np.random.default_rng(0).standard_normal((row_count, input_count), "float32")
    path_graph = sparse.diags_array([np.ones(row_count - 1)] * 2, offsets=[1, -1])
    series_batches = SeriesBatches(x, batch_size, steps=steps)
    graph_batches = GraphBatches(x, path_graph, batch_size, steps=steps)
    inputs, targets = (np.concatenate(arrays) for arrays in zip(*series_batches, strict=True))
    model = build_mlp(input_count, hidden_width, output_count, whiten=True)
    unwhitened_model = build_mlp(input_count, hidden_width, output_count, whiten=False)
    clips = inputs.reshape(-1, series_batches.run_length, input_count)
    clip_model = build_mlp(
        input_count, hidden_width, output_count, whiten=True, clip_length=clips.shape[1]
    )
    fit, fit_unwhitened = partial(model.fit, verbose=0), partial(unwhitened_model.fit, verbose=0)

    single_batch = SeriesBatches(x, batch_size, steps=1)
    unwhitened_first_step_seconds = measure_seconds(lambda: fit_unwhitened(single_batch))
    first_step_seconds = measure_seconds(lambda: fit(single_batch))
    series_seconds, unwhitened_seconds, graph_seconds, array_seconds, clip_seconds = compare_times(
        lambda: fit(series_batches),
        lambda: fit_unwhitened(series_batches),
        lambda: fit(graph_batches),
        lambda: fit(inputs, targets, batch_size=batch_size, shuffle=False),
        lambda: clip_model.fit(clips, batch_size=len(clips) // steps, verbose=0),
        min_seconds=12,
        min_rounds=4,
    )
    calibrate_seconds, predict_seconds = compare_times(
        lambda: calibrate(model, series_batches),
        lambda: model.predict(x, batch_size, verbose=0),
        min_seconds=4,
    )
    (linear_sfa_seconds,) = compare_times(lambda: LinearSFA(output_count).fit(x), min_rounds=1)
    first_step_ratio = first_step_seconds / unwhitened_first_step_seconds
    return {
        "`fit` step, ms": 1e3 * series_seconds / steps,
        "`fit` ÷ the same without whitening": series_seconds / unwhitened_seconds,
        "`SeriesBatches` ÷ arrays": series_seconds / array_seconds,
        "`GraphBatches` ÷ arrays": graph_seconds / array_seconds,
        "clips ÷ `SeriesBatches`": clip_seconds / series_seconds,
        "first step, s": first_step_seconds,
        "first step ÷ the same without whitening": first_step_ratio,
        "`predict`, thousand rows a second": row_count / predict_seconds / 1e3,
        "`calibrate` ÷ `predict`": calibrate_seconds / predict_seconds,
        "`LinearSFA.fit` ÷ `predict`": linear_sfa_seconds / predict_seconds,
    }


def measure_import_ratio():
    """Return the time to import Keras and this package, divided by that of Keras alone."""
    code = (
        "from time import perf_counter as now; start = now(); import keras; keras_end = now(); "
        "import keras_powersfa; print((now() - start) / (keras_end - start))"
    )
    return float(
        subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    )


if __name__ == "__main__":
    small = measure_interfaces(
        input_count=45, hidden_width=64, output_count=3, batch_size=512, steps=200
    )
    large = measure_interfaces(
        input_count=1024, hidden_width=1024, output_count=512, batch_size=4096, steps=6
    )
    print_header(keras.backend.backend(), "small", "large")
    for name in small:
        print_row(name, small[name], large[name])
    print_row("import ÷ import of Keras", measure_import_ratio(), "")
