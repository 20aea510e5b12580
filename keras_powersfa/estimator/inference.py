"""Calls a Keras model on NumPy rows."""

from keras_powersfa._backend.inference import run_inference as run_inference
from keras_powersfa._data.chunking import get_chunk_size

_TYPICAL_HIDDEN_WIDTH = 256


def get_inference_chunk_size(row_size: int) -> int:
    """Return the rows per call, allowing for hidden layers that are wider than the input."""
    return get_chunk_size(max(row_size, _TYPICAL_HIDDEN_WIDTH))
