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

ROW_COUNT = 10_000
TIME = np.arange(ROW_COUNT)


def find_outliers(x, window=1):
    return exclude_outliers(read_series(x, None, window=window), per_value=True)[1]


def make_rows(seed):
    return make_autoregressive(ROW_COUNT, [0.99, 0.9, 0], seed=seed), np.random.default_rng(seed)


@pytest.mark.parametrize("fraction", [0.0002, 0.012, 0.05, 0.2])
@pytest.mark.parametrize("code", [-9999, 99, 1e30])
def test_codes_for_missing_values_are_found_at_any_frequency(fraction, code):
    x, rng = make_rows(0)
    is_missing = rng.random(x.shape) < [fraction, 0, fraction / 10]
    is_missing[77, 0] = True
    outliers = find_outliers(np.where(is_missing, code, 0.1 * x))
    np.testing.assert_array_equal(outliers.rows, np.flatnonzero(is_missing.any(axis=1)))
    bounded = apply_bounds(np.where(is_missing, code, 0.1 * x), outliers.network_bounds)
    np.testing.assert_array_equal(bounded[~is_missing], 0.1 * x[~is_missing])
    assert np.abs(bounded[is_missing]).max() < 0.1


@pytest.mark.parametrize("rows", [TIME[::80], TIME[3000:3400], np.r_[5, 900:960, 7000:7003]])
def test_a_code_is_missing_at_regular_intervals_and_in_blocks(rows):
    x, _ = make_rows(1)
    x[rows, 1] = -9999
    np.testing.assert_array_equal(find_outliers(x).rows, rows)


@pytest.mark.parametrize("seed", range(10))
def test_random_glitches_and_short_bursts_are_found(seed):
    x, rng = make_rows(seed)
    is_glitch = np.convolve(rng.random(ROW_COUNT) < 0.002, np.ones(1 + seed % 3), "same") > 0
    x[is_glitch, seed % 2] = rng.uniform(40, 200, is_glitch.sum())
    np.testing.assert_array_equal(find_outliers(x).rows, np.flatnonzero(is_glitch))


def test_garbage_in_five_percent_of_a_column_is_found():
    x, rng = make_rows(2)
    is_glitch = rng.random(ROW_COUNT) < 0.05
    x[is_glitch, 0] = rng.uniform(1e3, 1e6, is_glitch.sum())
    np.testing.assert_array_equal(find_outliers(x).rows, np.flatnonzero(is_glitch))


def test_a_state_is_kept_beside_a_glitch_and_a_code_in_its_column():
    x, _ = make_rows(3)
    x[700:730, 2] += 30
    x[[2000, 4000, 6000], 2] = 1000, 9999, 9999
    assert find_outliers(x).rows.tolist() == [2000, 4000, 6000]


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
    outliers = find_outliers(x)
    assert outliers.rows.size == 0
    assert apply_bounds(x, outliers.network_bounds) is x


@pytest.mark.parametrize(
    ("period", "window", "channel_count"), [(3000, 1, 1), (300, 1, 30), (300, 32, 1), (100, 1, 1)]
)
def test_spikes_with_a_varying_rate_are_kept(period, window, channel_count):
    rng = np.random.default_rng(0)
    phases = 2 * np.pi * (TIME[:, None] / period + rng.random(channel_count))
    is_spike = rng.random(phases.shape) < 0.009 * (1 + np.sin(phases))
    x = is_spike + rng.normal(0, 0.02, phases.shape)
    outliers = find_outliers(x, window)
    assert outliers.rows.size == 0
    assert apply_bounds(x, outliers.network_bounds)[is_spike].min() > 10 * 0.02
    np.testing.assert_array_equal(
        apply_bounds(x, outliers.network_bounds), apply_bounds(x, outliers.linear_bounds)
    )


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
    _, outliers = exclude_outliers(series, per_value=len(series.recordings.row_shape) == 1)
    assert outliers.rows.size == 0
    assert all(map(outliers.network_bounds.contains_rows, series.recordings.iter_chunks()))


def test_a_pixel_that_is_masked_in_every_frame_is_filled():
    video = np.random.default_rng(0).normal(size=(100, 8, 8, 3))
    video[:, 0, 0, 1] = -9999
    series, outliers = exclude_outliers(read_series(video, 1), per_value=False)
    bounded = apply_bounds(video, outliers.network_bounds)
    assert series.pairs.pair_count == 99
    assert np.abs(bounded[:, 0, 0, 1]).max() < 0.1
    np.testing.assert_array_equal(bounded[:, 1:], video[:, 1:])


@pytest.mark.filterwarnings("ignore:The series is too short")
def test_score_excludes_missing_values_in_a_short_input():
    x = np.c_[np.sin(TIME[:90] / 6), np.random.default_rng(0).normal(size=90)]
    sfa, masked = PowerSFA(1).fit(x), np.where(TIME[:45, None] == 30, -9999, x[:45])
    assert sfa.score(masked) == pytest.approx(sfa.score([x[:30], x[31:45]]))


def test_pairs_are_kept_if_most_of_them_have_a_missing_value():
    x = np.random.default_rng(0).normal(size=(2000, 100))
    x[np.random.default_rng(1).random(x.shape) < 0.02] = -9999
    series, outliers = exclude_outliers(read_series(x, 1), per_value=True)
    assert series.pairs.pair_count == 1999
    assert np.abs(apply_bounds(x, outliers.network_bounds)).max() < 6


@pytest.mark.core
def test_the_layer_and_numpy_agree_on_every_zone():
    bounds = Bounds(*np.array([[-1, 0], [2, np.inf], [-3, -np.inf], [2, np.inf], [0.5, 7]]))
    x = np.array([-4, -2, 0, 2, 3], "float32")[:, None].repeat(2, axis=1)
    expected = np.transpose([[0.5, -1, 0, 2, 0.5], [0, 0, 0, 2, 3]])
    layer = BoundedInput.from_config(BoundedInput((2,)).get_config())
    layer.build(x.shape)
    layer.set_weights(list(bounds))
    np.testing.assert_array_equal(keras.ops.convert_to_numpy(layer(x)), expected)
    np.testing.assert_array_equal(apply_bounds(x, bounds), expected)


@pytest.mark.filterwarnings("ignore:The series is too short", "ignore:The rows show no order")
def test_every_interface_bounds_new_values_unless_outliers_are_kept():
    frame = pd.DataFrame(make_autoregressive(90, [0.9, 0]), columns=["level", "noise"])
    new = pd.DataFrame({"level": [0, -9999, 50, 60], "noise": 0.0})
    sfa = pickle.loads(pickle.dumps(PowerSFA(1).fit(frame)))
    with pytest.warns(UserWarning, match=r"3 outlier row.*row 1, column 'level', value -9999"):
        y = sfa.transform(new)[:, 0]
    assert abs(y[1]) < 1
    assert 5 < abs(y[2]) == abs(y[3]) < 25, "a large shift must stay visible"
    np.testing.assert_allclose(sfa.model_.predict(new.to_numpy(), verbose=0)[:, 0], y, atol=1e-4)
    kept = PowerSFA(1, outliers="keep").fit(frame)
    with warnings.catch_warnings(action="error"):
        assert abs(kept.transform(new)[1, 0]) > 1000
        np.testing.assert_array_equal(kept.transform(frame), sfa.transform(frame))
    with pytest.raises(ValueError, match="`outliers` must be"):
        PowerSFA(outliers=False).fit(frame)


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
