"""Wrappers of private Keras and TensorFlow names. Importing this module accesses none of them."""

from collections.abc import Generator
from typing import Any

import keras

from keras_powersfa._backend import tf


def is_inferring_shapes() -> bool:
    """Return whether Keras is calling a layer on placeholder values to infer shapes."""
    return keras.src.backend.common.in_symbolic_scope()


def is_in_stateless_scope() -> bool:
    return keras.src.backend.common.in_stateless_scope()


def is_tensorflow_in_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def get_nested_layers(layer: keras.Layer) -> list[keras.Layer]:
    """Return `layer` and all layers inside it, at any depth."""
    return list(layer._flatten_layers())


def get_data_adapter(x: Any, weights: Any = None, batch_size: int | None = None) -> Any:
    """Return the adapter with which `evaluate` would read `x`; it shards between processes."""
    # Keras's array adapter cannot pack weights without a target, so they are the target too.
    return keras.src.trainers.data_adapters.get_data_adapter(x, weights, weights, batch_size)


def is_array_data(data: Any) -> bool:
    """Return whether `fit` would slice `data` into batches itself."""
    return keras.src.trainers.data_adapters.array_data_adapter.can_convert_arrays(data)


def iter_numpy_batches(adapter: Any) -> Generator[tuple[Any, Any, Any], None, None]:
    """Yield `(x, y, sample_weight)` for one pass, without calling a dataset's epoch methods."""
    try:
        yield from map(keras.utils.unpack_x_y_sample_weight, adapter.get_numpy_iterator())
    finally:
        if getattr(adapter, "enqueuer", None) is not None:
            adapter.enqueuer.stop()


def mark_lower_as_better(metric: keras.Metric) -> None:
    """Tell `EarlyStopping` and `ModelCheckpoint` that lower values of `metric` are better."""
    metric._direction = "down"


def set_tensor_attribute(tensor: Any, name: str, value: Any) -> None:
    """Store `value` on `tensor` under `name`, as Keras does with masks."""
    keras.src.backend.common.tensor_attributes.set_tensor_attr(tensor, name, value)


def get_tensor_attribute(tensor: Any, name: str) -> Any:
    """Return the value that `set_tensor_attribute` stored, or `None`."""
    return keras.src.backend.common.tensor_attributes.get_tensor_attr(tensor, name)
