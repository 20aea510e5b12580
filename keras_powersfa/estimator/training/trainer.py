"""The training path that series and graphs share."""

from typing import Any

import keras
from tqdm import tqdm

from keras_powersfa._backend import private
from keras_powersfa.calibration import calibrate
from keras_powersfa.estimator.datasets import Dataset
from keras_powersfa.estimator.models.config import ModelConfig
from keras_powersfa.estimator.models.network import Network
from keras_powersfa.estimator.settings import Settings
from keras_powersfa.estimator.training.schedule import Schedule
from keras_powersfa.estimator.training.trainer_cache import STEPS_PER_EPOCH, acquire_trainer
from keras_powersfa.estimator.training.variables import get_values, reset_optimizer, set_values
from keras_powersfa.layers import Whitening


class _ScheduleCallback(keras.callbacks.Callback):
    def __init__(self, schedule: Schedule, network: Network, progress: tqdm) -> None:
        super().__init__()
        self.schedule, self.network, self.progress = schedule, network, progress

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.model.optimizer.learning_rate = self.schedule.get_rate(epoch)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        model = self.model  # On JAX, reading this attribute writes the weights back to the layers.
        self.schedule.end_epoch(self.network, epoch)
        model.stop_training = epoch + 1 >= self.schedule.decay_epochs.stop
        self.progress.update()


def open_progress_bar(settings: Settings) -> tqdm:
    return tqdm(desc="PowerSFA", unit=" epochs", delay=5, disable=not settings.verbose)


def train_network(
    network: Network,
    config: ModelConfig,
    dataset: Dataset,
    schedule: Schedule,
    settings: Settings,
    progress: tqdm,
) -> None:
    """Train `network` in place on `dataset`, a result of `encode_dataset`."""
    step_count = settings.max_epochs * STEPS_PER_EPOCH
    # The whiteness penalty compares different runs, so it needs many short ones.
    options = {} if config.training.whitens_batches else {"run_length": 2}
    batches = dataset.make_batches(config.training.batch_size, step_count, settings.seed, **options)
    with acquire_trainer(config, batches) as trainer:
        model = trainer.network.model
        set_values(model, get_values(network.model))
        reset_optimizer(model.optimizer)
        schedule.begin_training(trainer.network)
        model.fit(
            trainer.feeder.load(batches),
            epochs=settings.max_epochs,
            steps_per_epoch=STEPS_PER_EPOCH,
            callbacks=[_ScheduleCallback(schedule, trainer.network, progress)],
            verbose=0,
            shuffle=False,
        )
        trainer.feeder.unload()
        set_values(network.model, get_values(model))
    if any(isinstance(layer, Whitening) for layer in private.get_nested_layers(network.backbone)):
        calibrate(network.model, batches)
