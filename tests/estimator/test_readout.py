"""Selection on hidden units that are written down instead of trained."""

import numpy as np
import pytest
from oracles import compute_correlations, make_autoregressive, solve_reference_sfa

from keras_powersfa._closed_form.moments import Moments, compute_series_moments
from keras_powersfa._data.series.pair_index import PairIndex
from keras_powersfa.datasets.known import unexplained_variance
from keras_powersfa.estimator.selection.folds import make_folds
from keras_powersfa.estimator.selection.readout import (
    MemberStatistics,
    select_readout,
    summarize_validation,
)

ROW_COUNT = 8000
PAIRS = PairIndex(np.array([[0, ROW_COUNT]]), 1)


def get_rows(pairs):
    return pairs.get_rows(np.arange(pairs.row_count))


def compute_held_out_deltas(readout):
    groups = list(map(Moments.project, readout.groups, readout.refits))
    return summarize_validation(groups).deltas


def fit_readout(make_units, count, split_count=4, linear_count=2):
    """Return the readout and its features. `make_units` gets a mask of a fold's training rows."""
    members = []
    for fold in make_folds(PAIRS, split_count, 0.25, 1):
        units = make_units(np.isin(np.arange(ROW_COUNT), get_rows(fold.training)))
        groups = [PAIRS.filter_by_start_index(blocks, inside=True) for blocks in fold.groups]
        training, *validation = (
            compute_series_moments([units[get_rows(pairs)]], pairs)
            for pairs in (fold.training, *groups)
        )
        readout = np.eye(units.shape[1])
        members.append(MemberStatistics(readout, linear_count, training, validation, units))
    readout = select_readout(members, count)
    aligned = sum(m.sample @ a.T for m, a in zip(members, readout.alignment.matrices, strict=True))
    return readout, aligned @ readout.features.T


@pytest.mark.parametrize("split_count", [1, 4])
@pytest.mark.parametrize("seed", range(3))
def test_a_unit_that_is_slow_only_on_training_rows_is_discarded(seed, split_count):
    rng = np.random.default_rng(seed)
    x = make_autoregressive(ROW_COUNT, [0.5, 0, 0.95, 0.999], seed)

    def make_units(is_training):
        return np.c_[x[:, :3], np.where(is_training, x[:, 3], rng.normal(size=ROW_COUNT))]

    readout, features = fit_readout(make_units, 1, split_count)
    assert abs(compute_correlations(features, x[:, 2:3])[0]) > 0.98
    held_out = compute_held_out_deltas(readout)
    assert held_out[0] == pytest.approx(0.1, rel=0.35)  # The sampling error is about 15%.


def test_members_are_aligned_and_their_errors_average_out():
    rng, sources = np.random.default_rng(0), make_autoregressive(ROW_COUNT, [0, 0, 0.99, 0.9])

    def make_units(_):
        noisy = sources[:, 2:] + 0.2 * rng.normal(size=(ROW_COUNT, 2))
        return np.c_[sources[:, :2], noisy @ rng.normal(size=(2, 2)) + rng.normal(size=2)]

    errors = unexplained_variance(sources[:, 2:], fit_readout(make_units, 2)[1])
    assert errors.max() < 0.015  # One member leaves 0.04, and the mean of four 0.01.


def test_held_out_deltas_of_white_noise_are_two():
    noise = np.random.default_rng(0).normal(size=(ROW_COUNT, 100))
    readout, _ = fit_readout(lambda _: noise, 5)
    assert solve_reference_sfa(noise)[0][:5].mean() < 1.75
    held_out = compute_held_out_deltas(readout)
    assert held_out.mean() == pytest.approx(2, abs=0.05)


def test_a_feature_that_varies_in_one_episode_is_discarded():
    x, episode = make_autoregressive(ROW_COUNT, [0, 0, 0.99]), np.zeros(ROW_COUNT)
    episode[3300:3900] = np.hanning(600)
    features = fit_readout(lambda _: np.c_[x, episode], 1)[1]
    assert abs(compute_correlations(features, x[:, 2:])[0]) > 0.97


def test_the_first_features_do_not_depend_on_the_count():
    x = make_autoregressive(ROW_COUNT, [0, 0, 0.99, 0.95, 0.8, 0.5])
    few, many = (fit_readout(lambda _: x, count)[1] for count in (2, 4))
    assert np.abs(compute_correlations(few, many[:, :2])).min() > 0.999
