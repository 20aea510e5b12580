"""Reads graphs and validates their adjacency matrices."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from keras_powersfa._data.caller_warnings import warn
from keras_powersfa._data.io.tensors import convert_to_numpy
from keras_powersfa._data.series.recordings import Recordings

# A table with one row per node.
NodeValues = np.ndarray | sparse.csr_array


class Graph(NamedTuple):
    """A validated graph: one row per node, and the result of `validate_adjacency`."""

    recordings: Recordings
    adjacency: sparse.csr_array


def read_graph(x: Any, adjacency: Any) -> Graph:
    """Validate the rows `x` and their `adjacency`, and warn if the graph is disconnected."""
    recordings = Recordings(x)
    weights = validate_adjacency(adjacency, recordings.row_count)
    warn_if_disconnected(weights)
    return Graph(recordings, weights)


def read_sparse_rows(x: Any) -> sparse.csr_array | None:
    """Return the rows of `x` if it is a sparse matrix or a list of them, else None."""
    parts = convert_to_numpy(x if isinstance(x, list | tuple) else [x])
    if not all(sparse.issparse(part) and part.ndim == 2 for part in parts):
        return None
    return sparse.csr_array(sparse.vstack(parts, format="csr"))


def compute_node_weights(adjacency: sparse.csr_array, normalize_degrees: bool) -> np.ndarray | None:
    """Return each node's weight in the mean and covariance, or None if all weights are equal.

    The weights are proportional to the degrees, and their sum is the number of linked nodes.
    """
    if not isinstance(normalize_degrees, bool | np.bool_):
        raise TypeError(f"`normalize_degrees` must be a bool. Received: {normalize_degrees=}")
    degrees = adjacency.sum(axis=1)
    if not normalize_degrees or np.allclose(degrees, degrees[0], rtol=1e-6, atol=0):
        return None
    return degrees / degrees[degrees > 0].mean()


def validate_adjacency(adjacency: Any, node_count: int) -> sparse.csr_array:
    """Return a validated, symmetric float64 copy of `adjacency`, without its diagonal."""
    if not sparse.issparse(adjacency := convert_to_numpy(adjacency)):
        adjacency = np.asarray(adjacency)
    if adjacency.shape != (node_count, node_count):
        raise ValueError(
            f"`adjacency` needs one row and one column per row of the data, so shape "
            f"({node_count}, {node_count}). Received shape {adjacency.shape}. For a subset of "
            "the rows, pass `adjacency[rows][:, rows]`."
        )
    weights = sparse.csr_array(adjacency, dtype=np.float64, copy=True)
    weights.sum_duplicates()
    is_invalid = ~(np.isfinite(weights.data) & (weights.data >= 0))
    if is_invalid.any():
        i, j = np.transpose(weights.tocoo().coords)[np.argmax(is_invalid)]
        raise ValueError(
            "The weights of `adjacency` must be finite and non-negative. "
            f"Received adjacency[{i}, {j}] = {weights[i, j]}."
        )
    # Remove self-loops: their differences are zero, so they add nothing to the loss.
    weights = weights - sparse.diags_array(weights.diagonal())
    weights.eliminate_zeros()
    if weights.nnz == 0:
        raise ValueError("`adjacency` has no edges between different nodes.")
    transposed = weights.T.tocsr()
    symmetric = (weights + transposed) / 2
    # Kernels computed in float32 are symmetric only up to rounding.
    is_asymmetric = abs(weights - transposed) > 1e-4 * symmetric
    if is_asymmetric.nnz:
        i, j = np.transpose(is_asymmetric.nonzero())[0]
        raise ValueError(
            f"`adjacency` must be symmetric, but entry [{i}, {j}] is {weights[i, j]} and entry "
            f"[{j}, {i}] is {weights[j, i]}. Pass `(adjacency + adjacency.T) / 2`."
        )
    return symmetric


def warn_if_disconnected(
    adjacency: sparse.csr_array, advice: str = "For a graph of class labels, that is intended."
) -> None:
    """Warn about isolated nodes and disconnected components, whose indicators have Δ = 0."""
    isolated_nodes = np.flatnonzero(np.diff(adjacency.indptr) == 0)
    if isolated_nodes.size:
        warn(
            f"The graph has {isolated_nodes.size} isolated node(s); the first is node "
            f"{isolated_nodes[0]}. They do not enter the loss, and with `normalize_degrees=False` "
            "a feature may put all its variance on them. Remove or connect them."
        )
    total_count, _ = csgraph.connected_components(adjacency, directed=False)
    if (component_count := total_count - isolated_nodes.size) > 1:
        warn(
            f"The graph has {component_count} disconnected components, so up to "
            f"{component_count - 1} of the slowest features will only identify the component. "
            f"{advice}"
        )
