import numpy as np
import pytest
from keras import ops
from oracles import to_numpy

from keras_powersfa.solvers.statistics import (
    History,
    compute_batch_statistics,
    factorize_covariance,
)

pytestmark = pytest.mark.core


def test_factorize_gives_only_constant_features_a_ridge_of_one():
    _, ridge = factorize_covariance(ops.convert_to_tensor(np.diag([2.0, 0.0, 1e-20]), "float32"))
    assert to_numpy(ridge)[:, 0].round(3).tolist() == [0, 1, 0]


def test_pooled_root_is_zero_only_for_constant_features():
    x = np.random.default_rng(0).normal(size=(50, 3)) * [1, 0, 3]
    moving = History(ops.zeros((3, 3)), ops.ones(()))
    root = to_numpy(
        compute_batch_statistics(ops.convert_to_tensor(x, "float32"), moving).moving_root
    )
    assert not root[1].any()
    np.testing.assert_allclose(root @ root.T, np.cov(x.T, bias=True), atol=1e-4)
