import pickle
import random

import numpy as np
import pytest
from oracles import compute_whiteness_error
from scipy.signal import welch
from scipy.stats import spearmanr

from keras_powersfa import PowerSFA
from keras_powersfa._backend.inference import run_inference
from keras_powersfa.datasets.known import driven_logistic_map
from keras_powersfa.estimator.models.window import WindowNetwork
from keras_powersfa.inspection import input_importance

pytestmark = pytest.mark.filterwarnings("ignore:Slowness was still")
X, _ = driven_logistic_map()


def build_backbone(shape):
    return WindowNetwork(shape, 1, 7, 2).build_backbone(random.Random(0))


@pytest.fixture(scope="module")
def fitted():
    noise = np.random.default_rng(0).normal(size=len(X))
    return PowerSFA(1, window=8, random_state=0, max_epochs=30, n_splits=1).fit(np.c_[X, noise])


@pytest.mark.core
@pytest.mark.slow
def test_it_finds_the_driving_force_and_not_the_phase_of_the_map(fitted):
    x, force = driven_logistic_map(seed=1)
    test_rows = np.c_[x, np.random.default_rng(1).normal(size=len(x))]
    assert abs(spearmanr(fitted.transform(test_rows), force)[0]) > 0.95
    assert input_importance(fitted, test_rows)[0, 0] > 0.95


@pytest.mark.slow
def test_leading_rows_of_each_segment_take_its_first_complete_window(fitted):
    x, groups = np.c_[X[:40], X[40:80]], np.arange(40) % 2
    y = pickle.loads(pickle.dumps(fitted)).transform(x, groups=groups)
    for group in (0, 1):
        group_rows = x[groups == group]
        windows = group_rows[np.maximum(np.arange(20), 7)[:, None] + np.arange(-7, 1)]
        expected = fitted.model_.predict(windows, verbose=0)
        np.testing.assert_allclose(y[groups == group], expected, atol=5e-4)


@pytest.mark.slow
def test_noise_is_not_slow_and_the_attributes_are_those_of_the_lag():
    noise = np.random.default_rng(0).normal(size=20_000)
    with pytest.warns(UserWarning, match="no order in time"):
        sfa = PowerSFA(2, window=20, random_state=0, max_epochs=3).fit(noise)
    y = sfa.transform(noise)[19:]
    assert sfa.delta_values_.min() > 1.8
    np.testing.assert_allclose(sfa.held_out_delta_values_, 2, atol=0.3)
    assert compute_whiteness_error(y) < 1e-3
    np.testing.assert_allclose(np.mean((y[20:] - y[:-20]) ** 2, 0), sfa.delta_values_, rtol=1e-3)


def test_no_window_with_an_outlier_is_trained_on():
    x = np.c_[X, X[::-1]]
    x[5000, 0] = 1e6
    with pytest.warns(UserWarning, match="row 5000"):
        y = PowerSFA(1, window=8, random_state=0, max_epochs=1, n_splits=1).fit_transform(x)
    assert np.delete(y, np.s_[5000:5008]).std() == pytest.approx(1, abs=0.02)


@pytest.mark.filterwarnings("ignore:.*outlier row", "ignore:The rows show no order")
def test_a_spike_train_leaves_most_windows_to_train_on():
    x = np.random.default_rng(0).normal(size=6000)
    x[60::120] += 100
    assert PowerSFA(1, window=64).read_series(x, None, None, None).pairs.pair_count > 4000


@pytest.mark.slow
def test_a_slow_amplitude_in_few_windows_is_not_reported_as_shuffled(recwarn):
    x = np.random.default_rng(0).normal(size=10_000) * (1.2 + np.sin(np.arange(10_000) / 300))
    sfa = PowerSFA(2, window=64, random_state=0, max_epochs=3).fit(x)
    assert sfa.delta_values_[0] < 0.3
    assert not [w for w in recwarn if "no order" in str(w.message)]


@pytest.mark.parametrize("period", [12, 24])
@pytest.mark.slow
def test_the_phase_of_a_rhythm_that_divides_the_window_is_not_the_slowest_feature(period):
    rows = np.arange(20_000)
    level, noise = np.sin(rows / 200), np.random.default_rng(0).normal(size=len(rows))
    x = 8 * np.sin(2 * np.pi * rows / period) + noise + 0.4 * level
    y = PowerSFA(1, window=24, random_state=0, max_epochs=3).fit_transform(x)
    assert abs(spearmanr(y, level)[0]) > 0.7


@pytest.mark.core
@pytest.mark.parametrize(("n_rows", "n_channels", "length"), [(64, 3, 32), (11, 1, 8), (40, 64, 8)])
def test_the_fixed_bands_are_welchs_spectrum(n_rows, n_channels, length):
    x = np.random.default_rng(0).normal(size=(5, n_rows, n_channels)).astype("float32")
    units = run_inference(build_backbone(x.shape[1:]), x)
    newest = (x - x.mean(axis=1, keepdims=True))[:, n_rows % (length // 4) :].transpose(0, 2, 1)
    taper = np.sin(np.pi * (np.arange(length) + 0.5) / length) ** 2
    segment_options = {"noverlap": 3 * length // 4, "nfft": 2 * length, "detrend": False}
    power = welch(newest, window=taper, scaling="spectrum", **segment_options)[1][..., 1::2] / 4
    expected = np.log(power + 0.003**2).reshape(len(x), -1) / 2
    np.testing.assert_allclose(units[:, n_channels + 7 : -2], expected, atol=1e-4)


@pytest.mark.parametrize("shape", [(3, 2), (8, 200)])
def test_very_short_or_wide_windows_have_no_bands(shape):
    assert build_backbone(shape).output_shape[1] == shape[1] + 7 + 2


@pytest.mark.slow
def test_a_weak_slow_modulation_is_found_beside_a_strong_faster_one():
    rows = np.arange(50_000)
    slow, faster = np.sin(rows / 480), np.sin(rows / 48)
    x = (1 + 0.03 * slow) * np.sin(1.64 * rows) + (1 + 0.8 * faster) * np.sin(2.26 * rows)
    x += np.random.default_rng(0).normal(0, 0.03, len(rows))
    y = PowerSFA(1, window=64, random_state=0, max_epochs=1).fit_transform(x)
    assert abs(spearmanr(y, slow)[0]) > 0.9


@pytest.mark.slow
def test_a_series_of_forty_windows_trains_a_network():
    slow = np.sin(np.arange(2560) / 270)
    x = np.random.default_rng(0).normal(size=len(slow)) * np.exp(slow)
    y = PowerSFA(1, window=64, random_state=0, max_epochs=1).fit_transform(x)
    assert abs(spearmanr(y[63:], slow[63:])[0]) > 0.9
