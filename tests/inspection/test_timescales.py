import numpy as np
import pandas as pd
import pytest
from oracles import make_autoregressive, make_rotation

from keras_powersfa import PowerSFA
from keras_powersfa.baselines import LinearSFA
from keras_powersfa.inspection import implied_timescales


def test_the_intervals_cover_the_truth_at_their_nominal_rate():
    exact, covered = -1 / np.log([0.95, 0.8]), []
    for seed in range(20):
        scan = implied_timescales(LinearSFA(2), make_autoregressive(20_000, [0.95, 0.8], seed), [2])
        covered.append((scan.low[0] < exact) & (exact < scan.high[0]))
        assert (scan.high / scan.low < 1.4).all()
    assert np.mean(covered, axis=0).min() >= 0.85


def make_noisy_decay():
    noise = np.random.default_rng(1).normal(size=(20_000, 1))
    return make_autoregressive(20_000, [np.exp(-1 / 50)]) + noise


def test_only_the_attribute_corrects_for_noise():
    x, lags = make_noisy_decay(), np.array([1, 20])
    slopes = [np.polyfit(x[:-lag, 0], x[lag:, 0], 1)[0] for lag in lags]
    scan = implied_timescales(LinearSFA(1), x, lags)
    np.testing.assert_allclose(scan.timescales[:, 0], -lags / np.log(slopes))
    assert PowerSFA(1, network="linear").fit(x).timescales_[0] == pytest.approx(50, rel=0.2)


@pytest.mark.slow
def test_noise_leaves_the_timescales_of_network_features_unchanged():
    # The second feature is the square of the source, with half its timescale.
    sfa = PowerSFA(2, random_state=0).fit(make_noisy_decay())
    assert not sfa.is_linear_
    np.testing.assert_allclose(sfa.timescales_, [50, 25], rtol=0.2)


def test_units_and_the_plot():
    x = make_autoregressive(5000, [0.9, 0.5])
    rows = implied_timescales(LinearSFA(2), x, [1, 3])
    numbers = implied_timescales(LinearSFA(2), x, [1, 3], times=0.2 * np.arange(5000))
    table = pd.DataFrame(x, pd.date_range("2020", periods=5000, freq="min"))
    dated = implied_timescales(LinearSFA(2), table, [1, 3])
    assert rows.timescales.shape == rows.low.shape == rows.high.shape == (2, 2)
    np.testing.assert_allclose(numbers.timescales, 0.2 * rows.timescales)
    np.testing.assert_allclose(dated.high, 60 * rows.high)
    axes = dated.plot()
    assert axes.get_ylabel() == "Timescale (s)"
    np.testing.assert_allclose(axes.lines[0].get_xydata(), np.c_[[60, 180], dated.timescales[:, 0]])
    axes = dated.plot(unit="min")
    assert axes.get_ylabel() == "Timescale (min)"
    np.testing.assert_allclose(axes.lines[0].get_xydata(), np.c_[[1, 3], rows.timescales[:, 0]])
    with pytest.raises(ValueError, match="`unit` must be one of"):
        dated.plot(unit="rows")


@pytest.mark.filterwarnings("ignore:Slowness was still")
def test_runs_that_start_out_of_equilibrium_cause_no_bias():
    rng = np.random.default_rng(0)
    switches = np.c_[rng.random(2000) < 0.1, rng.random((2000, 19)) < 0.01]
    runs = list(np.cumsum(switches, axis=1)[:, :, None] % 2)
    sfa = PowerSFA(1, max_epochs=1, n_splits=1).fit(runs, times=[np.arange(20) / 4] * 2000)
    assert -1 / np.log(1 - sfa.delta_values_[0] / 2) < 30
    assert sfa.timescales_[0] == pytest.approx(49.5, rel=0.15)
    assert sfa.time_step_ == 0.25
    scan = implied_timescales(LinearSFA(1), runs, [1, 5])
    assert (scan.low < 49.5).all()
    assert (scan.high > 49.5).all()


@pytest.mark.parametrize("component_count", [1, 2])
def test_a_rotation_has_a_plateau_at_its_decay_time(component_count):
    # The phase is reversed at lag 10, and aliased at lag 25.
    lags, times = [25, 1, 10], np.arange(50_000) / 2
    scan = implied_timescales(LinearSFA(component_count), make_rotation(), lags, times=times)
    np.testing.assert_allclose(scan.timescales, 100, rtol=0.1)
    np.testing.assert_allclose(scan.periods, np.pi / 0.3, rtol=0.01)
    assert scan.plot().get_legend().get_texts()[0].get_text() == "Feature 1, period 10.5"


@pytest.mark.parametrize("component_count", [1, 2])
def test_the_intervals_of_a_rotation_cover_the_truth(component_count):
    scans = [
        implied_timescales(LinearSFA(component_count), make_rotation(10_000, seed=seed), [2])
        for seed in range(20)
    ]
    assert np.mean([scan.low[0, 0] < 200 < scan.high[0, 0] < 400 for scan in scans]) >= 0.85


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("autocorrelation", [0, 0.98])
def test_windows_of_noise_have_no_period(autocorrelation):
    x = make_autoregressive(10_000, [autocorrelation] * 2)
    scan = implied_timescales(LinearSFA(6, window=16), x, [1, 4, 16, 32])
    assert np.isinf(scan.periods).all()


def test_windows_of_a_rotation_have_its_period():
    scan = implied_timescales(LinearSFA(2, window=20), make_rotation(20_000)[:, :1], [20])
    np.testing.assert_allclose(scan.periods, 2 * np.pi / 0.3, rtol=0.01)


def test_random_walks_have_infinite_timescales():
    x = np.random.default_rng(0).normal(size=(25_000, 30)).cumsum(axis=0)
    scan = implied_timescales(LinearSFA(5), x, [1, 50])
    assert np.isinf([scan.timescales, scan.high, scan.periods]).all()
    assert (scan.low < len(x)).all()
    assert np.isfinite(scan.plot().get_ylim()).all()


@pytest.mark.parametrize(("lags", "message"), [([], "empty"), ([0.5], "lags"), ([1, 999], "short")])
def test_bad_lags_are_rejected(lags, message):
    with pytest.raises((TypeError, ValueError), match=message):
        implied_timescales(LinearSFA(1), np.arange(1000), lags)
