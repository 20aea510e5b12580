"""The learning rate: a warm-up, a constant phase, and a linear decay to zero."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import keras
import numpy as np

from keras_powersfa._closed_form.slowness import MIN_DELTA
from keras_powersfa.estimator.models.network import Network
from keras_powersfa.estimator.settings import Settings
from keras_powersfa.estimator.training.monitors import Monitor
from keras_powersfa.estimator.training.variables import get_values, reset_optimizer, set_values

# An epoch makes progress if it lowers the log of the validation Δ-values by `_MIN_MEAN_GAIN` on
# average, or one of them by `_MIN_SINGLE_GAIN`, per network that has to repeat that epoch.
# So does one that lowers those of the requested features by a standard error on average.
_MIN_MEAN_GAIN, _MIN_SINGLE_GAIN = 0.015, 0.15
# Epochs without progress before the decay starts, for one network.
_TIMEOUT_EPOCHS = 4
# While a requested feature is above this Δ, the timeout is longer: a network can stay near the Δ of
# noise for several epochs before it finds a source.
_PLATEAU_DELTA, _PLATEAU_TIMEOUT_EPOCHS = 1.5, 8
# The factor between the rates of warm-up epochs. On small data sets, one of these is the best.
_WARM_UP_FACTOR = 0.2
# A mean log Δ within this of the best is noise, and the later epoch is preferred.
_SCORE_TOLERANCE = 0.03


class TrainingResult(NamedTuple):
    history: dict[str, list[float]]
    has_converged: bool


@dataclass
class Schedule:
    """A fixed schedule. The training stops at the end of `decay_epochs`."""

    peak_rate: float
    warm_up_epochs: int
    decay_epochs: range

    def get_rate(self, epoch: int) -> float:
        if epoch < self.warm_up_epochs:
            return self.peak_rate * _WARM_UP_FACTOR ** (self.warm_up_epochs - epoch)
        elapsed = max(epoch - self.decay_epochs.start + 0.5, 0)
        return self.peak_rate * (1 - elapsed / len(self.decay_epochs))

    def begin_training(self, network: Network) -> None:
        pass

    def end_epoch(self, network: Network, epoch: int) -> None:
        pass


class AdaptiveSchedule(Schedule):
    """Starts the decay when the validation Δ-values stall, and undoes epochs that overfit.

    Args:
        monitor: Evaluates the network after each epoch.
        peak_rate: The learning rate of the constant phase.
        settings: The estimator's parameters.
        network_count: How many networks will follow this schedule. Averaging them removes noise
            that a single network needs more epochs to remove.
    """

    def __init__(
        self, monitor: Monitor, peak_rate: float, settings: Settings, network_count: int = 1
    ) -> None:
        self._timeout = math.ceil(_TIMEOUT_EPOCHS / math.sqrt(network_count))
        decay_epochs = range(settings.max_epochs // 2, settings.max_epochs)
        super().__init__(peak_rate, min(self._timeout // 2, decay_epochs.start - 1), decay_epochs)
        self._monitor, self._settings, self._network_count = monitor, settings, network_count
        self._history: dict[str, list[float]] = {"loss": [], "val_slowness": []}
        self._has_converged, self._stalled_epochs = False, 0
        self._best_score = self._best_training_score = math.inf
        self._lowest_logs, self._progress_epochs = np.array(math.inf), 0

    def begin_training(self, network: Network) -> None:
        evaluation = self._monitor.evaluate_model(network.unwhitened_model)
        self._untrained_score = self._compute_score(evaluation.training)

    def end_epoch(self, network: Network, epoch: int) -> None:
        evaluation, epoch_count = self._monitor.evaluate_model(network.unwhitened_model), epoch + 1
        reported = slice(self._settings.component_count)
        self._history["loss"].append(float(evaluation.training[reported].mean()))
        self._history["val_slowness"].append(float(evaluation.validation[reported].mean()))
        training_score = self._compute_score(evaluation.training)
        self._best_training_score = min(self._best_training_score, training_score)

        # Use max(training, validation) Δ: a lower validation Δ is sampling noise.
        score = self._compute_score(np.maximum(evaluation.training, evaluation.validation))
        if is_acceptable := score < self._best_score + _SCORE_TOLERANCE:
            self._best_score = min(self._best_score, score)
            self._best_values, self._best_rate = get_values(network.model), self.get_rate(epoch)
        logs = np.log(np.maximum(evaluation.validation, MIN_DELTA))
        if self._is_progress(self._lowest_logs - logs, evaluation.log_errors):
            self._lowest_logs = np.minimum(self._lowest_logs, logs)
            self._progress_epochs = epoch_count

        is_on_plateau = evaluation.validation[reported].max() > _PLATEAU_DELTA
        timeout = _PLATEAU_TIMEOUT_EPOCHS if is_on_plateau else self._timeout
        has_stalled = epoch_count - self._progress_epochs >= timeout
        if has_stalled and epoch < self.decay_epochs.start:
            length = max(self._progress_epochs, self._timeout + self.warm_up_epochs)
            stop = min(epoch_count + length, self._settings.max_epochs)
            self.decay_epochs, self._has_converged = range(epoch_count, stop), True
            self._stalled_epochs = epoch_count - self._progress_epochs
            if not is_acceptable:
                self.peak_rate = self._best_rate
                self._restore_best(network.model)
        elif epoch_count == self.decay_epochs.stop:
            self._require_improvement()
            self._restore_best(network.model)

    def get_result(self) -> TrainingResult:
        return TrainingResult(self._history, self._has_converged)

    def get_replay(self) -> Schedule:
        """Return the schedule for the other networks, without the epochs of the timeout."""
        start = self.decay_epochs.start - self._stalled_epochs
        start = max(start, self.warm_up_epochs + 1)
        return Schedule(
            self.peak_rate, self.warm_up_epochs, range(start, start + len(self.decay_epochs))
        )

    def _is_progress(self, gains: np.ndarray, log_errors: np.ndarray | float) -> bool:
        """Return whether the decrease of the validation log Δ-values is large or significant."""
        shared = gains / self._network_count
        if shared.mean() > _MIN_MEAN_GAIN or shared.max() > _MIN_SINGLE_GAIN:
            return True
        # Stopping above the sampling error would bias timescales beyond their intervals.
        return bool((gains / log_errors)[: self._settings.component_count].mean() > 1)

    def _compute_score(self, deltas: np.ndarray) -> float:
        return float(np.log(np.maximum(deltas[: self._settings.candidate_count], MIN_DELTA)).mean())

    def _restore_best(self, model: keras.Model) -> None:
        set_values(model, self._best_values)
        reset_optimizer(model.optimizer)

    def _require_improvement(self) -> None:
        if self._best_training_score > self._untrained_score + math.log(2):
            raise ValueError(
                "Training has diverged: in every epoch, the Δ-values were over twice those of the "
                "untrained network. Lower `learning_rate`."
            )
