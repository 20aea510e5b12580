"""Splits passes over the data into chunks of bounded size."""

from collections.abc import Iterator

import numpy as np

_MAX_CHUNK_VALUES = 1 << 21
_MAX_BATCHES_PER_CHUNK = 8
_TYPICAL_HIDDEN_WIDTH = 256


def get_chunk_size(row_size: int, batch_size: int | None = None) -> int:
    """Return the number of rows per chunk, for rows of `row_size` values.

    Pass `batch_size` if the chunks are input to a model, whose activations can be far larger than
    its input. A chunk is then one batch, which is known to fit in memory from training, or up to
    `_MAX_BATCHES_PER_CHUNK` small batches.
    """
    if batch_size is None:
        return max(1, _MAX_CHUNK_VALUES // row_size)
    batch_count = _MAX_CHUNK_VALUES // (_MAX_BATCHES_PER_CHUNK * batch_size * row_size)
    return batch_size * min(max(batch_count, 1), _MAX_BATCHES_PER_CHUNK)


def get_inference_chunk_size(row_size: int) -> int:
    """Return the rows per model call, allowing for hidden layers that are wider than the input."""
    return get_chunk_size(max(row_size, _TYPICAL_HIDDEN_WIDTH))


def iter_index_chunks(count: int, size: int) -> Iterator[np.ndarray]:
    """Yield `range(count)` as arrays of at most `size` indices."""
    return (np.arange(start, min(start + size, count)) for start in range(0, count, size))


def sample_indices(total_count: int, count: int) -> np.ndarray:
    """Return up to `count` ascending indices below `total_count`, drawn with a fixed seed.

    The sample is random, because a fixed stride could alias with a periodic signal.
    """
    rng = np.random.default_rng(0)
    return np.sort(rng.choice(total_count, min(count, total_count), replace=False))
