"""The target format that samplers pass to the loss: the pairs of neighbouring rows in a batch.

It is a float32 array of shape (rows, K, 1, 3), which ordinary targets are unlikely to have. Each of
a row's K entries holds the row's index in the batch, the offset to its neighbour, and the weight of
that pair (0 for no pair). The row indices detect a batch that was shuffled or split. They are
negative in a batch that holds the whole data set. In any other batch, a negative offset marks the
last row of a run.
"""

import numpy as np
from keras import ops

from keras_powersfa._backend import Tensor

# float32 represents row indices exactly up to this value.
MAX_BATCH_SIZE = 1 << 24


def make_target(
    offsets: np.ndarray, weights: np.ndarray, first_row: int | None = None
) -> np.ndarray:
    """Pack offsets (never 0) and weights, both of shape (rows, K).

    `first_row` is the batch index of the first row, or `None` if the rows are the whole data set.
    """
    first_row = -len(weights) if first_row is None else first_row
    target = np.empty((*weights.shape, 3), np.float32)
    target[..., 0] = np.arange(first_row, first_row + len(weights))[:, None]
    target[..., 1] = offsets
    target[..., 2] = weights
    return target[:, :, None]


def has_target_shape(target: Tensor) -> bool:
    """Return whether `target` has the shape of a sampler's target. This works under XLA too."""
    shape = getattr(target, "shape", None)
    # TensorFlow traces with an unknown rank after it has received targets of two ranks.
    has_rank = shape is not None and getattr(shape, "rank", 0) is not None
    return has_rank and tuple(target.shape[2:]) == (1, 3)


def get_run_length(target: Tensor) -> Tensor:
    """Return the number of rows per run, or 0 if the batch is the whole data set."""
    is_last_row = ops.cast(target[:, 0, 0, 1] < 0, "int32")
    return ops.where(target[0, 0, 0, 0] < 0, 0, ops.cast(ops.argmax(is_last_row), "int32") + 1)


def find_neighbors(target: Tensor, row_count: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the neighbours' row indices, their weights, and whether all pairs are in the batch."""
    row_indices, offsets, weights = ops.unstack(target[:, :, 0], 3, axis=2)
    neighbor_indices = ops.arange(row_count, dtype="int32")[:, None] + ops.cast(offsets, "int32")
    neighbor_indices = ops.minimum(ops.maximum(neighbor_indices, 0), row_count - 1)
    stored_indices = ops.take(row_indices[:, 0], neighbor_indices, axis=0)
    is_valid = ops.all((stored_indices == row_indices + offsets) & (offsets != 0) & (weights >= 0))
    return neighbor_indices, ops.where(is_valid, weights, 0), is_valid
