"""Runs a model in inference mode and captures the activations of its `Whitening` layers."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_powersfa._backend import inference, private
from keras_powersfa._backend.calls import capture_calls
from keras_powersfa._backend.inference import count_samples, take_samples
from keras_powersfa._backend.replicas import gather_from_processes
from keras_powersfa.batches.reading import Batch
from keras_powersfa.layers import Whitening

_SIGN_SAMPLE_COUNT = 128


class Activation(NamedTuple):
    """What a layer received and returned for one batch.

    With `time_axis`, the arrays have clips on axis 0 and time on axis 1. Several calls are then
    taken to be time steps, and a matrix to hold its rows clip by clip. Other calls are joined
    into one matrix.

    Attributes:
        mask: False for masked rows, in the shape of `inputs` without the last axis; or None.
        is_rearranged: Whether the layer's own input had another shape.
    """

    inputs: np.ndarray
    outputs: np.ndarray
    mask: np.ndarray | None
    call_count: int
    is_rearranged: bool

    def get_valid_rows(self) -> np.ndarray:
        rows = self.inputs.reshape(-1, self.inputs.shape[-1])
        return rows if self.mask is None else rows[self.mask.ravel()]


class Probe:
    """A forward pass of `model` that also returns the activations of `other_layers`.

    With a `block_size`, it is compiled for that many samples.
    """

    def __init__(
        self,
        model: keras.Model,
        time_axis: int | None,
        block_size: int | None = None,
        other_layers: Sequence[Any] = (),
    ) -> None:
        self.model, self.time_axis, self.block_size = model, time_axis, block_size
        self._layers, self._other_layers = private.get_nested_layers(model), other_layers
        self._run: Any = partial(inference.run_inference, model, forward=self._call_model)
        if block_size is not None:
            self._run = inference.compile_inference(model, block_size, self._call_model)

    def _call_model(self, x: Any) -> tuple[dict[tuple[int, int], Any], list[Any]]:
        with capture_calls(self._other_layers) as calls:
            outputs = self.model(x, training=False)
        # A compiled function returns only tensors, so the keys identify and order the layers.
        keys = [(order, self._layers.index(layer)) for order, layer in enumerate(calls)]
        outputs = [output for output in keras.tree.flatten(outputs) if output is not None]
        return dict(zip(keys, calls.values(), strict=True)), outputs

    def run_model(self, x: Any) -> tuple[dict[Any, Activation], list[np.ndarray]]:
        """Return each layer's activation, in call order, and the model's flattened outputs."""
        calls, outputs = self._run(x)
        activations = {}
        for (_, index), layer_calls in sorted(calls.items()):
            groups = zip(*layer_calls, strict=False)
            inputs, layer_outputs, *masks = (self._merge_calls(g, count_samples(x)) for g in groups)
            mask = masks[0][..., 0] if masks else None
            is_rearranged = inputs.shape != layer_calls[0][0].shape
            activation = Activation(inputs, layer_outputs, mask, len(layer_calls), is_rearranged)
            activations[self._layers[index]] = activation
        return activations, outputs

    def capture_activation(self, layer: keras.Layer, x: Any) -> Activation:
        return self.run_model(x)[0][layer]

    def _merge_calls(self, arrays: Sequence[np.ndarray], sample_count: int) -> np.ndarray:
        shape = arrays[0].shape
        if len(arrays) > 1:
            if self.time_axis is not None and all(array.shape == shape for array in arrays):
                return np.stack(arrays, axis=1)
            return np.concatenate([array.reshape(-1, shape[-1]) for array in arrays])
        is_clips = len(shape) > 2 and shape[0] == sample_count
        if self.time_axis is None or is_clips or shape[0] % sample_count:
            return arrays[0]
        return arrays[0].reshape(sample_count, -1, *shape[1:])

    def is_current(self, x: Any) -> bool:
        """Return whether the compiled pass still matches the model on the input `x`.

        Compiling freezes the list of layers and their constants, such as those that `adapt` sets.
        """
        if self._layers != private.get_nested_layers(self.model):
            return False
        runs = self.run_model(x)[0], Probe(self.model, self.time_axis).run_model(x)[0]
        return all(
            eager.size and np.abs(compiled - eager).max() <= 1e-4 * np.ptp(eager, axis=0).max()
            for compiled, eager in ([run[w].get_valid_rows() for run in runs] for w in runs[0])
        )

    def affects_other_outputs(self, layer: Any, x: Any, variable: keras.Variable) -> bool:
        """Return whether changing `variable` changes a model output other than that of `layer`.

        Testing this works for subclassed models too, whose graph cannot be inspected.
        """
        value, runs = variable.numpy(), [self.run_model(x)]
        variable.assign(-np.roll(value, 1, axis=0))
        runs.append(self.run_model(x))
        variable.assign(value)
        own = [activations[layer].outputs for activations, _ in runs]
        return any(
            not (np.allclose(*pair, rtol=1e-4, atol=0) or all(map(are_close, own, pair)))
            for pair in zip(runs[0][1], runs[1][1], strict=True)
        )


class SignReference:
    """A few of the model's inputs, and the features that a calibrated `layer` gave them.

    The layer's matrix alone would not do: the loss is invariant to the basis of the layer's input,
    so training lets that basis drift.
    """

    def __init__(self, probe: Probe, layer: Whitening, sample: list[Batch]) -> None:
        self.probe, self._layer, self.matrix = probe, layer, layer.matrix.numpy()
        stride = -(-sum(count_samples(batch.x) for batch in sample) // _SIGN_SAMPLE_COUNT)
        self._inputs = [take_samples(x, np.arange(0, count_samples(x), stride)) for x, _ in sample]
        self._features = self._compute_features()

    def _compute_features(self) -> np.ndarray:
        outputs = (self.probe.capture_activation(self._layer, x).outputs for x in self._inputs)
        return np.concatenate([values.reshape(-1, len(self.matrix)) for values in outputs])

    def compute_signs(self) -> np.ndarray:
        """Return −1 for each of the layer's current features that opposes its predecessor."""
        overlap = np.sum(self._compute_features() * self._features, axis=0, dtype=np.float64)
        return np.where(sum(gather_from_processes(overlap)) < 0, -1.0, 1.0)

    @staticmethod
    def is_missing(layer: Whitening) -> bool:
        """Return whether `layer` holds a calibration, or its rotation, from a file or a backup."""
        reference, is_calibrated = layer.sign_reference, bool(layer.is_calibrated.numpy())
        if reference is None:
            return is_calibrated or not np.all(np.diag(layer.rotation.numpy()) == 1)
        return is_calibrated and not np.array_equal(reference.matrix, layer.matrix.numpy())


def are_close(a: np.ndarray, b: np.ndarray) -> bool:
    """Return whether two activations are equal, up to a reshape and a cast to half precision."""
    a, b = a.ravel(), b.ravel()
    return len(a) == len(b) and np.allclose(a, b, rtol=1e-2, atol=1e-4, equal_nan=True)


def find_whitening_layers(model: keras.Model) -> list[Whitening]:
    layers = private.get_nested_layers(model)
    return [layer for layer in layers if isinstance(layer, Whitening) and layer.built]
