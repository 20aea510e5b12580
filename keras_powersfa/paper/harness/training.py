"""The training loop and its configuration, shared by all experiments."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

import keras
from tqdm import tqdm
from tqdm.keras import TqdmCallback

from keras_powersfa._backend import tf
from keras_powersfa.batches.base import RunBatches
from keras_powersfa.losses import SlownessLoss

PAPER_LEARNING_RATE = 0.002
"""Section 5 uses Keras's defaults for Nadam, and this was the default learning rate in 2018."""


@dataclasses.dataclass(frozen=True)
class TrainingConfig:
    """Hyperparameters for training a network with Nadam. The field names are stored in results.

    Attributes:
        steps: The number of batches, rounded up to whole epochs.
        batch_size: Rows per batch.
        learning_rate: The initial value of a cosine decay to zero. None means a constant
            `PAPER_LEARNING_RATE`.
        clipnorm: The maximum global norm of the gradient.
        epoch_steps: Batches per epoch. The loss is recorded once per epoch.
    """

    steps: int
    batch_size: int = 512
    learning_rate: float | None = None
    clipnorm: float | None = None
    epoch_steps: int = 100

    def train_model(
        self,
        model: keras.Model,
        make_batches: Callable[..., RunBatches],
        loss: keras.losses.Loss | None = None,
        callbacks: Iterable[keras.callbacks.Callback] = (),
    ) -> list[float]:
        """Trains with a progress bar, and returns the loss per epoch. It does not calibrate.

        Args:
            model: The network.
            make_batches: Returns a sampler, given the keyword arguments `batch_size` and `steps`.
            loss: By default `SlownessLoss()`.
            callbacks: Passed to `model.fit`.
        """
        learning_rate = PAPER_LEARNING_RATE
        if self.learning_rate is not None:
            learning_rate = keras.optimizers.schedules.CosineDecay(self.learning_rate, self.steps)
        epoch_steps = min(self.steps, self.epoch_steps)
        epochs = math.ceil(self.steps / epoch_steps)
        batches = make_batches(batch_size=self.batch_size, steps=epochs * epoch_steps)
        is_tabular = len(model.input_shape) == 2
        model.compile(
            keras.optimizers.Nadam(learning_rate, global_clipnorm=self.clipnorm),
            SlownessLoss() if loss is None else loss,
            steps_per_execution=epoch_steps if is_tabular else 1,
            # XLA removes a small step's overhead, but its convolutions on a CPU are slower.
            jit_compile=True if is_tabular and tf else "auto",
        )
        progress_bar = TqdmCallback(epochs, verbose=0, tqdm_class=tqdm, leave=False, mininterval=1)
        data = _make_input_pipeline(batches) if tf else batches
        options = {"epochs": epochs, "steps_per_epoch": epoch_steps, "verbose": 0, "shuffle": False}
        return model.fit(data, callbacks=[*callbacks, progress_bar], **options).history["loss"]


def _make_input_pipeline(batches: RunBatches) -> Any:
    """Keras's own pipeline has an autotuning thread, which can double the time of a short `fit`."""
    specs = keras.tree.map_structure(tf.type_spec_from_value, batches[0])
    options = tf.data.Options()
    options.autotune.enabled = False
    pipeline = tf.data.Dataset.from_generator(lambda: iter(batches), output_signature=specs)
    return pipeline.prefetch(4).with_options(options)


def refresh_batch_normalization(backbone: keras.Model, batches: Iterable[Any]) -> None:
    """Replaces the moving statistics, which lag behind the weights, by averages over `batches`."""
    layers = [w for w in backbone.layers if isinstance(w, keras.layers.BatchNormalization)]
    momenta = [layer.momentum for layer in layers]
    for batch_index, batch in enumerate(batches if layers else []):
        for layer in layers:
            layer.momentum = batch_index / (batch_index + 1)
        backbone(batch, training=True)
    for layer, momentum in zip(layers, momenta, strict=True):
        layer.momentum = momentum
