"""A graph behind the `Dataset` interface."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from keras_powersfa._closed_form.moments import Moments, compute_graph_moments
from keras_powersfa._data.adjacency import Graph
from keras_powersfa.batches import GraphBatches
from keras_powersfa.estimator.datasets import Dataset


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

    def make_batches(self, batch_size: int, **options: Any) -> GraphBatches:
        # The scale of the weights does not matter, but float32 could overflow.
        graph = Graph(self.recordings, self.adjacency / self.adjacency.data.max())
        return GraphBatches(
            graph,
            None,
            batch_size,
            normalize_degrees=self.node_weights is not None,
            seed=0,
            transform=self.preprocess_rows,
            **options,
        )

    def compute_moments(self) -> Moments:
        outputs = np.concatenate(list(self.iter_inputs()), dtype=np.float64)
        return compute_graph_moments(outputs, self.adjacency, self.node_weights)
