"""The outlier handling of a fitted estimator, as part of its Keras model."""

import math
from functools import reduce
from typing import Any

import keras
from keras import ops

# The magnitudes of the usual missing-value codes: nines, the limits of integer types, and last
# the threshold from which any value is a code. Stored models depend on this list.
STANDARD_CODES = (
    *(999, 999.9, 999.99, 9999, 9999.9, 99_999, 99_999.9, 999_999, 9_999_999),
    *(2**15 - 1, 2**15, 2**16 - 1, 2**31, 2**32),
    1e20,
)


@keras.saving.register_keras_serializable("keras_powersfa")
class BoundedInput(keras.layers.Layer):
    """Replaces missing values by `fill`, and clips the others to `[low, high]`.

    Only a value outside `[missing_low, missing_high]` can be missing. Where `low` equals `high`,
    the input is ignored and may be NaN. The estimators set the weights, in the order `low`,
    `high`, `missing_low`, `missing_high`, `fill` and, with `codes_only`, `codes`.

    Args:
        shape: The shape of each weight, which is broadcast against the input.
        codes_only: Whether a missing value must also equal one of `STANDARD_CODES` in magnitude,
            or one of the two entries of `codes`.
    """

    def __init__(self, shape: tuple[int, ...], codes_only: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shape, self.codes_only = tuple(shape), codes_only

    def build(self, input_shape: tuple[int, ...]) -> None:
        def add_constant(name: str, shape: tuple[int, ...]) -> Any:
            return self.add_weight(name=name, shape=shape, initializer="zeros", trainable=False)

        self.low, self.high, self.missing_low, self.missing_high, self.fill = (
            add_constant(name, self.shape)
            for name in ("low", "high", "missing_low", "missing_high", "fill")
        )
        if self.codes_only:
            self.codes = add_constant("codes", (2, *self.shape))

    def call(self, inputs: Any) -> Any:
        # tf2onnx converts any other `where` to products, through which NaN would pass.
        replacement = ops.where(ops.equal(self.low, self.high), self.fill.value, math.nan)
        inputs = ops.where(ops.isnan(inputs), replacement, inputs)
        is_missing = ops.less(inputs, self.missing_low) | ops.greater(inputs, self.missing_high)
        if self.codes_only:
            magnitudes = ops.minimum(ops.abs(inputs), STANDARD_CODES[-1])
            matches = [ops.equal(magnitudes, float(code)) for code in STANDARD_CODES]
            matches += [ops.equal(inputs, self.codes[index]) for index in range(2)]
            is_missing = ops.logical_and(is_missing, reduce(ops.logical_or, matches))
        clipped = ops.minimum(ops.maximum(inputs, self.low), self.high)
        return ops.where(is_missing, ops.convert_to_tensor(self.fill), clipped)

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"shape": self.shape, "codes_only": self.codes_only}
