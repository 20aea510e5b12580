"""Gives the features of a calibration the signs of the previous one."""

from typing import Any

import numpy as np

from keras_powersfa._backend.inference import count_samples, take_samples
from keras_powersfa._backend.replicas import gather_from_processes
from keras_powersfa.batches.reading import Batch
from keras_powersfa.calibration.probe import Probe
from keras_powersfa.layers import Whitening

_SAMPLE_COUNT = 128


class SignReference:
    """A few of the model's inputs, and the features that a calibrated `layer` gave them.

    The layer's matrix alone would not do: the loss is invariant to the basis of the layer's input,
    so training lets that basis drift.
    """

    def __init__(self, probe: Probe, layer: Whitening, sample: list[Batch]) -> None:
        self.probe, self._layer, self.matrix = probe, layer, layer.matrix.numpy()
        stride = -(-sum(count_samples(batch.x) for batch in sample) // _SAMPLE_COUNT)
        self._inputs: list[Any] = [
            take_samples(x, np.arange(0, count_samples(x), stride)) for x, _ in sample
        ]
        self._features = self._compute_features()

    def _compute_features(self) -> np.ndarray:
        outputs = (self.probe.capture_activation(self._layer, x).outputs for x in self._inputs)
        return np.concatenate([values.reshape(-1, len(self.matrix)) for values in outputs])

    def compute_signs(self) -> np.ndarray:
        """Return −1 for each of the layer's current features that opposes its predecessor."""
        overlap = np.sum(self._compute_features() * self._features, axis=0, dtype=np.float64)
        return np.where(sum(gather_from_processes(overlap)) < 0, -1.0, 1.0)


def lacks_sign_reference(layer: Whitening) -> bool:
    """Return whether `layer` holds a calibration, or its rotation, that was loaded or restored."""
    reference, is_calibrated = layer.sign_reference, bool(layer.is_calibrated.numpy())
    if reference is None:
        return is_calibrated or not np.all(np.diag(layer.rotation.numpy()) == 1)
    return is_calibrated and not np.array_equal(reference.matrix, layer.matrix.numpy())
