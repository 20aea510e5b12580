from functools import partial

import keras
import numpy as np
import pytest
from oracles import (
    compute_backend_gradient,
    compute_finite_differences,
    make_slow_mixture,
    solve_reference_sfa,
    to_numpy,
)

from keras_powersfa import (
    GraphBatches,
    LogSlownessLoss,
    PenalizedSlownessLoss,
    SeriesBatches,
    Slowness,
    SlownessLoss,
    Whitening,
)
from keras_powersfa._backend.ops import is_readable

pytestmark = pytest.mark.core


def test_log_loss_is_the_summed_logarithm_of_the_delta_values_in_any_basis():
    y, target = SeriesBatches(make_slow_mixture(300)[0])[0]
    expected = np.log(solve_reference_sfa(y)[0]).sum()
    for mixing in np.eye(6), np.random.default_rng(0).normal(size=(6, 6)) + 3 * np.eye(6):
        value = to_numpy(LogSlownessLoss()(target, (y @ mixing + 5).astype("float32")))
        assert value == pytest.approx(expected, rel=0.01)


def test_log_loss_gradient_matches_finite_differences():
    y, target = SeriesBatches(np.random.default_rng(0).normal(size=(20, 3)).astype("float32"))[0]
    target = keras.ops.convert_to_tensor(target)
    actual = compute_backend_gradient(lambda y: LogSlownessLoss()(target, y), y)
    expected = compute_finite_differences(lambda y: np.log(solve_reference_sfa(y)[0]).sum(), y)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_log_loss_assigns_max_delta_to_a_constant_feature():
    y, target = SeriesBatches(make_slow_mixture(300)[0])[0]
    with_constant = np.c_[y, np.zeros(300, "float32")]
    increase = to_numpy(LogSlownessLoss()(target, with_constant) - LogSlownessLoss()(target, y))
    assert increase == pytest.approx(np.log(4), abs=0.2)


@pytest.mark.parametrize("loss_class", [SlownessLoss, LogSlownessLoss, PenalizedSlownessLoss])
@pytest.mark.parametrize("run_length", [2, 5])
def test_clips_give_the_value_and_gradient_of_a_sampler(loss_class, run_length):
    y, target = SeriesBatches(make_slow_mixture()[0][:, :3], 40, run_length=run_length, seed=0)[0]
    assert target[: run_length - 1, 0, 0, 2].all()
    clips, target = y.reshape(-1, run_length, 3), keras.ops.convert_to_tensor(target)
    sampler_loss, clip_loss = partial(loss_class(), target), partial(loss_class(time_axis=1), None)
    assert to_numpy(clip_loss(clips)) == pytest.approx(to_numpy(sampler_loss(y)), rel=1e-4)
    np.testing.assert_allclose(
        compute_backend_gradient(clip_loss, clips).reshape(y.shape),
        compute_backend_gradient(sampler_loss, y),
        atol=1e-4,
    )


@pytest.mark.parametrize("loss_class", [SlownessLoss, LogSlownessLoss, PenalizedSlownessLoss])
def test_pairs_of_weight_zero_do_not_count_as_steps(loss_class):
    clips = np.random.default_rng(0).normal(size=(30, 2, 3)).astype("float32")
    weights = np.r_[np.zeros(10), np.ones(20)].astype("float32")
    # Reordering the later rows of those clips keeps the covariance and changes their steps.
    changed = clips.copy()
    changed[:10, 1] = clips[:10, 1][::-1]
    loss = loss_class(time_axis=1)
    expected = to_numpy(loss(None, clips, weights))
    assert to_numpy(loss(None, changed, weights)) == pytest.approx(expected, rel=0.01)
    assert to_numpy(loss(None, clips, np.c_[weights, np.full(30, 9)])) == pytest.approx(expected)
    assert to_numpy(loss(None, clips)) != pytest.approx(expected, rel=0.01)


