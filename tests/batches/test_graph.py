import keras
import numpy as np
import pandas as pd
import pytest
from oracles import build_linear_model, compute_correlations, to_numpy
from scipy import linalg, sparse

from keras_powersfa import GraphBatches, SlownessLoss, Whitening, calibrate, class_graph


def make_irregular_graph(node_count=40):
    """A weighted path with a hub and a clique, so that degrees differ tenfold."""
    weights = np.diag(np.random.default_rng(0).uniform(0.5, 1.5, node_count - 1), 1)
    weights[3, 5:12] = 1
    weights[30:, 30:] += np.triu(np.full((node_count - 30, node_count - 30), 0.8), 1)
    return weights + weights.T


def compute_equation_2(weights, y):
    return np.sum(weights * ((y[:, None] - y) ** 2).sum(-1)) / len(y)


@pytest.mark.core
@pytest.mark.parametrize("matrix_type", [np.asarray, sparse.coo_matrix, sparse.csc_array])
def test_full_batch_loss_is_equation_2(matrix_type):
    weights, y = make_irregular_graph(), np.random.default_rng(1).normal(size=(40, 3))
    rows, target = GraphBatches(y, matrix_type(weights + np.eye(40)))[0]
    assert to_numpy(SlownessLoss()(target, rows)) == pytest.approx(
        compute_equation_2(weights, y), rel=1e-5
    )


@pytest.mark.parametrize(("normalize_degrees", "batch_size"), [(False, 32), (True, 32), (True, 64)])
@pytest.mark.parametrize("run_length", [2, 4])
def test_nodes_are_drawn_by_weight_and_the_loss_is_unbiased(
    run_length, normalize_degrees, batch_size
):
    weights, y = make_irregular_graph(), np.random.default_rng(1).normal(size=(40, 3))
    options = {"normalize_degrees": normalize_degrees, "run_length": run_length}
    batches = GraphBatches(np.arange(40), weights, batch_size, steps=3000, seed=0, **options)
    nodes, targets = (np.concatenate(part) for part in zip(*batches, strict=True))
    probabilities = weights.sum(1) / weights.sum() if normalize_degrees else 1 / 40
    np.testing.assert_allclose(np.bincount(nodes[:, 0]), len(nodes) * probabilities, rtol=0.1)
    squares = (np.diff(y[nodes[:, 0]], axis=0) ** 2).sum(1)
    assert np.mean(targets[:-1, 0, 0, 2] * squares) == pytest.approx(
        compute_equation_2(weights, y), rel=0.02
    )


@pytest.mark.slow
def test_training_on_samples_finds_the_laplacian_eigenvectors():
    # Many copies of each node, so that batches are large and still only samples of the graph.
    weights = make_irregular_graph()
    copies = sparse.kron(np.full((30, 30), 1 / 30), weights)
    batches = GraphBatches(np.tile(np.eye(40), (30, 1)), copies, 1024, steps=1000, seed=0)
    model = build_linear_model(
        40, 2, learning_rate=keras.optimizers.schedules.CosineDecay(0.05, 1000)
    )
    model.fit(batches, verbose=0)
    deltas = calibrate(model, batches)
    values, vectors = np.linalg.eigh(np.diag(weights.sum(1)) - weights)
    assert np.abs(compute_correlations(to_numpy(model(np.eye(40))), vectors[:, 1:3])).min() > 0.995
    np.testing.assert_allclose(deltas, 2 * 40 * values[1:3] / weights.sum(), rtol=0.01)


def test_calibration_by_degree_gives_laplacian_eigenmaps():
    weights, x = make_irregular_graph(), np.eye(40, 39, dtype="float32")
    model = keras.Sequential([Whitening()])
    deltas = calibrate(model, GraphBatches(x, weights, normalize_degrees=True))
    degrees = np.diag(weights.sum(1))
    values, vectors = linalg.eigh(degrees - weights, degrees / degrees.sum())
    np.testing.assert_allclose(deltas, 2 * values[1:] / degrees.sum(), rtol=1e-6)
    np.testing.assert_allclose(
        np.abs(to_numpy(model(x))[:, :3]), np.abs(vectors[:, 1:4]), atol=1e-4
    )


@pytest.mark.filterwarnings("ignore:The graph has")
def test_isolated_nodes_are_not_drawn_by_degree():
    weights = np.pad(make_irregular_graph(), 3)
    batches = GraphBatches(np.arange(46), weights, 32, normalize_degrees=True, steps=100, seed=0)
    assert set(np.concatenate([rows[:, 0] for rows, _ in batches])) == set(range(3, 43))


def test_a_hub_does_not_widen_the_target():
    star = sparse.coo_array((np.ones(499), (np.zeros(499, int), np.arange(1, 500))), (500, 500))
    assert GraphBatches(np.zeros((500, 1)), star + star.T)[0][1].shape == (500, 1, 1, 3)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (np.ones((3, 4)), r"shape \(3, 3\)"),
        (np.triu(np.ones((3, 3))), r"symmetric.*\[0, 1\]"),
        (1 - 2 * np.eye(3)[::-1], r"non-negative.*\[0, 2\]"),
        (np.full((3, 3), np.nan), "finite"),
        (np.eye(3), "no edges"),
    ],
)
def test_invalid_adjacency_raises(weights, message):
    with pytest.raises(ValueError, match=message):
        GraphBatches(np.zeros((3, 2)), weights)


def test_disconnected_components_and_isolated_nodes_warn():
    with pytest.warns(UserWarning) as caught:
        GraphBatches(np.zeros((5, 2)), class_graph(["a", "b", "c", "a", "b"]))
    assert "1 isolated node(s); the first is node 2" in str(caught[0].message)
    assert "2 disconnected components" in str(caught[1].message)


def test_class_graph_links_each_class_with_few_edges():
    labels = np.random.default_rng(0).permutation(np.repeat([7, 8, 9], [3, 40, 2000]))
    graph = class_graph(labels)
    rows, columns = graph.nonzero()
    assert (labels[rows] == labels[columns]).all()
    assert sparse.csgraph.connected_components(graph)[0] == 3
    assert abs(graph - graph.T).max() == 0
    assert np.diff(graph.indptr).max() <= 64
    np.testing.assert_allclose(graph.sum(axis=1), 1)
    objects = np.array([*labels], object)
    assert (class_graph(objects) != 0).sum() == graph.nnz


@pytest.mark.parametrize(
    "labels",
    [[0, np.nan, 0], ["a", np.nan, "a"], ["a", None, "a"], ["a", pd.NA], pd.Series(["a", None])],
)
def test_missing_labels_raise(labels):
    with pytest.raises(ValueError, match="row 1"):
        class_graph(labels)
