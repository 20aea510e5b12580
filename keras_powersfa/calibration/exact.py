"""`calibrate`: one exact pass over the data for each `Whitening` layer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np

from keras_powersfa._backend import private
from keras_powersfa._backend.inference import take_samples
from keras_powersfa._backend.ops import is_matmul_rounded
from keras_powersfa._backend.replicas import gather_from_processes
from keras_powersfa._backend.threads import limit_blas_threads
from keras_powersfa._closed_form import slowness
from keras_powersfa._closed_form.moments import Moments, merge_moments
from keras_powersfa._data.caller_warnings import warn
from keras_powersfa.batches.reading import Batch, CalibrationData
from keras_powersfa.calibration.checks import check_model
from keras_powersfa.calibration.probe import Probe, SignReference, find_whitening_layers
from keras_powersfa.layers import PreciseDense, Whitening

# The number of samples on which to test how the layers are connected.
_TEST_SAMPLE_COUNT = 16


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
    stored statistics of the `Whitening` layers, at any depth of nesting. Masked steps count in no
    statistic and no pair. Further training brings moving statistics back, so calibrate again after
    it. Each feature then gets the sign at which it correlates positively with its predecessor; for
    that, about 128 of the inputs stay in memory.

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
            sampler's inputs are random or differ from its batches'; or if the features are
            misleading, as the end of `fit` also checks. The model is then unchanged.

    Example:
        >>> x = np.sin(np.outer(np.arange(5000), [1.0, 0.1]))
        >>> calibrate(keras.Sequential([Whitening()]), SeriesBatches(x)).round(2)
        array([0.01, 0.92])
        >>> transitions = np.stack([x[:-1], x[1:]], axis=1)
        >>> calibrate(keras.Sequential([Whitening()]), transitions, time_axis=1).round(2)
        array([0.01, 0.92])
    """
    return calibrate_on_data(model, CalibrationData(batches, time_axis, batch_size, steps))


def calibrate_on_data(model: keras.Model, data: CalibrationData, is_final: bool = True) -> Any:
    """Run `calibrate`; `is_final` is as for `check_model`."""
    probe, sample, x = prepare_probe(model, data)
    activations = probe.run_model(x)[0]
    if not activations:
        raise ValueError(
            "The model has no `Whitening` layer to calibrate. Add one at its end: "
            "`keras.Sequential([model, Whitening()])`."
        )
    repeated = [a.inputs for a in activations.values() if a.call_count > 1]
    if any(inputs.ndim < 3 for inputs in repeated):
        raise ValueError(
            "The model calls one `Whitening` layer several times, and the layer can store only "
            "one set of statistics. Calibrate the sub-model that calls it once, or pass "
            "`time_axis=1` if the calls are time steps."
        )
    layers = list(activations)
    _check_in_all_processes(probe, sample, is_final)
    with restore_weights_on_error(layers), limit_blas_threads():
        # In call order, because calibrating a layer changes the inputs of later layers.
        deltas = [_calibrate_layer(probe, data, x, w, w is layers[-1]) for w in layers]
    for layer in layers:
        layer.sign_reference = SignReference(probe, layer, sample)
    return deltas[-1]


@contextmanager
def restore_weights_on_error(layers: Sequence[keras.Layer]) -> Iterator[None]:
    original_weights = [layer.get_weights() for layer in layers]
    try:
        yield
    except BaseException:
        for layer, weights in zip(layers, original_weights, strict=True):
            layer.set_weights(weights)
        raise


def prepare_probe(model: keras.Model, data: CalibrationData) -> tuple[Probe, list[Batch], Any]:
    """Build `model`; return a compiled probe, a sample of `data` and a few inputs from it."""
    width = max((layer.mean.shape[0] for layer in find_whitening_layers(model)), default=0)
    sample, block_size = data.read_sample(model, width)
    x = take_samples(sample[0].x, slice(_TEST_SAMPLE_COUNT))
    if not model.built:
        model(x)
    layers = find_whitening_layers(model)
    # Compiling can take longer than the pass, so reuse the probe of the last calibration.
    probe = next((w.sign_reference.probe for w in layers if w.sign_reference), None)
    settings = model, data.time_axis, block_size
    is_reusable = probe is not None and (probe.model, probe.time_axis, probe.block_size) == settings
    if probe is None or not (is_reusable and probe.is_current(x)):
        probe = Probe(*settings)
    for layer in filter(SignReference.is_missing, probe.run_model(x)[0]):
        layer.sign_reference = SignReference(probe, layer, sample)
    return probe, sample, x


def _check_in_all_processes(probe: Probe, sample: list[Batch], is_final: bool) -> None:
    """Each process has its own sample, and one that raised alone would block the others."""
    try:
        check_model(probe, sample, is_final=is_final)
    except ValueError as error:
        gather_from_processes(str(error))
        raise
    if messages := list(filter(None, gather_from_processes(None))):
        raise ValueError(messages[0])


