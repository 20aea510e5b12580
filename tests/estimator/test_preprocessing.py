import numpy as np
import pytest
from oracles import compute_whiteness_error, make_autoregressive, solve_reference_sfa
from scipy import linalg, sparse
from scipy.special import expit

from keras_powersfa._data.series.dataset import read_series
from keras_powersfa.estimator.datasets import SeriesDataset
from keras_powersfa.estimator.linear import LinearSolver
from keras_powersfa.estimator.models.mlp import compute_input_whitening
from keras_powersfa.estimator.preprocessing import pca
from keras_powersfa.estimator.preprocessing.scaling import fit_standard_scaling
from keras_powersfa.estimator.preprocessing.states import find_states

X = make_autoregressive(4000, [0.97, 0.9, 0.5, 0]) @ np.random.default_rng(0).normal(size=(4, 4))
X = X.astype("float32")


def make_dataset(x):
    series = read_series(x, 1)
    scaling = fit_standard_scaling(series.recordings, series.pairs, per_value=True)
    return SeriesDataset(recordings=series.recordings, pairs=series.pairs, scaling=scaling)


def compute_network_inputs(x):
    dataset = make_dataset(x)
    whitening = compute_input_whitening(LinearSolver(dataset, 1).solve_exact_sfa(256), dataset)
    return np.concatenate(list(dataset.iter_inputs())) @ whitening.T


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: np.c_[x, x[:, 0], np.full(len(x), 0.3, "float32")],
        lambda x: x * np.float32(1e-7),
        lambda x: x + np.float32(1e4),
        lambda x: x.astype(float) + 1e10,
        sparse.csr_array,
    ],
    ids=["duplicate and constant", "tiny", "offset", "offset beyond float32", "sparse"],
)
def test_the_network_receives_the_linear_slow_features_in_any_units(convert):
    expected = (X - X.mean(axis=0)) @ solve_reference_sfa(X)[1]
    # At an offset of 1e4, float32 rounds each value by up to 5e-4.
    np.testing.assert_allclose(
        np.abs(compute_network_inputs(convert(X))), np.abs(expected), atol=0.02
    )


def test_a_rare_category_is_not_amplified():
    inputs = compute_network_inputs(np.c_[X, np.arange(len(X)) == 1234])
    assert np.abs(inputs).max() < 5  # At unit variance it would be 63.
    assert compute_whiteness_error(inputs[:, :4]) < 0.01


def test_linear_inputs_of_a_network_are_fitted_without_its_validation_pairs():
    x = np.random.default_rng(0).normal(size=(1000, 200))
    dataset = make_dataset(x)
    linear = LinearSolver(dataset, 5)
    linear.ridge = 0
    features = dataset.scaling(x) @ linear.solve_sfa(5, dataset.pairs.slice_pairs(0, 699)).matrix.T
    assert solve_reference_sfa(features[:700])[0].mean() < 1
    assert solve_reference_sfa(features[700:])[0].mean() == pytest.approx(2, abs=0.2)


@pytest.mark.parametrize("max_cached_values", [0, 1 << 24], ids=["streamed", "in memory"])
def test_pca_finds_the_leading_subspace(max_cached_values, monkeypatch):
    monkeypatch.setattr(pca, "_MAX_CACHED_VALUES", max_cached_values)
    rng = np.random.default_rng(0)
    dataset = make_dataset(
        rng.normal(size=(500, 3)) @ rng.normal(size=(3, 80)) + rng.normal(size=(500, 80))
    )
    scaled = np.concatenate(list(dataset.iter_inputs()))
    projection = pca.fit_pca(dataset, 3)
    expected = np.linalg.svd(scaled.astype(float))[2][:3]
    assert linalg.subspace_angles(projection.matrix.T, expected.T).max() < 1e-3


@pytest.mark.parametrize("seed", range(5))
def test_a_rare_state_gets_one_unit_that_also_marks_its_next_visit(seed):
    rng, is_in_state = np.random.default_rng(seed), np.arange(8000) % 2000 // 20 == 35
    x = make_autoregressive(8000, [0.97, 0.95, *[0.2] * 8], seed=seed) @ rng.normal(size=(10, 10))
    x[is_in_state] += 8 * rng.normal(size=10)
    dataset = make_dataset(x[:4000])
    states = find_states(dataset, LinearSolver(dataset, 1).solve_exact_sfa(32))
    indicator = expit(dataset.scaling(x) @ states.matrix.T + states.bias)
    np.testing.assert_allclose(indicator, is_in_state[:, None], atol=0.05)


def test_sparse_rows_have_the_principal_components_of_dense_rows(monkeypatch):
    monkeypatch.setattr(pca, "_MAX_CACHED_VALUES", 0)
    rng = np.random.default_rng(0)
    x = np.repeat(rng.random((500, 3)) * (rng.random((500, 3)) < 0.2), [20, 10, 5], axis=1)
    x[:, 0] += 1e6
    expected, actual = (pca.fit_pca(make_dataset(rows), 3) for rows in (x, sparse.csr_array(x)))
    np.testing.assert_allclose(np.abs(actual.matrix), np.abs(expected.matrix), atol=1e-4)
    np.testing.assert_allclose(np.abs(actual.bias), np.abs(expected.bias), atol=1e-4)
