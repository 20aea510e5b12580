"""Exports the fitted model that users get as `model_`, as an object and as a file's bytes."""

import tempfile
from functools import cache
from pathlib import Path

import keras
import numpy as np
from keras import layers

from keras_powersfa.estimator.branches import Branch
from keras_powersfa.estimator.models.blocks import concatenate_units, flatten_units, project_units
from keras_powersfa.estimator.preprocessing.scaling import Scaling
from keras_powersfa.layers import BoundedInput, Whitening

# The name of the sub-model that takes scaled rows. Stored estimators contain it.
FEATURE_MODEL_NAME = "slow_features"


def build_feature_model(
    row_shape: tuple[int, ...], branches: list[Branch], mean: np.ndarray
) -> keras.Model:
    """Return the model of scaled rows. The sum of `branches` must be white, with this `mean`."""
    inputs = keras.Input(row_shape, dtype="float32")

    @cache  # Branches can share their first models.
    def apply_models(models: tuple[keras.Model, ...]) -> keras.KerasTensor:
        return models[-1](apply_models(models[:-1])) if models else inputs

    parts = [flatten_units(apply_models(tuple(filter(None, b.models)))) for b in branches]
    whitening = Whitening(dtype="float32", name="whitening")
    readout = np.hstack([branch.matrix for branch in branches])
    outputs = whitening(project_units("readout", concatenate_units(parts), readout, -mean))
    whitening.set_statistics(np.zeros(len(mean)), np.eye(len(mean)))
    return keras.Model(inputs, outputs, name=FEATURE_MODEL_NAME)


def prepend_scaling(feature_model: keras.Model, scaling: Scaling) -> keras.Model:
    """Return the model of raw rows. `Normalization` would clip standard deviations at 1e-7."""
    inputs = keras.Input(feature_model.input_shape[1:], dtype="float32")
    bounded, bounds = inputs, scaling.bounds
    if bounds is not None:
        layer = BoundedInput(bounds.fill.shape, codes_only=True, dtype="float32", name="bounds")
        bounded = layer(inputs)
        layer.set_weights(list(bounds))
    centered = layers.Rescaling(1.0, (-scaling.mean).tolist(), dtype="float32")(bounded)
    scaled = layers.Rescaling(scaling.factor.tolist(), dtype="float32")(centered)
    return keras.Model(inputs, feature_model(scaled), name="power_sfa")


def serialize_model(model: keras.Model) -> bytes:
    """Return the `.keras` file of `model`. Pickling it would store Keras's private module names."""
    with tempfile.TemporaryDirectory() as directory:
        model.save(path := Path(directory, "model.keras"))
        return path.read_bytes()


def deserialize_model(contents: bytes) -> keras.Model:
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "model.keras")).write_bytes(contents)
        # `safe_mode` would add no protection: the enclosing pickle can already run code.
        return keras.saving.load_model(path, compile=False, safe_mode=False)