def compute_input_moments(probe: Probe, data: CalibrationData, layer: Any, masked: Any) -> Moments:
    """Return the moments of the inputs of `layer` in all processes, under the mask of `masked`."""

    def evaluate_batch(indices: np.ndarray, x: Any) -> tuple[np.ndarray, np.ndarray | None]:
        activations = probe.run_model(x)[0]
        values, mask = activations[layer].inputs, activations[masked].mask
        if mask is not None:
            values = np.where(mask[..., None], values, 0)
        if not np.isfinite(values).all():
            unit = "row" if probe.time_axis is None else "clip"
            index = indices[np.argwhere(~np.isfinite(values))[0, 0] * len(indices) // len(values)]
            raise ValueError(
                f"The network gives NaN or infinity for {unit} {index}. If training diverged, "
                "scale the inputs, lower the learning rate, or set the optimizer's `clipnorm`."
            )
        return values, mask

    return merge_moments(gather_from_processes(data.compute_moments(evaluate_batch)))


def _calibrate_layer(
    probe: Probe, data: CalibrationData, x: Any, layer: Whitening, is_last: bool
) -> np.ndarray | None:
    """Calibrate `layer`, and return the Δ-values of its outputs unless it is an inner layer."""
    moments = compute_input_moments(probe, data, layer, layer)
    if not moments.count:
        raise ValueError(f"All inputs of layer {layer.name!r} are masked.")
    frozen_weights = None if layer.trainable else layer.get_weights()
    layer.set_statistics(moments.mean, moments.covariance)
    feeds_layers = probe.affects_other_outputs(layer, x, layer.matrix)
    if feeds_layers and frozen_weights is not None:
        layer.set_weights(frozen_weights)
    if feeds_layers and not is_last:
        return None
    activation = probe.capture_activation(layer, x)
    if feeds_layers and activation.is_rearranged:
        raise ValueError(
            f"The outputs of layer {layer.name!r} are not an output of the model, and have no "
            "time axis, as when encoders are whitened separately and then stacked. Whiten after "
            "stacking the time steps, with one layer on the shape (batch, time, features)."
        )
    require_pairs(moments, layer)
    dtype = get_precision(probe.model, activation.inputs.dtype.name)
    rounding_error = slowness.get_rounding_error(dtype, computed=True)
    whitening = slowness.compute_whitening_matrix(moments, rounding_error)
    require_rank(probe.model, layer, *whitening.shape)
    if feeds_layers:
        warn(
            f"The features of layer {layer.name!r} were not reordered, because other layers read "
            "them. For ordered features, branch those layers off before the whitening."
        )
        matrix = layer.matrix.numpy()
        return np.sum(matrix @ moments.step_covariance * matrix, axis=1)
    deltas, matrix = slowness.solve_linear_sfa(moments, whitening)
    if layer.sign_reference is not None:
        layer.matrix.assign(matrix)
        matrix = layer.sign_reference.compute_signs()[:, None] * matrix
    layer.set_matrix(matrix)
    return deltas


def require_pairs(moments: Moments, layer: keras.Layer) -> None:
    if not moments.step_weight > 0:
        raise ValueError(
            f"The input of layer {layer.name!r} has no pairs. With `time_axis=1`, it needs the "
            "shape (batch, time, features), and at least 2 time steps that no mask or "
            "`sample_weight` excludes. With a sampler, it must have no mask."
        )


def require_rank(model: keras.Model, layer: keras.Layer, rank: int, width: int) -> None:
    """Raise a `ValueError` if the input of `layer` has a `rank` below its output `width`."""
    if rank < width:
        dense = [w for w in private.get_nested_layers(model) if isinstance(w, keras.layers.Dense)]
        names = ", ".join(repr(other.name) for other in dense if other.units < width)
        raise ValueError(
            f"The network yields only {rank} independent features on this data, but layer "
            f"{layer.name!r} has {width}: its input has rank {rank}. Use fewer outputs, and check "
            "for dead units, inputs of a tiny scale, and too few rows or columns."
            + (f" These layers have under {width} units: {names}." if names else "")
        )


def get_precision(model: keras.Layer, dtype: str) -> str:
    """Return `dtype`, or `"tensorfloat32"` if this device rounds a float32 product of `model`."""
    is_matmul_rounded.cache_clear()
    layers = private.get_nested_layers(model)
    precise = {id(v) for w in layers if isinstance(w, Whitening | PreciseDense) for v in w.weights}
    has_product = any(len(v.shape) > 1 and id(v) not in precise for v in model.weights)
    return "tensorfloat32" if dtype == "float32" and has_product and is_matmul_rounded() else dtype
