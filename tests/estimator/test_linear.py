"""Regularised linear SFA, as `PowerSFA(network="linear")`."""

import pickle
import warnings

import keras
import numpy as np
import pandas as pd
import pytest
from oracles import (
    compute_correlations,
    compute_covariance,
    compute_whiteness_error,
    make_autoregressive,
    solve_reference_sfa,
)
from scipy import linalg, sparse
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression

from keras_powersfa import GraphPowerSFA, PowerSFA, delta_values
from keras_powersfa._closed_form.moments import compute_series_moments
from keras_powersfa._closed_form.slowness import compute_whitening_matrix, iter_ridge_solutions
from keras_powersfa._data.series.dataset import read_series
from keras_powersfa._data.series.pair_index import PairIndex
from keras_powersfa.datasets.known import unexplained_variance
from keras_powersfa.estimator import linear
from keras_powersfa.estimator.datasets import SeriesDataset
from keras_powersfa.estimator.preprocessing.scaling import Scaling
from keras_powersfa.inspection import implied_timescales, input_importance

pytestmark = pytest.mark.filterwarnings("ignore:Held-out rows")
X = make_autoregressive(4000, [0.97, 0.9, 0.5, 0]) @ np.random.default_rng(0).normal(size=(4, 4))


def fit_linear(x, count=2, **options):
    return PowerSFA(count, network="linear", **options).fit(x)


def make_factor_model(row_count, column_count, seed=0):
    """Return two slow sources under correlated noise, with 5,000 further rows to test on."""
    rows = make_autoregressive(row_count + 5000, [0.98, 0.93, *[0.6] * column_count], seed)
    loadings = np.random.default_rng(seed).normal(0, 0.3, (2, column_count))
    return rows[:, :2] @ loadings + rows[:, 2:], rows[:, :2]


@pytest.mark.parametrize("ridge", [0.01, 1, 100])
@pytest.mark.parametrize("shape", [(200, 8), (30, 50)])
def test_a_ridge_gives_the_generalized_eigenvectors(shape, ridge):
    x = np.random.default_rng(0).normal(size=shape).cumsum(axis=0) * np.linspace(1, 9, shape[1])
    moments = compute_series_moments([x], PairIndex(np.array([[0, len(x)]]), 1))
    whitening = compute_whitening_matrix(moments, 1e-14)
    (solution,) = iter_ridge_solutions(moments, whitening, [ridge], 3)
    covariance, steps = compute_covariance(x), np.diff(x, axis=0)
    penalty = ridge * np.trace(covariance) / np.linalg.matrix_rank(covariance) * np.eye(shape[1])
    expected = linalg.eigh(covariance, steps.T @ steps / len(steps) + penalty)[1][:, -3:]
    assert linalg.subspace_angles(solution.matrix.T, expected).max() < 1e-6
    np.testing.assert_allclose(solution.deltas, solve_reference_sfa(x @ expected)[0], rtol=1e-6)
    assert compute_whiteness_error(x @ solution.matrix.T) < 1e-8


def test_the_ridge_of_a_window_penalizes_each_cosine_by_its_order():
    series = read_series(X[:300, :2], None, window=4)
    scaling = Scaling(np.zeros(2), np.ones(2))
    dataset = SeriesDataset(recordings=series.recordings, pairs=series.pairs, scaling=scaling)
    solver = linear.LinearSolver(dataset, 1)
    solver.ridge = 0.5
    windows = series.recordings.read_range(3, 300).reshape(-1, 8)
    covariance, steps = compute_covariance(windows), windows[4:] - windows[:-4]
    cosines = np.cos(np.pi * np.outer(np.arange(4), np.arange(4) + 0.5) / 4)
    weighted = cosines / np.linalg.norm(cosines, axis=1)[:, None] * np.arange(1, 5)[:, None]
    penalty = 0.5 * np.trace(covariance) / 8 * np.kron(weighted.T @ weighted, np.eye(2))
    expected = linalg.eigh(covariance, steps.T @ steps / len(steps) + penalty)[1][:, -1:]
    assert linalg.subspace_angles(solver.solve_sfa(1).matrix.T, expected).max() < 1e-6


