"""`calibrate`: one exact pass over the data for each `Whitening` layer."""

import weakref
from typing import Any

import keras
import numpy as np

from keras_powersfa._backend import private
from keras_powersfa._backend.keras_hooks import get_fit_callbacks
from keras_powersfa._backend.replicas import gather_from_processes
from keras_powersfa._backend.threads import limit_blas_threads
from keras_powersfa._closed_form.moments import Moments
from keras_powersfa._closed_form.slowness import (
    compute_whitening_matrix,
    get_rounding_error,
    solve_linear_sfa,
)
from keras_powersfa._data.caller_warnings import warn
from keras_powersfa.calibration.data import CalibrationData, Evaluate, read_calibration_data
from keras_powersfa.calibration.probe import Probe
from keras_powersfa.calibration.signs import SignReference
from keras_powersfa.layers.whitening import Whitening

# Compiling can take longer than the pass, so a probe is cached for its model's lifetime.
_probe_cache: "weakref.WeakKeyDictionary[keras.Model, Probe]" = weakref.WeakKeyDictionary()


def calibrate(
    model: keras.Model,
    batches: Any,
    *,
    time_axis: int | None = None,
    batch_size: int | None = None,
    steps: int | None = None,
) -> np.ndarray:
    """Make a model's features exactly white on a data set, slowest first, with stable signs.

    It passes over every pair and its rows once, in float64 and in chunks, and changes only the
    stored statistics of the `Whitening` layers, at any depth of nesting. Further training brings
    moving statistics back, so calibrate again after it. Each feature then gets the sign at which it
    correlates positively with its predecessor; for that, a copy of the weights stays in memory.

    A `Whitening` layer whose output feeds other layers gets exact statistics but is not
    reordered, as that would invalidate those layers' weights; if frozen, it is not changed.
    Only this model is examined, so calibrate the outermost one.
    With several processes, all of them must call this.

    Args:
        model: A Keras model that contains a `Whitening` layer.
        batches: The `SeriesBatches` or `GraphBatches` of the data. With `time_axis=1`, any data
            that `fit` takes: arrays, `tf.data`, a torch `DataLoader` or a `PyDataset`. Targets are
            ignored, and a single array of sample weights weights the pairs.
        time_axis: With 1, the features have shape (batch, time, features), and consecutive time
            steps are the pairs.
        batch_size: Clips per forward pass, for arrays; by default 32, or up to 256 small ones.
        steps: The number of batches of clips to read. An infinite dataset needs it.

    Returns:
        The Δ-value of each feature of the model's last `Whitening` layer: the mean squared
        difference over all pairs, weighted by the edges in a graph.

    Raises:
        ValueError: If the network yields fewer independent features than outputs, or NaN; if the
            sampler's inputs are random or differ from its batches'; or if training left a
            `Whitening("power")` layer above its `max_error`, or collapsed by `gamma`.
            The model is then unchanged.

    Example:
        >>> x = np.sin(np.outer(np.arange(5000), [1.0, 0.1]))
        >>> calibrate(keras.Sequential([Whitening()]), SeriesBatches(x)).round(2)
        array([0.01, 0.92])
        >>> transitions = np.stack([x[:-1], x[1:]], axis=1)
        >>> calibrate(keras.Sequential([Whitening()]), transitions, time_axis=1).round(2)
        array([0.01, 0.92])
    """
    return calibrate_on_data(model, read_calibration_data(batches, time_axis, batch_size, steps))


def calibrate_on_data(model: keras.Model, data: CalibrationData) -> np.ndarray:
    sample = data.read_sample(model)
    if not model.built:
        model(sample)
    probe = _probe_cache.get(model)
    if probe is None or probe.time_axis != data.time_axis or not probe.is_current(sample):
        probe = _probe_cache[model] = Probe(model, data.time_axis)
    probe.capture_activations(sample)
    layers = probe.layers
    if probe.unmerged_layers:
        raise ValueError(
            "The model calls one `Whitening` layer several times, and the layer can store only "
            "one set of statistics. Calibrate the sub-model that calls it once, or pass "
            "`time_axis=1` if the calls are time steps."
        )
    if not layers:
        raise ValueError(
            "The model has no `Whitening` layer to calibrate. Add one at its end: "
            "`keras.Sequential([model, Whitening()])`."
        )
    # During `fit` the error may still fall, and the layer checks it when `fit` ends.
    if get_fit_callbacks() is None:
        for layer in layers:
            layer.require_convergence()
    for layer in layers:
        layer.snapshot.refresh(model)
    original_weights = [layer.get_weights() for layer in layers]
    try:
        # In call order, because calibrating a layer changes the inputs of later layers.
        with limit_blas_threads():
            results = [_calibrate_layer(model, probe, data, sample, layer) for layer in layers]
    except BaseException:
        for layer, weights in zip(layers, original_weights, strict=True):
            layer.set_weights(weights)
        raise
    for layer, deltas in zip(layers, results, strict=True):
        if deltas is not None:
            layer.snapshot.capture(model)
    assert results[-1] is not None
    return results[-1]