def compute_penalized_reference(z, target, is_cross_run, inverse_delta):
    """Sum the loss term by term, over the (i, j) for which `is_cross_run` holds."""
    indices, columns = np.nonzero(target[:, :, 0, 2])
    offsets, weights = target[indices, columns, 0, 1:].astype(float).T
    steps, gram = z[indices + offsets.astype(int)] - z[indices], z @ z.T
    step_square = np.average(np.sum(steps**2, axis=1), weights=weights)
    inverse_delta = inverse_delta or z.var(axis=0).sum() / step_square
    whiteness = np.mean((gram**2 + 2 * gram)[is_cross_run]) - 2 * np.diag(gram).mean() + z.shape[1]
    product = np.average((z @ steps.T) ** 2, weights=is_cross_run[:, indices] * weights)
    return whiteness + 0.9 * step_square + 1.5 * inverse_delta * product, inverse_delta


@pytest.mark.parametrize("is_graph", [False, True])
@pytest.mark.parametrize(("batch_size", "run_length"), [(10, 2), (10, 3), (10, 4), (64, 4)])
def test_penalized_loss_and_gradient_match_the_definition(batch_size, run_length, is_graph):
    rng = np.random.default_rng(0)
    x, adjacency = rng.normal(size=(14, 3)).astype("float32"), rng.random((14, 14))
    sampler = (
        partial(GraphBatches, adjacency=adjacency + adjacency.T) if is_graph else SeriesBatches
    )
    z, target = sampler(x, batch_size=batch_size, run_length=run_length, seed=0)[0]
    runs = np.arange(len(z)) // run_length
    is_cross_run = (runs[:, None] != runs) | (batch_size > len(x))
    reference = partial(compute_penalized_reference, target=target, is_cross_run=is_cross_run)
    expected, inverse_delta = reference(z.astype(float), inverse_delta=None)
    loss = partial(PenalizedSlownessLoss(), keras.ops.convert_to_tensor(target))
    assert to_numpy(loss(z)) == pytest.approx(expected, rel=1e-4)
    np.testing.assert_allclose(
        compute_backend_gradient(loss, z),
        compute_finite_differences(lambda z: reference(z, inverse_delta=inverse_delta)[0], z),
        atol=1e-4,
    )


def test_penalized_loss_needs_two_runs_and_no_whitening():
    x = make_slow_mixture()[0]
    rows, target = SeriesBatches(x, 4)[0]
    if is_readable(keras.ops.zeros(())):
        with pytest.raises(ValueError, match="run_length=2"):
            PenalizedSlownessLoss()(target, rows)
    else:  # A step on torch does not wait for a GPU.
        assert np.isnan(to_numpy(PenalizedSlownessLoss()(target, rows)))
    loss = partial(PenalizedSlownessLoss(time_axis=1), None)
    assert to_numpy(loss(rows.reshape(2, 2, 6))) != 0
    assert not compute_backend_gradient(loss, rows[None]).any()  # The remainder of an epoch.
    with pytest.raises(TypeError, match="replaces the final `Whitening`"):
        loss(Whitening()(x.reshape(-1, 2, 6), training=True))
    model = keras.Sequential([keras.layers.Dense(2)])
    model.compile("sgd", PenalizedSlownessLoss(time_axis=1))
    with pytest.raises((TypeError, RuntimeError), match="Raise `batch_size`"):
        model.fit(x[:8].reshape(-1, 2, 6), batch_size=1, verbose=0)


@pytest.mark.parametrize("cls", [SlownessLoss, LogSlownessLoss, PenalizedSlownessLoss, Slowness])
def test_time_axis_is_validated_and_serialized(cls):
    config = keras.saving.serialize_keras_object(cls(time_axis=1))
    restored = keras.saving.deserialize_keras_object(config)
    assert restored.time_axis == 1
    with pytest.raises(ValueError, match="time_axis=0"):
        cls(time_axis=0)
    for shape in [(8, 3), (8, 1, 3)]:
        with pytest.raises(TypeError, match="at least 2 time steps"):
            restored(None, np.ones(shape))
    with pytest.raises(TypeError, match="time_axis=1"):
        cls()(None, np.ones((8, 2, 3)))


def test_metric_is_exact_for_small_batches_in_time_order():
    y = make_slow_mixture(320)[0][:, :3] + 100
    metric = Slowness(time_axis=1)
    for batch in np.split(y.reshape(-1, 4, 3), 20):
        metric.update_state(None, batch)
    expected = solve_reference_sfa(list(y.reshape(-1, 4, 3)))[0].mean()
    assert to_numpy(metric.result()) == pytest.approx(expected, rel=1e-3)
