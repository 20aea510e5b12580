"""The layer's values and gradients in training."""

import keras
import numpy as np
import pytest
from keras import ops
from oracles import (
    compute_backend_gradient,
    compute_covariance,
    compute_finite_differences,
    compute_reference_whitening,
    compute_whiteness_error,
    make_conditioned,
    run_algorithm_1,
    to_numpy,
)

from keras_powersfa import Whitening

pytestmark = pytest.mark.core
EXACT_METHODS = ["cholesky", "zca"]


def call_in_training(layer, x):
    return to_numpy(layer(x, training=True))


def make_start_vectors(seed, width):
    return to_numpy(
        keras.random.uniform((width, width), -1, 1, seed=keras.random.SeedGenerator(seed))
    )


@pytest.mark.parametrize(("width", "n_iterations"), [(6, 1), (6, 3), (6, 100), (24, 10)])
def test_power_matches_algorithm_1(width, n_iterations):
    x = make_conditioned(400, width, 30) + 2
    y = call_in_training(Whitening("power", n_iterations=n_iterations, seed=7), x)
    W = run_algorithm_1(compute_covariance(x), make_start_vectors(7, width), n_iterations)
    np.testing.assert_allclose(y, (x - x.mean(0, float)) @ W.T, atol=2e-3)


@pytest.mark.parametrize("method", EXACT_METHODS)
def test_exact_methods_match_numpy(method):
    x = make_conditioned(400, 6, 100) + 2
    expected = (x - x.mean(0, float)) @ compute_reference_whitening(compute_covariance(x), method).T
    np.testing.assert_allclose(call_in_training(Whitening(method), x), expected, atol=2e-4)


def test_default_is_a_rotation_of_converged_algorithm_1():
    x = make_conditioned(400, 6, 30)
    exact, power = call_in_training(Whitening(), x), call_in_training(Whitening("power", seed=0), x)
    np.testing.assert_allclose(exact @ exact.T, power @ power.T, atol=2e-3)


ILL_CONDITIONED_CASES = {
    "condition 1e7": lambda width, seed: make_conditioned(8 * width + 200, width, 1e7, seed),
    "mixed units": lambda width, seed: (
        make_conditioned(8 * width + 200, width, 1e3, seed) * np.logspace(-8, 8, width)
    ),
    "mean 1e4": lambda width, seed: make_conditioned(8 * width + 200, width, 100, seed) + 1e4,
    "one common factor": lambda width, seed: (
        make_conditioned(8 * width + 200, 1, 1, seed + 9)
        + np.sqrt(width / 1e7) * make_conditioned(8 * width + 200, width, 1)
    ),
}


@pytest.mark.parametrize("method", EXACT_METHODS)
@pytest.mark.parametrize("width", [5, 128])
@pytest.mark.parametrize("case", ILL_CONDITIONED_CASES)
def test_outputs_are_white_in_float32_on_ill_conditioned_batches(method, width, case):
    for seed in range(3):
        x = ILL_CONDITIONED_CASES[case](width, seed).astype("float32")
        layer = Whitening(method)
        y = call_in_training(layer, x)
        assert compute_whiteness_error(y) < 2e-3
        assert np.abs(y.mean(0)).max() < 2e-3
        assert to_numpy(layer.losses[0]) < 1e-2
        assert compute_whiteness_error(to_numpy(layer(x))) < 2e-3


@pytest.mark.parametrize("width", [8, 32])
@pytest.mark.parametrize(
    ("row_count", "max_error"), [(4096, 3e-4), (20_000, 3e-4), (300_000, 2e-3)]
)
@pytest.mark.slow
def test_outputs_are_white_with_and_without_the_well_conditioned_fast_path(
    row_count, max_error, width
):
    for condition in np.geomspace(1e2, 1e5, 7):
        assert (
            compute_whiteness_error(
                call_in_training(Whitening(), make_conditioned(row_count, width, condition))
            )
            < max_error
        )


