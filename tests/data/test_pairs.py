"""Every interface uses the same pairs and the same paired rows."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from oracles import build_linear_model, make_autoregressive, solve_reference_sfa

from keras_powersfa import PowerSFA, SeriesBatches, calibrate, delta_values
from keras_powersfa._closed_form.moments import compute_series_moments
from keras_powersfa._data.series.pair_index import PairIndex
from keras_powersfa.baselines import LinearSFA


def compute_calibration_deltas(x, lag=1, **options):
    return calibrate(build_linear_model(2, 2), SeriesBatches(x, lag=lag, **options))


def compute_estimator_deltas(x, lag=1, **options):
    # The validation set is too small to train a network, so the fit is in closed form.
    return PowerSFA(lag=lag, validation_fraction=1e-4).fit(x, **options).delta_values_


INTERFACES = {
    "calibrate": compute_calibration_deltas,
    "estimator": compute_estimator_deltas,
    "baseline": lambda x, lag=1, **options: LinearSFA(lag=lag).fit(x, **options).delta_values_,
    "delta_values": lambda x, **options: delta_values(x, whiten=True, **options),
}
pytestmark = pytest.mark.filterwarnings("ignore:With lag")


@pytest.fixture(params=INTERFACES)
def compute_deltas(request):
    return INTERFACES[request.param]


def list_pairs(pairs):
    earlier, later = pairs.find_pairs_ending_at(np.arange(pairs.row_count))
    return list(zip(pairs.get_rows(earlier).tolist(), pairs.get_rows(later).tolist(), strict=True))


@pytest.mark.parametrize("seed", range(20))
def test_pair_index_matches_explicit_loops(seed):
    rng = np.random.default_rng(seed)
    lag, boundaries = int(rng.integers(1, 9)), np.cumsum([0, *rng.integers(1, 25, 6), 10])
    segments = np.c_[boundaries[:-1], boundaries[1:]]
    expected = [(t, t + lag) for start, stop in segments for t in range(start, stop - lag)]
    pairs = PairIndex(segments, lag)
    assert list_pairs(pairs) == expected
    assert pairs.get_rows(np.arange(pairs.row_count)).tolist() == np.unique(expected).tolist()
    assert pairs.get_start_indices(np.arange(pairs.pair_count)).tolist() == [t for t, _ in expected]
    intervals = np.sort(rng.integers(boundaries[-1], size=(3, 2)))
    for inside in (True, False):
        expected_subset = [
            p for p in expected if any(a <= p[0] < b for a, b in intervals) == inside
        ]
        assert list_pairs(pairs.filter_by_start_index(intervals, inside=inside)) == expected_subset


def test_isolated_rows_are_ignored(compute_deltas):
    x = make_autoregressive(4000, [0.9, 0])
    isolated = make_autoregressive(200, [0, 0], seed=1) + np.array([0, 20])
    times = np.r_[-2000:0:10, 5:4005]
    np.testing.assert_allclose(
        compute_deltas(np.r_[isolated, x], times=times), solve_reference_sfa(x)[0], rtol=1e-4
    )


def test_short_recordings_and_unpaired_middle_rows_are_ignored(compute_deltas):
    parts = np.split(make_autoregressive(4500, [0.999, 0.99]), [200, 1600, 2000, 3800])
    expected = solve_reference_sfa(parts, lag=500)[0]
    parts[0], parts[2], parts[4][200:500] = parts[0] + 50, parts[2] - 50, 99
    np.testing.assert_allclose(compute_deltas(parts, lag=500), expected, rtol=1e-4)


DEVICES = [make_autoregressive(400, [0.99, 0.5], seed) + seed for seed in range(3)]
INTERLEAVED, LABELS = np.stack(DEVICES, axis=1).reshape(-1, 2), np.tile(["c", "a", "b"], 400)
TIMESTAMPS, STEP_INDICES = pd.date_range("2024", periods=1200, freq="s"), np.arange(1200) // 3


def make_indexed_frame(**levels):
    return pd.DataFrame(INTERLEAVED, pd.MultiIndex.from_frame(pd.DataFrame(levels)))


@pytest.mark.parametrize(
    ("x", "options"),
    [
        (make_indexed_frame(device=LABELS, at=TIMESTAMPS), {}),
        (make_indexed_frame(at=TIMESTAMPS[STEP_INDICES], device=LABELS, row=np.arange(1200)), {}),
        (make_indexed_frame(subject=np.arange(1200) % 3, visit=STEP_INDICES).sort_index(), {}),
        (make_indexed_frame(step=STEP_INDICES, subject=np.arange(1200) % 3), {}),
        (INTERLEAVED, {"groups": LABELS}),
        (pl.DataFrame(INTERLEAVED), {"groups": pl.Series(LABELS), "times": pl.Series(TIMESTAMPS)}),
        (INTERLEAVED, {"groups": pd.Categorical(LABELS), "times": STEP_INDICES}),
        ([INTERLEAVED], {"groups": [np.arange(1200) % 3 * 10**9]}),
    ],
)
def test_groups_are_equivalent_to_recordings(compute_deltas, x, options):
    np.testing.assert_allclose(
        compute_deltas(x, **options), solve_reference_sfa(DEVICES)[0], rtol=1e-4
    )


def test_outputs_are_in_input_order():
    y = LinearSFA().fit_transform(INTERLEAVED, groups=LABELS)
    np.testing.assert_allclose(y, np.stack(LinearSFA().fit_transform(DEVICES), 1).reshape(-1, 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lag": 1199}, "too few pairs"),
        ({"groups": LABELS[1:]}, "one label per row"),
        ({"groups": [*LABELS[1:], np.nan]}, "missing value at row 1199"),
        ({"times": STEP_INDICES}, "groups="),
    ],
)
def test_invalid_series_raises(compute_deltas, options, message):
    with pytest.raises(ValueError, match=message):
        compute_deltas(INTERLEAVED, **options)


def test_fewer_pairs_than_dimensions_raises():
    with pytest.raises(ValueError, match="too few pairs: 30 for 40"):
        LinearSFA(lag=70).fit(make_autoregressive(100, [0.5] * 40))


@pytest.mark.parametrize("model", [LinearSFA(), PowerSFA()])
def test_timestamps_passed_as_y_raise(model):
    for x, times in [
        (INTERLEAVED, TIMESTAMPS),
        (INTERLEAVED, list(TIMESTAMPS.date)),
        (DEVICES, [TIMESTAMPS[:400]] * 3),
    ]:
        with pytest.raises(ValueError, match="times="):
            model.fit(x, times)


@pytest.mark.filterwarnings("error")
def test_array_of_trials_warns_but_video_does_not():
    trials = np.stack([make_autoregressive(200, [0.95, 0, 0], seed) for seed in range(30)])
    with pytest.warns(UserWarning, match=r"list\(x\)"):
        SeriesBatches(trials)
    SeriesBatches(trials.transpose(1, 0, 2))


@pytest.mark.parametrize("seed", range(40))
def test_moments_after_exclusions_match_a_direct_count(seed):
    rng = np.random.default_rng(seed)
    lag, window = int(rng.integers(1, 30)), int(rng.integers(1, 4))
    boundaries = np.cumsum([0, *rng.integers(1, 60, 4), 90])
    segments, row_count = np.c_[boundaries[:-1], boundaries[1:]], boundaries[-1]
    x, row_order = rng.normal(size=(row_count, 2)), rng.permutation(row_count)
    excluded = rng.choice(row_count, 6)
    pairs = PairIndex(segments, lag, row_order).exclude_time_indices(excluded, window)
    unusable = {t + offset for t in excluded for offset in range(window)}
    starts = [t for start, stop in segments for t in range(start, stop - lag)]
    expected = row_order[[(t, t + lag) for t in starts if not {t, t + lag} & unusable]]
    pair_weights, row_weights = np.ones(row_count), np.isin(np.arange(row_count), expected) * 1.0
    if seed % 2:
        pair_weights = rng.integers(3, size=row_count) * 1.0
        pairs, expected = (
            pairs.apply_weights(pair_weights),
            expected[pair_weights[expected[:, 0]] > 0],
        )
        row_weights = np.bincount(
            expected.ravel(), pair_weights[expected[:, 0]].repeat(2), row_count
        )

    rows = pairs.get_rows(np.arange(pairs.row_count))
    moments = compute_series_moments(np.array_split(x[rows], 5), pairs)
    assert sorted(rows) == np.unique(expected).tolist()
    np.testing.assert_allclose(moments.mean, np.average(x, 0, row_weights))
    np.testing.assert_allclose(moments.covariance, np.cov(x.T, aweights=row_weights, bias=True))
    steps, weights = x[expected[:, 1]] - x[expected[:, 0]], pair_weights[expected[:, 0]]
    np.testing.assert_allclose(moments.step_covariance, steps.T * weights @ steps / weights.sum())
    chained, is_pair_start = pairs.get_chained_rows(np.arange(pairs.row_count))
    assert sorted(chained) == sorted(rows)
    chained_pairs = np.c_[chained, np.roll(chained, -1)][is_pair_start]
    assert sorted(chained_pairs.tolist()) == sorted(expected.tolist())


def test_features_are_white_on_the_rows_around_codes_at_a_long_lag():
    x, code_rows = make_autoregressive(9000, [0.9995, 0.999]), [700, 2500, 2600, 5000, 8000]
    x[code_rows, 0] = -9999
    with pytest.warns(UserWarning, match="5 outlier row"):
        features = PowerSFA(network="linear", lag=450).fit_transform(x)
    features = np.delete(features, [*code_rows, 250], axis=0)  # Row 250 pairs only with a code.
    np.testing.assert_allclose(features.mean(axis=0), 0, atol=1e-4)
    np.testing.assert_allclose(np.cov(features.T, bias=True), np.eye(2), atol=1e-4)
