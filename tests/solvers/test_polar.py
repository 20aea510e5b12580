import numpy as np
import pytest
import scipy.linalg
from keras import ops
from oracles import compute_covariance, make_conditioned, to_numpy

from keras_powersfa.solvers.polar import compute_polar_factor, solve_lyapunov

pytestmark = pytest.mark.core


def convert_to_float32(*arrays):
    return [ops.convert_to_tensor(array, "float32") for array in arrays]


@pytest.mark.parametrize("condition", [1, 1e3, 1e7])
@pytest.mark.parametrize("width", [1, 5, 64])
def test_polar_factor_and_lyapunov_solution_match_scipy(width, condition):
    root = np.linalg.cholesky(compute_covariance(make_conditioned(1000, width, condition)))
    rotation, positive_factor = scipy.linalg.polar(root, "left")
    actual = to_numpy(compute_polar_factor(*convert_to_float32(root, np.linalg.inv(root))))
    np.testing.assert_allclose(actual, rotation, atol=1e-3)
    np.testing.assert_allclose(actual @ actual.T, np.eye(width), atol=1e-5)

    square = np.random.default_rng(0).normal(size=(width, width))
    expected = scipy.linalg.solve_continuous_lyapunov(
        positive_factor, positive_factor @ square + square.T @ positive_factor
    )
    actual = to_numpy(
        solve_lyapunov(*convert_to_float32(square, positive_factor, np.linalg.inv(positive_factor)))
    )
    np.testing.assert_allclose(actual, expected, atol=5e-3)
