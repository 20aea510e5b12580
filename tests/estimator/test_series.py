import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import joblib
import keras
import numpy as np
import pandas as pd
import pytest
from oracles import (
    compute_correlations,
    compute_whiteness_error,
    get_expected_failed_checks,
    make_autoregressive,
    solve_reference_sfa,
)
from scipy import sparse
from sklearn.base import clone
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks
from sklearn.utils.estimator_checks import parametrize_with_checks

from keras_powersfa import PowerSFA
from keras_powersfa.datasets.known import hidden_sine
from keras_powersfa.estimator import ensemble, pipeline
from keras_powersfa.estimator.selection.readout import Readout
from keras_powersfa.estimator.training import stack

pytestmark = pytest.mark.filterwarnings(
    "ignore:Slowness was still", "ignore:The series is too short"
)
# Most tests use one shape, so that they share a compiled trainer.
X, SINE = hidden_sine(4000, n_noise=4)
X = X.astype("float32")
FRAME = pd.DataFrame(X, columns=list("abcdef"))
# `model_` scales in float32 and `transform` in float64. The readout amplifies that rounding by up
# to a thousand, since it uses directions down to a thousandth of the units' standard deviation.
MODEL_TOLERANCE = 1e-3


def build_mlp(*widths):
    return keras.Sequential([keras.layers.Dense(width, "tanh") for width in widths])


def make_estimator(**options):
    return PowerSFA(
        **{"n_components": 2, "random_state": 0, "n_splits": 1, "max_epochs": 1} | options
    )


@pytest.fixture(scope="module")
def fitted():
    sfa = PowerSFA(2, random_state=0).fit(FRAME)
    assert not sfa.is_linear_
    return sfa


@pytest.fixture(scope="module")
def one_epoch_features():
    return make_estimator().fit_transform(X)


@pytest.mark.filterwarnings("ignore::UserWarning")
@parametrize_with_checks(
    [PowerSFA(max_epochs=1, n_splits=1), PowerSFA(network="linear")],
    expected_failed_checks=get_expected_failed_checks,
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["estimators_pickle", "fit_idempotent", "transformer_general"])
def test_scikit_learn_checks_on_a_trained_network(name, monkeypatch):
    """Their data is too short to validate on, so the limit is lifted and the network is forced."""
    member_counts = []

    def select_network(members, count, min_count):
        member_counts.append(len(members))
        return Readout(members, [member.trained_readout for member in members], count)

    monkeypatch.setattr(pipeline, "_MIN_VALIDATION_PAIRS", -100)
    monkeypatch.setattr(ensemble, "select_readout", select_network)
    monkeypatch.setattr(ensemble, "has_gain", lambda *arguments, **options: True)
    sfa = make_estimator(n_components=1, batch_size=8, n_splits=1, validation_fraction=0.4)
    getattr(estimator_checks, f"check_{name}")("PowerSFA", sfa)
    assert member_counts


@pytest.mark.core
@pytest.mark.filterwarnings("ignore:Held-out rows")
@pytest.mark.slow
def test_fits_are_repeatable_share_a_trainer_and_leave_global_seeds_alone():
    test_rows, sine = hidden_sine(4000, n_noise=4, seed=1)
    states = random.getstate(), np.random.get_state()  # noqa: NPY002
    sfa = make_estimator(n_splits=2, max_epochs=2)
    first = sfa.fit(X).transform(test_rows)
    miss_count = stack._get_cached_functions.cache_info().misses
    make_estimator(n_splits=2, lag=3, random_state=1).fit(X)
    np.testing.assert_array_equal(first, clone(sfa).fit(X).transform(test_rows))
    assert stack._get_cached_functions.cache_info().misses == miss_count
    np.testing.assert_equal((random.getstate(), np.random.get_state()), states)  # noqa: NPY002
    assert compute_correlations(first[:, :1], sine)[0] > 0.99
    assert len(sfa.history_["loss"]) == len(sfa.history_["val_slowness"]) == 2


def test_random_state_ignores_other_threads_that_use_the_global_generator(one_epoch_features):
    is_done = threading.Event()

    def draw_numbers():
        while not is_done.wait(1e-4):
            random.random()

    with ThreadPoolExecutor() as pool:
        pool.submit(draw_numbers)
        try:
            features = make_estimator().fit_transform(X)
        finally:
            is_done.set()
    np.testing.assert_array_equal(features, one_epoch_features)


