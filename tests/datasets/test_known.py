"""Tests that the generators' true features have the Δ-values that theory predicts."""

import numpy as np
import pytest
from oracles import solve_reference_sfa

from keras_powersfa.datasets import known


def compute_deltas(features):
    return np.mean(np.diff(features, axis=0) ** 2, axis=0) / features.var(axis=0)


def test_box_walk_has_the_deltas_of_its_standing_waves():
    x, truth = known.box_walk(200_000, 5)
    orders = np.array([[1, 0], [0, 1], [1, 1], [2, 0], [2, 1]])
    expected = 2 - 2 * np.exp(-np.sum((np.pi * orders * [0.03, 0.04]) ** 2, axis=1) / 2)
    np.testing.assert_allclose(compute_deltas(truth), expected, rtol=0.1)
    assert solve_reference_sfa(x)[0][0] > 5 * expected[0]


def test_bent_gaussian_has_the_deltas_of_hermite_polynomials():
    _, truth = known.bent_gaussian(1_000_000)
    expected = 2 - 2 * np.array([0.98, 0.98**2, 0.95, 0.98**3, 0.98 * 0.95])
    np.testing.assert_allclose(compute_deltas(truth), expected, rtol=0.1)


def test_four_wells_has_the_documented_timescales():
    x, truth = known.four_wells(400_000)
    np.testing.assert_allclose(
        -1 / np.log(1 - compute_deltas(truth) / 2), [229.4, 33.2, 16.6], rtol=0.1
    )
    assert np.abs(x[:, 0] - 0.3 * np.sin(2 * x[:, 1])).max() < 1 + 1e-9


@pytest.mark.parametrize(
    ("generate", "recover_sine"),
    [
        (known.hidden_sine, lambda x: x[:, :1] - 3 * x[:, 1:] ** 2),
        (known.carrier, lambda x: np.abs(x[:, :1])),
    ],
)
def test_the_sine_is_recoverable_only_nonlinearly(generate, recover_sine):
    x, truth = generate()
    assert known.unexplained_variance(truth, recover_sine(x)) < 0.01
    assert known.unexplained_variance(truth, x) > 0.5
