"""The layer, loss and sampler together, in training."""

import re
from pathlib import Path

import keras
import numpy as np
import pytest
from keras.layers import Dense
from oracles import (
    build_linear_model,
    compute_correlations,
    compute_whiteness_error,
    make_slow_mixture,
    solve_reference_sfa,
    to_numpy,
)

from keras_powersfa import (
    PenalizedSlownessLoss,
    SeriesBatches,
    Slowness,
    SlownessLoss,
    Whitening,
    calibrate,
    delta_values,
)
from keras_powersfa._backend.ops import is_readable

pytestmark = pytest.mark.core
X, SOURCES = make_slow_mixture()
OPTIMAL_DELTAS = solve_reference_sfa(X)[0]
BACKEND = keras.backend.backend()


def make_schedule(steps=200):
    return keras.optimizers.schedules.CosineDecay(0.1, steps)


def assert_optimal(model, batches, rtol=0.02):
    assert calibrate(model, batches).sum() == pytest.approx(OPTIMAL_DELTAS[:3].sum(), rel=rtol)


# torch has no XLA, and JAX takes minutes without it.
@pytest.mark.parametrize(
    "jit_compile", {"torch": [False], "jax": [True]}.get(BACKEND, [False, True])
)
@pytest.mark.parametrize(
    "method", ["cholesky", pytest.param("power", marks=pytest.mark.slow), "zca"]
)
@pytest.mark.slow
def test_training_reaches_the_closed_form_optimum(method, jit_compile):
    model = build_linear_model(6, 3, Whitening(method), make_schedule(), jit_compile=jit_compile)
    batches = SeriesBatches(X, 256, steps=200, seed=0)
    model.fit(batches, verbose=0)
    assert_optimal(model, batches)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float64"])
@pytest.mark.slow
def test_other_dtype_policies_reach_the_optimum(policy, request):
    if policy == "float64":
        request.getfixturevalue("float64_mode")
    keras.config.set_dtype_policy(policy)
    try:
        model = build_linear_model(6, 3, learning_rate=make_schedule())
    finally:
        keras.config.set_dtype_policy("float32")
    batches = SeriesBatches(X, 256, steps=200, seed=0)
    model.fit(batches, verbose=0)
    assert_optimal(model, batches)
    expected = "float64" if policy == "float64" else "float32"
    assert model.predict(X[:5], verbose=0).dtype == expected


@pytest.mark.slow
def test_feature_weights_order_the_features_as_in_the_paper():
    model = build_linear_model(6, 3, Whitening("power", n_iterations=60))
    model.compile(keras.optimizers.Adam(make_schedule(400)), SlownessLoss([3, 2, 1]))
    model.fit(SeriesBatches(X, steps=400, seed=0), verbose=0)
    assert np.abs(compute_correlations(to_numpy(model(X)), SOURCES)).min() > 0.95


@pytest.mark.slow
def test_penalized_loss_reaches_the_optimum_with_widely_spaced_delta_values():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((6,)), Dense(3)])
    schedule = keras.optimizers.schedules.CosineDecay(0.03, 600)
    model.compile(keras.optimizers.Adam(schedule), PenalizedSlownessLoss())
    batches = SeriesBatches(X, 16, steps=600, run_length=2, seed=0)
    model.fit(batches, verbose=0)
    assert_optimal(keras.Sequential([model, Whitening()]), batches)


@pytest.mark.slow
def test_training_with_an_additional_reconstruction_loss():
    class WithInputs(SeriesBatches):
        def __getitem__(self, index):
            rows, target = super().__getitem__(index)
            return rows, (target, rows)

    keras.utils.set_random_seed(0)
    inputs = keras.Input((6,))
    code = Dense(6)(inputs)
    model = keras.Model(inputs, (Whitening()(Dense(3)(code)), Dense(6)(code)))
    model.compile(keras.optimizers.Adam(make_schedule()), (SlownessLoss(), "mse"))
    batches = WithInputs(X, 256, steps=200, seed=0)
    model.fit(batches, verbose=0)
    assert_optimal(model, batches)
    assert np.mean((to_numpy(model(X)[1]) - X) ** 2) < 0.01


def test_custom_training_loop_of_the_manual():
    page = (Path(__file__).parents[1] / "docs" / "own-model.md").read_text("utf-8")
    (code,) = re.findall(rf"^```py\n(import {BACKEND}\b.*?)^```", page, re.M | re.S)
    model = build_linear_model(6, 3)
    clips = SeriesBatches(X, 256, steps=200, seed=0)
    dataset = [rows.reshape(-1, 4, 6) for rows, _ in clips]
    clip_model = keras.Sequential([keras.Input((4, 6)), *model.layers])
    optimizer, loss = keras.optimizers.Adam(make_schedule()), SlownessLoss(time_axis=1)
    exec(code, {"model": clip_model, "dataset": dataset, "optimizer": optimizer, "loss": loss})
    assert model.layers[-1].total_weight.numpy() > 0.99
    assert_optimal(model, clips)


