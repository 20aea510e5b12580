"""Rejects or skips the training batches that are too small for a `Whitening` layer."""

import keras
from keras import ops

from keras_powersfa._backend import Tensor, keras_hooks
from keras_powersfa._backend.ops import check_condition
from keras_powersfa._backend.replicas import get_replica_count, sum_over_replicas
from keras_powersfa._data.caller_warnings import warn

# With fewer rows per feature, whitening a batch biases the slow features.
MIN_UNBIASED_ROWS_PER_FEATURE = 4


class BatchSizeCheck:
    """Checks the batch size of one layer.

    In `fit`, a short batch may be the remainder of an epoch, and TensorFlow traces the step without
    a batch size. So the step records the size, and the check follows the first epoch. Samplers,
    whose batches are equal, and custom loops are checked in the step.

    Attributes:
        max_row_count: The rows in the largest batch since `reset`, over all replicas.
    """

    def __init__(self, width: int, has_gamma: bool, observer: keras_hooks.FitObserver) -> None:
        self._width, self._observer = width, observer
        # With only one row more than features, all white batches are the same up to a rotation.
        self._min_row_count = 2 if has_gamma else width + 2
        self._min_unbiased_row_count = 2 if has_gamma else MIN_UNBIASED_ROWS_PER_FEATURE * width
        self.max_row_count = keras.Variable(
            "zeros",
            (),
            "float32",
            trainable=False,
            autocast=False,
            aggregation="only_first_replica",
            name="max_row_count",
        )

    def reset(self) -> None:
        self.max_row_count.assign(0.0)

    def check_batch(self, rows: Tensor) -> Tensor | None:
        """Return whether to train on `rows`, or `None` if the step does so in any case."""
        row_count = rows.shape[0] * get_replica_count() if isinstance(rows.shape[0], int) else None
        if row_count is not None and row_count >= self._min_unbiased_row_count:
            self.max_row_count.assign(float(row_count))
            return None
        is_observed = keras_hooks.is_fit_observed(self._observer)
        if is_observed:
            count = sum_over_replicas(ops.cast(ops.shape(rows)[0], "float32"))
            max_count = ops.maximum(self.max_row_count.value, count)
            self.max_row_count.assign(max_count)
            if not keras_hooks.is_fit_on_sampler():
                is_remainder = (count < self._min_unbiased_row_count) & (count <= max_count / 2)
                return (count >= self._min_row_count) & ~is_remainder
        if row_count is not None:
            with keras_hooks.restore_model_on_error():
                self._require_row_count(row_count)
            if not is_observed:
                self._warn_about_bias(row_count)
        return None

    def check_dynamic_size(self, rows: Tensor, value: Tensor, row_count: Tensor) -> Tensor:
        """Return `value`, after a check in the graph if `check_batch` saw no size of `rows`."""
        if isinstance(rows.shape[0], int):
            return value
        return check_condition(value, row_count >= self._min_row_count, self._format_error())

    def check_largest_batch(self) -> None:
        if row_count := int(self.max_row_count.numpy()):
            self._require_row_count(row_count)
            self._warn_about_bias(row_count)

    def _require_row_count(self, row_count: int) -> None:
        if row_count < self._min_row_count:
            raise ValueError(f"{self._format_error()} Received {row_count} rows.")

    def _format_error(self) -> str:
        return (
            f"The batch is too small: whitening {self._width} features takes at least "
            f"{self._min_row_count} rows. Use batch_size={8 * self._width} or more (best "
            f"{32 * self._width}), or fewer features. A Keras model can also train without "
            "`Whitening`, on `PenalizedSlownessLoss`."
        )

    def _warn_about_bias(self, row_count: int) -> None:
        if row_count < self._min_unbiased_row_count:
            warn(
                f"The batch size of {row_count} rows is small for whitening {self._width} "
                f"features, which biases slow features. Raise `batch_size` to {8 * self._width} "
                "rows or more, or use fewer features. A Keras model can also train without "
                "`Whitening`, on `PenalizedSlownessLoss`."
            )
