"""The choice between networks and the linear features."""

import numpy as np
import pytest
from oracles import make_autoregressive
from sklearn.linear_model import LogisticRegression

from keras_powersfa import PowerSFA, delta_values
from keras_powersfa._closed_form.moments import compute_series_moments
from keras_powersfa._data.series.pair_index import PairIndex
from keras_powersfa.baselines import LinearSFA
from keras_powersfa.estimator.selection.gain import Gain, has_gain, measure_gain
from keras_powersfa.estimator.selection.readout import HeldOutFeatures

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def make_held_out_features(autocorrelations, seed):
    groups = np.split(make_autoregressive(5000, autocorrelations, seed), 10)
    moments = [compute_series_moments([x], PairIndex(np.array([[0, 500]]), 1)) for x in groups]
    return HeldOutFeatures(np.zeros(len(autocorrelations)), moments)


def test_gains_and_their_variances_match_those_of_repeated_samples():
    gains = [
        measure_gain(
            make_held_out_features([0.9, 0.5], seed), make_held_out_features([0.8, 0.5], seed + 100)
        )
        for seed in range(100)
    ]
    values, variances = np.transpose(gains, (1, 0, 2))
    np.testing.assert_allclose(values.mean(axis=0), [np.log(2), 0], atol=0.03)
    expected = [values[:, 0].var(), values.mean(axis=1).var()]
    np.testing.assert_allclose(variances.mean(axis=0), expected, rtol=0.3)


@pytest.mark.parametrize(
    ("values", "error", "expected"),
    [
        ([0.5, 0.5], 0.1, True),
        ([0.5, 0.5], 0.3, False),
        ([0.05, 0.05], 0, False),
        ([-0.2, 4], 0.1, True),
        ([-0.01] * 8 + [3], 0.05, True),
        ([-0.3, -0.8, -0.5] + [1.5] * 30, 0.05, False),
    ],
    ids=["clear", "uncertain", "chance", "second feature", "ninth feature", "harmonics only"],
)
def test_a_gain_must_be_significant_and_spare_the_first_features(values, error, expected):
    gain = Gain(np.array(values), np.full(len(values), error**2))
    assert has_gain(gain, 0) == expected


def test_new_sources_outweigh_the_first_features_only_if_their_gain_is_significant():
    gains = [Gain(np.array([-0.1, -1.1, -0.3] + [v] * 13), np.full(16, 0.01)) for v in (1.2, 0.1)]
    assert [has_gain(gain, 0, may_be_harmonics=False) for gain in gains] == [True, False]


def test_few_pairs_per_output_need_a_larger_gain():
    gain = Gain(np.array([0.4]), np.zeros(1))
    assert [has_gain(gain, 26 / count) for count in (140, 6000)] == [False, True]


@pytest.mark.slow
def test_without_a_gain_the_result_is_the_linear_one():
    x = make_autoregressive(4000, [0.97, 0.96, 0, 0, 0, 0])
    sfa, linear = (
        PowerSFA(network=network, random_state=0, max_epochs=2).fit(x)
        for network in (None, "linear")
    )
    assert sfa.is_linear_
    np.testing.assert_array_equal(sfa.transform(x), linear.transform(x))
    for name in ("delta_values_", "held_out_delta_values_", "components_", "timescales_"):
        np.testing.assert_array_equal(getattr(sfa, name), getattr(linear, name))


@pytest.mark.slow
@pytest.mark.parametrize("window", [1, 12])
def test_white_noise_gives_linear_features(window):
    x = np.random.default_rng(0).normal(size=(3000, 10))
    sfa = PowerSFA(window=window, random_state=0).fit(x)
    assert sfa.is_linear_
    assert sfa.delta_values_.min() > 1.6


@pytest.mark.slow
def test_held_out_deltas_of_distinct_features_of_independent_columns():
    x = make_autoregressive(900, [0.5] * 120)
    sfa = PowerSFA(distinct=True, random_state=0, max_epochs=3).fit(x)
    np.testing.assert_allclose(sfa.held_out_delta_values_, 1, rtol=0.3)


@pytest.mark.slow
def test_harmonics_do_not_outweigh_the_first_features_of_a_plant(data_dir):
    training, test = (
        np.loadtxt(data_dir / f"tennessee_eastman/{n}.dat") for n in ("d00_te", "d00")
    )
    training, test = training[:, np.r_[:22, 41:52]], test.T[:, np.r_[:22, 41:52]]
    ours, exact = (
        model.fit(training).transform(test)[:, :3]
        for model in (PowerSFA(33, random_state=0), LinearSFA(33))
    )
    assert (delta_values(ours / ours.std(0)) < 1.25 * delta_values(exact / exact.std(0))).all()


@pytest.mark.slow
def test_the_window_network_is_kept_for_the_activities_that_linear_features_miss(data_dir):
    data = np.load(data_dir / "phones.npz")
    x, activity, recording = data["sensors_milli"], data["activity"], data["recording"]
    is_training = data["person"] <= 10
    sfa = PowerSFA(16, window=64, random_state=0).fit(x[is_training], groups=recording[is_training])
    rows = np.flatnonzero(np.isin(activity, range(1, 7)) & (activity == np.roll(activity, 63)))[
        ::16
    ]
    features, labels, is_training = (
        sfa.transform(x, groups=recording)[rows],
        activity[rows],
        is_training[rows],
    )
    classifier = LogisticRegression(max_iter=3000).fit(features[is_training], labels[is_training])
    # The linear features reach 0.57.
    assert classifier.score(features[~is_training], labels[~is_training]) > 0.85