def test_attributes(fitted):
    y = fitted.transform(FRAME)
    assert compute_whiteness_error(y) < 1e-4
    assert compute_correlations(y[:, :1], SINE)[0] > 0.99
    expected = solve_reference_sfa(X)[0][:2]
    np.testing.assert_allclose(fitted.linear_delta_values_, expected, rtol=1e-5)
    np.testing.assert_allclose(fitted.delta_values_, (np.diff(y, axis=0) ** 2).mean(0), rtol=1e-4)
    assert fitted.periods_[0] == pytest.approx(100 * np.pi, rel=0.01)
    assert fitted.timescales_[0] == np.inf
    assert fitted.score(FRAME) == pytest.approx(-fitted.delta_values_.sum(), rel=1e-4)
    np.testing.assert_allclose(fitted.model_.predict(X, 4096, verbose=0), y, atol=MODEL_TOLERANCE)
    assert list(fitted.feature_names_in_) == list("abcdef")


def test_held_out_deltas_predict_those_of_new_data(fitted):
    y = fitted.transform(hidden_sine(4000, n_noise=4, seed=1)[0])
    ratios = fitted.held_out_delta_values_ / (np.mean(np.diff(y, axis=0) ** 2, 0) / y.var(axis=0))
    # They come from single networks, which are a little worse than the average of four.
    assert ((ratios > 0.9) & (ratios < 1.5)).all()
    assert 0.9 < fitted.history_["loss"][-1] / fitted.delta_values_.mean() < 1.5


def test_export(fitted, tmp_path):
    import tensorflow as tf

    fitted.model_.export(tmp_path, verbose=False)
    loaded = tf.saved_model.load(tmp_path)
    np.testing.assert_allclose(loaded.serve(X), fitted.transform(FRAME), atol=MODEL_TOLERANCE)


def test_pickle_and_joblib(fitted, tmp_path):
    joblib.dump(fitted, tmp_path / "sfa")
    for loaded in (pickle.loads(pickle.dumps(fitted)), joblib.load(tmp_path / "sfa")):
        np.testing.assert_array_equal(loaded.transform(FRAME), fitted.transform(FRAME))


@pytest.mark.filterwarnings("ignore:The rows show no order")
def test_pipeline_with_pandas_output():
    frame = FRAME[:100].set_index(pd.date_range("2020", periods=100, freq="h"))
    steps = make_pipeline(StandardScaler(), PowerSFA()).set_output(transform="pandas")
    result = steps.fit_transform(frame)
    assert list(result.columns) == ["powersfa0", "powersfa1"]
    assert result.index.equals(frame.index)


def test_a_network_saturates_with_a_warning_in_transform_and_score(fitted):
    faults = pd.concat([FRAME[:1]] * 3).assign(a=[0, 50, 5e4])
    with pytest.warns(UserWarning, match="2 outlier row.*column 'a', value 50"):
        y = fitted.transform(faults)[:, 0]
    assert y[1] == y[2]
    assert abs(y[1]) > 2, "the training rows reach 1.5"
    with pytest.warns(UserWarning, match="4000 outlier row"):
        fitted.score(FRAME.assign(a=FRAME["a"] + 40))


def test_patterns_of_a_network_are_the_regression_of_the_input(fitted):
    y = fitted.transform(FRAME)
    regression = LinearRegression().fit(y, X)
    np.testing.assert_allclose(fitted.patterns_, regression.coef_.T, atol=1e-4)
    np.testing.assert_allclose(fitted.inverse_transform(y), regression.predict(y), atol=1e-3)
    assert fitted.components_ is None


def test_columns_in_another_order_are_caught(fitted):
    with pytest.raises(ValueError, match="names or order"):
        fitted.transform(FRAME[list("bacdef")])


@pytest.mark.slow
def test_same_features_and_signs_for_other_units_and_seeds(fitted):
    x = np.c_[X.astype(float) * 1e-7 + 1, X[:, 0], np.full(len(X), 0.3)]
    y = PowerSFA(2, random_state=1).fit_transform(sparse.csr_array(x))
    assert compute_correlations(y, fitted.transform(X)).min() > 0.99


