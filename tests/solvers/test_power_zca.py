"""The published version's symmetric power whitening."""

import keras
import numpy as np
import pytest
from keras import ops
from oracles import (
    compute_backend_gradient,
    compute_covariance,
    compute_finite_differences,
    compute_reference_whitening,
    make_conditioned,
    run_algorithm_1,
    to_numpy,
)

from keras_powersfa import Whitening
from keras_powersfa.calibration.checks import require_convergence

pytestmark = pytest.mark.core


def apply_exact_zca(x):
    matrix = compute_reference_whitening(compute_covariance(x), "zca")
    return ((x - x.mean(0, float)) @ matrix).astype("float32")


def test_values_and_gradient_match_the_published_formula_before_convergence():
    x, upstream = make_conditioned(20, 4, 10) + 1, make_conditioned(20, 4, 10, seed=1)
    starts = to_numpy(keras.random.uniform((4, 4), -1, 1, seed=keras.random.SeedGenerator(5)))

    def whiten_with_layer(x):
        return Whitening("power_zca", n_iterations=3, seed=5)(x, training=True)

    def whiten_with_numpy(x):
        rows = run_algorithm_1(compute_covariance(x), starts, 3)  # Each is u / √λ, with ‖u‖ = 1.
        return (x - x.mean(0)) @ sum(np.outer(row, row) / np.linalg.norm(row) for row in rows)

    np.testing.assert_allclose(to_numpy(whiten_with_layer(x)), whiten_with_numpy(x), atol=1e-4)
    np.testing.assert_allclose(
        compute_backend_gradient(lambda x: ops.vdot(whiten_with_layer(x), upstream), x),
        compute_finite_differences(lambda x: np.vdot(whiten_with_numpy(x), upstream), x),
        atol=5e-4,
    )


@pytest.mark.parametrize("has_equal_eigenvalues", [False, True])
def test_every_random_start_and_the_saved_model_give_exact_zca(has_equal_eigenvalues, tmp_path):
    x = make_conditioned(400, 6, 30) + 2
    x = apply_exact_zca(x) if has_equal_eigenvalues else x
    expected = apply_exact_zca(x)
    model = keras.Sequential([keras.Input((6,)), Whitening("power_zca", seed=0)])
    for _ in range(4):
        np.testing.assert_allclose(to_numpy(model(x, training=True)), expected, atol=2e-3)

    model.save(tmp_path / "model.keras")
    restored = keras.saving.load_model(tmp_path / "model.keras")
    # The stored covariance has Bessel's correction, which scales the outputs by about 1/(2 · 400).
    np.testing.assert_allclose(to_numpy(restored(x)), expected, rtol=2e-3, atol=2e-3)
    assert restored.layers[0].method == "power_zca"


def test_a_collapsed_feature_stays_finite_and_fails_the_convergence_check():
    x = make_conditioned(200, 3, 10)
    layer = Whitening("power_zca", seed=0)
    assert np.isfinite(to_numpy(layer(np.c_[x, np.ones(200, "float32")], training=True))).all()
    with pytest.raises(ValueError, match="far from white"):
        require_convergence(layer)
