"""`solve_readout`: the optimal last `Dense` layer of a trained network, in closed form."""

from typing import Any

import keras
import numpy as np

from keras_powersfa._backend import private
from keras_powersfa._backend.ops import is_matmul_rounded
from keras_powersfa._backend.threads import limit_blas_threads
from keras_powersfa._closed_form.slowness import solve_regularized_sfa
from keras_powersfa.calibration.data import read_calibration_data
from keras_powersfa.calibration.exact import (
    calibrate_on_data,
    compute_global_moments,
    describe_narrow_layers,
)
from keras_powersfa.calibration.probe import Probe
from keras_powersfa.layers import PreciseDense, Whitening

# Memory is quadratic in the hidden width, and time is cubic.
MAX_HIDDEN_WIDTH = 4096


def solve_readout(
    model: keras.Model,
    batches: Any,
    *,
    floor: float = 0.0,
    time_axis: int | None = None,
    batch_size: int | None = None,
    steps: int | None = None,
) -> np.ndarray:
    """Replace the `Dense` before the whitening by linear SFA of its input, then `calibrate`.

    This removes the noise and bias that batches leave in that layer. Without `floor`, it can only
    make the features slower on these data; with few rows per hidden unit, check them on others.

    Args:
        model: A model whose last `Whitening` reads a `Dense` without activation, of at most 4,096
            inputs. The `Dense` may be nested, or shared between time steps.
        batches: As for `calibrate`.
        floor: A ridge against overfitting, from 0 to 1. A feature's variance then counts only
            above what noise would give it, with this fraction of the units' mean variance on each
            hidden unit. `PowerSFA` tries 0, 0.1 and 1 on validation rows.
        time_axis: As for `calibrate`.
        batch_size: As for `calibrate`.
        steps: As for `calibrate`.

    Returns:
        The Δ-value of each feature, slowest first.

    Raises:
        ValueError: For any other model, or if the hidden layer yields fewer independent features
            than there are outputs. The model is then unchanged.

    Example:
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1), Whitening()])
        >>> x = np.sin(np.outer(np.arange(5000), [1.0, 0.1])) @ [[1, 2], [3, 4]]
        >>> solve_readout(model, SeriesBatches(x)).round(2)
        array([0.01])
    """
    data = read_calibration_data(batches, time_axis, batch_size, steps)
    if not 0 <= floor <= 1:
        raise ValueError(f"`floor` must be from 0 to 1. Received: {floor=}")
    sample = data.read_sample(model)
    if not model.built:
        model(sample)
    probe = Probe(model, data.time_axis, _find_candidates(model))
    dense = _find_readout(probe, sample)
    whitening_layers = [layer for layer in probe.layers if isinstance(layer, Whitening)]
    original_weights = model.get_weights()
    try:
        whitening_layers[-1].snapshot.refresh(model)
        if len(whitening_layers) > 1:
            calibrate_on_data(model, data)  # Doing so afterwards would change the readout's input.
        with limit_blas_threads():
            moments = compute_global_moments(data, probe.make_evaluator(dense))
        is_rounded = type(dense) is not PreciseDense and is_matmul_rounded()
        precision = "tensorfloat32" if is_rounded else dense.compute_dtype
        matrix = solve_regularized_sfa(moments, floor, dense.units, dtype=precision)
        if len(matrix) < dense.units:
            raise ValueError(
                f"The input of layer {dense.name!r} has rank {len(matrix)} on this data, too few "
                f"for its {dense.units} outputs. Use fewer outputs."
                f"{describe_narrow_layers(model, dense.units)}"
            )
        dense.set_weights([matrix.T, -matrix @ moments.mean][: 1 + dense.use_bias])
        whitening_layers[-1].total_weight.assign(0.0)  # Its moving statistics no longer apply.
        return calibrate_on_data(model, data)
    except BaseException:
        model.set_weights(original_weights)
        raise


def _find_candidates(model: keras.Model) -> list[keras.layers.Dense]:
    layers = private.get_nested_layers(model)
    widths = {
        layer.mean.shape[0] for layer in layers if isinstance(layer, Whitening) and layer.built
    }
    return [
        layer
        for layer in layers
        if type(layer) in (keras.layers.Dense, PreciseDense)
        and layer.built
        and layer.activation is keras.activations.linear
        and layer.units in widths
        and layer.kernel.shape[0] <= MAX_HIDDEN_WIDTH
    ]


def _find_readout(probe: Probe, sample: Any) -> keras.layers.Dense:
    """Return the watched `Dense` whose output is the input of the last `Whitening`."""
    before = probe.capture_activations(sample)
    indices = [index for index, layer in enumerate(probe.layers) if isinstance(layer, Whitening)]
    for dense in reversed(probe.layers[: max(indices, default=0)]):
        whitening, inputs = probe.layers[indices[-1]], before.layer_inputs[indices[-1]]
        if isinstance(dense, Whitening) or not probe.is_output_of(dense, before, inputs):
            continue
        weights = dense.get_weights()
        dense.set_weights([1 - weight for weight in weights])
        after = probe.capture_activations(sample)
        dense.set_weights(weights)
        is_readout = probe.is_output_of(dense, after, after.layer_inputs[indices[-1]])
        if is_readout and not probe.has_other_output_changed(whitening, before, after):
            return dense
    raise ValueError(
        "`solve_readout` needs a model that ends in a `Dense` without activation, of at most "
        f"{MAX_HIDDEN_WIDTH} inputs, and then `Whitening`. No other layer may read these two."
    )
