"""Describes a network and how to train it."""

import random
from collections.abc import Hashable
from typing import NamedTuple, Protocol

import keras

from keras_powersfa.estimator.settings import Settings
from keras_powersfa.layers.batch_size import MIN_UNBIASED_ROWS_PER_FEATURE
from keras_powersfa.losses import LogSlownessLoss, PenalizedSlownessLoss

# A batch has to estimate the covariance of all outputs.
_DEFAULT_ROWS_PER_OUTPUT, _MIN_ROWS_PER_OUTPUT = 12, 8
_UNITS_PER_OUTPUT = 3
LONG_EPOCH_STEPS = 100
# A batch consists of whole runs of up to this many rows.
_RUN_LENGTH = 4


class Architecture(Protocol):
    """The trainable layers, whose outputs are the hidden units that the readout combines."""

    @property
    def cache_key(self) -> Hashable:
        """Equal for two architectures if their backbones differ only in their variables."""

    def build_backbone(self, rng: random.Random) -> keras.Model: ...


class TrainingConfig(NamedTuple):
    """Settings of the training loop.

    Attributes:
        output_count: Outputs to train. It exceeds `Settings.candidate_count`: without spare
            outputs, any moderately slow features are a local optimum.
    """

    output_count: int
    batch_size: int
    learning_rate: float
    weight_decay: float | None
    initial_gain: float
    loss: type[keras.losses.Loss]
    steps_per_epoch: int
    momentum: float

    @property
    def whitens_batches(self) -> bool:
        return self.loss is not PenalizedSlownessLoss


class ModelConfig(NamedTuple):
    """A network to train.

    Attributes:
        encoder: The fixed layers between the scaled rows and the backbone, if any.
        linear_count: The number of leading hidden units that are linear in the input.
    """

    encoder: keras.Model | None
    architecture: Architecture
    linear_count: int
    training: TrainingConfig


class Defaults(NamedTuple):
    """Default hyperparameters for one type of input.

    Attributes:
        spare_output_count: The minimum number of outputs beyond the requested ones.
        learning_rate: About the highest at which training is stable.
        initial_gain: Multiplies the initial weights that read the inputs. A small value keeps
            irrelevant columns out of the features.
        steps_per_epoch: The steps between evaluations. Progress within them keeps training going.
        batch_size: Larger batches bias the loss less, and are cheap for narrow rows.
    """

    spare_output_count: int
    batch_size: int
    learning_rate: float
    weight_decay: float | None
    initial_gain: float = 1.0
    min_width: int = 64
    loss: type[keras.losses.Loss] = LogSlownessLoss
    steps_per_epoch: int = 32

    def configure_training(self, settings: Settings) -> TrainingConfig:
        """Combine these defaults with the parameters that the user has set."""
        count, batch_size = settings.candidate_count, settings.batch_size
        output_count = count + max(self.spare_output_count, count // 4)
        loss, initial_gain = self.loss, self.initial_gain
        if batch_size is None:
            batch_size = max(self.batch_size, _DEFAULT_ROWS_PER_OUTPUT * output_count)
        elif batch_size < MIN_UNBIASED_ROWS_PER_FEATURE * count:
            # In larger batches, whitening fewer spare outputs does as well.
            loss, initial_gain = PenalizedSlownessLoss, 1.0
        else:
            output_count = min(output_count, max(count, batch_size // _MIN_ROWS_PER_OUTPUT))
        # Smaller batches are noisier, so they take more steps at a lower rate.
        step_count = LONG_EPOCH_STEPS if batch_size < self.batch_size else self.steps_per_epoch
        learning_rate = self.learning_rate * self.steps_per_epoch / step_count
        return TrainingConfig(
            output_count=output_count,
            batch_size=batch_size - batch_size % _RUN_LENGTH,
            learning_rate=settings.learning_rate or learning_rate,
            weight_decay=self.weight_decay,
            initial_gain=initial_gain,
            loss=loss,
            steps_per_epoch=step_count,
            momentum=0.95 if step_count == LONG_EPOCH_STEPS else 0.9,
        )

    def get_min_width(self, training: TrainingConfig) -> int:
        return max(self.min_width, _UNITS_PER_OUTPUT * training.output_count)
