"""Finds the pairs in a batch of outputs: from a sampler's target, or along a time axis.

Errors are `TypeError`s, because Keras replaces a loss's `ValueError` with a message of its own.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from keras import ops

from keras_powersfa._backend import Tensor, private
from keras_powersfa._backend.ops import check_condition, zero_masked_rows
from keras_powersfa.batches.target import find_neighbors, has_target_shape

_USAGE_MESSAGE = (
    "For clips or transitions, give the model outputs of shape (batch, time, features), and pass "
    "`time_axis=1`. For the rows of a series, train on a sampler, which pairs them:\n"
    "    model.fit(SeriesBatches(x), epochs=50)\n"
    "For a graph, use `GraphBatches(x, adjacency)`. After a failed `fit`, compile the model again."
)
_INVALID_TARGET_MESSAGE = (
    "The targets do not describe pairs within this batch. Either they are not a sampler's, or the "
    "batch was shuffled or split inside a pair. Across replicas, `batch_size` must be a multiple "
    "of `run_length` times their number, and below the number of rows in the data. "
    f"{_USAGE_MESSAGE}"
)


class Pairs(NamedTuple):
    """The pairs of a batch, whose samples are a sampler's rows or clips.

    Attributes:
        rows: The outputs, of shape (samples, rows per sample, features); 0 where masked.
        mask: 1 for a row that counts and 0 for a masked one, of shape (samples, rows per sample).
        differences: Later row minus earlier row, of shape (samples, K, features).
        weights: Shape (samples, K); all 0 if a sampler's target is invalid.
        target: The sampler's target; `None` for clips.
        is_valid: Whether every pair lies within this batch; `None` for clips, where it must.
    """

    rows: Tensor
    mask: Tensor
    differences: Tensor
    weights: Tensor
    target: Tensor = None
    is_valid: Tensor = None

    def center_rows(self, sum_rows: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the centred rows as a matrix, their mean and their count.

        `sum_rows` extends each sum to other replicas, or returns its argument.
        """
        rows = ops.reshape(self.rows, (-1, self.rows.shape[-1]))
        mask = ops.reshape(self.mask, (-1, 1))
        count = sum_rows(ops.sum(mask))
        mean = ops.divide_no_nan(sum_rows(ops.sum(rows, axis=0)), count)
        centered = (rows - mean) * mask
        # The second pass removes the rounding error of a large mean.
        offset = ops.stop_gradient(ops.divide_no_nan(sum_rows(ops.sum(centered, axis=0)), count))
        return centered - offset * mask, mean + offset, count

    def compute_weighted_steps(self) -> Tensor:
        """Return `differences` times the square root of `weights`."""
        return self.differences * ops.sqrt(self.weights)[..., None]

    def check_validity(self, value: Tensor) -> Tensor:
        """Return `value` if the pairs are valid; else raise, or return NaN where a step cannot."""
        if self.is_valid is None:
            return value
        return check_condition(value, self.is_valid, _INVALID_TARGET_MESSAGE)


def validate_time_axis(time_axis: object) -> int | None:
    if isinstance(time_axis, bool) or time_axis not in (None, 1):
        raise ValueError(
            "`time_axis` must be 1, for outputs of shape (batch, time, features), or None for a "
            f"sampler. Received: {time_axis=}"
        )
    return None if time_axis is None else 1


def find_pairs(caller: Any, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor) -> Pairs:
    """Validate the arguments of `caller`, a loss or metric, and return the pairs in its dtype."""
    mask, name = private.get_tensor_attribute(y_pred, "_keras_mask"), type(caller).__name__
    features = _convert_tensor(y_pred, caller.dtype)
    if caller.time_axis is not None:
        return _find_clip_pairs(features, mask, sample_weight, name)
    if not has_target_shape(y_true):
        shape = getattr(y_true, "shape", None)
        received = "no targets" if shape is None else f"targets of shape {shape}"
        raise TypeError(
            f"`{name}` needs to know which rows are neighbours, but received {received} and "
            f"outputs of shape {tuple(features.shape)}. {_USAGE_MESSAGE}"
        )
    if len(features.shape) != 2:
        raise TypeError(
            f"`{name}` needs outputs of shape (rows, features); flatten or pool them, or pass "
            f"`time_axis=1` to pair the entries of axis 1. Received shape {tuple(features.shape)}."
        )
    if sample_weight is not None:
        raise TypeError(
            f"`{name}` takes no `sample_weight` with a sampler, which weights the pairs."
        )
    if mask is not None:
        raise TypeError(
            f"`{name}` takes a mask only with `time_axis=1`. For a sampler, drop the masked rows "
            "and pass `times=`, so that no pair spans the gap."
        )
    target, rows = _convert_tensor(y_true, caller.dtype), features[:, None]
    neighbor_indices, weights, is_valid = find_neighbors(target, ops.shape(features)[0])
    differences = ops.take(features, neighbor_indices, axis=0) - rows
    return Pairs(rows, ops.ones_like(rows[..., 0]), differences, weights, target, is_valid)


def _find_clip_pairs(features: Tensor, mask: Tensor, sample_weight: Tensor, name: str) -> Pairs:
    shape, dtype = tuple(features.shape), features.dtype
    if len(shape) != 3 or shape[1] in (0, 1):
        raise TypeError(
            f"With `time_axis=1`, `{name}` needs outputs of shape (batch, time, features) with at "
            f"least 2 time steps. Received shape {shape}. Apply the encoder to each step, as with "
            "`TimeDistributed`, or stack the ends of a transition on axis 1."
        )
    row_weights = ops.ones_like(features[..., 0])
    if mask is not None:
        row_weights *= ops.reshape(_convert_tensor(mask, dtype), (ops.shape(features)[0], -1))
        features = zero_masked_rows(features, row_weights[..., None] > 0)
    weights = row_weights[:, :-1] * row_weights[:, 1:]
    if sample_weight is not None:
        weights *= select_pair_weights(_convert_tensor(sample_weight, dtype), shape[1])
    return Pairs(features, row_weights, features[:, 1:] - features[:, :-1], weights)


def _convert_tensor(x: Any, dtype: Any) -> Tensor:
    """Cast `x`. On torch, `ops.cast` alone would leave a tensor on its own device."""
    return ops.convert_to_tensor(ops.cast(x, dtype), dtype)


def select_pair_weights(sample_weight: Tensor, step_count: int | None) -> Tensor:
    """Return the weights of clips of `step_count` rows, broadcastable to (clips, pairs)."""
    shape = tuple(sample_weight.shape)
    if shape[1:] in ((), (1,)) and shape:
        return sample_weight[:, None] if len(shape) == 1 else sample_weight
    if shape[1:] != (step_count,):
        raise TypeError(
            "`sample_weight` must have shape (batch,), or (batch, time) for the pair that starts "
            f"at each time step. Received shape {shape} for {step_count} time steps."
        )
    return sample_weight[:, :-1]
