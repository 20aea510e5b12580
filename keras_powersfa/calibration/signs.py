"""Gives the features of a calibration the signs of the previous one."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_powersfa._backend.replicas import gather_from_processes
from keras_powersfa.calibration.data import Evaluate
from keras_powersfa.calibration.probe import Probe
from keras_powersfa.layers.whitening import Whitening


class SignReference:
    """Compares new features with those of `layer.snapshot`, on a sample of the calibration pass."""

    def __init__(self, probe: Probe, layer: Whitening) -> None:
        self._probe, self._layer = probe, layer
        self._samples: list[tuple[np.ndarray, Any, np.ndarray]] = []
        self._has_reference = not layer.snapshot.is_empty
        self._needs_samples = self._has_reference and not layer.snapshot.is_current()
        self._previous_matrix = layer.matrix.numpy()

    def record_samples(self, evaluate: Evaluate) -> Evaluate:
        """Wrap `evaluate` to keep chunks 0, 1, 2, 4, 8 and so on, which span the data."""
        chunk_index = 0

        def evaluate_and_record(indices: np.ndarray, x: Any) -> np.ndarray:
            nonlocal chunk_index
            values = evaluate(indices, x)
            if self._needs_samples and chunk_index & (chunk_index - 1) == 0:
                self._samples.append((indices, x, values))
            chunk_index += 1
            return values

        return evaluate_and_record

    def align_signs(
        self, matrix: np.ndarray, mean: np.ndarray, covariance: np.ndarray
    ) -> np.ndarray:
        """Negate the rows of `matrix` whose features correlate negatively with their previous."""
        if not self._has_reference:
            return matrix
        if self._needs_samples:
            overlap = sum(gather_from_processes(sum(self._iter_overlaps(matrix, mean))))
        else:
            overlap = np.sum(matrix @ covariance * self._previous_matrix, axis=1)
        return np.where(np.reshape(overlap, (-1, 1)) < 0, -matrix, matrix)

    def _iter_overlaps(self, matrix: np.ndarray, mean: np.ndarray) -> Iterator[np.ndarray]:
        evaluate = self._probe.make_evaluator(self._layer, returns_outputs=True)
        with self._layer.snapshot.restore_temporarily():
            for indices, x, values in self._samples:
                products = evaluate(indices, x) * ((values - mean) @ matrix.T)
                yield products.reshape(-1, len(matrix)).sum(axis=0)
