"""Autocast, compilation and devices on torch. The tests of a GPU skip without one."""

import keras
import numpy as np
import pytest
from oracles import build_linear_model, compute_whiteness_error, make_conditioned, to_numpy

from keras_powersfa import (
    LogSlownessLoss,
    PenalizedSlownessLoss,
    SeriesBatches,
    Slowness,
    SlownessLoss,
    Whitening,
    calibrate,
)

if keras.backend.backend() != "torch":
    pytest.skip("tests the torch backend", allow_module_level=True)
import torch

pytestmark = pytest.mark.core
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
requires_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
X = make_conditioned(512, 6, 100)
LOSSES = [SlownessLoss, LogSlownessLoss, PenalizedSlownessLoss]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("method", ["cholesky", "zca", "power"])
def test_autocast_changes_no_output_or_gradient_of_the_layer(method, dtype):
    results = []
    for is_enabled in (False, True):
        layer = Whitening(method, seed=0 if method == "power" else None)
        x = torch.tensor(X, device=DEVICE, requires_grad=True)
        with torch.autocast(DEVICE, dtype, is_enabled):
            y, inference_outputs = layer(x, training=True), layer(x)
        y.tanh().sum().backward()
        results.append([to_numpy(tensor) for tensor in (y, x.grad, inference_outputs)])
    np.testing.assert_allclose(results[1], results[0], rtol=1e-5, atol=1e-5)
    assert compute_whiteness_error(results[1][0]) < 2e-3


@pytest.mark.parametrize("cls", [*LOSSES, Slowness])
def test_autocast_changes_no_loss_or_metric(cls):
    clips = torch.tensor(X.reshape(-1, 4, 6), device=DEVICE)
    expected = to_numpy(cls(time_axis=1)(None, clips))
    with torch.autocast(DEVICE, torch.bfloat16):
        assert to_numpy(cls(time_axis=1)(None, clips)) == pytest.approx(expected, rel=1e-5)


@requires_gpu
@pytest.mark.parametrize("cls", [*LOSSES, Slowness])
def test_weights_on_the_cpu_apply_to_outputs_on_the_gpu(cls):
    clips, weights = torch.tensor(X.reshape(-1, 4, 6), device=DEVICE), torch.rand(128, 4)
    expected = to_numpy(cls(time_axis=1)(None, clips, weights.to(DEVICE)))
    assert to_numpy(cls(time_axis=1)(None, clips, weights)) == pytest.approx(expected)


@requires_gpu
@pytest.mark.parametrize("loss_class", [SlownessLoss, LogSlownessLoss])
@pytest.mark.parametrize("has_mask", [False, True])
def test_step_never_waits_for_the_gpu(loss_class, has_mask):
    x, target = (torch.tensor(part, device=DEVICE) for part in SeriesBatches(X)[0])
    layer, loss, mask = Whitening(), loss_class(time_axis=1 if has_mask else None), None
    if has_mask:
        x = x.reshape(-1, 4, 6)
        mask = x[..., 0] > 0
    x.requires_grad_()
    loss(target, layer(x, training=True, mask=mask)).backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss(target, layer(x, training=True, mask=mask)).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert np.isfinite(to_numpy(x.grad)).all()


@pytest.mark.parametrize("loss_class", [SlownessLoss, LogSlownessLoss])
@pytest.mark.parametrize("has_mask", [False, True])
def test_step_reads_no_value_on_another_device(loss_class, has_mask):
    """Reading a tensor on the device "meta" raises, as does mixing it with one on the CPU."""
    rows, target = SeriesBatches(X)[0]
    weights = torch.ones(128, 4) if has_mask else None
    with keras.device("meta"):
        x = torch.empty((128, 4, 6) if has_mask else rows.shape, device="meta")
        y = Whitening()(x, training=True, mask=x[..., 0] > 0 if has_mask else None)
        assert loss_class(time_axis=1 if has_mask else None)(target, y, weights).is_meta


def test_step_without_conditionals_gives_the_same_result(monkeypatch):
    """On a GPU and under `torch.compile`, the layer always takes the general branch."""
    results = []
    for _ in range(2):
        layer, x = Whitening(), torch.tensor(X, device=DEVICE, requires_grad=True)
        y, skipped = layer(x, training=True), layer(x[:3], training=True)
        (y.tanh().sum() + skipped.sum()).backward()
        layer(np.full_like(X, np.inf), training=True)
        results.append(np.vstack([to_numpy(part) for part in (y, skipped, x.grad, layer(x))]))
        monkeypatch.setattr("keras_powersfa._backend.ops.is_readable", lambda x: False)
    np.testing.assert_allclose(results[1], results[0], atol=2e-4)


@pytest.mark.slow
def test_compiled_training_matches_eager_training():
    results = []
    for jit_compile in (False, True):
        model, batches = build_linear_model(6, 3), SeriesBatches(X, 128, steps=5, seed=0)
        model.compile(keras.optimizers.SGD(0.01), SlownessLoss(), jit_compile=jit_compile)
        model.fit(batches, verbose=0)
        assert model.jit_compile == jit_compile
        matrix = model.layers[-1].matrix.numpy()
        results.append([*model.get_weights()[0].flat, *matrix.flat, *calibrate(model, batches)])
    np.testing.assert_allclose(results[1], results[0], rtol=1e-3, atol=1e-4)
