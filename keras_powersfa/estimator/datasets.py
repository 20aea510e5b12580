"""Series and graphs behind one interface: rows in, batches and moments out."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import keras
import numpy as np
from scipy import sparse

from keras_powersfa._backend.inference import Forward, compile_inference
from keras_powersfa._closed_form import moments
from keras_powersfa._data import chunking
from keras_powersfa._data.adjacency import Graph
from keras_powersfa._data.series.dataset import Series
from keras_powersfa._data.series.pair_index import PairIndex
from keras_powersfa._data.series.recordings import Recordings
from keras_powersfa._data.series.windows import Windows
from keras_powersfa.batches import GraphBatches, SeriesBatches
from keras_powersfa.batches.base import RunBatches
from keras_powersfa.estimator.preprocessing.bounds import apply_bounds
from keras_powersfa.estimator.preprocessing.scaling import Scaling

# Encoded rows are cached up to 256 MiB. Beyond that, each batch is encoded when it is drawn.
MAX_CACHED_VALUES = 1 << 26


def require_finite_outputs(outputs: np.ndarray) -> np.ndarray:
    if not np.isfinite(outputs).all():
        raise ValueError(
            "The network's outputs contain NaN or infinity, so its training has diverged. "
            "Lower `learning_rate`, and with `network=` check the scale of its input."
        )
    return outputs


@dataclass(frozen=True, kw_only=True)
class Dataset(ABC):
    """Rows, the preprocessing that turns them into model inputs, and which rows are neighbours.

    Attributes:
        recordings: The rows.
        pairs: In a series, only the rows that belong to one of these are used.
        scaling: Applied to each row first.
        encoders: Compiled models that are applied in turn after `scaling`.
        encoded_rows: The model inputs of all rows, if they are held in memory.
        chunk_size: Rows per model call; by default, as many as `get_chunk_size` allows.
    """

    recordings: Recordings
    pairs: PairIndex | None = None
    scaling: Scaling | None = None
    encoders: tuple[Forward, ...] = ()
    encoded_rows: np.ndarray | None = None
    chunk_size: int | None = None

    @property
    def row_count(self) -> int:
        """The number of rows that enter the mean and covariance."""
        return (self.pairs or self.recordings).row_count

    @abstractmethod
    def make_batches(self, batch_size: int, **options: Any) -> RunBatches:
        """Return a sampler of model inputs, with further `options` of its constructor."""

    def sample_rows(self, count: int) -> np.ndarray:
        """Return up to `count` row indices, sampled with a fixed seed."""
        return self.recordings.sample_row_indices(self.pairs, count)

    def get_chunk_size(self) -> int:
        return self.chunk_size or chunking.get_chunk_size(self.recordings.row_size)

    def preprocess_rows(self, rows: np.ndarray) -> np.ndarray:
        inputs = rows if self.scaling is None else self.scaling(rows)
        for encoder in self.encoders:
            inputs = require_finite_outputs(encoder(inputs))
        return inputs

    def read_inputs(self, row_indices: np.ndarray) -> np.ndarray:
        return self.preprocess_rows(self.recordings.take_rows(row_indices))

    def iter_inputs(self, row_indices: np.ndarray | None = None) -> Iterator[np.ndarray]:
        """Yield the model inputs of `row_indices`, or of all rows, in chunks."""
        return map(self.read_inputs, self._iter_chunks(row_indices))

    def iter_rows(self) -> Iterator[np.ndarray]:
        """Yield all rows in chunks, bounded but not scaled."""
        bounds = None if self.scaling is None else self.scaling.bounds
        return (apply_bounds(self.recordings.take_rows(r), bounds) for r in self._iter_chunks(None))

    def iter_flat_inputs(self, row_indices: np.ndarray | None = None) -> Iterator[np.ndarray]:
        return (inputs.reshape(len(inputs), -1) for inputs in self.iter_inputs(row_indices))

    def attach_encoder(
        self, encoder: keras.Model | None, max_values: int = MAX_CACHED_VALUES
    ) -> Self:
        """Return the dataset of encoded rows, which are computed once up to `max_values`."""
        if encoder is None:
            return self
        encode = compile_inference(encoder, self.get_chunk_size())
        dataset = replace(self, encoders=(*self.encoders, encode), encoded_rows=None)
        shape = self.recordings.row_count, encoder.output_shape[1]
        if math.prod(shape) > max_values:
            return dataset
        encoded = np.zeros(shape, np.float32)
        for row_indices in dataset._iter_chunks(None):
            encoded[row_indices] = dataset.read_inputs(row_indices)
        return replace(
            self,
            recordings=Recordings(encoded),
            scaling=None,
            encoders=(),
            encoded_rows=encoded,
            chunk_size=chunking.get_inference_chunk_size(shape[1]),
        )

    def _iter_chunks(self, row_indices: np.ndarray | None) -> Iterator[np.ndarray]:
        size = self.get_chunk_size()
        if row_indices is None:
            return self.recordings.iter_row_indices(self.pairs, size)
        return (row_indices[chunk] for chunk in chunking.iter_index_chunks(len(row_indices), size))


@dataclass(frozen=True, kw_only=True)
class SeriesDataset(Dataset):
    """A time series."""

    pairs: PairIndex

    @property
    def span(self) -> int:
        """The largest distance between the first and the last row that a pair reads."""
        return self.pairs.lag + self.recordings.window + self.recordings.max_lag_jitter - 1

    def add_lag_jitter(self) -> Self:
        """Vary the distance between paired windows from `lag` to about `lag + window / 2`.

        At a fixed lag, the phase of an oscillation whose period divides `lag` would be a constant
        feature. If outliers or zero weights fragment the data, the jitter is reduced until half of
        the pairs remain. A series without windows is returned unchanged.
        """
        if isinstance(windows := self.recordings, Windows):
            first_window_ends = windows.segmentation.segments[:, 0] + windows.window - 1
            for max_lag_jitter in range(-(-windows.window // 4), 0, -1):
                pairs = self.pairs.add_lag_jitter(max_lag_jitter, first_window_ends)
                if 2 * pairs.pair_count >= self.pairs.pair_count:
                    jittered = windows.add_lag_jitter(max_lag_jitter, self.pairs.lag)
                    return replace(self, recordings=jittered, pairs=pairs)
        return self

    def select_pairs(self, pairs: PairIndex) -> Self:
        return replace(self, pairs=pairs)

    def make_batches(self, batch_size: int, **options: Any) -> SeriesBatches:
        series = Series(self.recordings, self.pairs)
        return SeriesBatches(series, batch_size, seed=0, transform=self.preprocess_rows, **options)

    def compute_moments(self) -> moments.Moments:
        return moments.compute_series_moments(self.iter_inputs(), self.pairs)


@dataclass(frozen=True, kw_only=True)
class GraphDataset(Dataset):
    """The nodes of a weighted graph.

    Attributes:
        node_weights: A result of `compute_node_weights`.
    """

    adjacency: sparse.csr_array
    node_weights: np.ndarray | None = None

    def make_batches(self, batch_size: int, **options: Any) -> GraphBatches:
        # The scale of the weights does not matter, but float32 could overflow.
        graph = Graph(self.recordings, self.adjacency / self.adjacency.data.max())
        options.update(normalize_degrees=self.node_weights is not None, seed=0)
        return GraphBatches(graph, None, batch_size, transform=self.preprocess_rows, **options)

    def compute_moments(self) -> moments.Moments:
        outputs = np.concatenate(list(self.iter_inputs()), dtype=np.float64)
        return moments.compute_graph_moments(outputs, self.adjacency, self.node_weights)
