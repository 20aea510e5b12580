"""Runs a model in inference mode and captures the activations of its `Whitening` layers."""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_powersfa._backend import Tensor, private
from keras_powersfa._backend.ops import compile_inference, is_matmul_rounded
from keras_powersfa.calibration.data import Evaluate
from keras_powersfa.layers.calls import capture_calls, watch_layers
from keras_powersfa.layers.precise import PreciseDense
from keras_powersfa.layers.whitening import Whitening


class Activations(NamedTuple):
    """One input and one output per entry of `Probe.layers`, and the model's flattened outputs."""

    layer_inputs: list[Tensor]
    layer_outputs: list[Tensor]
    model_outputs: list[Tensor]


class Probe:
    """A compiled forward pass of one model.

    With `time_axis`, the activations have clips on axis 0 and time on axis 1. A layer's calls are
    then taken to be time steps, and a matrix to hold its rows clip by clip.

    Attributes:
        layers: The model's `Whitening` layers and the `watched_layers`, in call order; empty until
            the first pass.
        unmerged_layers: Those left out of `layers`, since their several calls are not time steps.
        rearranged_layers: Those in `layers` whose time axis is such an assumption.
    """

    def __init__(
        self, model: keras.Model, time_axis: int | None, watched_layers: Sequence[Any] = ()
    ) -> None:
        # A weak reference, so that a cache of probes does not keep the model alive.
        self._model = weakref.proxy(model)
        self._layer_ids = _get_layer_ids(model)
        self.time_axis, self._watched_layers = time_axis, watched_layers
        self.layers: list[Any] = []
        self.unmerged_layers: list[Any] = []
        self.rearranged_layers: list[Any] = []
        self._input_dtypes: list[str] = []
        self._run_compiled = compile_inference(self._run_model)

    def is_current(self, x: Any) -> bool:
        """Return whether the compiled pass still matches the model on the input `x`.

        Compiling freezes the list of layers and their constants, such as those that `adapt` sets.
        """
        if self._layer_ids != _get_layer_ids(self._model):
            return False
        compiled_inputs = self.capture_activations(x).layer_inputs
        eager_inputs = map(ops.convert_to_numpy, self._run_model(x).layer_inputs)
        return all(
            np.abs(compiled - eager).max()
            <= 1e-4 * np.ptp(eager.reshape(-1, eager.shape[-1]), axis=0).max()
            for compiled, eager in zip(compiled_inputs, eager_inputs, strict=True)
        )

    def _run_model(self, x: Any) -> Activations:
        with capture_calls() as calls, watch_layers(self._watched_layers):
            outputs = self._model(x, training=False)
        sample_count = keras.tree.flatten(x)[0].shape[0]
        self.layers, self.unmerged_layers, self.rearranged_layers = [], [], []
        self._input_dtypes = []
        activations = Activations([], [], keras.tree.flatten(outputs))
        for layer in {id(call.layer): call.layer for call in calls}.values():
            inputs = [call.inputs for call in calls if call.layer is layer]
            shapes = {tuple(tensor.shape) for tensor in inputs}
            if len(inputs) > 1 and (self.time_axis is None or len(shapes) > 1):
                self.unmerged_layers.append(layer)
                continue
            layer_outputs = [call.outputs for call in calls if call.layer is layer]
            self.layers.append(layer)
            self._input_dtypes.append(keras.backend.standardize_dtype(inputs[0].dtype))
            activations.layer_inputs.append(self._arrange(inputs, sample_count))
            activations.layer_outputs.append(self._arrange(layer_outputs, sample_count))
            if activations.layer_inputs[-1] is not inputs[0]:
                self.rearranged_layers.append(layer)
        return activations

    def _arrange(self, tensors: list[Tensor], sample_count: int) -> Tensor:
        if len(tensors) > 1:
            return ops.stack(tensors, axis=1)
        shape = tensors[0].shape
        if self.time_axis is None or (len(shape) > 2 and shape[0] == sample_count):
            return tensors[0]
        return ops.reshape(tensors[0], (sample_count, -1, *shape[1:]))

    def get_input_precision(self, layer: keras.Layer) -> str:
        """Return the dtype that bounds the rounding error in the input of `layer`."""
        is_matmul_rounded.cache_clear()
        precise_weight_ids = {
            id(weight)
            for nested in private.get_nested_layers(self._model)
            if isinstance(nested, Whitening | PreciseDense)
            for weight in nested.weights
        }
        has_plain_matmul = any(
            len(weight.shape) > 1 and id(weight) not in precise_weight_ids
            for weight in self._model.weights
        )
        dtype = self._input_dtypes[self.layers.index(layer)]
        is_rounded = dtype == "float32" and has_plain_matmul and is_matmul_rounded()
        return "tensorfloat32" if is_rounded else dtype

    def capture_activations(self, x: Any) -> Activations:
        """Run the compiled pass on `x`, and return the activations as NumPy arrays."""
        return keras.tree.map_structure(ops.convert_to_numpy, self._run_compiled(self._model, x))

    def make_evaluator(self, layer: keras.Layer, *, returns_outputs: bool = False) -> Evaluate:
        """Return a function that computes the input of `layer` for each chunk of one pass."""
        layer_index, chunk_size = self.layers.index(layer), 0

        def evaluate(indices: np.ndarray, x: Any) -> np.ndarray:
            nonlocal chunk_size
            chunk_size = max(chunk_size, count := len(indices))
            if count < chunk_size:  # Pad, because a new shape would be compiled again.
                padded_indices = np.minimum(np.arange(chunk_size), count - 1)
                x = keras.tree.map_structure(partial(_take_rows, padded_indices), x)
            activations = self._run_compiled(self._model, x)
            tensors = activations.layer_outputs if returns_outputs else activations.layer_inputs
            values = ops.convert_to_numpy(tensors[layer_index])[:count]
            if not returns_outputs and not np.isfinite(values).all():
                unit = "row" if self.time_axis is None else "clip"
                index = indices[np.argwhere(~np.isfinite(values))[0, 0]]
                raise ValueError(
                    f"The network gives NaN or infinity for {unit} {index}. If training diverged, "
                    "scale the inputs, lower the learning rate, or set the optimizer's `clipnorm`."
                )
            return values

        return evaluate

    def is_output_of(self, layer: keras.Layer, activations: Activations, tensor: Tensor) -> bool:
        """Return whether `tensor` equals the output of `layer` in `activations`."""
        expected = activations.layer_outputs[self.layers.index(layer)]
        # The tolerance allows for a cast to half precision.
        return expected.shape == tensor.shape and np.allclose(
            expected, tensor, rtol=1e-2, atol=1e-4
        )

    def has_other_output_changed(
        self, layer: Whitening, before: Activations, after: Activations
    ) -> bool:
        """Return whether a model output other than that of `layer` differs between two passes."""
        return any(
            not np.allclose(old, new, rtol=1e-4, atol=0)
            and not (self.is_output_of(layer, before, old) and self.is_output_of(layer, after, new))
            for old, new in zip(before.model_outputs, after.model_outputs, strict=True)
        )


def _get_layer_ids(model: keras.Model) -> list[int]:
    return [id(layer) for layer in private.get_nested_layers(model)]


def _take_rows(row_indices: np.ndarray, x: Any) -> np.ndarray:
    return (x if isinstance(x, np.ndarray) else ops.convert_to_numpy(x))[row_indices]