def compute_global_moments(data: CalibrationData, evaluate: Evaluate) -> Moments:
    """Return the moments of the values of `evaluate`, over all processes."""
    moments, *others = gather_from_processes(data.compute_moments(evaluate))
    for other in others:
        moments.merge(other)
    return moments


def _calibrate_layer(
    model: keras.Model, probe: Probe, data: CalibrationData, sample: Any, layer: Whitening
) -> np.ndarray | None:
    """Calibrate `layer`, and return the Δ-values of its outputs unless it is an inner layer."""
    signs = SignReference(probe, layer)
    moments = compute_global_moments(data, signs.record_samples(probe.make_evaluator(layer)))
    layer.require_no_collapse(moments)
    frozen_weights = None if layer.trainable else layer.get_weights()
    layer.set_statistics(moments.mean, moments.covariance)
    feeds_layers = _feeds_other_layers(probe, sample, layer)
    if feeds_layers and frozen_weights is not None:
        layer.set_weights(frozen_weights)
    if feeds_layers and layer is not probe.layers[-1]:
        return None
    _require_pairs(moments, layer)
    whitening = _compute_full_rank_whitening(
        moments, probe.get_input_precision(layer), model, layer
    )
    if not feeds_layers:
        deltas, matrix = solve_linear_sfa(moments, whitening)
        layer.set_matrix(signs.align_signs(matrix, moments.mean, moments.covariance))
        return deltas
    if layer in probe.rearranged_layers:
        raise ValueError(
            f"The outputs of layer {layer.name!r} are not an output of the model, and have no "
            "time axis. Whiten after stacking the time steps, in the shape (batch, time, features)."
        )
    warn(
        f"The features of layer {layer.name!r} were not reordered, because other layers read "
        "them. For ordered features, branch those layers off before the whitening."
    )
    matrix = layer.matrix.numpy()
    return np.sum(matrix @ moments.step_covariance * matrix, axis=1)


def _require_pairs(moments: Moments, layer: Whitening) -> None:
    if not moments.step_weight > 0:
        raise ValueError(
            f"The input of layer {layer.name!r} has no pairs of positive weight. With "
            "`time_axis=1`, it needs the shape (batch, time, features) and at least 2 time steps."
        )


def _compute_full_rank_whitening(
    moments: Moments, dtype: str, model: keras.Model, layer: Whitening
) -> np.ndarray:
    matrix = compute_whitening_matrix(moments, get_rounding_error(dtype, computed=True))
    rank, width = matrix.shape
    if rank < width:
        raise ValueError(
            f"The network yields only {rank} independent features on this data, but layer "
            f"{layer.name!r} has {width}: its input has rank {rank}. Use fewer outputs, and check "
            f"for dead units and too few rows or columns.{describe_narrow_layers(model, width)}"
        )
    return matrix


def describe_narrow_layers(model: keras.Model, width: int) -> str:
    """Return a sentence of advice if `model` has `Dense` layers of under `width` units."""
    names = [
        repr(layer.name)
        for layer in private.get_nested_layers(model)
        if isinstance(layer, keras.layers.Dense) and layer.units < width
    ]
    return f" These layers have under {width} units: {', '.join(names)}." if names else ""


def _feeds_other_layers(probe: Probe, sample: Any, layer: Whitening) -> bool:
    """Return whether rotating the layer's output changes a model output other than itself.

    Testing a rotation works for subclassed models too, whose graph cannot be inspected.
    """
    matrix = layer.matrix.numpy()
    before = probe.capture_activations(sample)
    layer.set_matrix(-np.roll(matrix, 1, axis=0))
    after = probe.capture_activations(sample)
    layer.set_matrix(matrix)
    return probe.has_other_output_changed(layer, before, after)