@pytest.mark.parametrize("name", ["d00", "d00_te", "d01_te", "d04_te"])
def test_outputs_are_white_on_tennessee_eastman(data_dir, name):
    x = np.loadtxt(data_dir / "tennessee_eastman" / f"{name}.dat", dtype="float32")
    assert (
        compute_whiteness_error(call_in_training(Whitening(), x.T if name == "d00" else x)) < 2e-3
    )


DEGENERATE_CASES = {
    "constant": (lambda x: np.c_[x, np.full(len(x), 0.1)], 1),
    "duplicate": (lambda x: np.c_[x[:, :1], x], 1),
    "sum": (lambda x: np.c_[x, 3 * x.sum(1)] * 1e4, 1),
    "all zero": (lambda x: np.zeros((len(x), 4)), 4),
    "all equal": (lambda x: np.repeat(x[:, :1], 4, axis=1), 3),
}


@pytest.mark.parametrize("method", [*EXACT_METHODS, "power"])
@pytest.mark.parametrize("case", DEGENERATE_CASES)
def test_degenerate_features_stay_finite_and_are_penalised(method, case):
    make_input, collapsed_count = DEGENERATE_CASES[case]
    x = make_input(make_conditioned(200, 3, 10)).astype("float32")
    layer = Whitening(method)
    for _ in range(3):
        y = call_in_training(layer, x)
    assert to_numpy(layer.losses[-1]) == pytest.approx(4 * collapsed_count, rel=0.02)
    inference_output = to_numpy(layer(x))
    assert np.isfinite(y).all()
    assert inference_output.var(0).max() < 1.001
    if method != "power":
        assert y.var(0).max() < 1.001
    upstream = make_conditioned(200, 4, 1, seed=1)
    gradient = compute_backend_gradient(lambda x: ops.vdot(layer(x, training=True), upstream), x)
    assert np.isfinite(gradient).all()


def whiten_with_numpy(x):
    return ((x - x.mean(0)) @ compute_reference_whitening(compute_covariance(x), "zca")).astype(
        "float32"
    )


@pytest.mark.parametrize("method", [*EXACT_METHODS, "power"])
@pytest.mark.parametrize(("is_white", "gamma"), [(False, 0), (True, 0), (False, 0.6)])
def test_gradient_matches_finite_differences(method, is_white, gamma):
    x, previous_batch, upstream = (make_conditioned(20, 4, 10, seed) for seed in range(3))
    x = whiten_with_numpy(x) if is_white else x + 1
    options = {"n_iterations": 3, "seed": 5} if method == "power" else {}
    layer = Whitening(method, gamma=gamma, **options)
    layer.build(x.shape)
    if gamma:
        layer.previous_root.assign(np.linalg.cholesky(compute_covariance(previous_batch)))
    starts = make_start_vectors(5, 4)

    def compute_reference_loss(x):
        C = (1 - gamma) * compute_covariance(x) + gamma * compute_covariance(previous_batch)
        W = (
            run_algorithm_1(C, starts, 3)
            if method == "power"
            else compute_reference_whitening(C, method)
        )
        return np.sum(np.tanh((x - x.mean(0)) @ W.T) * upstream)

    actual = compute_backend_gradient(
        lambda x: ops.vdot(ops.tanh(layer(x, training=True)), upstream), x
    )
    np.testing.assert_allclose(
        actual, compute_finite_differences(compute_reference_loss, x), atol=5e-4
    )


def test_gamma_mixes_each_covariance_into_the_next():
    layer, mixed = Whitening(gamma=0.3), None
    for seed, row_count in enumerate([100, 100, 3]):
        x = make_conditioned(row_count, 5, 20, seed)
        mixed = (
            compute_covariance(x) if mixed is None else 0.7 * compute_covariance(x) + 0.3 * mixed
        )
        expected = (x - x.mean(0)) @ compute_reference_whitening(mixed, "cholesky").T
        np.testing.assert_allclose(call_in_training(layer, x), expected, atol=2e-4)


