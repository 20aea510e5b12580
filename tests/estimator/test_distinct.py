import numpy as np
import pytest
from oracles import compute_whiteness_error, make_autoregressive, solve_reference_sfa
from scipy.stats import ortho_group, spearmanr

from keras_powersfa import PowerSFA, delta_values
from keras_powersfa.datasets import known
from keras_powersfa.estimator.selection.distinct import find_distinct_directions


@pytest.mark.slow
def test_two_sources_become_two_features():
    x, (test_rows, sources) = known.two_sources()[0], known.two_sources(seed=1)
    sfa = PowerSFA(2, distinct=True, random_state=0).fit(x)
    for feature, source in zip(sfa.transform(test_rows).T, sources.T, strict=True):
        assert abs(spearmanr(feature, source)[0]) > 0.95
    assert compute_whiteness_error(sfa.transform(x)) < 5e-3
    expected = delta_values(sfa.transform(test_rows)) / sfa.transform(test_rows).var(axis=0)
    np.testing.assert_allclose(sfa.held_out_delta_values_, expected, rtol=0.25)
    assert sfa.history_["loss"][-1] < sfa.delta_values_.mean(), "it covers two outputs, not all"
    np.testing.assert_allclose(sfa.timescales_, [200, 20], rtol=0.25)


def test_the_sine_and_cosine_of_one_angle_are_kept_and_their_harmonics_are_not():
    angle = np.cumsum(np.random.default_rng(0).normal(0, 0.2, 20_000))
    waves = [np.sqrt(2) * f(k * angle) for k in (1, 2) for f in (np.sin, np.cos)]
    features = np.c_[np.transpose(waves), make_autoregressive(20_000, [0.7])]
    directions = find_distinct_directions(features, np.array([0.04, 0.04, 0.16, 0.16, 0.6]), 4)
    np.testing.assert_allclose(np.abs(directions), np.eye(5)[[0, 1, 4]], atol=0.1)


def test_an_angle_that_is_covered_unevenly_gets_no_harmonics_mixed_in():
    angle = np.cumsum(np.random.default_rng(0).normal(0, 0.05, 20_000))
    waves = np.transpose([f(k * angle) for k in (1, 2, 3, 4) for f in (np.sin, np.cos)])
    deltas, matrix = solve_reference_sfa(waves)
    directions = find_distinct_directions((waves - waves.mean(axis=0)) @ matrix, deltas, 2)
    np.testing.assert_allclose(directions**2 @ deltas, deltas[:2], rtol=0.05)


def test_a_source_is_separated_from_its_product_with_a_slower_one():
    slow, fast = make_autoregressive(20_000, [0.99, 0.9]).T
    mixing = np.array([[1, 0, 0], [0, 0.8, 0.6], [0, -0.6, 0.8]])
    features = np.c_[slow, fast, slow * fast] @ mixing.T
    directions = find_distinct_directions(features, np.array([0.02, 0.2, 0.22]), 2)
    assert abs(np.corrcoef(features @ directions[1], fast)[0, 1]) > 0.99


@pytest.mark.parametrize("seed", range(8))
def test_a_source_is_separated_from_any_mixture_with_several_products(seed):
    slow, fast = make_autoregressive(20_000, [0.99, 0.9], seed=seed).T
    products = np.linalg.qr(np.vander(slow, 4, increasing=True) * fast[:, None])[0] * 20_000**0.5
    features = np.c_[slow, products @ ortho_group.rvs(4, random_state=seed)]
    directions = find_distinct_directions(features, np.array([0.02, 0.2, 0.2, 0.2, 0.2]), 2)
    assert abs(np.corrcoef(features @ directions[1], fast)[0, 1]) > 0.99


def test_a_row_counter_does_not_make_everything_its_function():
    time = np.linspace(0, np.pi, 20_000)
    features = np.c_[
        2**0.5 * np.cos(time), 2**0.5 * np.cos(2 * time), make_autoregressive(20_000, [0.95])
    ]
    directions = find_distinct_directions(features, np.array([1e-8, 4e-8, 0.1]), 2)
    assert abs(directions[1, 2]) > 0.98


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
def test_asking_for_more_sources_than_there_are_is_an_error():
    with pytest.raises(ValueError, match="Only 1 of the"):
        PowerSFA(2, distinct=True, random_state=0, max_epochs=2, n_splits=1).fit(
            np.sin(np.arange(600) / 7)
        )
