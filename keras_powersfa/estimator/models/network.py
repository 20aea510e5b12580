"""The model that is trained, a backbone and a linear readout, and its description."""

import random
from dataclasses import replace
from typing import NamedTuple, Protocol, TypeVar

import keras
import numpy as np

from keras_powersfa._data.chunking import get_chunk_size, get_inference_chunk_size
from keras_powersfa.estimator.datasets import MAX_CACHED_VALUES, Dataset
from keras_powersfa.estimator.models.blocks import make_dense
from keras_powersfa.estimator.settings import TrainingConfig

DatasetT = TypeVar("DatasetT", bound=Dataset)


class Architecture(Protocol):
    """The trainable layers, whose outputs are the hidden units that the readout combines.

    Two architectures are equal if their backbones differ only in their variables.
    """

    def build_backbone(self, rng: random.Random) -> keras.Model: ...


class ModelConfig(NamedTuple):
    """A network to train.

    Attributes:
        encoder: The fixed layers between the scaled rows and the backbone, if any.
        linear_count: The number of leading hidden units that are linear in the input.
        is_custom: Whether the backbone contains a user's layers.
        is_restricted: Whether it learns few functions of one source, and so gets no harmonics.
    """

    encoder: keras.Model | None
    architecture: Architecture
    linear_count: int
    training: TrainingConfig
    is_custom: bool = False
    is_restricted: bool = False


class Network:
    """One instance of a `ModelConfig`.

    Attributes:
        backbone: Maps encoded rows to hidden units.
        model: The backbone and the readout.
    """

    def __init__(self, config: ModelConfig, rng: random.Random) -> None:
        self.backbone = config.architecture.build_backbone(rng)
        width, gain = config.training.output_count, config.training.initial_gain
        use_bias = not config.training.whitens_batches
        self._readout = make_dense(rng, "readout", width, use_bias=use_bias, gain=gain)
        inputs = keras.Input(self.backbone.input_shape[1:], dtype="float32")
        self.model = keras.Model(inputs, self._readout(self.backbone(inputs)))

    def get_readout_matrix(self) -> np.ndarray:
        """Return the readout's weights, with shape (outputs, hidden units)."""
        return self._readout.get_weights()[0].T


def encode_dataset(dataset: DatasetT, config: ModelConfig, encoder_count: int = 1) -> DatasetT:
    """Return the dataset of the backbone's inputs, for one of `encoder_count` encoders."""
    row_size = dataset.recordings.row_size
    if config.is_custom:
        # Its activations can be far larger than its input, but a batch is known to fit.
        chunk_size = get_chunk_size(row_size, config.training.batch_size)
    else:
        chunk_size = get_inference_chunk_size(row_size)
    max_values = MAX_CACHED_VALUES // encoder_count
    return replace(dataset, chunk_size=chunk_size).attach_encoder(config.encoder, max_values)
