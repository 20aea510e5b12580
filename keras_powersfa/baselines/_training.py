"""Greedy training of MDP nodes on recordings, chunk by chunk."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from keras_powersfa._closed_form.moments import Moments
from keras_powersfa._data.chunking import get_chunk_size, iter_index_chunks
from keras_powersfa._data.series.pair_index import PairIndex
from keras_powersfa._data.series.recordings import Recordings
from keras_powersfa.baselines._mdp import mdp
from keras_powersfa.baselines._nodes import SlowNode

ReadRows = Callable[[np.ndarray], np.ndarray]

_MAX_CACHED_VALUES = 2**27


def execute_nodes(nodes: Sequence[Any], rows: np.ndarray) -> np.ndarray:
    """Flatten each row to float64, and apply the trained `nodes` in sequence."""
    values = np.asarray(rows, dtype=np.float64).reshape(len(rows), -1)
    for node in nodes:
        values = node.execute(values)
    return values


def execute_in_chunks(nodes: Sequence[Any], read_rows: ReadRows, row_count: int) -> np.ndarray:
    """Apply `nodes` to all rows, in chunks that are sized for the widest intermediate result."""
    result = np.empty((row_count, nodes[-1].output_dim))
    for rows in iter_index_chunks(row_count, get_chunk_size(_get_max_row_size(nodes))):
        result[rows] = execute_nodes(nodes, read_rows(rows))
    return result


def _get_max_row_size(nodes: Any) -> int:
    """Return the largest number of values per row at any stage of trained nodes, or of one."""
    if isinstance(nodes, mdp.hinet.CloneLayer):
        return len(nodes.nodes) * _get_max_row_size(nodes.node)
    if isinstance(nodes, mdp.hinet.FlowNode):
        return _get_max_row_size(nodes.flow)
    if isinstance(nodes, mdp.Node):
        return max(nodes.input_dim, nodes.output_dim)
    return max(map(_get_max_row_size, nodes))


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
        self._read_rows: ReadRows = lambda indices: recordings.take_rows(pairs.get_rows(indices))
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
        if self._uncached_nodes and self._row_count * self.width <= _MAX_CACHED_VALUES:
            outputs = execute_in_chunks(self._uncached_nodes, self._read_rows, self._row_count)
            self._read_rows = outputs.__getitem__
            self._uncached_nodes, self._max_uncached_row_size = [], self.width
        field_count, width = 1, self.width
        if switchboard:
            field_count, width = switchboard.output_channels, switchboard.out_channel_dim
            self._append_node(switchboard)
        stride = 1 if max_patches is None else -(-self._row_count * field_count // max_patches)
        for index, node in enumerate(nodes):
            node.input_dim = width
            self._max_uncached_row_size = max(self._max_uncached_row_size, field_count * width)
            if isinstance(node, SlowNode):
                self._train_node(node, nodes[:index], field_count, stride)
            width = node.output_dim
        layer = mdp.hinet.FlowNode(mdp.Flow(list(nodes)))
        self._append_node(mdp.hinet.CloneLayer(layer, field_count) if switchboard else layer)

    def _append_node(self, node: Any) -> None:
        self.nodes.append(node)
        self._uncached_nodes.append(node)
        self.width = node.output_dim

    def _train_node(self, node: SlowNode, preceding: Any, field_count: int, stride: int) -> None:
        """Train `node` on the outputs of the `preceding` nodes, for every `stride`-th chunk."""
        pairs, moments = self._pairs, Moments.empty(node.input_dim)
        chunks = iter_index_chunks(self._row_count, get_chunk_size(self._max_uncached_row_size))
        if stride > 1:
            chunks = (chunk for chunk in chunks if len(pairs.find_pairs_ending_at(chunk)[0]))
        for chunk in islice(chunks, 0, None, stride):
            earlier, later = pairs.find_pairs_ending_at(chunk)
            indices = np.concatenate([earlier[earlier < chunk[0]], chunk])
            fields = execute_nodes(self._uncached_nodes, self._read_rows(indices))
            values = execute_nodes(preceding, fields.reshape(len(indices) * field_count, -1))
            values = np.ascontiguousarray(values).reshape(len(indices), field_count, -1)
            differences = values[np.searchsorted(indices, later)]
            differences -= values[np.searchsorted(indices, earlier)]
            moments.add_rows(values[-len(chunk) :], pairs.get_row_weights(chunk))
            moments.add_steps(differences, pairs.get_pair_weights(earlier))
        node.fit_moments(moments)
