"""Default fits on problems with known answers, scored on data of another seed where possible."""

import warnings

import numpy as np
import pytest
from oracles import compute_correlations, make_autoregressive, solve_reference_sfa

from keras_powersfa import PowerSFA, delta_values
from keras_powersfa.datasets import known
from keras_powersfa.datasets.drifting_window import drifting_window
from keras_powersfa.inspection import input_importance

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Slowness was still")]
OVERFITTING = "Held-out rows do not confirm"


def compute_test_error(make_problem, count, **options):
    test_rows, truth = make_problem(seed=1)
    sfa = PowerSFA(count, random_state=0, **options).fit(make_problem(seed=0)[0])
    return known.unexplained_variance(truth, sfa.transform(test_rows))


def test_standing_waves_of_a_box():
    assert compute_test_error(known.box_walk, 4).mean() < 0.02


@pytest.mark.parametrize("seed", range(2))
def test_harmonics_of_a_hidden_sine(seed):
    def make_rows(data_seed):
        fast = np.random.default_rng(data_seed).uniform(-1, 1, len(slow))
        return np.c_[slow + 3 * fast**2, fast]

    slow, orders = np.sin(np.arange(10_000) / 50), np.arange(1, 7)
    sfa = PowerSFA(6, random_state=seed).fit(make_rows(seed))
    harmonics = np.cos(np.outer(np.arccos(slow), orders))
    assert known.unexplained_variance(harmonics, sfa.transform(make_rows(100))).max() < 0.01
    np.testing.assert_allclose(sfa.delta_values_, (orders / 50) ** 2, rtol=0.2)


def test_a_network_that_overfits_is_reported_but_kept_if_far_better_than_linear():
    test_rows, truth = known.box_walk(seed=1)
    with pytest.warns(UserWarning, match=OVERFITTING):
        sfa = PowerSFA(4, random_state=0).fit(known.box_walk(seed=0)[0][:5000])
    assert -sfa.score(test_rows) > 1.5 * sfa.delta_values_.sum(), "the warning must be justified"
    assert known.unexplained_variance(truth, sfa.transform(test_rows)).mean() < 0.2  # linear: 0.48


def test_a_source_behind_moderately_slow_linear_features():
    def make_problem(seed):
        return known.hidden_sine(n_correlated=2, seed=seed)

    assert compute_test_error(make_problem, 2, max_epochs=4)[0] < 0.01


@pytest.mark.parametrize(
    "make_problem",
    [known.carrier, lambda seed: known.hidden_sine(5000, seed=seed)],
    ids=["carrier", "short sine"],
)
def test_an_easy_problem_causes_no_warning(make_problem):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert compute_test_error(make_problem, 1)[0] < 0.05


@pytest.mark.parametrize("value", [30, 1e6])
def test_an_outlier_does_not_affect_the_fit(value):
    x, sine = known.hidden_sine()
    x[3333, 1] = value
    with pytest.warns(UserWarning, match="row 3333"):
        sfa = PowerSFA(1, random_state=0, n_splits=1, max_epochs=4).fit(x)
    y = np.delete(sfa.transform(x), 3333, axis=0)
    assert sfa.glitch_rows_.tolist() == [3333]
    assert compute_correlations(y, np.delete(sine, 3333, axis=0))[0] > 0.995
    assert y.std() == pytest.approx(1, abs=1e-3)
    assert sfa.score(x) == pytest.approx(-sfa.delta_values_[0], rel=0.01)
    assert input_importance(sfa, x[:4000])[0, 0] > 0.3


@pytest.mark.filterwarnings(f"ignore:{OVERFITTING}")
@pytest.mark.parametrize("split_count", [1, 4])
def test_a_state_of_thirty_rows_is_found(split_count):
    x, is_in_state = make_autoregressive(4000, [0.8, 0, 0]), np.zeros((4000, 1))
    is_in_state[700:730] = 1
    x[:, 2:] += 30 * is_in_state
    sfa = PowerSFA(1, random_state=0, n_splits=split_count, max_epochs=3).fit(x)
    assert sfa.glitch_rows_.size == 0
    assert abs(compute_correlations(sfa.transform(x), is_in_state)[0]) > 0.99


