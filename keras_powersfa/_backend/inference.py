"""Runs a model in inference mode on NumPy arrays, in the current process."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_powersfa._backend import BACKEND, Tensor, jax, tf, torch

# SIMD kernels round the rows of an incomplete last block differently, so padding to this multiple
# keeps a row's outputs independent of its position. JAX receives only blocks of this size.
_ROW_MULTIPLE = 128 if BACKEND == "jax" else 16
Forward = Callable[[Any], Any]


def count_samples(x: Any) -> int:
    return len(tree.flatten(x)[0])


def take_samples(x: Any, indices: np.ndarray | slice) -> Any:
    return tree.map_structure(lambda part: part[indices], x)


def run_inference(model: keras.Model, x: Any, forward: Forward | None = None) -> Any:
    """Return `forward(x)`, by default the model's outputs, as arrays. Nothing is compiled."""
    with torch.no_grad() if BACKEND == "torch" else nullcontext():
        outputs = forward(x) if forward else model(x, training=False)
    return tree.map_structure(keras.ops.convert_to_numpy, outputs)


def compile_inference(model: keras.Model, max_rows: int, forward: Forward | None = None) -> Forward:
    """Return `run_inference` as a compiled function of `x`, which reads the current weights.

    `Model.predict` and an eager call both take milliseconds for a single row. A `forward` always
    receives `max_rows` rows, since a user's model may need a static shape.
    """
    block_size = max_rows if forward else min(_ROW_MULTIPLE, max_rows)
    is_static = forward is not None or BACKEND == "jax"
    compiled = _compile_forward(model, forward or partial(model, training=False), is_static)

    def run_compiled(x: Any) -> Any:
        count = count_samples(x)
        padded_count = count + -count % block_size
        if padded_count > count:
            x = take_samples(x, np.minimum(np.arange(padded_count), count - 1))
        size = block_size if is_static else padded_count
        blocks = [take_samples(x, slice(i, i + size)) for i in range(0, padded_count, size)]

        def join_blocks(*parts: np.ndarray) -> np.ndarray:
            joined = np.concatenate([np.atleast_1d(part) for part in parts])
            return joined[: len(joined) * count // padded_count]  # A sample can have several rows.

        # Start all blocks before waiting for the first.
        outputs = run_inference(model, blocks, lambda blocks: list(map(compiled, blocks)))
        return tree.map_structure(join_blocks, *outputs)

    return run_compiled


def _compile_forward(model: keras.Model, forward: Forward, is_static: bool) -> Forward:
    if BACKEND == "tensorflow":
        # Called directly, `graph` would warn of retracing once a few models have been run.
        graph = tf.function(forward, autograph=not is_static)
        if is_static:
            return lambda x: graph.get_concrete_function(x := tree.map_structure(tf.constant, x))(x)
        get_function = cache(lambda: graph.get_concrete_function(tf.TensorSpec(model.input_shape)))
        return lambda x: get_function()(tf.constant(x))
    if BACKEND != "jax":
        return forward
    variables = model.variables

    @jax.jit
    def run_stateless(values: list[Tensor], x: Any) -> Any:
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            return forward(x)

    return lambda x: run_stateless([_get_local_copy(variable.value) for variable in variables], x)


def _get_local_copy(value: Tensor) -> Tensor:
    """Return the current process's copy of a JAX array."""
    if value.is_fully_addressable:
        return value
    if not value.is_fully_replicated:
        raise NotImplementedError(
            "The model's weights are sharded between processes, and `calibrate` needs all of them. "
            "Save the model, and calibrate it in one process."
        )
    return value.addressable_data(0)
