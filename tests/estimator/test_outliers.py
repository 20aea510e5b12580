"""Outlier detection without training, and its effect on fitted estimators."""

import pickle
import warnings

import keras
import numpy as np
import pandas as pd
import pytest
from oracles import compute_correlations, make_autoregressive
from scipy import sparse, special

from keras_powersfa import GraphPowerSFA, PowerSFA
from keras_powersfa._data.series.dataset import read_series
from keras_powersfa.datasets.known import hidden_sine
from keras_powersfa.estimator.preprocessing.bounds import Bounds, apply_bounds
from keras_powersfa.estimator.preprocessing.outliers import exclude_outliers
from keras_powersfa.layers import BoundedInput
from keras_powersfa.layers.bounded_input import STANDARD_CODES

ROW_COUNT = 10_000
TIME = np.arange(ROW_COUNT)


def find_outliers(x, window=1):
    """Return the outlier rows, and `x` as a network receives it."""
    _, bounds, rows = exclude_outliers(read_series(x, None, window=window), per_value=True)
    return rows, apply_bounds(x, bounds)


def make_rows(seed):
    return make_autoregressive(ROW_COUNT, [0.99, 0.9, 0], seed=seed), np.random.default_rng(seed)


@pytest.mark.parametrize("fraction", [0.0005, 0.012, 0.05, 0.2])
@pytest.mark.parametrize("code", [-9999, 32767, 99, -8888, 1e30])
def test_codes_for_missing_values_are_found_at_any_frequency(fraction, code):
    x, rng = make_rows(0)
    is_missing = rng.random(x.shape) < [fraction, 0, max(fraction / 10, 0.001)]
    is_missing[77, 0] = True
    rows, bounded = find_outliers(np.where(is_missing, code, 0.1 * x))
    np.testing.assert_array_equal(rows, np.flatnonzero(is_missing.any(axis=1)))
    np.testing.assert_array_equal(bounded[~is_missing], 0.1 * x[~is_missing])
    assert np.abs(bounded[is_missing]).max() < 0.1


@pytest.mark.parametrize("code", [-9999, 9999, 32767, -8888, 99, 255, -32000, 1e6])
@pytest.mark.parametrize("rows", [TIME[::80], TIME[3000:3400], np.r_[5, 900:960, 7000:7003]])
def test_a_code_is_missing_at_regular_intervals_and_in_blocks(rows, code):
    x, _ = make_rows(1)
    x[rows, 1] = code
    np.testing.assert_array_equal(find_outliers(x)[0], rows)


@pytest.mark.parametrize("rows", [TIME[77:78], TIME[:4000]], ids=["once", "in 40% of the rows"])
def test_a_standard_code_is_replaced_however_often_it_occurs(rows):
    x, _ = make_rows(1)
    x[rows, 1] = -999.9
    found, bounded = find_outliers(x.astype("float32"))
    np.testing.assert_array_equal(found, rows)
    assert np.abs(bounded[rows, 1]).max() < 0.1


