"""Streaming float64 moments of features and of their differences across pairs (steps)."""

from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from keras_powersfa._data.adjacency import NodeValues
from keras_powersfa._data.chunking import get_chunk_size, iter_index_chunks
from keras_powersfa._data.series.pair_index import PairIndex

# This many leading rows are kept to determine the signs of the features.
SIGN_ROW_COUNT = 1000
Chunks = Iterable[np.ndarray]


def _flatten_leading_axes(values: np.ndarray) -> np.ndarray:
    return values.reshape(-1, values.shape[-1])


def _repeat_weights(weights: np.ndarray | None, vector_count: int) -> np.ndarray | None:
    """Give each vector of a row, such as each patch of an image, the row's weight."""
    return None if weights is None else np.repeat(weights, vector_count // max(len(weights), 1))


def compute_weighted_scatter(
    values: np.ndarray, weights: np.ndarray | None
) -> tuple[float, np.ndarray]:
    """Return the total weight and the summed outer products of the vectors on the last axis."""
    vectors = _flatten_leading_axes(values)
    if (weights := _repeat_weights(weights, len(vectors))) is not None:
        vectors = vectors * np.sqrt(weights)[:, None]
    return len(vectors) if weights is None else weights.sum(), vectors.T @ vectors


@dataclass
class RowMoments:
    """The one accumulator of means and variances, for the features on the last axis.

    Attributes:
        count: The total weight of the rows.
        scatter: The summed outer products of the centred rows, or only their diagonal.
    """

    count: float
    mean: np.ndarray
    scatter: np.ndarray

    @property
    def covariance(self) -> np.ndarray:
        return self.scatter / self.count

    def add_rows(self, values: np.ndarray, weights: np.ndarray | None = None) -> None:
        rows = _flatten_leading_axes(values)
        # Subtracting the first row first gives a constant feature a variance of exactly zero.
        centered = np.subtract(rows, rows[0], dtype=np.float64)
        weights = _repeat_weights(weights, len(rows))
        if weights is None:  # On few columns, `einsum` is several times as fast as `mean`.
            offset = np.einsum("ij->j", centered) / len(rows)
        else:
            offset = weights @ centered / weights.sum()
        centered -= offset
        if self.scatter.ndim == 2:
            count, scatter = compute_weighted_scatter(centered, weights)
        else:
            assert weights is None
            count, scatter = len(rows), np.einsum("ij,ij->j", centered, centered)
        self._pool_moments(count, rows[0] + offset, scatter)

    def _pool_moments(self, count: float, mean: np.ndarray, scatter: np.ndarray) -> None:
        fraction, shift = count / (self.count + count), mean - self.mean
        multiply = np.outer if scatter.ndim == 2 else np.multiply
        self.scatter += scatter
        self.scatter += multiply(shift * (self.count * fraction), shift)
        self.mean = self.mean + fraction * shift
        self.count += count


@dataclass
class Moments(RowMoments):
    """The moments of rows and of their steps.

    Attributes:
        step_weight: The total weight of the pairs.
        step_scatter: The summed outer products of the steps.
        head: At least the first `SIGN_ROW_COUNT` rows.
        allows_few_pairs: Whether SFA may be solved with fewer pairs than dimensions. On a graph,
            the directions with Δ = 0 that result are its disconnected components.
    """

    step_weight: float
    step_scatter: np.ndarray
    head: np.ndarray
    pair_count: float = 0
    allows_few_pairs: bool = False

    @classmethod
    def empty(cls, feature_count: int) -> "Moments":
        square, head = (feature_count, feature_count), np.zeros((0, feature_count))
        return cls(0, np.zeros(feature_count), np.zeros(square), 0.0, np.zeros(square), head)

    @classmethod
    def from_rows(cls, rows: np.ndarray) -> "Moments":
        moments = cls.empty(rows.shape[-1])
        moments.add_rows(rows)
        return moments

    @property
    def step_covariance(self) -> np.ndarray:
        return self.step_scatter / self.step_weight

    def add_rows(self, values: np.ndarray, weights: np.ndarray | None = None) -> None:
        super().add_rows(values, weights)
        if len(self.head) < SIGN_ROW_COUNT:
            self.head = np.concatenate([self.head, _flatten_leading_axes(values)[:SIGN_ROW_COUNT]])

    def add_steps(self, steps: np.ndarray, weights: np.ndarray | None = None) -> None:
        weight, scatter = compute_weighted_scatter(steps, weights)
        self.step_weight += weight
        self.pair_count += len(_flatten_leading_axes(steps))
        self.step_scatter += scatter

    def project(self, matrix: np.ndarray) -> "Moments":
        """Return the moments of `matrix @ features`."""
        return replace(
            self,
            mean=matrix @ self.mean,
            scatter=matrix @ self.scatter @ matrix.T,
            step_scatter=matrix @ self.step_scatter @ matrix.T,
            head=self.head @ matrix.T,
        )


def merge_moments(parts: list[Moments]) -> Moments:
    total = deepcopy(parts[0])
    for part in parts[1:]:
        total._pool_moments(part.count, part.mean, part.scatter)
        total.step_weight += part.step_weight
        total.pair_count += part.pair_count
        total.step_scatter += part.step_scatter
    return total


def compute_column_moments(chunks: Chunks) -> RowMoments:
    """Return the mean and variance of each column, in memory that is linear in the columns."""
    moments = None
    for values in chunks:
        moments = moments or RowMoments(0, np.zeros(values.shape[-1]), np.zeros(values.shape[-1]))
        moments.add_rows(values)
    assert moments is not None
    return moments


def compute_series_moments(chunks: Chunks, pairs: PairIndex) -> Moments:
    """Return the moments of `chunks`, which hold the rows of `pairs` in time order."""
    moments, start = None, 0
    for values in chunks:
        if moments is None:
            moments = Moments.empty(values.shape[-1])
            # A ring buffer of the last `lag` rows makes the time independent of the lag.
            recent = np.zeros((pairs.lag, *values.shape[1:]), values.dtype)
        indices = np.arange(start, start + len(values))
        moments.add_rows(values, pairs.get_row_weights(indices))
        earlier, later = pairs.find_pairs_ending_at(indices)
        buffered_count = np.searchsorted(earlier, start)
        steps = values.take(later - start, axis=0).astype(np.float64, copy=False)
        steps[:buffered_count] -= recent[earlier[:buffered_count] % pairs.lag]
        steps[buffered_count:] -= values.take(earlier[buffered_count:] - start, axis=0)
        moments.add_steps(steps, pairs.get_pair_weights(earlier))
        recent[indices[-pairs.lag :] % pairs.lag] = values[-pairs.lag :]
        start += len(values)
    assert moments is not None
    return moments


def compute_pair_covariance(features: np.ndarray, pairs: PairIndex) -> np.ndarray:
    """Return the joint covariance of the earlier and the later rows of `pairs`."""
    earlier, later = pairs.find_pairs_ending_at(np.arange(pairs.row_count))
    moments = Moments.empty(2 * features.shape[1])
    for chunk in iter_index_chunks(len(earlier), get_chunk_size(len(moments.mean))):
        rows = np.c_[features[earlier[chunk]], features[later[chunk]]]
        moments.add_rows(rows, pairs.get_pair_weights(earlier[chunk]))
    return moments.covariance


def compute_graph_moments(
    values: NodeValues, adjacency: sparse.csr_array, node_weights: np.ndarray | None = None
) -> Moments:
    """Return the moments of all nodes, with each edge as a weighted pair.

    Args:
        values: One row per node. Sparse rows are made dense one chunk at a time.
        adjacency: A result of `validate_adjacency`.
        node_weights: A result of `compute_node_weights`.
    """
    moments, node_count = Moments.empty(values.shape[-1]), values.shape[0]
    flat = values.reshape(node_count, -1).astype(np.float64, copy=False)
    nodes = np.arange(node_count) if node_weights is None else np.flatnonzero(node_weights)
    chunks = [nodes[i] for i in iter_index_chunks(len(nodes), get_chunk_size(flat.shape[1]))]

    def read_vectors(rows: NodeValues) -> np.ndarray:
        dense = rows if isinstance(rows, np.ndarray) else rows.toarray()
        return dense.reshape(-1, values.shape[-1])

    for chunk in chunks:
        weights = None if node_weights is None else node_weights[chunk]
        moments.add_rows(read_vectors(flat[chunk]), weights)
    laplacian = (sparse.diags_array(adjacency.sum(axis=1)) - adjacency).tocsr()
    for chunk in chunks:
        centered = read_vectors(flat[chunk]) - moments.mean
        moments.step_scatter += centered.T @ read_vectors(laplacian[chunk] @ flat)
    moments.pair_count, moments.allows_few_pairs = adjacency.nnz // 2, True
    moments.step_weight = adjacency.sum() / 2 * flat.shape[1] / values.shape[-1]
    return moments
