"""The fixed first layers of the default network, which reduce wide rows to a few hundred inputs.

They are fitted in closed form, so training can run on cached encodings.
"""

import math
from typing import NamedTuple

import keras
import numpy as np
from keras import KerasTensor, layers

from keras_powersfa.estimator.datasets import Dataset
from keras_powersfa.estimator.models.blocks import build_linear_units, flatten_units
from keras_powersfa.estimator.preprocessing.pca import fit_pca
from keras_powersfa.estimator.preprocessing.scaling import is_channels_first
from keras_powersfa.layers import Foreground

_TABLE_COMPONENTS, _IMAGE_COMPONENTS, _FOREGROUND_COMPONENTS = 192, 96, 160
# Larger frames are downsampled: the leading components hold no finer detail.
_MAX_PIXELS = 64 * 64
_BACKGROUND_FRAMES = 512
# A pixel is foreground beyond this many median absolute deviations from the background, plus
# this fraction of the RMS deviation of all pixels.
_FOREGROUND_DEVIATIONS, _MIN_FOREGROUND_CONTRAST = 4.0, 0.05


class Encoding(NamedTuple):
    """The encoder's outputs, by whether they are linear in its input."""

    linear: list[KerasTensor]
    nonlinear: list[KerasTensor]


def encode_table(
    inputs: KerasTensor, dataset: Dataset, min_count: int, weights: np.ndarray | float = 1.0
) -> Encoding:
    """Project on the principal components of the scaled columns, multiplied by `weights`."""
    pca = fit_pca(dataset, max(_TABLE_COMPONENTS, min_count), weights)
    return Encoding(build_linear_units("components", inputs, pca.matrix * weights), [])


def encode_images(inputs: KerasTensor, dataset: Dataset, min_count: int) -> Encoding:
    """Project on the principal components of the frames, and on those of their foreground."""
    frames = _build_frames(inputs)
    pixels = flatten_units(frames)
    foreground = flatten_units(_build_foreground(inputs, frames, dataset))

    def project_on_components(name: str, values: KerasTensor, count: int) -> list[KerasTensor]:
        encoded = dataset.attach_encoder(keras.Model(inputs, values), max_values=0)
        return build_linear_units(name, values, *fit_pca(encoded, count))

    return Encoding(
        project_on_components("components", pixels, max(_IMAGE_COMPONENTS, min_count)),
        project_on_components("foreground_components", foreground, _FOREGROUND_COMPONENTS),
    )


def _build_frames(inputs: KerasTensor) -> KerasTensor:
    """Convert to channels-last frames of at most `_MAX_PIXELS` pixels."""
    frames, shape = inputs, inputs.shape[1:]
    if len(shape) == 2:
        frames = layers.Reshape((*shape, 1), dtype="float32")(frames)
    elif is_channels_first(shape):
        frames = layers.Permute((2, 3, 1), dtype="float32")(frames)
    if (factor := math.ceil(math.sqrt(frames.shape[1] * frames.shape[2] / _MAX_PIXELS))) > 1:
        frames = layers.AveragePooling2D(
            factor, padding="same", data_format="channels_last", dtype="float32"
        )(frames)
    return frames


def _build_foreground(inputs: KerasTensor, frames: KerasTensor, dataset: Dataset) -> KerasTensor:
    """Mask the background, which is estimated as the median frame."""
    if frames is not inputs:
        dataset = dataset.attach_encoder(keras.Model(inputs, frames), max_values=0)
    sample = np.concatenate(list(dataset.iter_inputs(dataset.sample_rows(_BACKGROUND_FRAMES))))
    background = np.median(sample, axis=0)
    deviations = np.abs(sample - background)
    min_tolerance = _MIN_FOREGROUND_CONTRAST * np.sqrt(np.mean(deviations**2)) or 1.0
    tolerance = _FOREGROUND_DEVIATIONS * np.median(deviations, axis=0) + min_tolerance
    layer = Foreground(dtype="float32", name="foreground")
    outputs = layer(frames)
    layer.set_weights([background, tolerance, sample.min(axis=(0, 1, 2))])
    return outputs
