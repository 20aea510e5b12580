"""The training path that series and graphs share."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from keras import ops
from sklearn.exceptions import ConvergenceWarning
from tqdm import tqdm

from keras_powersfa._data.caller_warnings import warn
from keras_powersfa.calibration import calibrate
from keras_powersfa.calibration.probe import find_whitening_layers
from keras_powersfa.estimator.datasets import Dataset, SeriesDataset
from keras_powersfa.estimator.models.network import ModelConfig, Network
from keras_powersfa.estimator.settings import Settings
from keras_powersfa.estimator.training import stack
from keras_powersfa.estimator.training.monitor import Monitor
from keras_powersfa.estimator.training.sampler import StackSampler, make_row_reader
from keras_powersfa.estimator.training.schedule import History, Schedule


def train_networks(
    networks: list[Network],
    config: ModelConfig,
    trainings: Sequence[Dataset],
    validations: list[SeriesDataset],
    settings: Settings,
) -> History:
    """Train `networks` in place, each on its own results of `encode_dataset`."""
    models, training = [network.model for network in networks], config.training
    functions = stack.get_stack_functions(config)
    # The whiteness penalty compares different runs, so it needs many short ones.
    options = {} if training.whitens_batches else {"run_length": 2}
    # Larger batches would only repeat rows. Powers of two let other fits reuse the compiled step.
    batch_size = min(training.batch_size, 2 << trainings[0].row_count.bit_length())
    sampler = StackSampler(trainings, batch_size, **options)
    monitor = Monitor(trainings, validations, len(models) * training.steps_per_epoch * batch_size)
    read_rows, rng = make_row_reader(trainings), np.random.default_rng(settings.seed)

    def compute_outputs(state: stack.StackState, rows: np.ndarray) -> np.ndarray:
        outputs = functions.compute_outputs(state.weights, state.buffers, read_rows(rows))
        return ops.convert_to_numpy(outputs)

    state = stack.read_state(models)
    untrained = monitor.evaluate_networks(partial(compute_outputs, state))
    schedule = Schedule[stack.StackState](untrained, training.learning_rate, settings)
    epoch, step_count = 0, training.steps_per_epoch
    with tqdm(desc="PowerSFA", unit=" epochs", delay=5, disable=not settings.verbose) as progress:
        while epoch < schedule.decay_epochs.stop:
            step_numbers = epoch * step_count + np.arange(1, step_count + 1)
            scalars = np.c_[schedule.get_rates(epoch, step_count), step_numbers].astype(np.float32)
            for rows, *arrays in zip(*sampler.draw_batches(step_count, rng), scalars, strict=True):
                tensors = map(ops.convert_to_tensor, arrays)
                state = functions.train_step(state, *tensors, read_rows(rows))
            evaluation = monitor.evaluate_networks(partial(compute_outputs, state))
            state = schedule.end_epoch(epoch, evaluation, state)
            epoch += 1
            progress.update()
    stack.write_state(models, state)
    for network, dataset in zip(networks, trainings, strict=True):
        if find_whitening_layers(network.backbone):
            calibrate(network.backbone, dataset.make_batches(batch_size))
    if not schedule.has_converged:
        warn(f"Slowness was still improving after max_epochs={epoch}.", ConvergenceWarning)
    return schedule.history
