"""Segmentation by timestamps of every supported type, with gaps, jitter and rounding."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr

from keras_powersfa import SeriesBatches
from keras_powersfa._data.series.dataset import read_series
from keras_powersfa._data.series.recordings import Recordings
from keras_powersfa._data.time.segmentation import find_segments

VALUES = np.zeros((40, 3))
ROWS = np.arange(5000)


def list_segments(x, times=None):
    recordings = Recordings(x)
    return find_segments(x, recordings.starts, recordings.is_list, times).segments.tolist()


def count_pairs(times, lag=1, groups=None):
    return read_series(np.zeros(len(times)), lag, times, groups).pairs.pair_count


KEPT_ROWS = np.r_[0:30, 31:45, 60:90]
TIMESTAMPS = {
    "integers": KEPT_ROWS,
    "unsigned": KEPT_ROWS.astype("uint8"),
    "jittered": 0.1 * KEPT_ROWS + np.random.default_rng(0).uniform(-0.01, 0.01, len(KEPT_ROWS)),
    "descending": -KEPT_ROWS,
    "reset": np.r_[0:30, 0:14, 13:43],
    "nanoseconds": 1_700_000_000_000_000_000 + KEPT_ROWS,
    "months": pd.date_range("2001", periods=90, freq="MS")[KEPT_ROWS],
    "periods": pd.period_range("2001", periods=90, freq="M")[KEPT_ROWS],
    "daylight saving": pd.date_range("2021-03-27", periods=90, freq="h", tz="Europe/Berlin")[
        KEPT_ROWS
    ],
    "dates": pd.Index(pd.date_range("2021", periods=90)[KEPT_ROWS].date),
    "zoned objects": list(pd.date_range("2021-03-27", periods=90, freq="h", tz="CET")[KEPT_ROWS]),
    "times of day": pd.Index(pd.date_range("2021", periods=90, freq="min")[KEPT_ROWS].time),
    "NumPy months": np.datetime64("2001-01") + KEPT_ROWS,
    "NumPy years": np.datetime64("1701") + KEPT_ROWS,
    "polars": pl.Series(pd.date_range("2021-03-27", periods=90, freq="h", tz="CET")[KEPT_ROWS]),
    "business days": pd.bdate_range("2021", periods=90)[KEPT_ROWS],
    "durations": pd.to_timedelta(KEPT_ROWS, "ms"),
    "list of durations": list(pd.to_timedelta(KEPT_ROWS, "ms")),
    "objects": (0.5 * KEPT_ROWS).astype(object),
    "text": list(pd.date_range("2021", periods=90)[KEPT_ROWS].strftime("%Y-%m-%d")),
}


@pytest.mark.parametrize("kind", TIMESTAMPS)
def test_gaps_and_resets_start_new_segments(kind):
    x, timestamps, expected = np.zeros((74, 2)), TIMESTAMPS[kind], [[0, 30], [30, 44], [44, 74]]
    assert list_segments(x, timestamps) == expected
    assert list_segments([x, x], [pd.Series(timestamps), timestamps])[3:] == [
        [start + 74, stop + 74] for start, stop in expected
    ]
    if isinstance(timestamps, pd.Index):
        assert list_segments(pd.DataFrame(x, timestamps)) == expected


def test_multi_index_groups_are_separate_segments():
    index = pd.MultiIndex.from_product([["a", "b"], pd.date_range("2020", periods=20)])
    assert list_segments(pd.DataFrame(VALUES, index)) == [[0, 20], [20, 40]]


@pytest.mark.parametrize("kind", ["daylight saving", "periods"])
def test_pandas_extension_types_are_read_from_any_container(kind):
    index, expected = TIMESTAMPS[kind], [[0, 30], [30, 44], [44, 74]]
    x = xr.DataArray(np.zeros((74, 2)), {"time": index}, ("time", "sensor"))
    assert list_segments(x) == list_segments(x.rename(time="at")) == expected
    assert list_segments(x.values, x.time) == list_segments(x.values, index.array) == expected


UNITS, STEPS = np.divmod(np.arange(40), 20)
UNIT_SEGMENTS = [[0, 20], [20, 40]]


def make_indexed_frame(levels, names):
    return pd.DataFrame(VALUES, pd.MultiIndex.from_arrays(levels, names=names))


@pytest.mark.parametrize(
    ("unit_name", "time_name"),
    [
        ("ticker_id", "day"),
        ("ticker", "tick"),
        ("lifetime", "time_s"),
        ("dataframe", "frameIndex"),
        ("day", "Steps"),
        ("year", "day"),
        ("subject", "day"),
        ("stepper", "frame_id"),
    ],
)
def test_time_level_is_found_by_whole_words_in_either_order(unit_name, time_name):
    table = make_indexed_frame([UNITS, STEPS], [unit_name, time_name])
    assert list_segments(table) == list_segments(table.swaplevel()) == UNIT_SEGMENTS


@pytest.mark.parametrize("names", [("ticker", "day"), ("subject", "visit"), ("day", None), None])
def test_innermost_level_is_the_time_unless_the_names_leave_doubt(names):
    assert list_segments(make_indexed_frame([UNITS, STEPS], names)) == UNIT_SEGMENTS


@pytest.mark.parametrize(
    ("names", "convert"),
    [
        (("a", "b"), np.asarray),
        (("day", "store"), np.asarray),
        (("visit", "subject"), np.asarray),
        (("step", "time_zone"), np.asarray),
        (("valid", "issued"), lambda values: pd.to_datetime(values, unit="D")),
    ],
)
def test_ambiguous_index_raises_unless_times_names_a_level(names, convert):
    table = make_indexed_frame([convert(STEPS), convert(UNITS)], names)
    with pytest.raises(ValueError, match=f"ambiguous.*{names[0]}.*{names[1]}"):
        list_segments(table)
    assert list_segments(table, table.index.get_level_values(0)) == UNIT_SEGMENTS
    assert SeriesBatches({"x": table}, times=STEPS * 2, groups=UNITS).pairs.pair_count == 38


@pytest.mark.parametrize("is_offset", [False, True])
def test_inner_time_level_refines_an_outer_date_level(is_offset):
    dates, offsets = pd.to_datetime(UNITS, unit="D"), pd.to_timedelta(STEPS, "s")
    table = make_indexed_frame([dates, offsets if is_offset else dates + offsets], None)
    assert list_segments(table) == UNIT_SEGMENTS


def test_times_that_equal_a_row_counter_keep_the_groups():
    table = make_indexed_frame([UNITS, STEPS, np.arange(40)], ["unit", "step", "row"])
    assert list_segments(table, np.arange(40)) == UNIT_SEGMENTS


def test_unused_labels_of_a_sliced_index_do_not_hide_the_groups():
    index = pd.MultiIndex.from_product([range(300), range(20)], names=["unit", "step"])
    table = pd.DataFrame(np.zeros(6000), index).iloc[:40].sort_index(level="step")
    assert list_segments(table) == UNIT_SEGMENTS


def test_gaps_that_remove_most_pairs_are_reported():
    with pytest.warns(UserWarning, match="Only 13 of 40 rows"):
        SeriesBatches(VALUES, times=np.r_[0:12, 12:68:2])
    with pytest.raises(ValueError, match="time index"):
        SeriesBatches(VALUES, times=np.arange(40) + np.arange(40) // 5 * 9, lag=5)


def test_sampling_interval_is_found_with_most_rows_dropped():
    kept_rows = np.flatnonzero(np.random.default_rng(0).random(2000) < 0.35)
    assert count_pairs(kept_rows) == (np.diff(kept_rows) == 1).sum()


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (np.arange(39), "one timestamp per row"),
        (np.r_[0:39, np.nan], "row 39"),
        (np.arange(40) // 2, "repeat the timestamp"),
        (np.random.default_rng(0).permutation(40), "Sort the rows"),
        (["01/02/2024"] * 40, "to_datetime"),
    ],
)
def test_invalid_timestamps_raise(times, message):
    with pytest.raises(ValueError, match=message):
        list_segments(VALUES, times)


@pytest.mark.parametrize("timestamps", [KEPT_ROWS, np.datetime64("2020-01-01", "ns") + KEPT_ROWS])
def test_xarray_time_coordinate_is_used(timestamps):
    for axis in ("time", "sample"):
        x = xr.DataArray(np.zeros((74, 2)), {"time": (axis, timestamps)}, (axis, "sensor"))
        assert list_segments(x) == [[0, 30], [30, 44], [44, 74]]
    with pytest.raises(ValueError, match="transpose"):
        list_segments(xr.DataArray(VALUES, dims=("sensor", "time")))


@pytest.mark.parametrize(
    "index",
    [
        pd.bdate_range("2020", periods=300),
        pd.bdate_range("2020", periods=300).to_numpy(),
        pd.bdate_range("2020", periods=300).date[::-1],
        pd.Series(pd.bdate_range("2020", periods=300, tz="Australia/Sydney")),
        list(pd.bdate_range("2020", periods=300, freq="C", weekmask="Sun Mon Tue Wed Thu")),
        pd.bdate_range("2020", periods=300, freq="C", holidays=["2020-05-01"]),
        pd.date_range("2020", periods=300, freq="bh"),
    ],
)
def test_business_calendars_are_regular(index):
    assert count_pairs(index, lag=5) == 295


def make_jittered_timestamps(size, seed):
    return ROWS + np.random.default_rng(seed).uniform(-size, size, len(ROWS))


NOISY_TIMESTAMPS = {
    **{f"{hz} Hz": np.floor(ROWS * 1000 / hz).astype(int) for hz in (300, 450, 600, 700)},
    **{f"{hz} Hz in seconds": np.round(ROWS / hz, 3) for hz in (700, 800, 900)},
    "700 Hz as datetimes": (ROWS * 1000 // 700).astype("datetime64[ms]"),
    **{
        f"jitter {size}, {seed}": make_jittered_timestamps(size, seed)
        for size in (0.3, 0.45)
        for seed in range(3)
    },
    "float32": (1e5 + ROWS / 100).astype("float32"),
}


@pytest.mark.parametrize("kind", NOISY_TIMESTAMPS)
def test_noisy_timestamps_keep_all_pairs_and_gaps_are_detected(kind):
    timestamps = NOISY_TIMESTAMPS[kind]
    assert count_pairs(timestamps) == 4999
    assert count_pairs(timestamps, groups=ROWS // 20) == 4750
    segments = list_segments(
        np.zeros(4898), np.delete(timestamps, [1000, *range(2000, 2100), 4000])
    )
    gap_indices = {start for start, _ in segments[1:]}
    assert gap_indices >= {1000, 1999, 3899}
    assert len(gap_indices) < 8


def test_intervals_that_vary_within_the_tolerance_are_regular():
    assert count_pairs(np.random.default_rng(0).uniform(0.55, 1.45, 5000).cumsum()) == 4999


@pytest.mark.parametrize("seed", range(20))
def test_dropped_rows_are_not_classified_as_jitter(seed):
    rng = np.random.default_rng(seed)
    size, drop_fraction = rng.choice([100, 500, 5000]), rng.choice([0.002, 0.02, 0.1, 0.3, 0.5])
    kept_rows = np.flatnonzero(rng.random(size) > drop_fraction)
    for timestamps in (
        kept_rows,
        kept_rows / 1000,
        kept_rows + rng.uniform(-0.1, 0.1, len(kept_rows)),
    ):
        assert count_pairs(timestamps) == (np.diff(kept_rows) == 1).sum()


@pytest.mark.parametrize("period", [5, 10, 24])
def test_rows_dropped_at_a_fixed_period_are_gaps(period):
    kept_rows = ROWS[ROWS % period > 0]
    for timestamps in (kept_rows, kept_rows.astype("datetime64[h]")):
        assert count_pairs(timestamps) == (np.diff(kept_rows) == 1).sum()


@pytest.mark.parametrize(
    ("times", "message"),
    [
        *[
            (np.random.default_rng(0).lognormal(0, sigma, 5000).cumsum(), "not evenly spaced")
            for sigma in (0.3, 0.5, 1)
        ],
        (np.random.default_rng(0).exponential(size=5000).cumsum(), "not evenly spaced"),
        ((1.7e9 + 100 * ROWS).astype("float32"), "float32"),
        ((1.7e9 + ROWS).astype("float32").astype(float), "float32"),
        (np.where(ROWS < 3000, 1, 1.4).cumsum(), "two sampling rates.* 1 .* 1.4 .*row 3000"),
    ],
)
def test_irregular_timestamps_raise(times, message):
    with pytest.raises(ValueError, match=message):
        count_pairs(times)


@pytest.mark.parametrize("interval", [1.1, 1.4, 1.6, 2, 10])
def test_rate_mismatch_error_reports_both_intervals(interval):
    with pytest.raises(ValueError, match=f"of 1 in recording 0, and of {interval} in recording 1"):
        list_segments([VALUES, VALUES], [np.arange(40), interval * np.arange(40)])


@pytest.mark.parametrize(
    ("names", "dtype"),
    [(("date", "store"), str), (("time_zone", "day"), int), (("frame_id", "day"), int)],
)
def test_a_level_with_a_clearer_time_name_makes_the_index_ambiguous(names, dtype):
    table = make_indexed_frame([np.asarray(UNITS).astype(dtype), STEPS], names)
    with pytest.raises(ValueError, match="ambiguous"):
        list_segments(table)


@pytest.mark.parametrize("name", ["time", "hour", "time_s", "frameIndex", "sample", None])
@pytest.mark.parametrize("convert", [pd.to_datetime, pd.to_timedelta])
def test_dates_with_a_step_counter_are_ambiguous(name, convert):
    table = make_indexed_frame([convert(UNITS, unit="D"), STEPS], ["date", name])
    with pytest.raises(ValueError, match=r"ambiguous.*date"):
        list_segments(table)
    assert list_segments(table, table.index.get_level_values(1)) == UNIT_SEGMENTS


@pytest.mark.parametrize("steps", [STEPS, [f"09:{step:02}" for step in STEPS]])
def test_dates_with_a_time_level_are_ambiguous_in_either_order(steps):
    table = make_indexed_frame([pd.to_datetime(UNITS, unit="D"), steps], ["date", "time"])
    for candidate in (table, table.swaplevel()):
        with pytest.raises(ValueError, match="ambiguous"):
            list_segments(candidate)


def test_dates_remain_the_time_beside_labels_and_coarser_units():
    dates = pd.to_datetime(STEPS, unit="D")
    for levels, names in [
        ([dates, UNITS], ["date", "store"]),
        ([UNITS, dates], None),
        ([UNITS, pd.to_timedelta(STEPS, "s")], ["day", "time"]),
        ([UNITS, pd.to_datetime(365 * UNITS + STEPS, unit="D")], ["year", "date"]),
    ]:
        assert list_segments(make_indexed_frame(levels, names)) == UNIT_SEGMENTS
