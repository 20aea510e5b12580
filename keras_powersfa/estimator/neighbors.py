"""The nearest-neighbour graph of dense or sparse rows."""

from itertools import combinations
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import config_context
from sklearn.neighbors import NearestNeighbors
from sklearn.utils import gen_batches

from keras_powersfa._data.adjacency import NodeValues
from keras_powersfa._data.chunking import get_chunk_size, sample_indices

# The search holds all values in memory; of sparse rows, only the stored ones.
MAX_SEARCHED_VALUES = 1 << 30
# Bounds the block of pairwise distances that scikit-learn computes for sparse rows.
_WORKING_MEMORY_MIB = 32
# Rows count as copies within this fraction of a typical decile's width. That includes copies that
# were rounded to float32, and is below the resolution of the default network.
_DUPLICATE_TOLERANCE = 1e-4
_PROJECTION_COUNT = 4
# For narrower rows, selecting the neighbours takes longer than the products.
_MIN_FLOAT32_WIDTH, _BLOCK_ROWS = 128, 2048
# A squared distance, relative to the row's squared norm, of which float32 keeps three digits.
_MIN_RELATIVE_DISTANCE = 1e-3


def require_searchable_size(value_count: int) -> None:
    if value_count > MAX_SEARCHED_VALUES:
        raise ValueError(
            f"The neighbour search takes at most {MAX_SEARCHED_VALUES:,} values. Received "
            f"{value_count:,}. Build the graph from a reduced copy of the data, and pass it as "
            "`adjacency=`."
        )


def find_distinct_rows(rows: NodeValues) -> np.ndarray:
    """Return the ascending indices of the rows that are not a copy of an earlier row.

    Rows are hashed by rounding a few random projections, which costs one pass over the values.
    """
    row_count, width = rows.shape
    directions = np.random.default_rng(0).standard_normal((width, _PROJECTION_COUNT))
    chunks = gen_batches(row_count, row_count if sparse.issparse(rows) else get_chunk_size(width))
    projections = np.concatenate([rows[chunk] @ directions for chunk in chunks])
    deciles = [np.quantile(np.unique(values), np.linspace(0, 1, 11)) for values in projections.T]
    cell_size = _DUPLICATE_TOLERANCE * np.median(np.diff(deciles)) or 1.0
    return np.sort(np.unique(np.round(projections / cell_size), axis=0, return_index=True)[1])


def build_neighbor_graph(rows: NodeValues, neighbor_count: int) -> sparse.csr_array:
    """Link each row to its nearest rows: with weight 1 if that is mutual, else with 1/2."""
    row_count, width = rows.shape
    if sparse.issparse(rows):
        points = rows.astype(np.float64)
    else:
        # Distances are computed from dot products, where an offset causes cancellation. Unlike
        # the mean, the median is not shifted by an outlier.
        center = np.median(rows[sample_indices(row_count, get_chunk_size(width))], axis=0)
        points = np.subtract(rows, center, dtype=float, out=np.empty(rows.shape, np.float32))
    count = min(neighbor_count, row_count - 1)
    if sparse.issparse(rows) or width < _MIN_FLOAT32_WIDTH:
        indices, pending = np.empty((row_count, count), int), np.arange(row_count)
    else:
        indices, pending = _search_in_float32(points, count)
    if len(pending):
        with config_context(working_memory=_WORKING_MEMORY_MIB):
            found = NearestNeighbors().fit(points).kneighbors(points[pending], count + 1, False)
        others = np.argsort(found == pending[:, None], axis=1, kind="stable")[:, :count]
        indices[pending] = np.take_along_axis(found, others, axis=1)
    edges = np.repeat(np.arange(row_count), count), indices.ravel()
    directed = sparse.csr_array((np.ones(indices.size), edges), shape=(row_count, row_count))
    return (directed + directed.T) / 2


@np.errstate(all="ignore")  # Rows that overflow are reported as unresolved.
def _search_in_float32(points: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's `count` nearest rows, and the rows for which float32 cannot resolve them.

    It compares each pair once, where scikit-learn does so twice and in float64.
    """
    norms = np.einsum("ij,ij->i", points, points)
    blocks = list(gen_batches(len(points), max(_BLOCK_ROWS, count + 1), min_batch_size=count + 1))
    indices, nearest = (np.empty((len(points), count), dtype) for dtype in (int, np.float32))

    def compute_distances(first: slice, second: slice) -> np.ndarray:
        distances = (-2 * points[first]) @ points[second].T
        distances += norms[first, None]
        return np.add(distances, norms[second], out=distances)

    def insert_candidates(block: slice, rows: Any, columns: Any, distances: Any) -> None:
        rows = np.r_[np.repeat(np.arange(len(indices[block])), count), rows]
        columns = np.append(indices[block], columns)
        distances = np.append(nearest[block], distances)
        order = np.lexsort((distances, rows))
        kept = order[np.flatnonzero(np.diff(rows[order], prepend=-1))[:, None] + np.arange(count)]
        indices[block], nearest[block] = columns[kept], distances[kept]

    for block in blocks:
        distances = compute_distances(block, block)
        np.fill_diagonal(distances, np.inf)
        columns = np.argpartition(distances, count - 1)[:, :count]
        indices[block] = block.start + columns
        nearest[block] = np.take_along_axis(distances, columns, axis=1)
    for first, second in combinations(blocks, 2):
        distances = compute_distances(first, second)
        for block, other, view in (first, second, distances), (second, first, distances.T):
            is_nearer = view < nearest[block].max(axis=1, keepdims=True)
            rows, columns = np.divmod(np.flatnonzero(is_nearer), view.shape[1])
            insert_candidates(block, rows, other.start + columns, view[rows, columns])
    ratios = nearest.max(axis=1) / norms
    return indices, np.flatnonzero(~np.isfinite(ratios) | (ratios < _MIN_RELATIVE_DISTANCE))
