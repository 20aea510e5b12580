"""Batches for data with a similarity graph, which class labels can define."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from keras_powersfa._closed_form.moments import Chunks, Moments, compute_graph_moments
from keras_powersfa._data.adjacency import Graph, compute_node_weights, read_graph
from keras_powersfa._data.time.timestamps import encode_labels
from keras_powersfa._data.validation import validate_integer
from keras_powersfa.batches.base import RunBatches
from keras_powersfa.batches.sources import RowReader, select_primary_input
from keras_powersfa.batches.target import make_target


class GraphBatches(RunBatches):
    """Feeds the nodes of a weighted graph to `fit`, with the targets that `SlownessLoss` needs.

    By default all nodes count equally in the whitening, as in the paper, so the optimum is the
    eigenvectors of the graph Laplacian. A run starts at a uniformly drawn node i and moves to j
    with probability `w_ij / max(d_i, d_j)`, or else stays. That keeps every row uniform, and
    weighting the pair by `max(d_i, d_j)` makes the loss an unbiased estimate of Equation 2. A
    graph that fits in one batch is used as one full batch.

    Disconnected components and isolated nodes are reported in a warning.

    Args:
        x: One row per node, in any form that `SeriesBatches` takes.
        adjacency: Symmetric, non-negative weights: a dense array or a SciPy sparse matrix.
        batch_size: Rows per batch, over all devices and processes together.
        normalize_degrees: Whether nodes count by their degree in the whitening and in `calibrate`,
            as in Laplacian eigenmaps. Runs are then random walks from nodes drawn by degree, even
            in a small graph. Use it if degrees vary widely, or weakly linked nodes will be the
            slowest features.
        steps: Batches per epoch. By default, an epoch starts one pair at each node.
        seed: Seed of the batches.
        run_length: Rows per run.
        targets: Per-node targets of additional outputs, as for `SeriesBatches`.
        transform: Applied to each batch's rows before the model sees them, in `calibrate` too.
        augment: Applied after `transform`, in training only, as for `SeriesBatches`.
        **kwargs: `workers`, `use_multiprocessing` and `max_queue_size`, as for any `PyDataset`.

    Raises:
        ValueError: For a wrong shape, asymmetry, negative weights, or a graph without edges.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(1000, 5))
        >>> chain = np.eye(1000, k=1) + np.eye(1000, k=-1)
        >>> rows, pairs = GraphBatches(x, chain, batch_size=128)[0]
        >>> rows.shape
        (128, 5)
    """

    def __init__(
        self,
        x: Any,
        adjacency: Any,
        batch_size: int = 512,
        *,
        normalize_degrees: bool = False,
        steps: int | None = None,
        seed: int | None = None,
        run_length: int = 2,
        targets: Any = None,
        transform: Callable[[Any], Any] | None = None,
        augment: Callable[..., Any] | None = None,
        **kwargs: Any,
    ) -> None:
        graph = x if isinstance(x, Graph) else read_graph(select_primary_input(x), adjacency)
        reader = RowReader(x, graph.recordings, targets)
        kwargs.update(steps=steps, seed=seed, transform=transform, augment=augment)
        super().__init__(graph.recordings, None, reader, batch_size, run_length, **kwargs)
        self.adjacency = adjacency = graph.adjacency
        self._degrees = adjacency.sum(axis=1)
        self._mean_degree = self._degrees.mean()
        self._node_weights = compute_node_weights(adjacency, normalize_degrees)
        divisors = np.repeat(self._degrees, np.diff(adjacency.indptr))
        if self._node_weights is None:
            divisors = np.maximum(divisors, self._degrees[adjacency.indices])
        else:
            self._cumulative_node_weights = np.cumsum(self._node_weights)
            self._is_full_batch = False  # `Whitening` gives all rows of a batch equal weight.
        self._cumulative_probabilities = np.concatenate([[0], np.cumsum(adjacency.data / divisors)])

    def _sample_nodes_by_degree(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw nodes by stratified inverse-CDF sampling."""
        cumulative = self._cumulative_node_weights
        quantiles = (rng.permutation(count) + 1 - rng.random(count)) / count
        return np.searchsorted(cumulative, quantiles * cumulative[-1])

    def sample_runs(
        self, starts: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        adjacency, cumulative = self.adjacency, self._cumulative_probabilities
        if self._node_weights is not None:
            starts = self._sample_nodes_by_degree(len(starts), rng)
        rows = np.repeat(starts[:, None], self.run_length, axis=1)
        weights = np.zeros(rows.shape)
        for step in range(self.run_length - 1):
            sources = rows[:, step]
            draws = cumulative[adjacency.indptr[sources]] + rng.random(len(sources))
            edges = np.searchsorted(cumulative, draws, side="right") - 1
            # A draw beyond the node's last edge means that the run stays at the node.
            is_move = edges < adjacency.indptr[sources + 1]
            neighbors = adjacency.indices[np.minimum(edges, adjacency.nnz - 1)]
            destinations = np.where(is_move, neighbors, sources)
            rows[:, step + 1] = destinations
            if self._node_weights is None:
                max_degrees = np.maximum(self._degrees[sources], self._degrees[destinations])
                weights[:, step] = is_move * max_degrees
            else:
                weights[:, step] = self._mean_degree
        return rows, weights

    @cached_property
    def _full_batch(self) -> tuple[np.ndarray, np.ndarray]:
        node_count, edges = self._ring_size, self.adjacency.tocoo()
        # List each edge once, at the node with fewer edges, so that a hub keeps the target narrow.
        rank = np.diff(self.adjacency.indptr).astype(np.int64) * node_count + np.arange(node_count)
        is_listed = rank[edges.row] < rank[edges.col]
        sources, neighbors = edges.row[is_listed], edges.col[is_listed]
        columns = np.arange(len(sources)) - np.searchsorted(sources, sources)
        weights = np.zeros((node_count, columns.max() + 1))
        offsets = np.full(weights.shape, -1)
        offsets[0] = 1
        offsets[sources, columns] = neighbors - sources
        weights[sources, columns] = 2 * edges.data[is_listed]
        return np.arange(node_count), make_target(offsets, weights)

    def compute_moments(self, chunks: Chunks) -> Moments:
        values = np.concatenate(list(chunks), dtype=np.float64)
        return compute_graph_moments(values, self.adjacency, self._node_weights)


def class_graph(labels: Any, *, max_neighbors: int = 64, seed: int = 0) -> sparse.csr_array:
    """Build the graph that links rows of the same class, for supervised slow features.

    The weights of each node add up to 1, so that a node counts equally in a class of any size.

    Args:
        labels: One label per row: numbers or text.
        max_neighbors: A class with more other members than this is linked at random with at
            most this many neighbours per node, which keeps the edges linear in the rows.
        seed: Seed of those random links.

    Returns:
        A symmetric sparse weight matrix for `GraphBatches`.

    Example:
        >>> class_graph(["a", "b", "a", "b"]).toarray()[0] > 0
        array([False, False,  True, False])
    """
    max_neighbors = validate_integer("max_neighbors", max_neighbors, 2)
    labels = encode_labels(labels, "labels")
    _, class_indices, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    rng = np.random.default_rng(seed)
    sources, targets, weights = [], [], []
    for members in np.split(np.argsort(class_indices, kind="stable"), np.cumsum(class_sizes)[:-1]):
        size, shuffled = len(members), rng.permutation(members)
        shifts = np.arange(1, size)
        if size - 1 > max_neighbors:
            # Shift 1 keeps the class connected.
            shifts = np.append(1, rng.choice(shifts[1:], max_neighbors // 2 - 1, replace=False))
        sources.append(np.repeat(shuffled, len(shifts)))
        targets.append(shuffled[(np.arange(size)[:, None] + shifts) % size].ravel())
        weights.append(np.full(size * len(shifts), 0.5 / max(len(shifts), 1)))
    edges = (np.concatenate(sources), np.concatenate(targets))
    directed = sparse.csr_array((np.concatenate(weights), edges), shape=(len(labels),) * 2)
    return directed + directed.T
