import pickle

import numpy as np
import pandas as pd
import pytest

from keras_powersfa import PowerSFA
from keras_powersfa.baselines import LinearSFA
from keras_powersfa.datasets.known import hidden_sine
from keras_powersfa.inspection import input_importance


def test_the_importances_of_a_linear_feature_are_its_squared_terms():
    x = np.random.default_rng(0).normal(size=(4000, 3)) * [1, 1e3, 1e-3]
    sfa = LinearSFA(3).fit(x)
    terms = ((sfa.transform(np.eye(3)) - sfa.transform(np.zeros((1, 3)))).T * x.std(axis=0)) ** 2
    np.testing.assert_allclose(input_importance(sfa, x), terms / terms.sum(1)[:, None], atol=0.02)


@pytest.mark.parametrize("start", [0, 123_456, 900_000])
def test_a_rare_flag_gets_its_importance(start):
    x = np.random.default_rng(start).normal(size=(1_000_000, 2))
    x[:, 1] = 0
    x[start : start + 100, 1] = 1
    np.testing.assert_allclose(input_importance(LinearSFA(2).fit(x), x), 1 - np.eye(2), atol=0.001)


def test_sampling_by_feature_value_causes_no_bias():
    rng = np.random.default_rng(0)
    sfa = LinearSFA(3).fit(rng.normal(size=(100, 3)))
    x = np.c_[rng.normal(size=300_000), rng.laplace(size=300_000), np.zeros(300_000)]
    x[rng.choice(300_000, 30), 2] = 100
    terms = ((sfa.transform(np.eye(3)) - sfa.transform(np.zeros((1, 3)))).T * x.std(axis=0)) ** 2
    np.testing.assert_allclose(input_importance(sfa, x), terms / terms.sum(1)[:, None], atol=0.03)


@pytest.mark.core
@pytest.mark.filterwarnings("ignore:Slowness was still")
@pytest.mark.slow
def test_the_relevant_columns_are_found_by_name():
    x = hidden_sine(n_noise=8)[0] * np.geomspace(1e-6, 1e6, 10)
    table = pd.DataFrame(x, columns=["$a_", "b", *(f"noise {n}" for n in range(8))])
    importance = input_importance(
        PowerSFA(1, random_state=0, max_epochs=3, n_splits=1).fit(table), table
    )
    importance = pickle.loads(pickle.dumps(importance))
    assert importance.shape == (1, 10)
    np.testing.assert_allclose(importance.sum(axis=1), 1)
    assert importance["$a_"] + importance["b"] > 0.95
    axes = importance.plot()
    axes.figure.canvas.draw()
    assert {label.get_text() for label in axes.get_yticklabels()[:2]} == {"$a_", "b"}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
def test_a_row_counter_is_detected():
    table = pd.DataFrame(hidden_sine()[0], columns=["a", "b"]).reset_index()
    sfa = PowerSFA(1, random_state=0, max_epochs=1, n_splits=1).fit(table)
    assert input_importance(sfa, table)["index"][0] > 0.99
