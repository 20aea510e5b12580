"""The outlier handling of a fitted estimator, as part of its Keras model."""

from typing import Any

import keras
from keras import ops


@keras.saving.register_keras_serializable("keras_powersfa")
class BoundedInput(keras.layers.Layer):
    """Clips each value to `[low, high]`; outside `[missing_low, missing_high]`, outputs `fill`.

    The estimators set those five weights, in the order `low`, `high`, `missing_low`,
    `missing_high`, `fill`.

    Args:
        shape: The shape of each weight, which is broadcast against the input.
    """

    def __init__(self, shape: tuple[int, ...], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shape = tuple(shape)

    def build(self, input_shape: tuple[int, ...]) -> None:
        self.low, self.high, self.missing_low, self.missing_high, self.fill = (
            self.add_weight(name=name, shape=self.shape, initializer="zeros", trainable=False)
            for name in ("low", "high", "missing_low", "missing_high", "fill")
        )

    def call(self, inputs: Any) -> Any:
        is_missing = ops.logical_or(
            ops.less(inputs, self.missing_low), ops.greater(inputs, self.missing_high)
        )
        clipped = ops.minimum(ops.maximum(inputs, self.low), self.high)
        return ops.where(is_missing, ops.convert_to_tensor(self.fill), clipped)

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"shape": self.shape}
