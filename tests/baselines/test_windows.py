"""Windows, segments and metadata in `transform`, which the baselines share with `PowerSFA`."""

import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from oracles import make_autoregressive, solve_reference_sfa
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

from keras_powersfa import PowerSFA
from keras_powersfa.baselines import HierarchicalSFA, LayerwiseSFA, LinearSFA, QuadraticSFA

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X, GROUPS = make_autoregressive(600, [0.95, 0.5]), np.arange(600) % 3
TIMES = np.r_[0:250, 400:750]


def make_delay_embedding(x, window):
    """Return the complete windows, with the frames on the last axis."""
    windows = sliding_window_view(x, window, axis=0)
    return windows.reshape(*windows.shape[: x.ndim - 1], -1)


def test_linear_sfa_of_windows_matches_scipy_at_the_default_lag():
    expected = solve_reference_sfa(make_delay_embedding(X, 4), lag=4)[0]
    assert_allclose(LinearSFA(2, window=4).fit(X).delta_values_, expected[:2])


@pytest.mark.parametrize(
    ("make_model", "x"),
    [
        (LinearSFA, X),
        (QuadraticSFA, X),
        (partial(LayerwiseSFA, widths=[3]), X),
        (
            partial(HierarchicalSFA, fields=[(2, 2)], width=3),
            make_autoregressive(300, np.linspace(0, 0.95, 48)).reshape(-1, 4, 6, 2),
        ),
    ],
)
def test_window_equals_an_explicit_delay_embedding(make_model, x):
    expected = make_model(lag=3).fit_transform(make_delay_embedding(x, 3))
    model = pickle.loads(pickle.dumps(make_model(window=3).fit(x))).set_params(window=9)
    assert model.n_features_in_ == x[0].size
    assert_allclose(model.transform(x), expected[np.r_[0, 0, : len(expected)]], atol=1e-7)


@pytest.mark.parametrize("seed", range(10))
def test_each_row_gets_its_window_or_nan(seed):
    rng = np.random.default_rng(seed)
    window = int(rng.integers(2, 9))
    model = LinearSFA(1, window=window).fit(X)
    groups = rng.permutation(np.repeat(np.arange(8), [1, window, *rng.integers(1, 20, 6)]))
    x, expected = X[: len(groups)], np.full((len(groups), 1), np.nan)
    for rows in (np.flatnonzero(groups == group) for group in range(8)):
        for index in range(len(rows) if len(rows) >= window else 0):
            stop = max(index + 1, window)
            expected[rows[index]] = model.flow_(x[rows[stop - window : stop]].reshape(1, -1))
    nan_rows = np.flatnonzero(np.isnan(expected))
    with pytest.warns(UserWarning, match=rf"{len(nan_rows)} row.* NaN.* row {nan_rows[0]}\."):
        assert_allclose(model.transform(x, groups=groups), expected, atol=1e-12)


def test_input_without_a_complete_window_raises():
    model = LinearSFA(window=4).fit(X)
    for x, groups in [(X[:1], None), ([X[:3], X[:2]], None), (X[:9], GROUPS[:9])]:
        with pytest.raises(ValueError, match=r"no complete window.*last 4 rows"):
            model.transform(x, groups=groups)


@pytest.mark.parametrize(
    ("x", "options", "name"),
    [
        (X, {"groups": GROUPS}, "groups"),
        (X, {"times": TIMES}, "times"),
        (X, {"times": -np.arange(600)}, "times"),
        (pd.DataFrame(X, pd.to_datetime(TIMES, unit="s")), {}, "times"),
        (pd.DataFrame(X, [GROUPS, np.arange(600) // 3]), {}, "groups"),
        ([X], {"groups": [GROUPS]}, "groups"),
    ],
)
def test_transform_requires_the_metadata_that_segmented_the_training_data(x, options, name):
    model = LinearSFA(window=4)
    expected = model.fit_transform(x, **options)
    model = pickle.loads(pickle.dumps(model))
    with pytest.raises(ValueError, match=f"fitted with `{name}`"):
        model.transform([X] if isinstance(x, list) else X)
    assert_array_equal(model.transform(x, **options), expected)
    assert_array_equal(model.fit(X).transform(X), LinearSFA(window=4).fit_transform(X))


def test_one_window_a_list_or_an_index_replaces_groups():
    model = LinearSFA(window=4)
    expected = model.fit_transform(X, groups=GROUPS)
    assert_allclose(model.transform(X[0:12:3])[-1], expected[9])
    assert_allclose(model.transform([X[::3], X[1::3]])[1], expected[1::3])
    assert_allclose(model.transform(pd.DataFrame(X, [GROUPS, np.arange(600) // 3])), expected)


def test_regular_times_are_expected_only_if_passed_as_an_argument():
    model = LinearSFA(window=4)
    expected = model.fit(pd.DataFrame(X, pd.date_range("2024", periods=600))).transform(X)
    with pytest.warns(UserWarning, match="fitted with `times`"):
        assert_allclose(model.fit(X, times=np.arange(600)).transform(X), expected)


def test_no_metadata_is_required_without_a_window():
    assert LinearSFA().fit(X, groups=GROUPS).transform(X).shape == (600, 2)


@pytest.mark.parametrize("method", ["set_fit_request", "set_transform_request"])
@pytest.mark.parametrize(("alias", "name"), [(True, "groups"), ("subject", "subject")])
def test_one_routing_request_serves_fit_and_transform(method, alias, name):
    target = LinearSFA(1, window=4).fit_transform(X, groups=GROUPS)[:, 0]
    with sklearn.config_context(enable_metadata_routing=True):
        step = getattr(LinearSFA(1, window=4), method)(groups=alias)
        pipeline = clone(make_pipeline(step, Ridge(1e-9))).fit(X, target, **{name: GROUPS})
        assert_allclose(pipeline.predict(X, **{name: GROUPS}), target, atol=1e-6)
        routing = getattr(PowerSFA(), method)(groups=alias).get_metadata_routing()
        assert routing.consumes("fit_transform", [name]) == {name}


def test_stored_baselines_keep_their_window_and_metadata():
    path = Path(__file__).parents[1] / "stored" / "format_3_window_baselines.pkl"
    for model, x, expected in pickle.loads(path.read_bytes()):
        assert_allclose(model.transform(x, groups=np.arange(len(x)) % 2), expected)
        with pytest.raises(ValueError, match="fitted with `groups`"):
            model.transform(x)
