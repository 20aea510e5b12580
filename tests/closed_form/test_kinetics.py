import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import make_autoregressive, make_rotation
from scipy import linalg, signal

from keras_powersfa._closed_form.kinetics import KineticsEstimator
from keras_powersfa.baselines import LinearSFA

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def estimate_kinetics(x, component_count, lag=1):
    model = LinearSFA(component_count, lag=lag).fit(x)
    recordings, pairs = model.read_series(x, None, None, None)[:2]
    features = model.compute_features(recordings)[pairs.get_rows(np.arange(pairs.row_count))]
    return KineticsEstimator(features, pairs).estimate_kinetics()


@pytest.mark.parametrize("component_count", [1, 2])
@pytest.mark.parametrize("lag", [1, 3, 20, 21])  # The last two are close to the period.
@pytest.mark.parametrize("recording_count", [1, 250])
def test_a_rotation_gives_its_decay_time_and_period(component_count, lag, recording_count):
    recordings = np.split(make_rotation(), recording_count)[::-1]
    timescales, periods = estimate_kinetics(recordings, component_count, lag)
    assert_allclose(timescales, 200, rtol=0.1)
    assert_allclose(periods, 2 * np.pi / 0.3, rtol=0.01)


def test_a_period_may_exceed_the_decay_time_and_the_recordings():
    recordings = np.split(make_rotation(frequency=-0.02, timescale=50), 1000)
    timescales, periods = estimate_kinetics(recordings, 2)
    assert_allclose(timescales, 50, rtol=0.05)
    assert_allclose(periods, 2 * np.pi / 0.02, rtol=0.15)


def test_a_cyclic_markov_chain_matches_its_transition_matrix():
    states = np.cumsum(np.random.default_rng(0).choice([-1, 0, 1], 100_000, p=[0.01, 0.94, 0.05]))
    eigenvalues = linalg.eigvals(linalg.circulant([0.94, 0.05, 0.01]))
    exponent = np.log(eigenvalues[np.argmax(eigenvalues.imag)])
    timescales, periods = estimate_kinetics(np.eye(3)[states % 3], 2)
    assert_allclose(timescales, -1 / exponent.real, rtol=0.05)
    assert_allclose(periods, 2 * np.pi / exponent.imag, rtol=0.1)


@pytest.mark.parametrize("component_count", [2, 3])
def test_each_feature_gets_its_own_process(component_count):
    x = np.c_[make_rotation(), make_autoregressive(50_000, [np.exp(-1 / 50)], seed=1)]
    timescales, periods = estimate_kinetics(x, component_count)
    assert_allclose(timescales, [50, 200, 200][:component_count], rtol=0.1)
    assert_allclose(periods, [np.inf, 20.94, 20.94][:component_count], rtol=0.01)


@pytest.mark.parametrize("period", [7.3, 314.16])
@pytest.mark.parametrize("component_count", [1, 2])
def test_an_undamped_oscillation_has_an_infinite_timescale(period, component_count):
    phase = 2 * np.pi / period * np.arange(4000)
    timescales, periods = estimate_kinetics(np.c_[np.cos(phase), np.sin(phase)], component_count)
    assert np.isinf(timescales).all()
    assert_allclose(periods, period, rtol=0.005)


NON_PERIODIC = {
    "white": lambda noise: noise,
    "heavy tails": lambda noise: noise**5,
    "equal timescales": lambda noise: signal.lfilter([1], [1, -0.98], noise, axis=0),
    "smoothed": lambda noise: signal.lfilter(np.hanning(40), 1, noise, axis=0),
    "differenced": lambda noise: np.diff(noise, axis=0),
    "trend filter": lambda noise: signal.lfilter(np.repeat([1, -1], 10), 1, noise, axis=0),
    "random walks": lambda noise: noise.reshape(600, -1).cumsum(axis=0),
    "reversible ring": lambda noise: np.eye(7)[np.trunc(noise[:, 0] / 2).cumsum().astype(int) % 7],
}


@pytest.mark.parametrize("name", NON_PERIODIC)
def test_noise_has_no_period(name):
    for seed in range(12):
        x = NON_PERIODIC[name](np.random.default_rng(seed).normal(size=(3000, 6)))
        periods = estimate_kinetics(x, [1, 2, 6][seed % 3], lag=[1, 5][seed % 2]).periods
        assert np.isinf(periods).all()


