"""Forward and backward time of `Whitening`, against Cholesky whitening with autodiff.

Usage: KERAS_BACKEND=... python benchmarks/autodiff.py [--rows 4096] [--features 16 128 ...]

The baselines are what a user would write with the backend's own functions: a triangular solve for
the rows, or a product with the inverted factor. Unlike the layer, they keep no moving statistics,
and fail on ill-conditioned batches.
"""

import argparse
from functools import partial

import keras
import numpy as np
from scipy.stats import ortho_group
from timing import compare_times, print_header, print_row

from keras_powersfa import Whitening

BACKEND = keras.backend.backend()
if BACKEND == "jax":
    import jax

    xp = jax.numpy
    solve_lower = partial(jax.scipy.linalg.solve_triangular, lower=True)
elif BACKEND == "torch":
    import torch

    xp = torch
    solve_lower = partial(torch.linalg.solve_triangular, upper=False)
else:
    import tensorflow as tf

    xp = tf
    solve_lower = tf.linalg.triangular_solve


def transpose(x):
    return tf.transpose(x) if BACKEND == "tensorflow" else x.T


def whiten_with_autodiff(x, *, inverts_factor):
    centered = x - (tf.reduce_mean(x, 0) if BACKEND == "tensorflow" else x.mean(0))
    identity = xp.eye(x.shape[1])
    root = xp.linalg.cholesky(transpose(centered) @ centered / x.shape[0] + 1e-6 * identity)
    if inverts_factor:
        return centered @ transpose(solve_lower(root, identity))
    return transpose(solve_lower(root, transpose(centered)))


def make_batch(row_count, feature_count, condition_number):
    """Return Gaussian rows whose covariance has the given `condition_number`."""
    rng = np.random.default_rng(feature_count)
    scales = np.geomspace(1, condition_number**-0.5, feature_count)
    mixing = scales[:, None] * ortho_group.rvs(feature_count, 1, rng)
    rows = rng.normal(size=(row_count, feature_count)) @ mixing
    return keras.ops.convert_to_tensor(rows, "float32")


def make_step(function, x, *, xla=False):
    """Return a function that runs one forward and backward pass of `function` on `x`.

    It is compiled except on torch; `xla` applies to TensorFlow. A layer is called in training mode.
    """
    upstream, layer = keras.random.normal(x.shape), None
    if isinstance(function, keras.Layer):
        layer, function = function, partial(function, training=True)
        layer.build(x.shape)
    if BACKEND == "torch":
        x = x.clone().requires_grad_()
        return lambda: torch.autograd.grad(function(x), x, upstream)
    if BACKEND == "jax":
        state = [] if layer is None else [v.value for v in layer.non_trainable_variables]

        def call(state, x):
            return layer.stateless_call([], state, x, training=True) if state else (function(x), [])

        @jax.jit
        def run_stateless_step(state, x, upstream):
            y, backward, state = jax.vjp(partial(call, state), x, has_aux=True)
            return y, backward(upstream), state

        return lambda: jax.block_until_ready(run_stateless_step(state, x, upstream))

    @tf.function(jit_compile=xla)
    def run_step(x, upstream):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return y, tape.gradient(y, x, upstream)

    return lambda: run_step(x, upstream)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4096)
    parser.add_argument("--features", type=int, nargs="+", default=[16, 128, 256, 512])
    options = parser.parse_args()
    print_header(BACKEND, "layer, ms", "÷ solve", "÷ inverse", "ill-conditioned ÷ layer")
    for feature_count in options.features:
        x = make_batch(options.rows, feature_count, 1e2)
        layer, solve, inverse, ill_conditioned = compare_times(
            make_step(Whitening(), x),
            make_step(partial(whiten_with_autodiff, inverts_factor=False), x),
            make_step(partial(whiten_with_autodiff, inverts_factor=True), x),
            make_step(Whitening(), make_batch(options.rows, feature_count, 1e7)),
            min_seconds=4,
            min_rounds=7,
        )
        ratios = layer / solve, layer / inverse, ill_conditioned / layer
        print_row(feature_count, 1e3 * layer, *ratios)


if __name__ == "__main__":
    main()
