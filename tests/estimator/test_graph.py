import pickle

import keras
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from oracles import compute_whiteness_error
from sklearn.datasets import load_digits, make_swiss_roll
from sklearn.neighbors import KNeighborsClassifier, kneighbors_graph
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from keras_powersfa import GraphPowerSFA, PowerSFA, class_graph
from keras_powersfa.estimator import neighbors

pytestmark = pytest.mark.filterwarnings("ignore:Slowness was still", "ignore:The graph has")


@parametrize_with_checks([GraphPowerSFA(max_epochs=1)])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.core
@pytest.mark.slow
def test_a_roll_unfolds_like_the_exact_eigenvectors():
    x, position = make_swiss_roll(1500, random_state=0)
    sfa = GraphPowerSFA(random_state=0, max_epochs=8).fit(x[:1200] + 1e4)
    nearest = kneighbors_graph(x[:1200], 10).toarray()
    weights = (nearest + nearest.T) / 2
    degrees = weights.sum(axis=1)
    exact = 2 * scipy.linalg.eigvalsh(np.diag(degrees) - weights, np.diag(degrees))[1:3]
    assert 0.99 * exact.sum() < sfa.delta_values_.sum() < 1.5 * exact.sum()
    y = pickle.loads(pickle.dumps(sfa)).transform(x + 1e4)
    assert compute_whiteness_error(np.repeat(y[:1200], (2 * degrees).astype(int), axis=0)) < 5e-3
    assert abs(np.corrcoef(y[1200:, 0], position[1200:])[0, 1]) > 0.95


@pytest.mark.parametrize("has_network", [False, True], ids=["images", "custom network"])
@pytest.mark.slow
def test_a_given_graph(has_network):
    digits = load_digits()
    x, y = digits.images, digits.target
    network = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(64, "relu")])
    sfa = GraphPowerSFA(9, network=network if has_network else None, random_state=0, max_epochs=4)
    training_features = sfa.fit_transform(x[::2], adjacency=300 * class_graph(y[::2]))
    assert (
        KNeighborsClassifier().fit(training_features, y[::2]).score(sfa.transform(x[1::2]), y[1::2])
        > 0.92
    )


@pytest.mark.parametrize("normalize_degrees", [False, True])
def test_a_small_graph_gives_the_exact_eigenvectors_in_a_pipeline(normalize_degrees):
    rng = np.random.default_rng(0)
    weights = np.triu(rng.random((20, 20)) ** 6 * np.arange(20), 1)
    weights += weights.T
    degrees = weights.sum(axis=1)
    node_weights = degrees / degrees.sum() if normalize_degrees else np.full(20, 1 / 20)
    values, vectors = scipy.linalg.eigh(np.diag(degrees) - weights, np.diag(node_weights))
    sfa = GraphPowerSFA(normalize_degrees=normalize_degrees, random_state=0)
    features = make_pipeline(StandardScaler(), sfa).fit_transform(
        rng.normal(size=(20, 30)), np.arange(20), graphpowersfa__adjacency=weights
    )
    np.testing.assert_allclose(sfa.delta_values_, 2 * values[1:3] / degrees.sum(), rtol=1e-4)
    np.testing.assert_allclose(np.abs(features), np.abs(vectors[:, 1:3]), atol=1e-3)


@pytest.mark.filterwarnings("error:The graph has")
@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
def test_copies_of_rows_change_nothing(convert):
    angle = np.linspace(0, 5, 50) ** 1.1
    x = np.c_[np.cos(angle), np.sin(angle)]
    copies = np.repeat(x, np.random.default_rng(0).integers(1, 40, 50), axis=0)
    expected = GraphPowerSFA(random_state=0).fit_transform(x)
    actual = GraphPowerSFA(random_state=0).fit(convert(copies)).transform(x)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_too_few_distinct_rows_raise():
    with pytest.raises(ValueError, match=r"distinct rows.*Received 2 among 100"):
        GraphPowerSFA(2).fit(np.tile(np.eye(2), (50, 1)))


def test_a_disconnected_neighbor_graph_gets_advice_on_n_neighbors():
    x = np.r_[np.arange(10), 100 + np.arange(10)][:, None]
    with pytest.warns(UserWarning, match=r"2 disconnected components.*`n_neighbors`"):
        GraphPowerSFA(1, n_neighbors=3).fit(x)


def test_the_search_limit_counts_stored_values(monkeypatch):
    monkeypatch.setattr(neighbors, "MAX_SEARCHED_VALUES", 500)
    x = scipy.sparse.random_array((30, 100), density=0.1, random_state=0)
    assert GraphPowerSFA().fit_transform(x).shape == (30, 2)
    with pytest.raises(ValueError, match=r"at most 500 values\. Received 3,000"):
        GraphPowerSFA().fit(x.toarray())


@pytest.mark.slow
def test_communities_are_found_despite_skewed_degrees():
    rng, labels = np.random.default_rng(0), np.arange(400) % 2
    activity = np.minimum(rng.pareto(1.5, 400) + 0.3, 30)
    rates = 0.05 * np.outer(activity, activity) * np.where(labels[:, None] == labels, 1, 0.08)
    edges = np.triu(rng.random((400, 400)) < rates, 1)
    x = rng.normal(size=(400, 20)) + 0.5 * labels[:, None]
    sfa = GraphPowerSFA(1, random_state=0, max_epochs=4)
    features = sfa.fit_transform(x, adjacency=edges + edges.T)
    assert abs(np.corrcoef(features[:, 0], labels)[0, 1]) > 0.85


def test_a_graph_in_the_wrong_argument_gets_a_helpful_error():
    x, graph = np.random.default_rng(0).normal(size=(30, 2)), class_graph(np.arange(30) % 3)
    calls = [
        lambda: PowerSFA().fit(x, graph),
        lambda: PowerSFA().fit(x, graph.toarray()),
        lambda: PowerSFA().fit(x, adjacency=graph),
        lambda: PowerSFA().fit(graph),
        lambda: GraphPowerSFA().fit(x, graph),
    ]
    for call in calls:
        with pytest.raises((ValueError, TypeError), match=r"GraphPowerSFA\(\).fit\(x, adjacency"):
            call()


def test_divergence_is_an_error():
    x = np.random.default_rng(0).normal(size=(100, 2))
    with pytest.raises(ValueError, match=r"diverged.*`learning_rate`"):
        GraphPowerSFA(learning_rate=1e12, max_epochs=1).fit(x)


def test_a_unit_that_is_almost_zero_in_training_does_not_dominate_new_rows():
    def append_saturated_unit(x):
        return keras.ops.concatenate([x, keras.ops.sigmoid(20 * (x[:, 1:] - 1.6))], axis=1)

    x = np.random.default_rng(0).uniform(0, 1, (200, 2)) * [3, 1]
    network = keras.Sequential([keras.Input((2,)), keras.layers.Lambda(append_saturated_unit)])
    options = {"scale": False, "outliers": "keep", "max_epochs": 1, "random_state": 0}
    sfa = GraphPowerSFA(1, network=network, **options).fit(x)
    # The slowest feature follows the first column, whose mean is 1.5.
    assert abs(sfa.transform(np.array([[1.5, 2.0]]))[0, 0]) < 1
