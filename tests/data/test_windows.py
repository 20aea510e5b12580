import numpy as np
import pandas as pd
import pytest
from oracles import make_autoregressive

from keras_powersfa import SeriesBatches
from keras_powersfa._data.series.dataset import read_series
from keras_powersfa.baselines import LinearSFA
from keras_powersfa.estimator.datasets import SeriesDataset


def add_lag_jitter(series):
    return SeriesDataset(recordings=series.recordings, pairs=series.pairs).add_lag_jitter()


def test_windows_and_pairs_stay_within_segments():
    times = np.repeat(np.r_[0:40, 100:160], 2)
    groups = np.tile([0, 1], 100)
    x = 1000 * groups + times
    batches = SeriesBatches({"x": x}, 64, window=5, times=times, groups=groups, targets=x, seed=0)
    assert batches.pairs.pair_count == 2 * (100 - 2 * 9)
    for inputs, (target, last_values) in batches:
        windows = inputs["x"][:, :, 0]
        assert (np.diff(windows) == 1).all()
        np.testing.assert_array_equal(windows[:, -1], last_values)
        starts = np.flatnonzero(target[:, 0, 0, 2])
        assert (last_values[starts + 1] - last_values[starts] == 5).all()


def test_descending_timestamps_give_the_same_windows():
    x, times = np.arange(50.0), np.arange(50)
    expected = SeriesBatches(x, window=3, times=times)[0]
    np.testing.assert_equal(SeriesBatches(x[::-1], window=3, times=times[::-1])[0], expected)


@pytest.mark.parametrize("as_groups", [False, True])
@pytest.mark.parametrize(("lag", "window"), [(20, 1), (None, 16)])
def test_recordings_too_short_to_pair_warn(as_groups, lag, window):
    x, lengths = np.arange(20_000)[:, None], [2000] + [20] * 900
    groups = np.repeat(np.arange(901), lengths) if as_groups else None
    with pytest.warns(UserWarning, match="Only 2000 of 20000 rows.* 900 of 901 segment"):
        read_series(
            x if as_groups else np.split(x, np.cumsum(lengths)[:-1]),
            lag,
            None,
            groups,
            None,
            window,
        )


@pytest.mark.filterwarnings("error")
def test_rows_inside_paired_windows_are_not_reported_as_excluded():
    assert read_series(list(np.zeros((50, 32, 1))), None, window=16).pairs.pair_count == 50


def test_windows_are_not_copied():
    x = np.zeros((100_000, 4), "float32")
    batches = SeriesBatches(x, 8, window=1000)
    x[:] = 1
    assert batches[0][0].shape == (8, 1000, 4)
    assert batches[0][0].all()


def test_overlapping_windows_warn():
    with pytest.warns(UserWarning, match="share rows"):
        SeriesBatches(np.arange(100), window=5, lag=4)


@pytest.mark.parametrize(
    "read", [lambda x, lag: LinearSFA(1, lag=lag).fit(x), lambda x, lag: SeriesBatches(x, lag=lag)]
)
def test_delayed_columns_warn_unless_lag_exceeds_the_delays(read, recwarn):
    noise = pd.Series(np.random.default_rng(0).normal(size=2000))
    table = pd.DataFrame({f"d{n}": (n + 1) * noise.shift(n) + n for n in range(20)}).dropna()
    with pytest.warns(UserWarning, match="'d3' is a delayed copy of column 'd0'"):
        read(table, 3)
    read(table, 20)
    smooth = make_autoregressive(2000, [0.9999])
    read(np.c_[smooth, smooth, np.arange(2000), 2 * np.arange(2000), noise], 1)
    assert not [w for w in recwarn if "delayed" in str(w.message)]


def test_index_with_frequency_keeps_direction_and_mean_interval():
    table = pd.DataFrame(np.arange(120.0), pd.date_range("2000", periods=120, freq="MS"))
    np.testing.assert_equal(
        SeriesBatches(table[::-1], window=3)[0], SeriesBatches(table, window=3)[0]
    )
    assert read_series(table, 1).segmentation.time_step / 86_400 == pytest.approx(30.44, abs=0.02)


@pytest.mark.parametrize(("length", "max_distance"), [(400, 24), (40, 24), (33, 17), (32, 16)])
def test_lag_jitter_keeps_windows_complete_and_disjoint(length, max_distance):
    x = np.arange(100 * length)
    jittered = add_lag_jitter(read_series(x, None, groups=x // length, window=16))
    earlier, later = (
        jittered.recordings.take_rows(rows)[:, :, 0]
        for rows in jittered.pairs.get_evenly_spaced_pairs(len(x))
    )
    assert (np.diff(earlier) == 1).all()
    assert (np.diff(later) == 1).all()
    assert (earlier // length == later // length).all()
    assert ((later - earlier).min(), (later - earlier).max()) == (16, max_distance)
    assert jittered.pairs.pair_count == 100 * (length - 31)


@pytest.mark.parametrize("seed", range(20))
def test_lag_jitter_avoids_excluded_rows_and_keeps_short_recordings(seed):
    rng = np.random.default_rng(seed)
    window, lag = sorted(rng.integers(2, 12, 2))
    groups = np.repeat(np.arange(41), [2000, *rng.integers(1, 40, 40)])
    series = read_series(np.arange(len(groups)), lag, groups=groups, window=window)
    excluded_indices = rng.integers(2000, size=5)
    series = series._replace(pairs=series.pairs.exclude_time_indices(excluded_indices, window))

    def read_pair_windows(source):
        return [
            source.recordings.take_rows(rows)[:, :, 0]
            for rows in source.pairs.get_evenly_spaced_pairs(len(groups))
        ]

    (earlier, later), (unjittered, _) = (
        read_pair_windows(add_lag_jitter(series)),
        read_pair_windows(series),
    )
    assert (np.diff([earlier, later]) == 1).all()
    assert (later - earlier >= lag).all()
    assert not np.isin([earlier, later], excluded_indices).any()
    np.testing.assert_array_equal(groups[earlier], groups[later])
    np.testing.assert_array_equal(
        *(np.bincount(groups[w[:, 0]])[1:] for w in (earlier, unjittered))
    )


def test_lag_jitter_preserves_pair_weights():
    weights = np.random.default_rng(0).uniform(1, 2, 200) * (np.arange(200) >= 30)
    series = read_series(np.arange(200), None, None, np.arange(200) % 2, weights, window=16)
    actual, expected = (
        pairs.get_pair_weights(pairs.find_pairs_ending_at(np.arange(pairs.row_count))[0])
        for pairs in (add_lag_jitter(series).pairs, series.pairs)
    )
    np.testing.assert_array_equal(actual, expected)
