import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from oracles import make_autoregressive, solve_reference_sfa
from sklearn.decomposition import PCA
from sklearn.utils.estimator_checks import parametrize_with_checks

from keras_powersfa import PowerSFA
from keras_powersfa.baselines import LinearSFA, QuadraticSFA
from keras_powersfa.datasets import load_tennessee_eastman
from keras_powersfa.monitoring import SlowFeatureMonitor
from keras_powersfa.plots import plot_control_chart

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
MIXING = np.random.default_rng(0).normal(size=(3, 8))


def simulate_plant(row_count, seed, disturbance=0):
    """Return eight noisy sensors of three slow states, with `disturbance` added to the first."""
    states = make_autoregressive(row_count, [0.98, 0.95, 0.9], seed)
    states[:, 0] += disturbance
    return states @ MIXING + 0.1 * np.random.default_rng([1, seed]).normal(size=(row_count, 8))


TRAIN, TEST = simulate_plant(3000, 1), simulate_plant(1000, 2)


@pytest.fixture(scope="module")
def monitor():
    return SlowFeatureMonitor().fit(TRAIN)


def compute_alarm_rates(monitor, x):
    return (monitor.transform(x) > monitor.limits_).mean(axis=0)


@pytest.mark.parametrize("window", [1, 3])
def test_statistics_match_the_generalised_eigenproblem(window):
    train, test = (
        sliding_window_view(x, (window, 8)).reshape(-1, 8 * window) for x in (TRAIN, TEST)
    )
    deltas, vectors = solve_reference_sfa(train)
    features = (test - train.mean(axis=0)) @ vectors
    squares = features[1:] ** 2, np.diff(features, axis=0) ** 2 / deltas
    expected = np.transpose([part.sum(axis=1) for s in squares for part in (s[:, :2], s[:, 2:])])
    statistics = SlowFeatureMonitor(n_slow=2, window=window).fit(TRAIN).transform(TEST)
    assert_allclose(statistics[window:], expected, rtol=1e-6)
    assert np.isnan(statistics[:window, 2:]).all() and np.isfinite(statistics[:, :2]).all()


def test_the_default_slow_count_is_the_number_of_states(monitor):
    assert monitor.n_slow_ == 3


@pytest.mark.parametrize("rate", [0.01, 0.1])
@pytest.mark.parametrize("noise", ["normal", "laplace"])
def test_the_false_alarm_rate_holds_for_all_statistics_together(rate, noise):
    x = simulate_plant(60_000, 3) + getattr(np.random.default_rng(0), noise)(0, 0.3, (60_000, 8))
    monitor = SlowFeatureMonitor(false_alarm_rate=rate).fit(x[:10_000])
    assert 0.5 * rate < np.mean(monitor.predict(x[10_000:]) == -1) < 1.3 * rate


def test_a_new_operating_point_raises_t2_but_not_s2(monitor):
    rates = compute_alarm_rates(monitor, simulate_plant(1000, 2, 10 * (np.arange(1000) > 5)))
    assert rates[0] > 0.99 and rates[2:].max() < 0.01


def test_an_oscillating_loop_raises_s2_but_not_t2(monitor):
    rates = compute_alarm_rates(monitor, simulate_plant(1000, 2, 0.8 * np.sin(2 * np.arange(1000))))
    assert rates[2] > 0.5 and rates[0] < 0.05


@pytest.mark.parametrize("window", [1, 3])
def test_contributions_name_a_biased_or_stuck_sensor(window):
    monitor = SlowFeatureMonitor(window=window).fit(TRAIN)
    for column in range(8):
        for values in (TEST[:, column] + 2, TRAIN[:, column].mean()):
            x = np.where(np.arange(8) == column, np.c_[values + np.zeros(1000)], TEST)
            is_alarm = monitor.predict(x) == -1
            assert is_alarm.mean() > 0.2
            assert np.mean(monitor.compute_contributions(x)[is_alarm].argmax(1) == column) > 0.8


def test_a_contribution_is_the_largest_possible_decrease(monitor):
    precision = np.linalg.inv(np.cov(TRAIN.T, bias=True))
    expected = (precision @ (TEST[0] - TRAIN.mean(axis=0))) ** 2 / np.diag(precision)
    assert_allclose(monitor.compute_contributions(TEST[:1])[0], expected)


def add_redundant_columns(x):
    """Append a duplicate in other units, two constants and a column of NaN."""
    return np.c_[x, 1.8 * x[:, 0] + 32, np.full((len(x), 3), [0, 0.1, np.nan])]


