"""The evaluation between epochs."""

import numpy as np
import pytest
from oracles import make_autoregressive

from keras_powersfa._data.series.dataset import read_series
from keras_powersfa.estimator.datasets import SeriesDataset
from keras_powersfa.estimator.training.monitor import Monitor


@pytest.mark.parametrize("lag", [1, 5])
def test_the_standard_errors_match_the_spread_over_independent_series(lag):
    evaluations = []
    for seed in range(100):
        series = read_series(x := make_autoregressive(4000, [0.98, 0.9], seed), lag)
        dataset = SeriesDataset(recordings=series.recordings, pairs=series.pairs, scaling=None)
        evaluation = Monitor([dataset], [dataset], 32_768).evaluate_networks(x.__getitem__)
        evaluations.append([evaluation.validation[0], evaluation.log_errors])
    deltas, log_errors = np.stack(evaluations, axis=1)
    np.testing.assert_allclose(log_errors.mean(axis=0), np.log(deltas).std(axis=0), rtol=0.25)
