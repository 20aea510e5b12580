"""The learning rate: a warm-up, a constant phase, and a linear decay to zero."""

import math
from typing import Generic, TypeVar

import numpy as np

from keras_powersfa._closed_form.slowness import MIN_DELTA
from keras_powersfa.estimator.settings import Settings
from keras_powersfa.estimator.training.monitor import Evaluation

# An epoch makes progress if it lowers the log of the validation Δ-values by `_MIN_MEAN_GAIN` on
# average, or one of them by `_MIN_SINGLE_GAIN`, per network that it trains.
# So does one that lowers those of the requested features by a standard error on average.
_MIN_MEAN_GAIN, _MIN_SINGLE_GAIN = 0.015, 0.15
# Epochs without progress before the decay starts, for one network.
_TIMEOUT_EPOCHS = 4
# While a requested feature is above this Δ, the timeout is longer: a network can stay near the Δ of
# noise for several epochs before it finds a source.
_PLATEAU_DELTA, _PLATEAU_TIMEOUT_EPOCHS = 1.5, 12
# The factor between the rates of warm-up epochs. On small data sets, one of these is the best.
_WARM_UP_FACTOR = 0.2
# A mean log Δ within this of the best is noise, and the later epoch is preferred.
_SCORE_TOLERANCE = 0.03
State = TypeVar("State")
History = dict[str, list[float]]


class Schedule(Generic[State]):
    """Starts the decay when the validation Δ-values stall, and undoes epochs that overfit.

    Args:
        untrained: The evaluation before the first epoch.
        peak_rate: The learning rate of the constant phase.
        settings: The estimator's parameters.

    Attributes:
        decay_epochs: The training stops at the end of these.
        has_converged: Whether the Δ-values have stalled in any epoch.
    """

    def __init__(self, untrained: Evaluation, peak_rate: float, settings: Settings) -> None:
        self._peak_rate, self._settings = peak_rate, settings
        # Averaging networks removes noise that a single one needs more epochs to remove.
        self._network_count = len(untrained.training)
        self._timeout = math.ceil(_TIMEOUT_EPOCHS / math.sqrt(self._network_count))
        self.decay_epochs = range(settings.max_epochs // 2, settings.max_epochs)
        self._warm_up_epochs = min(self._timeout // 2, self.decay_epochs.start - 1)
        self.history: History = {"loss": [], "val_slowness": []}
        self._untrained_score = self._compute_score(untrained.training)
        self._best_score = self._best_training_score = math.inf
        self._lowest_logs, self._progress_epochs = np.array(math.inf), 0
        self.has_converged = False

    def get_rates(self, epoch: int, step_count: int) -> np.ndarray:
        if epoch < self._warm_up_epochs:
            factor = _WARM_UP_FACTOR ** (self._warm_up_epochs - epoch)
            return np.full(step_count, self._peak_rate * factor)
        elapsed = epoch - self.decay_epochs.start + np.arange(step_count) / step_count
        return self._peak_rate * (1 - np.maximum(elapsed, 0) / len(self.decay_epochs))

    def end_epoch(self, epoch: int, evaluation: Evaluation, state: State) -> State:
        """Return the state to continue from: `state`, or that of a better epoch."""
        epoch_count, reported = epoch + 1, np.s_[:, : self._settings.component_count]
        self.history["loss"].append(float(evaluation.training[reported].mean()))
        self.history["val_slowness"].append(float(evaluation.validation[reported].mean()))
        training_score = self._compute_score(evaluation.training)
        self._best_training_score = min(self._best_training_score, training_score)

        # Use max(training, validation) Δ: a lower validation Δ is sampling noise.
        deltas = np.maximum(evaluation.training, evaluation.validation)
        score = self._compute_score(deltas)
        if is_acceptable := score < self._best_score + _SCORE_TOLERANCE:
            self._best_score = min(self._best_score, score)
            self._best_state, self._best_rate = state, self.get_rates(epoch, 1)[0]
        logs = _pool_logs(evaluation.validation)
        if self._is_progress(self._lowest_logs - logs, evaluation.log_errors):
            self._lowest_logs = np.minimum(self._lowest_logs, logs)
            self._progress_epochs = epoch_count

        is_on_plateau = evaluation.validation[reported].max() > _PLATEAU_DELTA
        timeout = _PLATEAU_TIMEOUT_EPOCHS if is_on_plateau else self._timeout
        has_stalled = epoch_count - self._progress_epochs >= timeout
        self.has_converged |= has_stalled
        if has_stalled and epoch < self.decay_epochs.start:
            length = max(self._progress_epochs, self._timeout + self._warm_up_epochs)
            stop = min(epoch_count + length, self._settings.max_epochs)
            self.decay_epochs = range(epoch_count, stop)
            if not is_acceptable:
                self._peak_rate = self._best_rate
                return self._best_state
        elif epoch_count == self.decay_epochs.stop:
            self._require_improvement()
            return self._best_state
        return state

    def _is_progress(self, gains: np.ndarray, log_errors: np.ndarray | float) -> bool:
        """Return whether the decrease of the validation log Δ-values is large or significant."""
        shared = gains / self._network_count
        if shared.mean() > _MIN_MEAN_GAIN or shared.max() > _MIN_SINGLE_GAIN:
            return True
        # Stopping above the sampling error would bias timescales beyond their intervals.
        return bool((gains / log_errors)[: self._settings.component_count].mean() > 1)

    def _compute_score(self, deltas: np.ndarray) -> float:
        return float(_pool_logs(deltas)[: self._settings.candidate_count].mean())

    def _require_improvement(self) -> None:
        if self._best_training_score > self._untrained_score + math.log(2):
            raise ValueError(
                "Training has diverged: in every epoch, the Δ-values were over twice those of the "
                "untrained network. Lower `learning_rate`."
            )


def _pool_logs(deltas: np.ndarray) -> np.ndarray:
    """Return each feature's log Δ over all networks. One network's pairs can miss rare steps."""
    return np.log(np.maximum(deltas.mean(axis=0), MIN_DELTA))
