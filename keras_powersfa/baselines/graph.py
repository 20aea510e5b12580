"""Linear SFA on a weighted graph."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from keras_powersfa._closed_form.moments import SIGN_ROW_COUNT, compute_graph_moments
from keras_powersfa._data.adjacency import compute_node_weights, read_graph, read_sparse_rows
from keras_powersfa.baselines._base import Baseline, make_input_node
from keras_powersfa.baselines._training import execute_nodes


@dataclass(eq=False, repr=False, kw_only=True)
class GraphSFA(Baseline):
    """The affine functions that differ least along a graph's edges.

    This minimises the paper's Equation 2. The rows are held in memory as float64, and sparse rows
    stay sparse.

    Args:
        n_components: The number of features.
        normalize_degrees: Whether nodes count by their degree in the mean and the covariance, as
            in locality preserving projections. By default they count equally, as in the paper.

    Attributes:
        delta_values_: Each feature's squared difference along an edge, averaged with the edges'
            weights, slowest first.
        flow_: The trained `mdp.Flow`.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(200, 3))
        >>> y = GraphSFA(1).fit(x, class_graph(x[:, 0] > 0)).transform(x)
        >>> bool(abs(np.corrcoef(y[:, 0], x[:, 0])[0, 1]) > 0.95)
        True
    """

    normalize_degrees: bool = False

    def fit(self, X: Any, y: Any = None, adjacency: Any = None) -> Self:
        """Finds the slowest features in closed form.

        Args:
            X: One row per node.
            y: The graph, if `adjacency` is not given. Else it is ignored, so that a `Pipeline`
                can pass its targets.
            adjacency: A symmetric, non-negative matrix of edge weights, dense or SciPy sparse.

        Returns:
            The baseline itself.

        Raises:
            ValueError: If the graph is invalid, or the data has missing values, a rank below
                `n_components` or more than 10,000 columns.
        """
        self._validate_parameters()
        if adjacency is None and np.ndim(y) < 2:
            raise ValueError(
                "`GraphSFA` needs a graph: call `fit(X, adjacency=graph)`, or pass "
                "`graphsfa__adjacency=graph` to a Pipeline's `fit`. For class labels, the graph "
                "is `class_graph(y)`."
            )
        recordings, adjacency = read_graph(X, y if adjacency is None else adjacency)
        node = make_input_node(recordings, self.n_components)
        node_weights = compute_node_weights(adjacency, self.normalize_degrees)
        if (rows := read_sparse_rows(X)) is None:
            rows = execute_nodes([], recordings.read_range(0, recordings.row_count))
        # The Laplacian sums all edges in sparse products; MDP would loop over them in Python.
        moments = compute_graph_moments(rows, adjacency, node_weights)
        # The first rows determine the signs, even if their node weight is 0.
        moments.head = execute_nodes([], recordings.read_range(0, SIGN_ROW_COUNT))
        node.fit_moments(moments)
        self._set_fitted_state(recordings, [node])
        return self
