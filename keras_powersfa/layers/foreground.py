"""Background removal for video frames."""

from typing import Any

import keras
from keras import ops


@keras.saving.register_keras_serializable("keras_powersfa")
class Foreground(keras.layers.Layer):
    """Keeps each pixel that differs from the background, and sets the others to zero.

    Subtracting the background would make an object's values depend on its position. `PowerSFA`
    sets the weights: `median_frame` is the background, `tolerance` the per-pixel deviation at which
    half of a value is kept, and `min_intensity` the per-channel minimum, which is subtracted.
    """

    def build(self, input_shape: tuple[int, ...]) -> None:
        def add_constant(name: str, shape: tuple[int, ...]) -> Any:
            return self.add_weight(name=name, shape=shape, initializer="ones", trainable=False)

        self.median_frame = add_constant("median_frame", input_shape[1:])
        self.tolerance = add_constant("tolerance", input_shape[1:])
        self.min_intensity = add_constant("min_intensity", input_shape[-1:])

    def call(self, frames: Any) -> Any:
        distance = ops.square((frames - self.median_frame) / self.tolerance)
        distance = ops.square(ops.max(distance, axis=-1, keepdims=True))
        return (1 - 1 / (1 + distance)) * (frames - self.min_intensity)

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return input_shape
