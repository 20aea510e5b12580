"""Transitions are read as recordings of two rows, and rejected as two unordered arrays."""

import numpy as np
import pandas as pd
import pytest
from oracles import make_autoregressive
from scipy import linalg

from keras_powersfa import PowerSFA, SeriesBatches
from keras_powersfa.baselines import LinearSFA

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X = make_autoregressive(3000, [0.95, 0.5, 0, 0])
INDICES = np.random.default_rng(0).permutation(2999)
STATES, NEXT_STATES = X[INDICES], X[INDICES + 1]


def test_both_documented_forms_match_scipy():
    rows, steps = np.r_[STATES, NEXT_STATES], NEXT_STATES - STATES
    expected = linalg.eigvalsh(steps.T @ steps / len(steps), np.cov(rows.T, bias=True))[:2]
    for model in (
        LinearSFA().fit(list(np.stack([STATES, NEXT_STATES], axis=1))),
        LinearSFA().fit(rows, groups=np.tile(np.arange(len(STATES)), 2)),
    ):
        np.testing.assert_allclose(model.delta_values_, expected)


@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        pd.DataFrame,
        lambda x: x[:100],
        lambda x: x.reshape(-1, 1, 2, 2),
        lambda x: np.eye(40, dtype=bool)[(2 * x[:, 0] + 20).astype(int).clip(0, 39)],
        lambda x: np.c_[x, np.random.default_rng(abs(int(1e6 * x[0, 0]))).normal(size=(2999, 200))],
    ],
)
def test_two_arrays_of_shuffled_transitions_raise(convert):
    states, next_states = convert(STATES), convert(NEXT_STATES)
    for fit in (LinearSFA().fit, PowerSFA().fit):
        with pytest.raises(ValueError, match=r"`y`.*transitions.*numpy\.stack"):
            fit(states, next_states)
    for read in (LinearSFA().fit, PowerSFA().fit, SeriesBatches):
        with pytest.raises(ValueError, match=r"other recording.*transitions.*numpy\.stack"):
            read([states, next_states])


def test_ordered_rows_and_unrelated_targets_are_accepted():
    interleaved, groups = X.reshape(3, -1, 4).swapaxes(0, 1).reshape(-1, 4), np.arange(2997) % 3
    for x, y, options in [
        (X[:-1], X[1:], {}),
        ([X[:-1], X[1:]], None, {}),
        ([X, X + 0.1], None, {"lag": 200}),
        (interleaved[:-3], interleaved[3:], {"groups": groups}),
        ([np.c_[X[:, :1], X[:, 3:]], np.c_[X[::-1, :1], X[:, 3:]]], None, {}),
        (STATES, STATES, {}),
        (STATES, NEXT_STATES[::-1], {}),
        (STATES, np.full(STATES.shape, np.nan), {}),
    ]:
        model = LinearSFA(lag=options.pop("lag", 1))
        expected = model.fit(x, **options).delta_values_
        np.testing.assert_array_equal(model.fit(x, y, **options).delta_values_, expected)


@pytest.mark.parametrize("seed", range(20))
def test_independent_noise_is_not_mistaken_for_transitions(seed):
    rng = np.random.default_rng(seed)
    shape = 2, rng.choice([30, 300, 3000]), rng.choice([1, 10, 300])
    for x in (rng.normal(size=shape), rng.standard_cauchy(shape), rng.random(shape) < 0.01):
        assert SeriesBatches(list(x)).pairs.segment_count == 2
