"""Recent GPUs round the factors of float32 products to ten bits. These tests emulate that."""

import keras
import numpy as np
import pytest
from keras import ops
from keras.layers import Dense
from oracles import (
    compute_correlations,
    compute_whiteness_error,
    make_conditioned,
    make_slow_mixture,
    to_numpy,
)

from keras_powersfa import PowerSFA, PreciseDense, SeriesBatches, Whitening, calibrate
from keras_powersfa._backend.ops import is_matmul_rounded
from keras_powersfa.estimator.training import stack

pytestmark = pytest.mark.core


def round_to_ten_bits(x):
    if keras.backend.standardize_dtype(x.dtype) != "float32":
        return x
    x = ops.convert_to_tensor(x)
    unit = ops.power(2.0, ops.floor(ops.log2(ops.abs(ops.stop_gradient(x)) + 1e-30)) - 10)
    return x + ops.stop_gradient(ops.round(x / unit) * unit - x)


@pytest.fixture(autouse=True)
def emulate_tensorfloat32(monkeypatch):
    def patch_matmul(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(
            owner,
            name,
            lambda a, b, **kwargs: original(round_to_ten_bits(a), round_to_ten_bits(b), **kwargs),
        )

    is_matmul_rounded.cache_clear()
    if not is_matmul_rounded():
        patch_matmul(ops, "matmul")
        if keras.backend.backend() == "tensorflow":
            import tensorflow as tf

            patch_matmul(tf.Tensor, "__matmul__")
        elif keras.backend.backend() == "torch":
            import torch

            patch_matmul(torch.Tensor, "__matmul__")
    monkeypatch.setattr(stack, "_get_cached_functions", stack.StackFunctions)
    is_matmul_rounded.cache_clear()
    assert is_matmul_rounded()
    yield
    is_matmul_rounded.cache_clear()


@pytest.mark.parametrize("method", ["cholesky", "zca"])
def test_outputs_are_white(method):
    layer, x = Whitening(method), make_conditioned(2048, 32, 1e6)
    assert compute_whiteness_error(to_numpy(layer(x, training=True))) < 1e-3
    assert compute_whiteness_error(to_numpy(layer(x))) < 1e-3


@pytest.mark.filterwarnings("ignore:Slowness was still")
@pytest.mark.slow
def test_small_difference_of_two_columns_is_recovered():
    noise, sine = np.random.default_rng(0).normal(size=3000), np.sin(np.arange(3000) / 50)
    y = PowerSFA(1, random_state=0, max_epochs=1).fit_transform(np.c_[noise, noise + 1e-4 * sine])
    assert abs(compute_correlations(y, sine[:, None])[0]) > 0.999


@pytest.mark.skipif(keras.backend.backend() == "jax", reason="JAX requests the precision")
def test_exported_graph_holds_no_float64():
    model = keras.Sequential([keras.Input((8,)), PreciseDense(8), Whitening()])
    x = make_conditioned(2048, 8, 1e4)
    calibrate(model, SeriesBatches(x))
    assert compute_whiteness_error(to_numpy(model(x))) < 1e-3
    if keras.backend.backend() == "torch":
        import torch

        graph = torch.jit.trace(model.eval(), ops.zeros((1, 8))).inlined_graph
        assert "Float(1, 8" in str(graph)
        assert "Double(1, 8" not in str(graph)
    else:
        import tensorflow as tf

        graph = tf.function(model).get_concrete_function(tf.TensorSpec((None, 8))).graph
        assert tf.float64 not in {t.dtype for op in graph.get_operations() for t in op.outputs}


def test_rounding_noise_does_not_count_as_rank():
    keras.utils.set_random_seed(0)
    batches = SeriesBatches(make_slow_mixture()[0])

    def build_model(bottleneck_width):
        return keras.Sequential(
            [keras.Input((6,)), Dense(bottleneck_width), Dense(32), Dense(4), Whitening()]
        )

    with pytest.raises(ValueError, match="rank 2"):
        calibrate(build_model(2), batches)
    assert calibrate(build_model(6), batches).shape == (4,)
