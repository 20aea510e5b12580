"""Compiles a model's forward pass once, for any number of rows."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import keras
import numpy as np

from keras_powersfa._backend import BACKEND

# SIMD kernels round the rows of an incomplete last block differently. Padding to this multiple
# keeps a row's outputs independent of its position.
_ROW_MULTIPLE = 16
# JAX compiles for each shape, so it receives only blocks of this many rows.
_JAX_BLOCK_ROWS = 128


def compile_inference(model: keras.Model, max_rows: int) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function of up to `max_rows` float32 rows, which reads the current weights.

    `Model.predict` and an eager call both take milliseconds for a single row.
    """
    get_call = cache(partial(_compile_call, model))  # Loading and fitting need no trace.
    multiple = min(_JAX_BLOCK_ROWS if BACKEND == "jax" else _ROW_MULTIPLE, max_rows)

    def run_model(rows: np.ndarray) -> np.ndarray:
        padding = -len(rows) % multiple
        padded = np.concatenate([rows, rows[-1:].repeat(padding, axis=0)]) if padding else rows
        blocks = np.split(padded, len(padded) // multiple) if BACKEND == "jax" else [padded]
        outputs = [get_call()(block) for block in blocks]
        return np.concatenate(list(map(keras.ops.convert_to_numpy, outputs)))[: len(rows)]

    return run_model


def _compile_call(model: keras.Model) -> Callable[[np.ndarray], Any]:
    def call(rows: Any) -> Any:
        return model(rows, training=False)

    if BACKEND == "tensorflow":
        import tensorflow as tf

        concrete = tf.function(call).get_concrete_function(tf.TensorSpec(model.input_shape))
        return lambda rows: concrete(tf.constant(rows))
    if BACKEND == "jax":
        import jax

        groups = model.trainable_variables, model.non_trainable_variables
        compiled = jax.jit(lambda *inputs: model.stateless_call(*inputs, training=False)[0])
        return lambda rows: compiled(*([v.value for v in group] for group in groups), rows)
    return call