@pytest.mark.parametrize("window", [1, 2])
def test_redundant_columns_change_nothing_until_they_fail(window):
    monitor = SlowFeatureMonitor(window=window).fit(add_redundant_columns(TRAIN))
    expected = SlowFeatureMonitor(window=window).fit(TRAIN).decision_function(TEST)
    x = add_redundant_columns(TEST)
    assert_allclose(monitor.decision_function(x), expected, atol=1e-6)
    assert_allclose(monitor.decision_function(x.astype("float32")), expected, atol=1e-3)
    for column in (8, 9, 10):
        faulty = x + 0.1 * (np.arange(12) == column)
        assert (monitor.predict(faulty) == -1).all()
        contributions = monitor.compute_contributions(faulty).mean(axis=0)
        # Of two duplicates that disagree, either may be the faulty one.
        expected_columns = {0, 8} if column == 8 else {column}
        assert set(np.flatnonzero(contributions > contributions.max() / 2)) == expected_columns


ESTIMATORS = {
    "default": None,
    "linear": PowerSFA(2, network="linear"),
    "windows": LinearSFA(2, window=2),
    "quadratic": QuadraticSFA(2),
    "network": pytest.param(PowerSFA(4, random_state=0, n_splits=1), marks=pytest.mark.slow),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("estimator", ESTIMATORS.values(), ids=ESTIMATORS)
def test_no_estimator_hides_a_large_fault(estimator):
    monitor = SlowFeatureMonitor(estimator).fit(TRAIN)
    assert np.mean(monitor.predict(simulate_plant(10_000, 2)) == -1) < 0.02
    for value in (20, -9999, 3e38):
        x = np.where(np.arange(8) == 5, value, TEST[:20])
        assert (monitor.predict(x) == -1).all()
        assert (monitor.compute_contributions(x).argmax(axis=1) == 5).all()
    if estimator is not None:
        features = monitor.estimator_.transform(TEST)[:, : monitor.n_slow_]
        expected = np.sum(features**2, axis=1)
        assert_allclose(monitor.transform(TEST)[:, 0], expected, rtol=0.02, atol=0.02)
    restored = pickle.loads(pickle.dumps(monitor))
    assert_allclose(restored.transform(TEST), monitor.transform(TEST), rtol=1e-4)


@pytest.mark.parametrize("estimator", [None, LinearSFA(3, lag=4, window=2)])
def test_codes_in_the_training_rows_are_excluded(estimator):
    monitor = SlowFeatureMonitor(estimator).fit(TRAIN)
    x, rows = TRAIN.copy(), [100, 1500, 1501, 2900]
    x[rows, 2] = -9999
    with pytest.warns(UserWarning, match="excludes 4 row"):
        fitted = SlowFeatureMonitor(estimator).fit(x)
    assert fitted.glitch_rows_.tolist() == rows
    assert_allclose(fitted.limits_, monitor.limits_, rtol=0.02)
    assert_allclose(fitted.delta_values_[:3], monitor.delta_values_[:3], rtol=0.02)


@pytest.mark.filterwarnings("error")
def test_te2_still_watches_redundant_columns_if_all_features_are_slow():
    monitor = SlowFeatureMonitor(n_slow=8).fit(add_redundant_columns(TRAIN))
    x = add_redundant_columns(TEST)
    assert np.mean(monitor.predict(x) == -1) < 0.03
    assert (monitor.predict(x + (np.arange(12) == 9)) == -1).all()


def test_a_rare_switch_leaves_the_limits_low_and_a_fault_in_training_warns(monitor):
    is_late = np.arange(3000) > 2800
    assert (SlowFeatureMonitor().fit(np.c_[TRAIN, is_late]).limits_ < 2 * monitor.limits_).all()
    with pytest.warns(UserWarning, match=r"Te2 from held-out rows.* row 2[89]\d\d"):
        SlowFeatureMonitor().fit(TRAIN + 5 * np.outer(is_late, np.arange(8) == 0))


@pytest.mark.parametrize("estimator", [None, LinearSFA(3)])
def test_steps_never_span_recordings_groups_or_gaps(estimator):
    parts = np.split(TRAIN, 2)[::-1]
    monitor = SlowFeatureMonitor(estimator, window=2)
    expected, limits = np.concatenate(monitor.fit_transform(parts)), monitor.limits_
    assert np.flatnonzero(np.isnan(expected[:, 2])).tolist() == [0, 1, 1500, 1501]
    x, order = np.concatenate(parts), np.arange(3000).reshape(2, -1).T.ravel()
    table = pd.DataFrame(x, pd.to_datetime(np.r_[:1500, 2000:3500], unit="m"))
    assert_allclose(monitor.fit_transform(table), expected)
    assert_allclose(monitor.fit_transform(x[order], groups=order // 1500), expected[order])
    assert_allclose(monitor.limits_, limits)
    with pytest.raises(ValueError, match="fitted with `groups`"):
        monitor.predict(x)


@pytest.mark.parametrize("window", [1, 3])
def test_online_use_equals_batch_use(window):
    monitor = SlowFeatureMonitor(window=window).fit(TRAIN, groups=np.arange(3000) // 1000)
    expected = monitor.decision_function(TEST[:20], groups=np.zeros(20))
    online = [monitor.decision_function(TEST[t - window : t + 1])[-1] for t in range(window, 20)]
    assert_allclose(online, expected[window:])
    assert monitor.predict(TEST[:window] + 50).tolist() == [-1] * window


def test_two_rows_across_a_gap_have_no_step():
    table = pd.DataFrame(TRAIN, pd.date_range("2024", periods=3000, freq="min"), list("abcdefgh"))
    monitor = SlowFeatureMonitor().set_output(transform="pandas").fit(table)
    assert monitor.transform(table.iloc[:2]).S2.notna().tolist() == [False, True]
    assert monitor.predict(table.iloc[:1]).shape == (1,)
    with pytest.warns(UserWarning, match="6000 apart"):
        assert monitor.transform(table.iloc[[0, 100]]).S2.isna().all()


def test_a_fault_in_a_segment_shorter_than_the_window_raises_an_alarm():
    monitor = SlowFeatureMonitor(window=3).fit(TRAIN)
    with pytest.warns(UserWarning, match="shorter than window=3"):
        assert monitor.predict([TEST, TEST[:2] + 50])[1].tolist() == [-1, -1]


@pytest.mark.parametrize(
    ("options", "x", "message"),
    [
        ({"n_slow": 9}, TRAIN, "n_slow=9 exceeds the 8"),
        ({"false_alarm_rate": 0}, TRAIN, r"in \(0, 1\)"),
        ({"estimator": PCA()}, TRAIN, "Received a PCA"),
        ({"estimator": LinearSFA(window=2), "window": 3}, TRAIN, "only one"),
        ({"window": 3}, TRAIN[:30], "too short"),
        ({}, np.ones((100, 2)), "constant"),
        ({}, np.where(TRAIN[7, 2] == TRAIN, np.nan, TRAIN), "row 7"),
    ],
)
def test_invalid_input_names_the_cause(options, x, message):
    with pytest.raises((TypeError, ValueError), match=message):
        SlowFeatureMonitor(**options).fit(x)


def test_stored_monitors_load():
    stored = pickle.loads((Path(__file__).parent / "stored" / "format_4_monitors.pkl").read_bytes())
    for monitor, x, decisions, contributions in stored.values():
        assert_allclose(monitor.decision_function(x), decisions, atol=1e-4)
        assert_allclose(monitor.compute_contributions(x), contributions, atol=1e-4)


def test_the_control_chart_marks_the_alarms(monitor):
    statistics = monitor.transform(simulate_plant(200, 2, 10 * (np.arange(200) > 100)))
    axes = plot_control_chart(statistics, monitor.limits_)
    for ax, values, limit in zip(axes, statistics.T, monitor.limits_, strict=True):
        assert_array_equal(ax.lines[1].get_xdata(), np.flatnonzero(values > limit))
        assert ax.lines[2].get_ydata()[0] == limit
    plt.close(axes[0].figure)


def test_tennessee_eastman_faults_are_detected(data_dir):
    data = load_tennessee_eastman(data_dir / "tennessee_eastman", faults=[1, 4], url="unset://")
    x, runs = data["sensors"][:, data["is_continuous"]], data["run"]
    monitor = SlowFeatureMonitor(window=3).fit(x[runs == "d00_te"])
    is_alarm = monitor.predict(x, groups=runs) == -1
    assert is_alarm[(data["fault"] == 0) & (runs != "d00_te")].mean() <= 0.015
    assert is_alarm[data["fault"] > 0].mean() >= 0.97


ORDER_CHECKS = ["check_methods_sample_order_invariance", "check_methods_subset_invariance"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@parametrize_with_checks(
    [SlowFeatureMonitor()],
    expected_failed_checks=lambda _: dict.fromkeys(ORDER_CHECKS, "A step reads the previous row."),
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)
