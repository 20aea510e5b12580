"""Finds the pairs in a batch of outputs: from a sampler's target, or along a time axis.

Errors are `TypeError`s, because Keras replaces a loss's `ValueError` with a message of its own.
"""

from typing import NamedTuple

from keras import ops

from keras_powersfa._backend import Tensor, private
from keras_powersfa._backend.keras_hooks import restore_model_on_error
from keras_powersfa._backend.ops import check_condition
from keras_powersfa.batches.target import (
    find_neighbors,
    get_pair_weights,
    get_run_length,
    has_target_shape,
)

_USAGE_MESSAGE = (
    "For clips or transitions, give the model outputs of shape (batch, time, features), and pass "
    "`time_axis=1`. For the rows of a series, train on a sampler, which pairs them:\n"
    "    model.fit(SeriesBatches(x), epochs=50)\n"
    "For a graph, use `GraphBatches(x, adjacency)`."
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
        rows: The outputs, of shape (samples, rows per sample, features).
        differences: Later row minus earlier row, of shape (samples, K, features).
        weights: Shape (samples, K); all 0 if a sampler's target is invalid.
        is_valid: Whether every pair lies within this batch; `None` for clips, where it must.
    """

    rows: Tensor
    differences: Tensor
    weights: Tensor
    is_valid: Tensor

    def flatten_rows(self) -> Tensor:
        return ops.reshape(self.rows, (-1, self.rows.shape[-1]))

    def compute_weighted_steps(self) -> Tensor:
        """Return `differences` times the square root of `weights`."""
        return self.differences * ops.sqrt(self.weights)[..., None]

    def check_validity(self, value: Tensor) -> Tensor:
        """Return `value` if the pairs are valid; else raise, or under XLA return NaN."""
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


class SamplerPairing:
    """The pairs are listed in the target that `SeriesBatches` or `GraphBatches` yields."""

    def prepare_target(
        self, y_true: Tensor, features: Tensor, sample_weight: Tensor, caller_name: str
    ) -> Tensor:
        """Validate the arguments of a loss or metric, and return the other methods' `target`."""
        if not has_target_shape(y_true):
            shape = getattr(y_true, "shape", None)
            received = "no targets" if shape is None else f"targets of shape {shape}"
            raise TypeError(
                f"`{caller_name}` needs to know which rows are neighbours, but received "
                f"{received} and outputs of shape {tuple(features.shape)}. {_USAGE_MESSAGE}"
            )
        if len(features.shape) != 2:
            raise TypeError(
                f"`{caller_name}` needs outputs of shape (rows, features); flatten or pool them, "
                "or pass `time_axis=1` to pair the entries of axis 1. "
                f"Received shape {tuple(features.shape)}."
            )
        if sample_weight is not None:
            raise TypeError(
                f"`{caller_name}` takes no `sample_weight` with a sampler, which weights the pairs."
            )
        return y_true

    def get_weights(self, target: Tensor) -> Tensor:
        return get_pair_weights(target)

    def get_run_length(self, target: Tensor) -> Tensor:
        """Return how many consecutive samples form a run; 0 if they are the whole data set."""
        return get_run_length(target)

    def find_pairs(self, target: Tensor, features: Tensor) -> Pairs:
        neighbor_indices, is_valid = find_neighbors(target, ops.shape(features)[0])
        rows = features[:, None]
        differences = ops.take(features, neighbor_indices, axis=0) - rows
        return Pairs(rows, differences, ops.where(is_valid, get_pair_weights(target), 0), is_valid)


class ClipPairing:
    """The pairs are consecutive entries on axis 1. The target holds their weights."""

    def prepare_target(
        self, y_true: Tensor, features: Tensor, sample_weight: Tensor, caller_name: str
    ) -> Tensor:
        shape = tuple(features.shape)
        if len(shape) != 3 or shape[1] in (0, 1):
            raise TypeError(
                f"With `time_axis=1`, `{caller_name}` needs outputs of shape (batch, time, "
                f"features) with at least 2 time steps. Received shape {shape}. Give a recurrent "
                "layer `return_sequences=True`, and stack the ends of a transition on axis 1."
            )
        weights = ops.ones_like(features[:, 1:, 0], dtype="float32")
        weights = weights / ops.cast(ops.shape(weights)[1], "float32")
        if sample_weight is None:
            return weights
        sample_weight = ops.cast(sample_weight, "float32")
        return weights * select_pair_weights(sample_weight, shape[1])

    def get_weights(self, target: Tensor) -> Tensor:
        return target

    def get_run_length(self, target: Tensor) -> Tensor:
        return ops.ones((), "int32")

    def find_pairs(self, target: Tensor, features: Tensor) -> Pairs:
        return Pairs(features, features[:, 1:] - features[:, :-1], target, is_valid=None)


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


def get_pairing(time_axis: int | None) -> SamplerPairing | ClipPairing:
    return SamplerPairing() if time_axis is None else ClipPairing()


def prepare_target(
    time_axis: int | None, y_true: Tensor, features: Tensor, sample_weight: Tensor, caller_name: str
) -> Tensor:
    """Validate the arguments of a loss or metric, and return the target of its pairing."""
    with restore_model_on_error():
        if private.has_mask(features):
            raise TypeError(
                f"`{caller_name}` takes no mask. Leave the masked rows out of the data."
            )
        return get_pairing(time_axis).prepare_target(y_true, features, sample_weight, caller_name)
