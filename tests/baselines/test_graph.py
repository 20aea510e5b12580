import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, sparse
from sklearn import config_context
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from keras_powersfa import class_graph
from keras_powersfa._data import chunking
from keras_powersfa.baselines import GraphSFA


@pytest.mark.filterwarnings("ignore:The graph has")
@pytest.mark.parametrize("normalize_degrees", [False, True])
@pytest.mark.parametrize(
    "convert",
    [np.asarray, sparse.coo_matrix, lambda x: [sparse.csr_array(x[:9]), sparse.csc_array(x[9:])]],
    ids=["dense", "sparse", "sparse list"],
)
def test_graph_sfa_matches_scipy(monkeypatch, convert, normalize_degrees):
    monkeypatch.setattr(chunking, "_MAX_CHUNK_VALUES", 40)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 5)) * (rng.random((60, 5)) < 0.5) + [1e6, 0, 0, 0, 0]
    weights = np.triu(rng.random((60, 60)) ** 6 * np.arange(60), 1)
    weights[:10] = 0  # More than a chunk of isolated nodes.
    weights += weights.T
    degrees = weights.sum(axis=1)
    node_weights = degrees if normalize_degrees else np.ones(60)
    centered = x - np.average(x, axis=0, weights=node_weights)
    deltas, vectors = linalg.eigh(
        2 * centered.T @ (np.diag(degrees) - weights) @ centered / degrees.sum(),
        np.cov(x.T, aweights=node_weights, bias=True),
    )
    model = GraphSFA(3, normalize_degrees=normalize_degrees).fit(convert(x), weights)
    assert_allclose(model.delta_values_, deltas[:3])
    assert_allclose(np.abs(model.transform(x)), np.abs(centered @ vectors[:, :3]), atol=1e-6)


def test_sparse_rows_stay_sparse(monkeypatch):
    monkeypatch.setattr(chunking, "_MAX_CHUNK_VALUES", 1 << 16)
    x = sparse.random_array(
        (20_000, 200), density=0.01, format="csr", random_state=np.random.default_rng(0)
    )
    path = sparse.eye_array(20_000, k=1)
    tracemalloc.start()
    GraphSFA().fit(x, path + path.T)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8 * 20_000 * 200 / 2


@pytest.mark.filterwarnings("ignore:The graph has")
@pytest.mark.parametrize("is_routed", [False, True])
def test_the_graph_is_a_fit_parameter_of_a_pipeline(is_routed):
    x = np.random.default_rng(0).normal(size=(100, 3))
    y = x[:, 0] > 0
    graph = class_graph(y)
    with config_context(enable_metadata_routing=is_routed):
        model = GraphSFA(1).set_fit_request(adjacency=True) if is_routed else GraphSFA(1)
        pipeline = make_pipeline(StandardScaler(), model, KNeighborsClassifier())
        pipeline.fit(x, y, **{"adjacency" if is_routed else "graphsfa__adjacency": graph})
    assert_allclose(pipeline[:2].transform(x), GraphSFA(1).fit_transform(x, graph), atol=1e-9)


@pytest.mark.parametrize("y", [None, [0, 1, 0, 1]])
def test_a_missing_graph_raises(y):
    with pytest.raises(ValueError, match="needs a graph"):
        GraphSFA(1).fit(np.eye(4), y)


def test_normalize_degrees_must_be_a_bool():
    with pytest.raises(TypeError, match="normalize_degrees='no'"):
        GraphSFA(1, normalize_degrees="no").fit(np.eye(4), np.ones((4, 4)))