@pytest.mark.filterwarnings(f"ignore:{OVERFITTING}")
def test_a_flag_that_is_set_once_does_not_hide_a_slower_source():
    x, sine = known.hidden_sine()
    y = PowerSFA(1, random_state=0).fit_transform(np.c_[x, np.arange(len(x)) // 100 // 3 == 13])
    assert abs(compute_correlations(y, sine)[0]) > 0.95


def test_rare_categories_do_not_disturb_a_source():
    x, _ = known.hidden_sine()
    weights = np.arange(1.0, 61) ** -2
    codes = np.random.default_rng(0).choice(60, len(x), p=weights / weights.sum())
    sfa = PowerSFA(1, random_state=0).fit(np.c_[x, np.eye(60)[codes]])
    assert sfa.delta_values_[0] < 0.0006  # The sine has 0.0004.


def test_capacity_follows_plentiful_data():
    """On a walk over shuffled sites of a line, the slowest feature is rough in the input."""
    rng = np.random.default_rng(0)
    angle = np.cumsum(rng.normal(0, 0.1, 100_000))
    site = np.minimum(np.arccos(np.cos(angle)) / np.pi * 20, 19).astype(int)
    y = PowerSFA(1, random_state=0, max_epochs=2).fit_transform(rng.permutation(20)[site])
    exact = solve_reference_sfa(np.eye(20)[site, 1:])[0][0]
    assert delta_values(y)[0] < 1.02 * exact


def test_mueller_brown_potential(data_dir):
    x = np.load(data_dir / "mueller_brown.npz")["xy"]
    sfa = PowerSFA(2, random_state=0).fit(x[:10_000])
    assert (delta_values(sfa.transform(x[10_000:]), whiten=True) < [0.0012, 0.007]).all()


@pytest.mark.filterwarnings(f"ignore:{OVERFITTING}")
@pytest.mark.parametrize("row_count", [400, 1000])
def test_a_network_that_memorizes_is_not_kept(row_count):
    x = make_autoregressive(20_000, [0.9, 0.85, *[0] * 10], seed=row_count)
    training, test = x[:row_count], x[row_count:]
    sfa = PowerSFA(2, random_state=0, max_epochs=4).fit(training)
    assert min(sfa.history_["loss"]) < 0.8 * sfa.linear_delta_values_.mean(), "it must overfit"
    linear = solve_reference_sfa(test @ solve_reference_sfa(training)[1][:, :2])[0]
    assert (delta_values(sfa.transform(test), whiten=True) < 1.05 * linear).all()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_video_on_disk(tmp_path):
    frames, position = drifting_window(20_000, speed=0.08)
    np.save(tmp_path / "video.npy", frames)
    video = np.load(tmp_path / "video.npy", mmap_mode="r")
    y = PowerSFA(4, random_state=0, max_epochs=6).fit_transform(video)
    assert known.unexplained_variance(np.cos(np.pi * position), y).max() < 0.1


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("shape", [(70, 90, 3), (3, 20, 20), (30, 30), (5000,)])
def test_large_rows(shape):
    rng, sine = np.random.default_rng(0), np.sin(np.arange(800) / 12)
    pattern = rng.standard_normal(shape, "float32")
    x = np.multiply.outer(sine.astype("float32"), pattern)
    x += rng.standard_normal(x.shape, "float32")
    sfa = PowerSFA(1, random_state=0, max_epochs=1, lag=2).fit(x[:600])
    assert abs(compute_correlations(sfa.transform(x[600:]), sine[600:, None])[0]) > 0.99


def test_timescales_at_a_longer_lag_match_those_of_the_exact_features():
    x, truth = known.four_wells(seed=0)
    expected = -5 / np.log(1 - solve_reference_sfa(truth, lag=5)[0] / 2)
    sfa = PowerSFA(3, lag=5, random_state=0).fit(x)
    np.testing.assert_allclose(sfa.timescales_, expected, rtol=0.025)