def test_a_long_series_gets_exact_sfa_without_a_warning():
    with warnings.catch_warnings(action="error"):
        sfa = fit_linear(X)
    deltas, matrix = solve_reference_sfa(X)
    np.testing.assert_allclose(sfa.delta_values_, deltas[:2], rtol=1e-5)
    np.testing.assert_allclose(np.abs(sfa.components_), np.abs(matrix[:, :2].T), rtol=1e-4)
    np.testing.assert_allclose(sfa.held_out_delta_values_, deltas[:2], rtol=0.1)
    np.testing.assert_array_equal(sfa.linear_delta_values_, sfa.delta_values_)
    assert sfa.is_linear_
    assert sfa.history_ == {"loss": [], "val_slowness": []}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("shape", [(250, 80), (200, 600)])
def test_short_wide_data_is_near_pca_where_exact_sfa_overfits(shape, seed):
    x, sources = make_factor_model(*shape, seed)
    training, test = np.split(x, [shape[0]])
    error, pca_error = (
        unexplained_variance(sources[shape[0] :], model.transform(test)).mean()
        for model in (fit_linear(training), PCA(2, random_state=0).fit(training))
    )
    assert error < 1.15 * pca_error


@pytest.mark.parametrize("seed", range(3))
def test_a_short_series_keeps_slow_directions_of_low_variance(seed):
    sources = make_autoregressive(5400, [0.97, 0.93, *[0.3] * 18], seed)
    x = sources @ np.random.default_rng(seed).normal(size=(20, 20))
    y = fit_linear(x[:400]).transform(x[400:])
    assert unexplained_variance(sources[400:, :2], y).max() < 0.05


@pytest.mark.parametrize("window", [1, 3])
@pytest.mark.parametrize("row_shape", [(4,), (2, 2)])
def test_the_attributes_give_the_features_and_the_reconstruction(row_shape, window):
    x = X * [1, 1e3, 1e-3, 1] + [0, 1e4, 0, -5]
    sfa = pickle.loads(pickle.dumps(fit_linear(x.reshape(-1, *row_shape), window=window)))
    y = sfa.transform(x.reshape(-1, *row_shape))[window - 1 :]
    windows = x[np.arange(len(y))[:, None] + np.arange(window)].reshape(len(y), -1)
    np.testing.assert_allclose(sfa.mean_, windows.mean(axis=0), rtol=1e-9)
    np.testing.assert_allclose((windows - sfa.mean_) @ sfa.components_.T, y, atol=1e-6)
    inputs = windows.reshape(-1, *sfa.model_.input_shape[1:])
    np.testing.assert_allclose(keras.ops.convert_to_numpy(sfa.model_(inputs)), y, atol=1e-4)
    regression = LinearRegression().fit(y.astype(float), x[window - 1 :])
    errors = sfa.patterns_ - regression.coef_.T
    assert np.abs(errors / x.std(axis=0)).max() < 1e-5
    errors = sfa.inverse_transform(y) - regression.predict(y).reshape(-1, *row_shape)
    assert np.abs(errors / x.std(axis=0).reshape(row_shape)).max() < 1e-4


