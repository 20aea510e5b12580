"""Everything around the training, on networks that keep their initial weights."""

import keras
import numpy as np
import pytest
from oracles import compute_whiteness_error, make_autoregressive

from keras_powersfa import PowerSFA
from keras_powersfa.estimator import ensemble

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
X = make_autoregressive(3000, [0.9, 0.5, 0.5])


@pytest.fixture(autouse=True)
def skip_training(monkeypatch):
    monkeypatch.setattr(ensemble, "train_networks", lambda *arguments: {"loss": []})


def test_the_feature_after_a_rare_state_has_its_own_held_out_delta():
    x = make_autoregressive(3000, [0.5] * 3)
    x[1000:1150, 0] += 30
    sfa = PowerSFA(2, random_state=0).fit(x)
    assert not sfa.is_linear_
    assert sfa.held_out_delta_values_[0] < 0.05
    assert 0.9 < sfa.held_out_delta_values_[1] < 2  # The sources have Δ = 1.


def test_a_state_that_adds_little_leaves_the_result_linear():
    x = make_autoregressive(3000, [0.5] * 3)
    x[1000:1150, 0] += 500
    assert PowerSFA(2, random_state=0).fit(x).is_linear_


def test_blocks_without_a_transition_do_not_give_a_held_out_delta_of_zero():
    sfa = PowerSFA(4, n_splits=1, random_state=0).fit(np.eye(5)[np.arange(3000) // 50 % 5])
    assert (sfa.held_out_delta_values_ >= sfa.delta_values_).all()


def test_one_group_may_hold_nearly_all_weight():
    weights = np.where(np.arange(3000) < 250, 1, 1e-20)
    sfa = PowerSFA(1, random_state=0).fit(X, sample_weight=weights)
    assert compute_whiteness_error(sfa.transform(X[:251])) < 0.05


@pytest.mark.slow
def test_principal_components_that_are_slow_by_chance_are_reported():
    frames = make_autoregressive(1600, [0.9] * 1600)[100:].reshape(-1, 40, 40)
    with pytest.warns(UserWarning, match="Held-out rows do not confirm"):
        sfa = PowerSFA(2, random_state=0).fit(frames)
    assert (sfa.held_out_delta_values_ > 2 * sfa.delta_values_).all()


@pytest.mark.slow
def test_windows_fitted_with_groups_need_them_in_transform_and_score():
    groups = np.arange(3000) % 2
    sfa = PowerSFA(1, window=4, random_state=0).fit(X, groups=groups)
    with pytest.raises(ValueError, match="fitted with `groups`"):
        sfa.transform(X)
    with pytest.warns(UserWarning, match="fitted with `groups`"):
        sfa.score(X)
    with pytest.warns(UserWarning, match="3 row.* NaN"):
        y = sfa.transform(X[:7], groups=groups[:7])
    np.testing.assert_array_equal(np.isnan(y[:, 0]), groups[:7])


def test_a_lag_of_nearly_a_tenth_of_the_series_leaves_a_split():
    assert PowerSFA(4, lag=270, random_state=0).fit(X).held_out_delta_values_ is not None


@pytest.mark.parametrize(
    "options",
    [
        {"n_splits": 2},
        {"n_splits": 12},
        {"n_splits": 1, "validation_fraction": 0.5},
        {"n_splits": 3, "window": 4},
        {"n_splits": 3, "network": keras.Sequential([keras.layers.Dense(8, "tanh")])},
    ],
)
def test_any_split_gives_white_features_with_plausible_held_out_deltas(options):
    sfa = PowerSFA(1, random_state=0, **options).fit(X)
    assert compute_whiteness_error(sfa.transform(X)[options.get("window", 1) - 1 :]) < 1e-4
    assert sfa.held_out_delta_values_ == pytest.approx(sfa.delta_values_, rel=0.25)
