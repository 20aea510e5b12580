"""The scikit-learn transformer for data with a similarity graph."""

import random
from dataclasses import dataclass
from typing import Any, Self

from keras_powersfa._backend.threads import limit_blas_threads
from keras_powersfa._base.fit_arguments import require_no_graph
from keras_powersfa._closed_form.slowness import compute_feature_deltas, solve_regularized_sfa
from keras_powersfa._data.adjacency import (
    Graph,
    compute_node_weights,
    read_sparse_rows,
    validate_adjacency,
    warn_if_disconnected,
)
from keras_powersfa._data.series.recordings import Recordings
from keras_powersfa._data.validation import validate_integer
from keras_powersfa.estimator import neighbors
from keras_powersfa.estimator.base import NetworkTransformer
from keras_powersfa.estimator.branches import Branch
from keras_powersfa.estimator.datasets import GraphDataset
from keras_powersfa.estimator.diagnostics import warn_about_outliers
from keras_powersfa.estimator.models.custom import configure_custom_network
from keras_powersfa.estimator.models.export import build_feature_model, prepend_scaling
from keras_powersfa.estimator.models.mlp import configure_graph_mlp
from keras_powersfa.estimator.models.network import Network, encode_dataset
from keras_powersfa.estimator.preprocessing.bounds import Bounds, apply_bounds, apply_sparse_bounds
from keras_powersfa.estimator.preprocessing.outliers import find_outliers, make_open_bounds
from keras_powersfa.estimator.training.trainer import train_networks
from keras_powersfa.losses import SlownessLoss

# Up to this many nodes, a readout of the untrained default network can give each any value.
_MAX_UNTRAINED_NODES = 64
# Training can leave units almost zero on all nodes, but not on new rows. Without a ridge, the
# readout would give them huge weights.
_READOUT_RIDGE = 1e-5


