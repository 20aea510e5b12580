"""Greedy training of MDP nodes on recordings, chunk by chunk."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from keras_powersfa._closed_form.moments import Moments
from keras_powersfa._data.chunking import get_chunk_size, iter_index_chunks
from keras_powersfa._data.series.pair_index import PairIndex
from keras_powersfa._data.series.recordings import Recordings
from keras_powersfa.baselines._mdp import mdp
from keras_powersfa.baselines._nodes import FloatArray, SlowNode

IndexArray = NDArray[np.intp]

_MAX_CACHED_VALUES = 2**27


def execute_nodes(nodes: Sequence[Any], rows: NDArray[Any]) -> FloatArray:
    """Flatten each row to float64, and apply the trained `nodes` in sequence."""
    values = np.asarray(rows, dtype=np.float64).reshape(len(rows), -1)
    for node in nodes:
        values = node.execute(values)
    return values


def execute_in_chunks(
    nodes: Sequence[Any],
    read_rows: Callable[[IndexArray], NDArray[Any]],
    row_count: int,
    max_row_size: int,
) -> FloatArray:
    """Apply `nodes` to all rows, in chunks sized for `max_row_size` intermediate values per row."""
    result = np.empty((row_count, nodes[-1].output_dim))
    for rows in iter_index_chunks(row_count, get_chunk_size(max_row_size)):
        result[rows] = execute_nodes(nodes, read_rows(rows))
    return result


def get_max_row_size(nodes: Sequence[Any]) -> int:
    """Return the largest number of values per row at any stage of the trained `nodes`."""

    def get_node_row_size(node: Any) -> int:
        if isinstance(node, mdp.hinet.CloneLayer):
            return len(node.nodes) * get_node_row_size(node.node)
        if isinstance(node, mdp.hinet.FlowNode):
            return get_max_row_size(node.flow)
        return max(node.input_dim, node.output_dim)

    return max(map(get_node_row_size, nodes))


class GreedyTrainer:
    """Builds a network layer by layer, training each on the output of the preceding layers.

    A layer's output is cached if it takes at most 1 GiB, and otherwise recomputed in each pass.

    Attributes:
        nodes: The trained network so far.
        width: The number of its outputs.
    """

    def __init__(self, recordings: Recordings, pairs: PairIndex) -> None:
        self.nodes: list[Any] = []
        self.width = recordings.row_size
        self._pairs, self._row_count = pairs, pairs.row_count
        # Maps paired row indices to the input of `_uncached_nodes`: the data, or a cached output.
        self._read_rows: Callable[[IndexArray], NDArray[Any]] = lambda indices: recordings.take(
            pairs.get_rows(indices)
        )
        self._uncached_nodes: list[Any] = []
        self._max_uncached_row_size = self.width

    def add_layer(
        self, nodes: Sequence[Any], *, switchboard: Any = None, max_patches: int | None = None
    ) -> None:
        """Train a sequence of nodes, and append it to the network.

        Args:
            nodes: `SlowNode`s, and nodes that need no training.
            switchboard: Splits the input into receptive fields, which all share `nodes`.
            max_patches: Train on evenly spaced chunks with about this many patches in total.
        """
        self._cache_outputs_if_small()
        routing_nodes = [] if switchboard is None else [switchboard]
        field_count = 1 if switchboard is None else switchboard.output_channels
        width = self.width if switchboard is None else switchboard.out_channel_dim
        chunk_stride = (
            1 if max_patches is None else -(-self._row_count * field_count // max_patches)
        )
        for node_index, node in enumerate(nodes):
            node.input_dim = width
            self._max_uncached_row_size = max(self._max_uncached_row_size, field_count * width)
            if isinstance(node, SlowNode):
                self._train_node(node, routing_nodes, nodes[:node_index], field_count, chunk_stride)
            width = node.output_dim
        layer = mdp.hinet.FlowNode(mdp.Flow(list(nodes)))
        trained_nodes = [
            *routing_nodes,
            mdp.hinet.CloneLayer(layer, field_count) if routing_nodes else layer,
        ]
        self.nodes += trained_nodes
        self._uncached_nodes += trained_nodes
        self.width = field_count * width

    def _train_node(
        self,
        node: SlowNode,
        routing_nodes: list[Any],
        preceding_nodes: Sequence[Any],
        field_count: int,
        chunk_stride: int,
    ) -> None:
        chunks = iter_index_chunks(self._row_count, get_chunk_size(self._max_uncached_row_size))
        if chunk_stride > 1:
            chunks_with_pairs = (
                chunk for chunk in chunks if len(self._pairs.find_pairs_ending_at(chunk)[0])
            )
            chunks = islice(chunks_with_pairs, 0, None, chunk_stride)
        for paired_row_indices in chunks:
            earlier, later = self._pairs.find_pairs_ending_at(paired_row_indices)
            required_indices = np.concatenate(
                [earlier[earlier < paired_row_indices[0]], paired_row_indices]
            )
            fields = execute_nodes(
                [*self._uncached_nodes, *routing_nodes], self._read_rows(required_indices)
            )
            values = execute_nodes(
                preceding_nodes, fields.reshape(len(required_indices) * field_count, -1)
            )
            values = np.ascontiguousarray(values).reshape(len(required_indices), field_count, -1)
            differences = values[np.searchsorted(required_indices, later)]
            differences -= values[np.searchsorted(required_indices, earlier)]
            rows = values[-len(paired_row_indices) :].reshape(-1, node.input_dim)
            moments = Moments.empty(node.input_dim)
            moments.add_rows(rows, self._pairs.get_row_weights(paired_row_indices))
            moments.add_steps(differences, self._pairs.get_pair_weights(earlier))
            node.train(rows, moments)
        node.stop_training()

    def _cache_outputs_if_small(self) -> None:
        if self._uncached_nodes and self._row_count * self.width <= _MAX_CACHED_VALUES:
            outputs = execute_in_chunks(
                self._uncached_nodes, self._read_rows, self._row_count, self._max_uncached_row_size
            )
            self._read_rows = outputs.__getitem__
            self._uncached_nodes, self._max_uncached_row_size = [], self.width
