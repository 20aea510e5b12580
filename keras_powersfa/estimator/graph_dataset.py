"""A graph behind the `Dataset` interface."""

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from scipy import sparse

from keras_powersfa._closed_form.moments import Moments, compute_graph_moments
from keras_powersfa._data.adjacency import Graph
from keras_powersfa.batches import GraphBatches
from keras_powersfa.estimator.datasets import Dataset

# A graph with a higher mean degree is sampled even if it fits in one batch.
_MAX_FULL_BATCH_DEGREE = 32


@dataclass(frozen=True, kw_only=True)
class GraphDataset(Dataset):
    """The nodes of a weighted graph.

    Attributes:
        node_weights: A result of `compute_node_weights`.
    """

    adjacency: sparse.csr_array
    node_weights: np.ndarray | None = None

    @property
    def row_count(self) -> int:
        return self.recordings.row_count

    def get_row_indices(self, ordinals: np.ndarray) -> np.ndarray:
        return ordinals

    def make_batches(self, batch_size: int, steps: int, seed: int, **options: Any) -> GraphBatches:
        if self.adjacency.nnz > _MAX_FULL_BATCH_DEGREE * self.row_count:
            batch_size = min(batch_size, self.row_count - 1)
        # Muon is invariant to the scale of the loss, but float32 could overflow.
        graph = Graph(self.recordings, self.adjacency / self.adjacency.data.max())
        return GraphBatches(
            graph,
            None,
            batch_size,
            normalize_degrees=self.node_weights is not None,
            steps=steps,
            seed=seed,
            transform=self.preprocess,
            **options,
        )

    def compute_moments(self, model: keras.Model) -> Moments:
        outputs = np.concatenate(list(self.iter_outputs(model)), dtype=np.float64)
        return compute_graph_moments(outputs, self.adjacency, self.node_weights)