def test_all_features_reconstruct_weighted_recordings_exactly():
    weights = np.random.default_rng(0).exponential(size=len(X))
    sfa = PowerSFA(4, network="linear").fit(np.split(X, 2), sample_weight=weights)
    reconstruction = sfa.inverse_transform(sfa.transform(np.split(X, 2)))
    np.testing.assert_allclose(reconstruction, np.split(X, 2), atol=1e-4)
    with pytest.raises(ValueError, match="Expected 4 feature"):
        sfa.inverse_transform(X[:, :3])


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x * np.geomspace(1e-6, 1e6, x.shape[1]) + 1e3,
        lambda x: np.c_[x, np.full(len(x), 0.3)],
        lambda x: pd.DataFrame(np.c_[np.full(len(x), np.nan), x]),
        sparse.csr_array,
    ],
    ids=["units", "constant", "NaN", "sparse"],
)
@pytest.mark.parametrize("column_count", [40, 300])
def test_the_features_do_not_depend_on_the_form_of_the_data(convert, column_count):
    x = make_factor_model(150, column_count)[0][:200]
    y = fit_linear(convert(x[:150])).transform(convert(x))
    np.testing.assert_allclose(y, fit_linear(x[:150]).transform(x), atol=1e-3)


def test_without_scaling_weak_columns_count_less():
    x, sources = make_factor_model(200, 20)
    x = np.c_[x, 1e-3 * make_autoregressive(len(x), [0.9] * 300, seed=1)]
    y = fit_linear(x[:200], scale=False).transform(x[200:])
    expected = fit_linear(x[:200, :20], scale=False).transform(x[200:, :20])
    errors = [unexplained_variance(sources[200:], features).mean() for features in (y, expected)]
    assert errors[0] < errors[1] + 0.03


@pytest.mark.parametrize(
    "limits",
    [{}, {"_MAX_FOLDED_DIMENSION": 50}, {"_MAX_SPAN_ROWS": 10, "_PRINCIPAL_COMPONENT_COUNT": 40}],
    ids=["span", "one fold", "principal components"],
)
def test_held_out_deltas_of_wide_noise_are_not_optimistic(limits, monkeypatch):
    for name, value in limits.items():
        monkeypatch.setattr(linear, name, value)
    sfa = fit_linear(make_autoregressive(500, [0.5] * 700), 4)
    assert sfa.delta_values_.mean() < 0.5
    assert sfa.held_out_delta_values_.mean() == pytest.approx(1, rel=0.2)


@pytest.mark.parametrize("window", [1, 12])
@pytest.mark.parametrize("seed", range(3))
def test_white_noise_is_not_slow(window, seed):
    with pytest.warns(UserWarning, match="no order in time"):
        sfa = fit_linear(np.random.default_rng(seed).normal(size=(3000, 10)), window=window)
    assert sfa.delta_values_.min() > 1.6


def test_the_phase_of_a_rhythm_that_divides_the_window_is_not_the_slowest_feature():
    rows = np.arange(8000)
    level = np.sin(rows / 200)
    x = 8 * np.sin(2 * np.pi * rows / 12) + np.random.default_rng(0).normal(size=8000) + level
    assert abs(np.corrcoef(fit_linear(x, 1, window=24).transform(x)[:, 0], level)[0, 1]) > 0.9


@pytest.mark.parametrize("column_count", [6, 500])
def test_more_components_than_the_rank_are_refused(column_count):
    x = X[:200, :3] @ np.random.default_rng(0).normal(size=(3, column_count))
    with pytest.raises(ValueError, match="rank 3"):
        fit_linear(x, 4)


def test_a_series_too_short_to_validate_on_is_reported():
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert fit_linear(X[:12]).held_out_delta_values_ is None
    assert any("even noise has slow directions" in str(warning.message) for warning in caught)


def make_grid(row_count=120):
    x, sources = make_factor_model(row_count, 144)
    is_land = np.add.outer(np.arange(12), np.arange(12)) < 9
    return np.where(is_land, np.nan, 290 + x[:400].reshape(-1, 12, 12)), is_land, sources[:400]


@pytest.mark.parametrize("method", ["transform", "score"])
def test_a_moved_nan_column_is_reported_as_a_different_order(method):
    walks = np.random.default_rng(0).normal(size=(500, 2)).cumsum(axis=0)
    table = pd.DataFrame(walks, columns=["a", "b"]).assign(c=np.nan)
    estimator = PowerSFA(1, network="linear").fit(table)
    with pytest.raises(ValueError, match="names or order"):
        getattr(estimator, method)(table[["c", "b", "a"]])


