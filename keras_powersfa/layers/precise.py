"""A dense layer that multiplies at full precision on every device."""

from typing import Any

import keras
from keras import ops

from keras_powersfa._backend.ops import compute_gelu, is_matmul_rounded, matmul


@keras.saving.register_keras_serializable("keras_powersfa")
class PreciseDense(keras.layers.Dense):
    """`Dense` whose product is as accurate on a GPU as on a CPU.

    A slow feature is often a small difference of large values. Recent GPUs round the factors of
    a plain `Dense` to ten bits, which erases it. The arguments are those of `Dense`.

    Example:
        >>> layer = PreciseDense(1, kernel_initializer="ones")
        >>> float(layer(np.array([[1 + 2**-12, -1]]))[0, 0]) == 2**-12
        True
    """

    def build(self, input_shape: tuple[int, ...]) -> None:
        is_matmul_rounded.cache_clear()
        super().build(input_shape)

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        outputs = matmul(inputs, ops.convert_to_tensor(self.kernel), is_exportable=not training)
        outputs = outputs if self.bias is None else ops.add(outputs, self.bias)
        if self.activation is keras.activations.gelu:
            return compute_gelu(outputs, training)
        return self.activation(outputs)
