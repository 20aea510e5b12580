"""Converts a fitted baseline to a Keras model, so that gradient training can start from it."""

from typing import Any

import keras
import numpy as np
from sklearn.utils.validation import check_is_fitted

from keras_powersfa._data.validation import validate_choice
from keras_powersfa.baselines._nodes import TanhNode, UnitNormNode
from keras_powersfa.baselines.series import LayerwiseSFA, LinearSFA, QuadraticSFA
from keras_powersfa.layers import PreciseDense, QuadraticExpansion, Whitening


def convert_to_keras(
    baseline: LayerwiseSFA | LinearSFA | QuadraticSFA,
    *,
    whitening: Whitening | None = None,
    dtype: str = "float32",
) -> keras.Sequential:
    """Returns a trainable Keras model whose `predict` gives the baseline's `transform`.

    Each closed-form step becomes a dense layer. The last layer is a `Whitening` that starts as the
    identity, so `fit` with a slowness loss continues from the greedy solution, on all layers at
    once. The model needs no MDP, and shares no weights with the baseline.

    Args:
        baseline: A fitted `LayerwiseSFA`, `LinearSFA` or `QuadraticSFA`.
        whitening: A new layer to end the model with; by default `Whitening()`.
        dtype: `"float32"` or `"float64"`. The baseline computes in float64, and the outputs
            differ by the rounding error of `dtype`, amplified by large means and nearly dependent
            columns. Keras can round a NumPy input to float32; call the model on a float64 tensor.
            On JAX and torch, `"float64"` needs `keras.config.set_x64_mode("explicit_x64")`.

    Returns:
        The model, not yet compiled. It takes the baseline's rows as an array, or windows of them.

    Example:
        >>> x, _ = hidden_sine()
        >>> baseline = LayerwiseSFA(1, widths=[2]).fit(x)
        >>> model = convert_to_keras(baseline)
        >>> np.allclose(model.predict(x, verbose=0), baseline.transform(x), atol=1e-3)
        True
    """
    if not isinstance(baseline, LayerwiseSFA | LinearSFA | QuadraticSFA):
        raise TypeError(
            "`baseline` must be a LayerwiseSFA, LinearSFA or QuadraticSFA; received "
            f"{type(baseline).__name__}."
        )
    check_is_fitted(baseline)
    validate_choice("dtype", dtype, ("float32", "float64"))
    if whitening is None:
        whitening = Whitening(dtype=dtype)
    elif not isinstance(whitening, Whitening) or whitening.built or whitening.dtype != dtype:
        raise ValueError(
            f"`whitening` must be a `Whitening` layer with dtype={dtype!r} that has not been used "
            f"yet, since its weights are overwritten; received {whitening!r}."
        )

    window, row_shape = baseline._fitted_window, baseline._row_shape
    input_shape = row_shape if window == 1 else (window, *row_shape)
    layers = [keras.layers.Flatten(dtype=dtype)] if len(input_shape) > 1 else []
    for stage in baseline.flow_:
        layers += _convert_stage(list(stage.flow), dtype)
    model = keras.Sequential([keras.Input(input_shape, dtype=dtype), *layers, whitening])
    identity = np.eye(model.output_shape[-1])
    whitening.set_statistics(np.zeros(len(identity)), identity)
    whitening.matrix.assign(identity)  # The axes of method "power" are arbitrary here.
    return model


def _convert_stage(nodes: list[Any], dtype: str) -> list[keras.layers.Layer]:
    """Returns the layers for `nodes`: an optional nonlinearity, and then a `SlowNode`."""
    layers = []
    if isinstance(nodes[0], TanhNode):
        layers.append(keras.layers.Activation("tanh", dtype=dtype))
    elif len(nodes) > 1:
        layers.append(QuadraticExpansion(isinstance(nodes[1], UnitNormNode), dtype=dtype))
    solution = nodes[-1].get_solution()
    kernel = solution["matrix"]
    dense = PreciseDense(kernel.shape[1], dtype=dtype)
    dense.build((1, len(kernel)))
    dense.set_weights([kernel, -(solution["origin"] + solution["mean"]) @ kernel])
    return [*layers, dense]