@pytest.mark.parametrize("seed", range(10))
def test_isolated_spikes_are_found_and_saturate(seed):
    x, rng = make_rows(seed)
    is_spike = np.convolve(rng.random(ROW_COUNT) < 0.002, np.ones(1 + seed // 5), "same") > 0
    x[is_spike, seed % 2] = rng.uniform(40, 200, is_spike.sum())
    rows, bounded = find_outliers(x)
    np.testing.assert_array_equal(rows, np.flatnonzero(is_spike))
    assert (bounded[is_spike, seed % 2] > bounded[~is_spike, seed % 2].max()).all()


@pytest.mark.parametrize(
    ("row_count", "spike_count", "window"),
    [(30, 1, 1), (300, 3, 1), (300, 12, 1), (10_000, 500, 1), (4000, 20, 30)],
)
def test_isolated_spikes_in_a_slow_column_are_found_at_any_frequency(
    row_count, spike_count, window
):
    x, rng = make_rows(2)
    x, spike_rows = x[:row_count], np.sort(rng.choice(row_count, spike_count, replace=False))
    x[spike_rows, 0] = rng.uniform(50, 500, spike_count)
    np.testing.assert_array_equal(find_outliers(x, window)[0], spike_rows)


def test_a_state_is_kept_beside_a_glitch_and_a_code_in_its_column():
    x, _ = make_rows(3)
    x[700:730, 2] += 30
    x[[2000, 4000, 6000], 2] = 1000, 9999, 9999
    assert find_outliers(x)[0].tolist() == [2000, 4000, 6000]


@pytest.mark.parametrize(
    "make_column",
    [
        lambda rng: (rng.random(ROW_COUNT) < 0.012) * rng.gamma(0.6, 5, ROW_COUNT),
        lambda rng: (rng.random(ROW_COUNT) < 0.001).astype(float),
        lambda rng: rng.poisson(0.05, ROW_COUNT),
        lambda rng: rng.exponential(size=ROW_COUNT),
        lambda rng: np.where(TIME % 100 < 60, 1000, rng.normal(size=ROW_COUNT)),
        lambda rng: np.exp(TIME / 500),
        lambda rng: rng.normal(size=ROW_COUNT) * np.where(TIME // 60 == 50, 100, 1),
    ],
    ids=["zero-inflated", "flag", "counts", "exponential", "set point", "growth", "burst"],
)
def test_ordinary_columns_are_unchanged(make_column):
    x = make_column(np.random.default_rng(0))[:, None]
    rows, bounded = find_outliers(x)
    assert rows.size == 0
    assert bounded is x


@pytest.mark.parametrize("noise_std", [0, 0.01])
@pytest.mark.parametrize(
    ("period", "duration", "window"), [(20, 1, 1), (100, 5, 1), (1000, 5, 1), (200, 1, 200)]
)
def test_events_that_recur_are_unchanged(period, duration, window, noise_std):
    is_on = TIME % period < duration
    x = (40 * is_on + np.random.default_rng(0).normal(0, noise_std, ROW_COUNT))[:, None]
    rows, bounded = find_outliers(x, window)
    assert rows.size == 0
    assert bounded is x


@pytest.mark.parametrize("level", [0, -50, 1500])
def test_a_state_at_an_exact_level_is_kept_and_a_dropout_is_replaced(level):
    x = 100 + make_rows(0)[0]
    x[3000:3050, 0], x[::500, 1] = level, 0
    _, bounded = find_outliers(x)
    np.testing.assert_array_equal(bounded[:, 0], x[:, 0])
    assert bounded[:, 1].min() > 90


@pytest.mark.parametrize(
    ("period", "window", "channel_count"), [(300, 1, 30), (300, 32, 1), (3000, 100, 1)]
)
def test_spikes_with_a_varying_rate_are_kept(period, window, channel_count):
    rng = np.random.default_rng(0)
    phases = 2 * np.pi * (TIME[:, None] / period + rng.random(channel_count))
    is_spike = rng.random(phases.shape) < 0.009 * (1 + np.sin(phases))
    x = is_spike + rng.normal(0, 0.02, phases.shape)
    rows, bounded = find_outliers(x, window)
    assert rows.size == 0
    np.testing.assert_array_equal(bounded, x)


def make_blob_video(deviation):
    center = np.rint(7.5 * (1 + np.sin(TIME[:1500, None] / [50, 3.1])))
    squares = (np.arange(16) - center[:, :, None]) ** 2
    return np.exp(-(squares[:, 0, :, None] + squares[:, 1, None]) / (2 * deviation**2))


@pytest.mark.filterwarnings("ignore:The data of shape")
@pytest.mark.parametrize(
    "make_data",
    [
        lambda rng: make_blob_video(1),
        lambda rng: make_blob_video(1.5).reshape(1500, -1),
        lambda rng: np.uint8(
            np.where(make_blob_video(1) == 1, 255, rng.integers(3, size=(16, 16)))
        ),
        lambda rng: np.where(TIME // 500 % 5 == 0, 1500, rng.normal(size=ROW_COUNT)),
        lambda rng: np.where(TIME // 30 == 70, 1000, rng.normal(0, 0.1, ROW_COUNT)),
        lambda rng: special.softmax(
            np.float32(25 * np.eye(10)[TIME // 50 % 10] + rng.normal(size=(ROW_COUNT, 10))), axis=1
        ),
        lambda rng: sparse.random_array((1000, 12_000), density=0.003, format="csr", rng=rng),
    ],
    ids=["blob", "flat blob", "dot", "set point", "constant state", "probabilities", "sparse"],
)
def test_signals_that_repeat_exactly_or_are_sparse_have_no_outliers(make_data):
    series = read_series(make_data(np.random.default_rng(0)), 1)
    _, bounds, rows = exclude_outliers(series, per_value=len(series.recordings.row_shape) == 1)
    assert rows.size == 0
    assert all(map(bounds.contains_rows, series.recordings.iter_chunks()))


def test_a_pixel_that_is_masked_in_every_frame_is_filled():
    video = np.random.default_rng(0).normal(size=(100, 8, 8, 3))
    video[:, 0, 0, 1] = -9999
    series, bounds, _ = exclude_outliers(read_series(video, 1), per_value=False)
    bounded = apply_bounds(video, bounds)
    assert series.pairs.pair_count == 99
    assert np.abs(bounded[:, 0, 0, 1]).max() < 0.1
    np.testing.assert_array_equal(bounded[:, 1:], video[:, 1:])


@pytest.mark.filterwarnings("ignore:The series is too short", "ignore:Found 1 outlier")
def test_score_excludes_missing_values_in_a_short_input():
    x = np.c_[np.sin(TIME[:90] / 6), np.random.default_rng(0).normal(size=90)]
    sfa, masked = PowerSFA(1).fit(x), np.where(TIME[:45, None] == 30, -9999, x[:45])
    assert sfa.score(masked) == pytest.approx(sfa.score([x[:30], x[31:45]]))


def test_pairs_are_kept_if_most_of_them_have_a_missing_value():
    x = np.random.default_rng(0).normal(size=(2000, 100))
    x[np.random.default_rng(1).random(x.shape) < 0.02] = -9999
    series, bounds, _ = exclude_outliers(read_series(x, 1), per_value=True)
    assert series.pairs.pair_count == 1999
    assert np.abs(apply_bounds(x, bounds)).max() < 6
    x[1000, 0] = 1e6
    assert exclude_outliers(read_series(x, 1), per_value=True)[0].pairs.pair_count == 1997


def apply_layer(x, bounds):
    weights = [part for part in bounds if part is not None]
    config = BoundedInput(bounds.fill.shape, bounds.codes is not None).get_config()
    layer = BoundedInput.from_config(config)
    layer.build(x.shape)
    layer.set_weights(weights)
    return keras.ops.convert_to_numpy(layer(x))


@pytest.mark.core
@pytest.mark.parametrize("apply", [apply_layer, apply_bounds])
def test_the_bounds_of_format_3_replace_any_value_beyond_their_limits(apply):
    bounds = Bounds(*np.array([[-1, 0], [2, np.inf], [-3, -np.inf], [2, np.inf], [0.5, 7]]))
    x = np.array([-4, -2, 0, 2, 3], "float32")[:, None].repeat(2, axis=1)
    np.testing.assert_array_equal(apply(x, bounds).T, [[0.5, -1, 0, 2, 0.5], [0, 0, 0, 2, 3]])


@pytest.mark.core
@pytest.mark.parametrize("apply", [apply_layer, apply_bounds])
def test_only_codes_and_ignored_columns_are_replaced(apply):
    limits = np.array([[-1, 0, 4], [2, 1000, 4], [-3, -3, 0], [3, 1000, 9], [0.5, 7, 4]])
    bounds = Bounds(*limits, codes=np.array([[50, np.inf, np.inf], [-np.inf] * 3]))
    x = np.array([-9999, -9998, 1, 50, 51, 999, 1e30], "float32")[:, None] * [1, 1, np.nan]
    expected = [[0.5, -1, 1, 0.5, 2, 0.5, 0.5], [7, 0, 1, 50, 51, 999, 7], [4] * 7]
    np.testing.assert_array_equal(apply(x.astype("float32"), bounds).T, expected)
    codes = np.float32(np.outer([*STANDARD_CODES, *np.negative(STANDARD_CODES)], [1, 1, 1]))
    assert (apply(codes, bounds)[:, 0] == 0.5).all()


@pytest.mark.filterwarnings("ignore:Found 1 outlier", "ignore:Held-out rows")
def test_a_linear_result_replaces_codes_and_follows_a_fault_of_any_size():
    frame = pd.DataFrame(make_autoregressive(900, [0.9, 0]), columns=["level", "noise"])
    frame.loc[5, "level"] = -9999
    new = pd.DataFrame({"level": [0, -9999, -15, -18, -1e4, 32767], "noise": 0.0})
    sfa = pickle.loads(pickle.dumps(PowerSFA(1, network="linear").fit(frame)))
    with pytest.warns(UserWarning, match=r"2 outlier row.*row 1, column 'level', value -9999"):
        y = sfa.transform(new)[:, 0]
    assert np.abs(y[[1, 5]]).max() < 0.5
    np.testing.assert_allclose(np.abs(y[2:5] - y[0]), [15, 18, 1e4], rtol=0.15)
    predicted = sfa.model_.predict(new.to_numpy(), verbose=0)[:, 0]
    np.testing.assert_allclose(predicted, y, rtol=1e-6, atol=1e-4)
    with warnings.catch_warnings(action="error"):
        assert sfa.score(frame[10:] + 40) == pytest.approx(sfa.score(frame[10:]), rel=1e-4)
        kept = PowerSFA(1, network="linear", outliers="keep").fit(frame[10:])
        assert abs(kept.transform(new)[1, 0]) > 1000
    with pytest.raises(ValueError, match="`outliers` must be"):
        PowerSFA(outliers=False).fit(frame)


@pytest.mark.filterwarnings("ignore:Found .* outlier")
@pytest.mark.parametrize("spike_count", [1, 30])
def test_spikes_and_codes_do_not_change_linear_features(spike_count):
    sources, rng = make_rows(0)
    clean = sources @ rng.normal(size=(3, 3))
    x = clean.copy()
    x[rng.choice(ROW_COUNT, spike_count), 0] = rng.uniform(1e2, 1e5, spike_count)
    x[rng.choice(ROW_COUNT, 200), 1] = 32767
    y = PowerSFA(2, network="linear").fit(x).transform(clean)
    assert np.abs(compute_correlations(y, sources[:, :2])).min() > 0.99


def test_the_amplitude_of_pulses_is_found():
    amplitude = 2 + np.sin(TIME / 200)
    x = (TIME % 20 == 0) * amplitude + np.random.default_rng(0).normal(0, 0.002, ROW_COUNT)
    y = PowerSFA(1, window=20, network="linear").fit_transform(x)
    assert abs(np.corrcoef(y[:, 0], amplitude)[0, 1]) > 0.99


@pytest.mark.filterwarnings("ignore:The graph has")
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("value", [100, 1e7])
def test_an_outlier_does_not_change_the_embedding_of_other_nodes(convert, value):
    angle = np.linspace(0, 4, 60)  # So few nodes need no training.
    x = np.c_[np.cos(angle), np.sin(angle)]
    x[30, 0] = value
    with pytest.warns(UserWarning, match="row 30, column 0"):
        y = GraphPowerSFA(1, n_neighbors=6, random_state=0).fit_transform(convert(x))
    expected = np.cos(np.pi * angle[:, None] / 4)
    assert abs(compute_correlations(np.delete(y, 30, 0), np.delete(expected, 30, 0))[0]) > 0.98


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Found .* outlier", "ignore:Slowness was still")
def test_the_sine_is_found_among_codes_and_heavy_tailed_columns():
    def make_problem(seed):
        (x, sine), rng = hidden_sine(seed=seed), np.random.default_rng(seed + 10)
        x[rng.random(len(x)) < 0.03, 0] = -9999
        zero_inflated = (rng.random(len(x)) < 0.012) * rng.gamma(0.6, 5, len(x))
        return np.c_[x, zero_inflated, rng.standard_cauchy((len(x), 3))], sine

    (x, _), (test_rows, sine) = make_problem(0), make_problem(1)
    sfa = PowerSFA(1, random_state=0).fit(x)
    y = sfa.transform(test_rows)
    assert sfa.delta_values_[0] < 0.001  # The sine has 0.0004; with the codes' rows, 0.06.
    assert sfa.score(x) == pytest.approx(-sfa.delta_values_[0], rel=0.01)
    assert abs(compute_correlations(y, sine)[0]) > 0.95
    assert np.abs(y).max() < 10
