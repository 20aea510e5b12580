"""Backend-specific code, and all access to the internals of Keras."""

from typing import Any

import keras

Tensor = Any
BACKEND = keras.config.backend()