@dataclass(eq=False, repr=False, kw_only=True)
class GraphPowerSFA(NetworkTransformer):
    """Embeds data so that similar rows lie close together, and embeds new rows the same way.

    It trains a network towards the eigenvectors of the graph's Laplacian, with the defaults of
    `PowerSFA` for tables and images. All nodes are trained on, so evaluate it on other rows.

    Args:
        n_components: Number of features.
        n_neighbors: Without `adjacency`, each row is linked to this many nearest rows, by the
            Euclidean distance of the unscaled rows. Standardise mixed units first. Copies of a
            row count as one node.
        normalize_degrees: Whether nodes count by their degree in the features' mean and
            covariance, as in Laplacian eigenmaps and `SpectralEmbedding`. If False they count
            equally, as in the paper, and weakly linked nodes can become the slowest features.
        network: A Keras model to train instead of the default one, as for `PowerSFA`.
        random_state: Seed or `RandomState` of the initial weights and the batches.
        batch_size: Rows per batch; by default 1,024, or 512 with `network`.
        learning_rate: Muon's rate before it decays; as for `PowerSFA`.
        max_epochs: Maximum number of epochs, as for `PowerSFA`.
        scale: Whether to standardise the input of `network`.
        outliers: With `"auto"`, the model replaces codes such as -9999, and clips other extreme
            values. `"keep"` does neither.
        verbose: Whether fits of more than five seconds show a progress bar.

    Attributes:
        delta_values_: Each feature's mean squared difference over the edges, slowest first.
        history_: Per epoch, the mean of those on a sample of the edges, as `"loss"`.
        model_: The calibrated Keras model, which takes raw float32 rows.

    Example:
        >>> angle = np.random.default_rng(0).uniform(0, 5, 500)
        >>> y = GraphPowerSFA(1, random_state=0).fit_transform(np.c_[np.cos(angle), np.sin(angle)])
        >>> bool(abs(np.corrcoef(y[:, 0], angle)[0, 1]) > 0.9)
        True
    """

    n_neighbors: int = 10
    normalize_degrees: bool = True

    def fit(self, X: Any, y: Any = None, adjacency: Any = None) -> Self:
        """Learn the embedding.

        Args:
            X: One row per node, in any form that `SeriesBatches` takes but a dict.
            y: Ignored. To use class labels, pass `adjacency=class_graph(y)`.
            adjacency: Symmetric, non-negative weights, dense or sparse.
        """
        settings, count = self._validate_parameters(), self.n_components
        require_no_graph(y)
        recordings = Recordings(X, ignore="nan")
        if not recordings.input_row_shape:
            raise ValueError("Expected a row per node. For one column, pass `X.reshape(-1, 1)`.")
        is_table, is_knn_graph = self._is_table(recordings), adjacency is None
        if self.outliers == "auto":
            bounds = find_outliers(recordings, None, is_table).bounds
        else:
            bounds = make_open_bounds(recordings, None, is_table)
        if is_knn_graph:
            nodes, adjacency = self._build_neighbor_graph(X, recordings, bounds)
            warn_if_disconnected(adjacency, "A higher `n_neighbors` would connect them.")
        else:
            nodes, adjacency = recordings, validate_adjacency(adjacency, recordings.row_count)
            warn_if_disconnected(adjacency)
        scaling = self._fit_scaling(nodes, None, bounds)
        if self.scale and is_table:
            scaling = scaling.scale_uniformly() if is_knn_graph else scaling.scale_by_range(nodes)
        weights = compute_node_weights(adjacency, self.normalize_degrees)
        dataset = GraphDataset(
            recordings=nodes, scaling=scaling, adjacency=adjacency, node_weights=weights
        )

        if self.network is None:
            config = configure_graph_mlp(dataset, settings)
        else:
            config = configure_custom_network(dataset, settings, SlownessLoss)
        network = Network(config, random.Random(settings.seed))
        encoded = encode_dataset(dataset, config)
        losses: list[float] = []
        with limit_blas_threads():
            if self.network is not None or dataset.row_count > _MAX_UNTRAINED_NODES:
                losses = train_networks([network], config, [encoded], [], settings)["loss"]
            units = encoded.attach_encoder(network.backbone, max_values=0)
            moments = units.compute_moments()
        ridge = _READOUT_RIDGE if losses else 0.0
        readout = solve_regularized_sfa(moments, ridge, count, config.linear_count)
        settings.require_rank(len(readout))
        warn_about_outliers(recordings, bounds)

        branch = Branch(readout, units, (config.encoder, network.backbone))
        model = build_feature_model(recordings.row_shape, [branch], branch.matrix @ moments.mean)
        self._set_model(prepend_scaling(model, scaling), scaling)
        self._set_input_schema(recordings.row_shape, recordings.columns)
        self.delta_values_ = compute_feature_deltas(moments.project(readout)).clip(min=0)
        self.history_ = {"loss": losses}
        return self

    def _build_neighbor_graph(self, X: Any, recordings: Recordings, bounds: Bounds | None) -> Graph:
        """Return the graph of the distinct rows. Copies would be each other's only neighbours."""
        validate_integer("n_neighbors", self.n_neighbors)
        row_count, sparse_rows = recordings.row_count, read_sparse_rows(X)
        dense_count = row_count * recordings.row_size
        neighbors.require_searchable_size(dense_count if sparse_rows is None else sparse_rows.nnz)
        if sparse_rows is None:
            rows = apply_bounds(recordings.read_range(0, row_count), bounds).reshape(row_count, -1)
        else:
            rows = apply_sparse_bounds(sparse_rows, bounds)
        distinct_indices = neighbors.find_distinct_rows(rows)
        if len(distinct_indices) <= self.n_components:
            raise ValueError(
                f"The number of distinct rows must exceed n_components={self.n_components}. "
                f"Received {len(distinct_indices)} among {row_count} sample(s)."
            )
        if len(distinct_indices) < row_count:
            rows = rows[distinct_indices]
            recordings = Recordings(rows.reshape(-1, *recordings.row_shape))
        return Graph(recordings, neighbors.build_neighbor_graph(rows, self.n_neighbors))