def test_unpaired_rows_change_nothing(one_epoch_features):
    unpaired = np.random.default_rng(0).normal(20, 5, (200, 6)).astype("float32")
    times = np.r_[np.arange(4000), 5000 + 10 * np.arange(200)]
    sfa = make_estimator().fit(np.r_[X, unpaired], times=times)
    np.testing.assert_allclose(sfa.transform(X), one_epoch_features, atol=1e-4)


def test_a_linear_result_is_exact_and_stores_no_network():
    x = make_autoregressive(4000, [0.97, 0.95, 0, 0, 0, 0])
    sfa = make_estimator().fit(x)
    assert sfa.is_linear_
    np.testing.assert_allclose(sfa.delta_values_, solve_reference_sfa(x)[0][:2], rtol=1e-5)
    bounds_count = sfa.model_.get_layer("bounds").count_params()
    assert bounds_count == 7 * x.shape[1]
    assert sfa.model_.count_params() - bounds_count < 50


@pytest.mark.slow
def test_many_short_recordings():
    rng = np.random.default_rng(0)
    levels = [rng.normal() + 0.02 * rng.normal(size=n).cumsum() for n in [1, *[12] * 59]]
    # Joined into one series, the recordings would make this wave look slower than the levels.
    wave = np.sin(0.25 * np.arange(709))
    x = np.c_[np.concatenate(levels), wave, rng.normal(size=(709, 2))] @ rng.normal(size=(4, 4))
    y = PowerSFA(1, random_state=0, max_epochs=2).fit_transform(np.split(x, np.arange(1, 709, 12)))
    assert [len(part) for part in y] == [len(level) for level in levels]
    assert abs(compute_correlations(np.concatenate(y), np.concatenate(levels)[:, None])[0]) > 0.99


@pytest.mark.slow
def test_dropped_rows_with_times(fitted):
    is_kept = np.random.default_rng(0).random(len(X)) > 0.3
    sfa = PowerSFA(2, random_state=0).fit(X[is_kept], times=np.flatnonzero(is_kept))
    assert compute_correlations(sfa.transform(X), fitted.transform(X)).min() > 0.99
    assert sfa.delta_values_[0] == pytest.approx(fitted.delta_values_[0], rel=0.1)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:The batch size", "ignore:Held-out rows")
def test_a_batch_with_fewer_rows_than_features():
    sfa = make_estimator(n_components=10, batch_size=8, max_epochs=20).fit(X)
    assert compute_correlations(sfa.transform(X)[:, :1], SINE)[0] > 0.95


@pytest.mark.slow
def test_many_outputs_at_a_high_learning_rate():
    sfa = make_estimator(n_components=32, learning_rate=1.0, max_epochs=2, batch_size=256).fit(X)
    assert np.isfinite(sfa.history_["loss"]).all()
    assert compute_whiteness_error(sfa.transform(X)) < 1e-3


@pytest.mark.parametrize(
    ("options", "x", "message"),
    [
        ({"n_components": 8, "network": build_mlp(3)}, X, "rank 3"),
        ({"batch_size": 3}, X, "batch_size"),
        ({"n_components": 7}, X[:100], "Too few rows"),
        ({}, np.ones((100, 3)), "constant"),
        ({}, np.zeros((3, 300_000), bool), "time is the first axis"),
        ({"n_components": 0}, X, "n_components"),
        ({"validation_fraction": 0.9}, X, "validation_fraction"),
        ({"n_splits": 0}, X, "n_splits"),
        ({"learning_rate": 1e12}, X, "diverged.*`learning_rate`"),
        ({"scale": False}, X, "needs `network`"),
    ],
)
def test_impossible_requests_name_the_cause(options, x, message):
    with pytest.raises(ValueError, match=message):
        PowerSFA(**options).fit(x)


def test_running_out_of_epochs_is_reported():
    with pytest.warns(UserWarning, match="still improving after max_epochs=1") as caught:
        make_pipeline(make_estimator()).fit(X)
    assert caught.pop(UserWarning).filename == __file__


def test_shuffled_rows_are_reported():
    with pytest.warns(UserWarning, match="no order in time"):
        make_estimator().fit(np.random.default_rng(0).permutation(X))


@pytest.mark.filterwarnings("ignore:The rows show no order")
def test_a_series_too_short_to_train_on_is_reported():
    with pytest.warns(UserWarning, match="too short to train"):
        sfa = PowerSFA().fit(X[:100])
    assert sfa.is_linear_
    assert sfa.held_out_delta_values_ is not None
