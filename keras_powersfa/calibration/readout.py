"""`solve_readout`: the optimal last `Dense` layer of a trained network, in closed form."""

from typing import Any

import keras
import numpy as np

from keras_powersfa._backend import private
from keras_powersfa._backend.threads import limit_blas_threads
from keras_powersfa._closed_form.slowness import solve_regularized_sfa
from keras_powersfa._data.validation import validate_real
from keras_powersfa.batches.reading import CalibrationData
from keras_powersfa.calibration import exact
from keras_powersfa.calibration.probe import Probe, are_close, find_whitening_layers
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
        floor: A ridge against overfitting, from 0 to 1. This fraction of the hidden units' mean
            variance is subtracted from the diagonal of their covariance, which penalises large
            weights. `PowerSFA` tries 0, 0.1 and 1 on validation rows.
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
    data = CalibrationData(batches, time_axis, batch_size, steps)
    validate_real("floor", floor, "[0, 1]")
    probe, _, x = exact.prepare_probe(model, data)
    widths = {layer.mean.shape[0] for layer in find_whitening_layers(model)}
    candidates = [w for w in private.get_nested_layers(model) if _is_candidate(w, widths)]
    probe = Probe(model, data.time_axis, probe.block_size, candidates)
    dense, whitening = _find_readout(probe, x)
    with exact.restore_weights_on_error([model]):
        if len(find_whitening_layers(model)) > 1:
            exact.calibrate_on_data(model, data)  # Afterwards, it would change the readout's input.
        with limit_blas_threads():
            moments = exact.compute_input_moments(probe, data, dense, whitening)
        exact.require_pairs(moments, dense)
        precision = exact.get_precision(dense, dense.compute_dtype)
        matrix = solve_regularized_sfa(moments, floor, dense.units, dtype=precision)
        exact.require_rank(model, dense, len(matrix), dense.units)
        dense.set_weights([matrix.T, -matrix @ moments.mean][: 1 + dense.use_bias])
        whitening.total_weight.assign(0.0)  # Its moving statistics no longer apply.
        return exact.calibrate_on_data(model, data)


def _is_candidate(layer: Any, widths: set[int]) -> bool:
    if type(layer) not in (keras.layers.Dense, PreciseDense) or not layer.built:
        return False
    is_linear = layer.activation is keras.activations.linear
    return is_linear and layer.units in widths and layer.kernel.shape[0] <= MAX_HIDDEN_WIDTH


def _find_readout(probe: Probe, x: Any) -> tuple[keras.layers.Dense, Whitening]:
    """Return the last `Whitening`, preceded by the `Dense` whose output is its input."""

    def is_connected(dense: keras.layers.Dense) -> bool:
        activations = probe.run_model(x)[0]
        return are_close(activations[dense].outputs, activations[whitening].inputs)

    layers = list(probe.run_model(x)[0])
    whitening: Any = next((layer for layer in layers[::-1] if isinstance(layer, Whitening)), None)
    for dense in reversed(layers[: layers.index(whitening)] if whitening else []):
        if isinstance(dense, Whitening) or not is_connected(dense):
            continue
        weights = dense.get_weights()
        dense.set_weights([1 - weight for weight in weights])  # Rules out a coincidence.
        is_readout = is_connected(dense)
        is_readout &= not probe.affects_other_outputs(whitening, x, dense.kernel)
        dense.set_weights(weights)
        if is_readout:
            return dense, whitening
    raise ValueError(
        "`solve_readout` needs a model that ends in a `Dense` without activation, of at most "
        f"{MAX_HIDDEN_WIDTH} inputs, and then `Whitening`. No other layer may read these two."
    )