@pytest.mark.parametrize("method", EXACT_METHODS)
def test_any_rank_is_whitened_over_the_last_axis(method):
    x = make_conditioned(120, 4, 50)
    y = call_in_training(Whitening(method), x.reshape(2, 6, 10, 4))
    np.testing.assert_allclose(y.reshape(120, 4), call_in_training(Whitening(method), x), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "pca"}, "must be one of"),
        ({"method": 5}, "width from its input"),
        ({"n_iterations": 10}, "would ignore"),
        ({"method": "zca", "seed": 0}, "would ignore"),
        ({"method": "power", "n_iterations": 0}, "n_iterations"),
        ({"gamma": 1.0}, "gamma"),
        ({"momentum": float("nan")}, "momentum"),
        ({"collapse_penalty": -1}, "collapse_penalty"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        Whitening(**options)


def test_small_batch_error_suggests_a_batch_size():
    with pytest.raises(ValueError, match="batch_size=512"):
        Whitening()(make_conditioned(64, 64, 1), training=True)


def test_power_raises_above_its_max_width():
    with pytest.raises(ValueError, match="at most 512"):
        Whitening("power").build((None, 513))


@pytest.mark.parametrize("value", [np.inf, np.nan, 1e30])
@pytest.mark.parametrize(
    "options", [{"gamma": 0.1}, {"method": "zca"}, {"method": "power"}], ids=str
)
def test_batch_that_overflows_changes_no_statistic(options, value):
    layer, x = Whitening(**options), make_conditioned(200, 4, 10)
    layer(x, training=True)
    weights = layer.get_weights()
    x[7, 2] = value
    layer(x, training=True)
    np.testing.assert_equal(layer.get_weights(), weights)


@pytest.mark.skipif(
    keras.backend.backend() != "tensorflow", reason="tests the blocked Cholesky of TensorFlow"
)
@pytest.mark.parametrize("method", ["cholesky", "zca"])
@pytest.mark.slow
def test_xla_matches_eager_execution_for_many_features(method):
    import tensorflow as tf

    layer, x = Whitening(method), make_conditioned(1024, 75, 1e6)
    expected = to_numpy(layer(x, training=True))
    actual = to_numpy(tf.function(lambda x: layer(x, training=True), jit_compile=True)(x))
    assert compute_whiteness_error(actual) < 1e-3
    np.testing.assert_allclose(actual, expected, atol=1e-2)


def test_blockwise_products_match_numpy():
    width = 385  # Three blocks of unequal width.
    x, upstream = make_conditioned(4 * width, width, 10), make_conditioned(4 * width, width, 1, 1)
    layer, direction = Whitening(), make_conditioned(4 * width, width, 1, 2)

    def whiten(x):
        return (x - x.mean(0)) @ compute_reference_whitening(compute_covariance(x), "cholesky").T

    np.testing.assert_allclose(call_in_training(layer, x), whiten(x.astype(float)), atol=2e-4)
    gradient = compute_backend_gradient(lambda x: ops.vdot(layer(x, training=True), upstream), x)
    expected = compute_finite_differences(lambda t: np.vdot(whiten(x + t * direction), upstream), 0)
    assert np.vdot(gradient, direction) == pytest.approx(expected, rel=1e-3)


def test_wide_batch_with_a_duplicate_feature_is_penalised():
    x, layer = make_conditioned(400, 40, 10), Whitening()
    assert np.isfinite(call_in_training(layer, np.c_[x, x.sum(axis=1)])).all()
    assert to_numpy(layer.losses[-1]) == pytest.approx(4, rel=0.02)


@pytest.mark.core
@pytest.mark.slow
def test_a_compiled_step_stays_finite_if_the_covariance_of_many_features_is_singular():
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(256, 20)) @ rng.normal(size=(20, 32))).astype("float32")
    model = keras.Sequential([keras.Input((32,)), keras.layers.Dense(32), Whitening()])
    model.compile("sgd", "mse", jit_compile=keras.backend.backend() != "torch")
    assert np.isfinite(model.train_on_batch(x, x))
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
