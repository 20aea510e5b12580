"""Rejects or skips the training batches that are too small for a `Whitening` layer."""

import keras
from keras import ops

from keras_powersfa._backend.ops import Tensor, check_condition, is_tracing
from keras_powersfa._backend.replicas import count_rows, get_replica_count
from keras_powersfa._data.caller_warnings import warn

# With fewer rows per feature, whitening a batch biases the slow features.
MIN_UNBIASED_ROWS_PER_FEATURE = 4


class BatchSizeCheck:
    """Tells the short last batch of an epoch, which follows a full one, from a small batch size.

    Attributes:
        row_counts: The rows in the previous batch, and in the last that was no such remainder.
    """

    def __init__(self, width: int, has_gamma: bool) -> None:
        # With only one row more than features, all white batches are the same up to a rotation.
        self._width, self._min_count = width, 2 if has_gamma else width + 2
        self._min_unbiased_count = 2 if has_gamma else MIN_UNBIASED_ROWS_PER_FEATURE * width
        self._has_warned = False
        self._advice = (
            f"Use batch_size={8 * width} or more (best {32 * width}), or fewer features. A Keras "
            "model can also train without `Whitening`, on `PenalizedSlownessLoss`."
        )
        self._error = (
            f"The batch is too small: whitening {width} features takes at least "
            f"{self._min_count} rows. {self._advice}"
        )
        options = {"trainable": False, "autocast": False, "aggregation": "only_first_replica"}
        self.row_counts = keras.Variable("zeros", (2,), "float32", name="row_counts", **options)

    def check_batch(self, rows: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return whether to train on `rows`, and their loss if not: 0, or NaN for an error."""
        is_static = mask is None and isinstance(rows.shape[0], int)
        if is_static and (count := rows.shape[0] * get_replica_count()) >= self._min_unbiased_count:
            self.row_counts.assign(ops.full((2,), count, "float32"))
            return True, 0.0
        count = count_rows(rows, mask, "float32")
        previous_count, batch_size = ops.unstack(self.row_counts.value, 2)
        is_enough = count >= self._min_count
        is_short = (count < self._min_unbiased_count) & (count <= previous_count / 2)
        is_remainder = (count < previous_count) & (is_short | ~is_enough)
        self.row_counts.assign(ops.stack([count, ops.where(is_remainder, batch_size, count)]))
        if is_static and not is_tracing():
            self.report_batch_size()
        zero = ops.zeros((), rows.dtype)
        loss = check_condition(zero, is_enough | is_remainder, self._error)
        return is_enough & ~is_remainder, loss

    def report_batch_size(self, *, raises: bool = True) -> None:
        """Raise or warn about the recorded batch size, which a compiled step cannot do."""
        count = int(self.row_counts.numpy()[1])
        if raises and 0 < count < self._min_count:
            raise ValueError(f"{self._error} Received {count} rows.")
        if 0 < count < self._min_unbiased_count and not self._has_warned:
            self._has_warned = True
            warn(
                f"The batch size of {count} rows is small for whitening {self._width} features, "
                f"which biases slow features. {self._advice}"
            )

    def reset_counts(self) -> None:
        self.row_counts.assign(ops.zeros((2,), "float32"))
        self._has_warned = False