@pytest.mark.core
@pytest.mark.parametrize("outliers", ["auto", "keep"])
def test_pixels_that_are_always_nan_are_ignored(outliers):
    grid, is_land, _ = make_grid()
    expected = fit_linear(grid[:120, ~is_land], scale=False).transform(grid[:, ~is_land])
    sfa = pickle.loads(pickle.dumps(fit_linear(grid[:120], outliers=outliers)))
    filled = np.where(is_land, np.random.default_rng(0).normal(size=grid.shape), grid)
    with warnings.catch_warnings(action="error", category=UserWarning):
        for x in (grid, filled, np.ma.masked_invalid(grid)):
            np.testing.assert_allclose(sfa.transform(x), expected, atol=1e-3)
        np.testing.assert_allclose(sfa.transform(grid[:1]), expected[:1], atol=1e-3)
        assert sfa.score(grid[:120]) == pytest.approx(-sfa.delta_values_.sum(), rel=1e-4)
    np.testing.assert_allclose(keras.ops.convert_to_numpy(sfa.model_(grid)), expected, atol=1e-3)
    assert sfa.glitch_rows_.size == 0
    assert not sfa.components_[:, is_land.ravel()].any()
    np.testing.assert_array_equal(np.isnan(sfa.patterns_), [is_land.ravel()] * 2)
    np.testing.assert_array_equal(np.isnan(sfa.inverse_transform(expected)), np.isnan(grid))


def test_any_other_nan_is_located():
    x = np.c_[X, np.full(len(X), np.nan)]
    sfa, partial = fit_linear(x), x.copy()
    partial[7, 1] = np.nan
    for call in (fit_linear, sfa.transform, sfa.score):
        with pytest.raises(ValueError, match=r"NaN .* row 7, column 1"):
            call(partial)
    with pytest.raises(ValueError, match=r"NaN .* row 0, column 1"):
        sfa.transform(partial[7:8])
    with pytest.raises(ValueError, match=r"NaN .* recording 0, row 0, column 4"):
        fit_linear([x, np.nan_to_num(x)])
    with pytest.raises(ValueError, match="X has 4 features"):
        sfa.transform(x[:, 1:])


def test_inspection_and_graphs_ignore_nan_columns():
    x = np.c_[X, np.full(len(X), np.nan)]
    sfa = fit_linear(x, 1, window=2)
    assert input_importance(sfa, x)[0, 4] == 0
    expected = implied_timescales(sfa, X, [2]).timescales
    np.testing.assert_allclose(implied_timescales(sfa, x, [2]).timescales, expected, rtol=1e-4)
    angle = np.linspace(0, 4, 60)  # So few nodes need no training.
    nodes = np.c_[np.cos(angle), np.sin(angle), np.full(60, np.nan)]
    y = GraphPowerSFA(1, n_neighbors=6, random_state=0).fit_transform(nodes)
    assert abs(compute_correlations(y, np.cos(np.pi * angle[:, None] / 4))[0]) > 0.98


def test_sea_surface_temperatures_give_el_nino(data_dir):
    data = np.load(data_dir / "sea_surface_temperature.npz")
    years = data["celsius"].astype("float32").reshape(18, 12, 28, 128)
    grids = (years - years[:12].mean(axis=0)).reshape(216, 28, 128)
    region = grids[144:, abs(data["latitude"]) <= 5][..., abs(data["longitude"] - 215) <= 25]
    with warnings.catch_warnings(record=True, action="always") as caught:
        y = PowerSFA(4, random_state=0).fit(grids[:144]).transform(grids[144:])
    assert not any("no order" in str(warning.message) for warning in caught)
    assert delta_values(y, whiten=True)[0] < 0.09
    assert unexplained_variance(np.nanmean(region, axis=(1, 2))[:, None], y)[0] < 0.25
