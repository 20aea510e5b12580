"""The quadratic expansion of the paper's Appendix B."""

from typing import Any

import keras
import numpy as np
from keras import ops

MAX_INPUT_WIDTH = 4096


@keras.saving.register_keras_serializable(package="keras_powersfa")
class QuadraticExpansion(keras.layers.Layer):
    """Expands the last axis into all monomials of degree one and two.

    An input (x₁, …, x_d) becomes (x₁, …, x_d, x₁x₁, x₁x₂, …, x₁x_d, x₂x₂, …, x_d x_d), which is
    MDP's order. That makes d(d + 3)/2 outputs: 594 for 33 inputs. More than 4,096 inputs raise
    an error, as one expanded row would exceed 32 MiB. The layer has no weights.

    Args:
        unit_norm: Whether to scale each expanded row to length 1, as the paper does to keep
            stacked expansions from exploding. A row of zeros stays zero.
        **kwargs: Passed to `keras.layers.Layer`.

    Example:
        >>> QuadraticExpansion()(np.array([[2.0, 3.0]])).shape[-1]  # 2, 3, 4, 6, 9
        5
    """

    def __init__(self, unit_norm: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.unit_norm = unit_norm
        self.supports_masking = True

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        width = _validate_width(input_shape)
        self.input_spec = keras.InputSpec(min_ndim=2, axes={-1: width})

    def call(self, inputs: Any) -> Any:
        x = ops.cast(inputs, self.compute_dtype)
        if not self.unit_norm:
            return ops.concatenate([x, _compute_pair_products(x, x)], axis=-1)

        # With x = max_abs · u, the expansion is proportional to (u, max_abs · uu). Normalising
        # that form cannot overflow or underflow, and sums over the d inputs only.
        max_abs = ops.stop_gradient(ops.max(ops.abs(x), axis=-1, keepdims=True))
        max_abs = ops.where(max_abs > 0, max_abs, ops.ones_like(max_abs))
        u = x / max_abs
        linear_scale, quadratic_scale = 1 / ops.maximum(max_abs, 1), ops.minimum(max_abs, 1)
        dtype = keras.backend.result_type(self.compute_dtype, "float32")
        squares = ops.square(ops.cast(u, dtype))
        square_sum = ops.sum(squares, axis=-1, keepdims=True)
        product_sum = (square_sum * square_sum + ops.sum(squares * squares, -1, keepdims=True)) / 2
        length_squared = ops.cast(linear_scale * linear_scale, dtype) * square_sum
        length_squared += ops.cast(quadratic_scale * quadratic_scale, dtype) * product_sum
        # Only a row of zeros has a length below 1.
        scaled = u * ops.cast(ops.rsqrt(ops.maximum(length_squared, 0.5)), self.compute_dtype)
        products = _compute_pair_products(quadratic_scale * scaled, u)
        return ops.concatenate([linear_scale * scaled, products], axis=-1)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        width = _validate_width(input_shape)
        return (*input_shape[:-1], width * (width + 3) // 2)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "unit_norm": self.unit_norm}


def _compute_pair_products(left: Any, right: Any) -> Any:
    """Return leftᵢ · rightⱼ for i ≤ j along the last axis."""
    left_indices, right_indices = np.triu_indices(left.shape[-1])
    # Gathering along the first axis copies whole rows, which is much faster than the last.
    rows = ops.take(ops.swapaxes(left, 0, -1), left_indices, axis=0)
    return ops.swapaxes(rows * ops.take(ops.swapaxes(right, 0, -1), right_indices, axis=0), 0, -1)


def _validate_width(input_shape: tuple[int | None, ...]) -> int:
    width = input_shape[-1] if len(input_shape) > 1 else None
    if width is None or width > MAX_INPUT_WIDTH:
        raise ValueError(
            f"QuadraticExpansion needs a batch axis and a last axis of known size, at most "
            f"{MAX_INPUT_WIDTH}; received shape {tuple(input_shape)}. "
            "Put a Dense layer in front of it."
        )
    return width