@pytest.mark.slow
def test_collapsed_network_scores_worse_than_the_optimum():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((6,)), Dense(2), Dense(5), Whitening()])
    model.compile(keras.optimizers.Adam(0.03), SlownessLoss(), metrics=[Slowness()])
    batches = SeriesBatches(X, steps=40, seed=0)
    logs = model.fit(batches, validation_data=batches, epochs=3, verbose=0).history
    assert min(logs["loss"] + logs["val_loss"]) > OPTIMAL_DELTAS[:5].sum()
    assert min(logs["slowness"] + logs["val_slowness"]) > OPTIMAL_DELTAS[:5].mean()


@pytest.mark.parametrize("target", [None, X, np.zeros(len(X)), np.zeros((len(X), 10, 3))])
def test_plain_arrays_raise_an_error_that_names_the_sampler(target):
    with pytest.raises(TypeError, match=r"SeriesBatches\(x\)"):
        build_linear_model(6, 3).fit(X, target, verbose=0)


def test_shuffled_or_invalid_target_raises():
    rows, target = SeriesBatches(X, 64, seed=0)[0]
    order = np.random.default_rng(0).permutation(64)
    can_raise = is_readable(keras.ops.zeros(()))  # A step on torch does not wait for a GPU.
    for invalid_target in (target[order], np.zeros_like(target), rows.reshape(64, 2, 1, 3)):
        if not can_raise:
            assert np.isnan(to_numpy(SlownessLoss()(invalid_target, rows)))
            continue
        with pytest.raises(ValueError, match="SeriesBatches"):
            SlownessLoss()(invalid_target, rows)
    model = build_linear_model(6, 3)
    if BACKEND == "jax" or not can_raise:  # XLA cannot raise.
        assert np.isnan(model.train_on_batch(rows[order], target[order]))
    else:
        with pytest.raises(Exception, match="SeriesBatches"):
            model.train_on_batch(rows[order], target[order])


@pytest.mark.parametrize("steps_per_execution", [1, 4])
def test_fit_rejects_a_small_batch(steps_per_execution):
    model = build_linear_model(6, 64, steps_per_execution=steps_per_execution)
    with pytest.raises(Exception, match="batch_size=512"):
        model.fit(SeriesBatches(X, 64), verbose=0)


@pytest.mark.slow
def test_fit_works_after_it_rejected_a_small_batch():
    model, batches = build_linear_model(6, 4), SeriesBatches(X, steps=2)
    weights = model.get_weights()
    with pytest.raises(Exception, match="batch_size=32"):
        model.fit(SeriesBatches(X, 4, steps=2), verbose=0)
    np.testing.assert_equal(model.get_weights(), weights)
    assert np.isfinite(model.fit(batches, verbose=0).history["loss"]).all()


@pytest.mark.slow
def test_training_recovers_from_an_overflow_in_half_precision():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((6,)), Dense(3, dtype="mixed_float16"), Whitening()])
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(make_schedule()))
    model.compile(optimizer, SlownessLoss())
    batches = SeriesBatches(X, 256, steps=200, seed=0)
    rows, target = batches[0]
    assert np.isnan(model.train_on_batch(1e6 * rows, target))
    model.fit(batches, verbose=0)
    assert compute_whiteness_error(to_numpy(model(X))) < 0.2
    assert_optimal(model, batches)


def test_invalid_feature_weights_raise():
    with pytest.raises(ValueError, match="positive"):
        SlownessLoss([1, -1])
    rows, target = SeriesBatches(X)[0]
    with pytest.raises(ValueError, match="2 entries"):
        SlownessLoss([2, 1])(target, rows)


def test_slowness_is_invariant_to_scale_and_mixing():
    y = X[:, :3] @ np.array([[1e3, 0, 0], [2e3, 1e-3, 0], [0, 0, 5]]) + [7, 0, 100]
    metric = Slowness()
    for rows, target in SeriesBatches(y, seed=0, steps=16):
        metric.update_state(target, rows)
    assert to_numpy(metric.result()) == pytest.approx(solve_reference_sfa(y)[0].mean(), rel=0.02)


def test_delta_values_match_numpy():
    recordings = np.split(X.astype(float), [5, 1200])
    steps = np.concatenate([r[7:] - r[:-7] for r in recordings])
    np.testing.assert_allclose(delta_values(recordings, 7), (steps**2).mean(0))
    np.testing.assert_allclose(delta_values(X, whiten=True), OPTIMAL_DELTAS, rtol=1e-6)
    with pytest.raises(ValueError, match="rank is 1"):
        delta_values(X[:, [0, 0]], whiten=True)
