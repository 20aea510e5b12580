"""Backend-specific code, and all access to the internals of Keras."""

from importlib import import_module
from typing import Any

import keras

Tensor = Any
BACKEND = keras.config.backend()
# Only the active backend is imported. The other two are None.
tf: Any = import_module("tensorflow") if BACKEND == "tensorflow" else None
jax: Any = import_module("jax") if BACKEND == "jax" else None
torch: Any = import_module("torch") if BACKEND == "torch" else None
