"""Calls a Keras model on NumPy rows."""

import keras
import numpy as np

from keras_powersfa._data.chunking import get_chunk_size

_TYPICAL_HIDDEN_WIDTH = 256


def run_inference(model: keras.Model, inputs: np.ndarray) -> np.ndarray:
    """Call `model` eagerly. For a few passes, compiling would cost more time than it saves."""
    return keras.ops.convert_to_numpy(model(inputs, training=False))


def get_inference_chunk_size(row_size: int) -> int:
    """Return the rows per call, allowing for hidden layers that are wider than the input."""
    return get_chunk_size(max(row_size, _TYPICAL_HIDDEN_WIDTH))
