import keras
import numpy as np
import pytest
import scipy.linalg
from keras.layers import Dense
from oracles import compute_whiteness_error, make_slow_mixture, solve_reference_sfa, to_numpy

from keras_powersfa import SeriesBatches, Whitening, solve_readout

X, _ = make_slow_mixture()


@pytest.mark.core
def test_readout_is_linear_sfa_of_the_hidden_layer():
    keras.utils.set_random_seed(0)
    hidden = Dense(12, "tanh")
    model = keras.Sequential([keras.Input((6,)), hidden, Dense(3), Whitening()])
    deltas = solve_readout(model, SeriesBatches(X))
    np.testing.assert_allclose(deltas, solve_reference_sfa(to_numpy(hidden(X)))[0][:3], rtol=1e-2)
    assert compute_whiteness_error(to_numpy(model(X))) < 1e-2


def test_floor_is_subtracted_from_the_covariance():
    keras.utils.set_random_seed(0)
    hidden = Dense(12, "tanh")
    model = keras.Sequential([keras.Input((6,)), hidden, Dense(2), Whitening()])
    unregularized_deltas = solve_readout(model, SeriesBatches(X))
    deltas = solve_readout(model, SeriesBatches(X), floor=0.5)
    activations = to_numpy(hidden(X)).astype(float)
    covariance, steps = np.cov(activations.T), np.diff(activations, axis=0)
    excess_covariance = covariance - 0.5 * np.diag(covariance).mean() * np.eye(12)
    weights = scipy.linalg.eigh(excess_covariance, steps.T @ steps)[1][:, -2:]
    np.testing.assert_allclose(deltas, solve_reference_sfa(activations @ weights)[0], rtol=1e-2)
    assert deltas.sum() > 1.1 * unregularized_deltas.sum(), "`floor` must change the solution"
    with pytest.raises(ValueError, match=r"in \[0, 1\]"):
        solve_readout(model, SeriesBatches(X), floor=-1)


@pytest.mark.parametrize(
    ("layers", "message"),
    [([Dense(2), Dense(3)], "rank 2"), ([Dense(3, "tanh")], "without activation")],
)
def test_error_leaves_the_weights_unchanged(layers, message):
    model = keras.Sequential([keras.Input((6,)), *layers, Whitening()])
    weights = model.get_weights()
    with pytest.raises(ValueError, match=message):
        solve_readout(model, SeriesBatches(X))
    np.testing.assert_equal(model.get_weights(), weights)
