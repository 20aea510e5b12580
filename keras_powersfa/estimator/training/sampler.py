"""Draws the batches of a stack of networks, each from its own pairs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_powersfa._backend import Tensor
from keras_powersfa._backend.functional import take_rows
from keras_powersfa.estimator.datasets import Dataset


class IndexBatches(NamedTuple):
    """Row indices and weights, both of shape (batches, networks, rows).

    A weight belongs to the pair of its row and the next, and is 0 at the end of a run.
    """

    rows: np.ndarray
    weights: np.ndarray


class StackSampler:
    """Draws runs of neighbouring rows, one from each of equally long sectors of a dataset."""

    def __init__(self, datasets: Sequence[Dataset], batch_size: int, **options: int) -> None:
        self._samplers = [dataset.make_batches(batch_size, **options) for dataset in datasets]
        self._row_counts = [dataset.row_count for dataset in datasets]
        self._batch_size = batch_size

    def draw_batches(self, count: int, rng: np.random.Generator) -> IndexBatches:
        parts = []
        for sampler, row_count in zip(self._samplers, self._row_counts, strict=True):
            run_count = self._batch_size // sampler.run_length
            # Stratified over all batches together, and within each of them.
            offsets = rng.permuted(np.tile(np.arange(count), (run_count, 1)), axis=1).T
            strata = np.arange(run_count) * count + offsets + rng.random(offsets.shape)
            starts = (strata.ravel() * (row_count / strata.size)).astype(int)
            rows, weights = sampler.sample_runs(np.minimum(starts, row_count - 1), rng)
            weights = weights * (np.arange(sampler.run_length) < sampler.run_length - 1)
            parts.append((rows.reshape(count, -1), weights.reshape(count, -1).astype(np.float32)))
        return IndexBatches(*(np.stack(arrays, axis=1) for arrays in zip(*parts, strict=True)))


def make_row_reader(datasets: Sequence[Dataset]) -> Callable[[np.ndarray], Tensor]:
    """Return the function from row indices of shape (networks, rows) to the networks' inputs.

    Encoded rows that are held in memory move to the device once. Others are read for each batch.
    """
    arrays = [dataset.encoded_rows for dataset in datasets if dataset.encoded_rows is not None]
    if len(arrays) < len(datasets):
        read_inputs = Dataset.read_inputs
        return lambda rows: ops.convert_to_tensor(np.stack(list(map(read_inputs, datasets, rows))))
    is_shared = all(array is arrays[0] for array in arrays)
    table = ops.convert_to_tensor(arrays[0] if is_shared else np.concatenate(arrays))
    offsets = np.arange(len(arrays))[:, None] * (0 if is_shared else len(arrays[0]))
    return lambda rows: take_rows(table, (rows + offsets).astype(np.int32))