@pytest.mark.parametrize("shape", [(1, 25_000, 30), (1, 2000, 10), (5, 300, 20), (100, 100, 10)])
def test_random_walks_have_infinite_timescales(shape):
    recordings = list(np.random.default_rng(0).normal(size=shape).cumsum(axis=1))
    assert np.isinf(estimate_kinetics(recordings, 5).timescales).all()


def test_a_trend_leaves_other_timescales_finite():
    x = np.c_[np.arange(20_000), make_autoregressive(20_000, [np.exp(-1 / 100)])]
    assert_allclose(estimate_kinetics(x, 2).timescales, [np.inf, 100], rtol=0.2)


def test_reversible_timescales_follow_from_the_deltas():
    x = make_autoregressive(20_000, [0.998, 0.99, 0.99, 0.5])
    expected = -2 / np.log(1 - LinearSFA(4, lag=2).fit(x).delta_values_ / 2)
    assert_allclose(estimate_kinetics(x, 4, lag=2).timescales, expected)


def add_noise(x, noise_ratio, seed=0):
    """Add white noise of `noise_ratio` times each column's standard deviation."""
    return x + noise_ratio * x.std(axis=0) * np.random.default_rng([1, seed]).normal(size=x.shape)


@pytest.mark.parametrize("noise_ratio", [0.03, 0.3, 1])
@pytest.mark.parametrize(("timescale", "lag"), [(3, 1), (200, 1), (200, 10)])
def test_white_noise_leaves_the_timescale_unchanged(noise_ratio, lag, timescale):
    source = make_autoregressive(50_000, [np.exp(-1 / timescale)])
    expected = -1 / np.log(np.corrcoef(source[:-1, 0], source[1:, 0])[0, 1])
    timescales, periods = estimate_kinetics(add_noise(source, noise_ratio), 1, lag)
    assert_allclose(timescales, expected, rtol=0.2)
    assert np.isinf(periods).all()


@pytest.mark.parametrize("component_count", [1, 2])
def test_unequal_noise_leaves_a_rotation_unchanged(component_count):
    x = add_noise(make_rotation()[:, :2], np.array([1, 0.3]))
    timescales, periods = estimate_kinetics(x, component_count)
    assert_allclose(timescales, 200, rtol=0.2)
    assert_allclose(periods, 2 * np.pi / 0.3, rtol=0.01)


def test_noisy_runs_may_start_out_of_equilibrium():
    innovations = np.random.default_rng(0).normal(size=(1000, 60, 1)) * np.sqrt(1 - 0.95**2)
    runs = signal.lfilter([1], [1, -0.95], innovations, axis=1) + 3 * 0.95 ** np.arange(60)[:, None]
    timescales, _ = estimate_kinetics(list(add_noise(runs, 1)), 1)
    assert_allclose(timescales, -1 / np.log(0.95), rtol=0.1)


STEPS = np.arange(10_000.0)[:, None]
UNDAMPED = {
    "trend": (STEPS, np.inf),
    "fast sine": (np.sin(2 * np.pi * STEPS / 7.3), 7.3),
    "sine of five cycles": (np.sin(2 * np.pi * STEPS / 2000), 2000),
    "square wave": (np.sign(np.sin(STEPS / 20)), 40 * np.pi),
    "recording identity": (np.random.default_rng(0).normal(size=(500, 1, 1)).repeat(20, 1), np.inf),
}


@pytest.mark.parametrize("noise_ratio", [0.1, 1])
@pytest.mark.parametrize("name", UNDAMPED)
def test_noisy_signals_without_decay_have_infinite_timescales(name, noise_ratio):
    x, period = add_noise(UNDAMPED[name][0], noise_ratio), UNDAMPED[name][1]
    timescales, periods = estimate_kinetics(list(x) if x.ndim == 3 else x, 1)
    assert np.isinf(timescales).all()
    assert_allclose(periods, period, rtol=0.01)


def test_a_single_short_state_has_a_finite_timescale():
    state = np.repeat([0, 1, 0], [4000, 30, 6000])
    assert_allclose(estimate_kinetics(state, 1).timescales, 30, rtol=0.05)
