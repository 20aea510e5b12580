"""The nearest-neighbour graph of dense or sparse rows."""

import numpy as np
from scipy import sparse
from sklearn import config_context
from sklearn.neighbors import kneighbors_graph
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
    with config_context(working_memory=_WORKING_MEMORY_MIB):
        directed = sparse.csr_array(kneighbors_graph(points, min(neighbor_count, row_count - 1)))
    return (directed + directed.T) / 2
