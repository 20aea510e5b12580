"""Masked steps count in no statistic and no pair: results equal those on the unpadded clips."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from oracles import (
    compute_backend_gradient,
    compute_finite_differences,
    compute_whiteness_error,
    make_padded_clips,
    make_slow_mixture,
    solve_reference_sfa,
    to_numpy,
)

from keras_powersfa import (
    LogSlownessLoss,
    PenalizedSlownessLoss,
    SeriesBatches,
    Slowness,
    SlownessLoss,
    Whitening,
    calibrate,
    solve_readout,
)

pytestmark = pytest.mark.core
CLIPS = make_slow_mixture(240, n_noise=0)[0].reshape(40, 6, 3) + 3
LENGTHS = np.random.default_rng(0).integers(2, 7, len(CLIPS))
MASK = np.arange(6) < LENGTHS[:, None]
PADDED = CLIPS * MASK[..., None]
UNPADDED = [clip[:length] for clip, length in zip(CLIPS, LENGTHS, strict=True)]


def attach_mask(x, mask):
    return layers.Masking()(ops.multiply(x, mask[..., None].astype("float32")))


@pytest.mark.parametrize(
    "options",
    [{}, {"method": "zca"}, {"method": "power", "seed": 0}, {"gamma": 0.3}],
    ids=str,
)
@pytest.mark.slow
def test_layer_matches_the_valid_rows_in_value_gradient_and_statistics(options):
    rng = np.random.default_rng(0)
    mask, upstream = rng.random(MASK.shape) < 0.6, rng.normal(size=CLIPS.shape).astype("float32")
    mask[0] = False
    x = np.where(mask[..., None], CLIPS + 100, np.nan).astype("float32")
    masked, plain = Whitening(**options), Whitening(**options)
    for training in (True, True, False):
        y = to_numpy(masked(x, mask=mask, training=training))
        np.testing.assert_allclose(y[mask], to_numpy(plain(x[mask], training=training)), atol=1e-4)
        assert not y[~mask].any()
    gradient = compute_backend_gradient(
        lambda x: ops.vdot(masked(x, mask=mask, training=True), upstream), x
    )
    expected = compute_backend_gradient(
        lambda x: ops.vdot(plain(x, training=True), upstream[mask]), x[mask]
    )
    np.testing.assert_allclose(gradient[mask], expected, atol=1e-4)
    assert not gradient[~mask].any()


def test_mask_of_leading_axes_is_broadcast_and_passed_on():
    x, layer = np.stack([CLIPS, 2 * CLIPS], axis=2), Whitening()
    y = layer(x, mask=MASK, training=True)
    assert compute_whiteness_error(to_numpy(y)[MASK].reshape(-1, 3)) < 1e-4
    np.testing.assert_array_equal(to_numpy(y._keras_mask), MASK)
    with pytest.raises(ValueError, match="no feature axis"):
        layer(x, mask=np.ones(x.shape, bool))


def test_batch_that_is_all_masked_is_skipped():
    layer, mask = Whitening(), np.zeros_like(MASK)
    layer(CLIPS, training=True)
    weights = layer.get_weights()

    def compute_loss(x):
        return SlownessLoss(time_axis=1)(None, layer(x, mask=mask, training=True))

    assert not compute_backend_gradient(compute_loss, CLIPS).any()
    np.testing.assert_equal(layer.get_weights(), weights)


@pytest.mark.parametrize("loss_class", [SlownessLoss, LogSlownessLoss, PenalizedSlownessLoss])
def test_loss_and_gradient_equal_those_without_padding(loss_class):
    padding = (3, 1)
    clips, weights = CLIPS - 3, np.linspace(0, 2, len(CLIPS), dtype="float32")
    mask = np.pad(np.ones_like(MASK), [(0, 0), padding])
    padded = np.pad(clips, [(0, 0), padding, (0, 0)])

    def compute_masked(x):
        return loss_class(time_axis=1)(None, attach_mask(x, mask), weights)

    def compute_plain(x):
        return loss_class(time_axis=1)(None, x, weights)

    assert to_numpy(compute_masked(padded)) == pytest.approx(to_numpy(compute_plain(clips)), 1e-5)
    gradient = compute_backend_gradient(compute_masked, padded)[mask].reshape(clips.shape)
    np.testing.assert_allclose(gradient, compute_backend_gradient(compute_plain, clips), atol=1e-5)


def test_losses_and_metric_pool_the_pairs_of_clips_of_different_lengths():
    y, deltas = attach_mask(CLIPS, MASK), solve_reference_sfa(UNPADDED)[0]
    steps = np.concatenate([np.diff(clip, axis=0) for clip in UNPADDED])
    expected = np.sum(steps**2, axis=1).mean()
    assert to_numpy(SlownessLoss(time_axis=1)(None, y)) == pytest.approx(expected, rel=1e-5)
    log_loss = to_numpy(LogSlownessLoss(time_axis=1)(None, y))
    assert log_loss == pytest.approx(np.log(deltas).sum(), rel=1e-3)
    metric = Slowness(time_axis=1)
    for indices in np.split(np.argsort(LENGTHS), 4):
        metric.update_state(None, attach_mask(CLIPS[indices], MASK[indices]))
    assert to_numpy(metric.result()) == pytest.approx(deltas.mean(), rel=1e-3)


def test_log_loss_gradient_matches_finite_differences_on_the_unpadded_clips():
    clips = np.random.default_rng(0).normal(size=(5, 6, 2)).astype("float32")

    def compute_reference(x):
        unpadded = [clip[:length] for clip, length in zip(x, LENGTHS, strict=False)]
        return np.log(solve_reference_sfa(unpadded)[0]).sum()

    gradient = compute_backend_gradient(
        lambda x: LogSlownessLoss(time_axis=1)(None, attach_mask(x, MASK[:5])), clips
    )
    expected = compute_finite_differences(compute_reference, clips)
    np.testing.assert_allclose(gradient, expected, atol=1e-4)


@pytest.mark.parametrize("function", [calibrate, solve_readout])
def test_calibration_is_linear_sfa_of_the_unpadded_clips(function):
    dense = layers.Dense(3, kernel_initializer="orthogonal")
    model = keras.Sequential([keras.Input((6, 3)), layers.Masking(), dense, Whitening()])
    deltas = function(model, PADDED, time_axis=1, batch_size=7)
    np.testing.assert_allclose(deltas, solve_reference_sfa(UNPADDED)[0], rtol=1e-4)
    assert compute_whiteness_error(to_numpy(model(PADDED))[MASK]) < 1e-4


@pytest.mark.slow
def test_fit_on_masked_clips_finds_the_slow_source():
    keras.utils.set_random_seed(0)
    clips, mask, slow = make_padded_clips()
    hidden = [layers.Masking(), layers.Dense(32, "elu"), layers.Dense(1)]
    model = keras.Sequential([keras.Input((10, 2)), *hidden, Whitening()])
    loss, metrics = SlownessLoss(time_axis=1), [Slowness(time_axis=1)]
    model.compile(keras.optimizers.Adam(0.03), loss, metrics=metrics)
    model.fit(clips, batch_size=50, epochs=20, verbose=0)
    features = to_numpy(model(clips))[mask, 0]
    assert abs(np.corrcoef(features, slow[mask])[0, 1]) > 0.95
    assert abs(features.mean()) < 0.25


def test_sampler_takes_no_mask_on_the_features():
    batches = SeriesBatches(PADDED.reshape(-1, 3))
    model = keras.Sequential([keras.Input((3,)), layers.Masking(), Whitening()])
    rows, target = batches[0]
    with pytest.raises(TypeError, match="mask only with `time_axis=1`"):
        SlownessLoss()(target, model(rows))
    with pytest.raises(ValueError, match="must have no mask"):
        calibrate(model, batches)
