"""Calibration during `fit`."""

from typing import Any

import keras
import numpy as np

from keras_powersfa.batches.reading import CalibrationData
from keras_powersfa.calibration.exact import calibrate_on_data


class Calibrate(keras.callbacks.Callback):
    """Runs `calibrate` after the last step of every epoch.

    That is before validation and before any callback's `on_epoch_end`, so validation losses,
    checkpoints and restored best weights all hold exact, ordered statistics, whatever the order
    of the callbacks. It costs about one `predict` pass per epoch, and one more after each swap
    by `SwapEMAWeights`.

    Args:
        batches: The data to calibrate on, usually the training data, as for `calibrate`.
        time_axis: As for `calibrate`.
        batch_size: As for `calibrate`.
        steps: As for `calibrate`.

    Attributes:
        delta_values: The Δ-values of the model as last calibrated.

    Example:
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1), Whitening()])
        >>> model.compile("adam", SlownessLoss())
        >>> batches = SeriesBatches(hidden_sine()[0])
        >>> callback = Calibrate(batches)
        >>> history = model.fit(batches, callbacks=[callback], verbose=0)
        >>> callback.delta_values.shape
        (1,)
    """

    def __init__(
        self,
        batches: Any,
        *,
        time_axis: int | None = None,
        batch_size: int | None = None,
        steps: int | None = None,
    ) -> None:
        super().__init__()
        self._data = CalibrationData(batches, time_axis, batch_size, steps)
        self.batches = batches
        self.delta_values: np.ndarray | None = None
        self._is_stale = False

    def on_train_begin(self, logs: Any = None) -> None:
        _ = self.model.weights  # Attaches `EndOfFitCheck`, even if the model overrides `metrics`.

    def insert_after_swaps(self, callbacks: list[Any]) -> list[Any]:
        """Return `callbacks` with a calibration after each swap. `EndOfFitCheck` calls this."""
        result = []
        for callback in callbacks:
            result.append(callback)
            if isinstance(callback, keras.callbacks.SwapEMAWeights):
                events = ["on_test_begin", "on_test_end"]
                events += ["on_epoch_end"] if callback.swap_on_epoch else []
                handlers = dict.fromkeys(events, self._calibrate_model)
                result.append(keras.callbacks.LambdaCallback(**handlers))
        return result

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._is_stale = True
        if batch + 1 >= (self.params["steps"] or np.inf):
            self._calibrate_model()

    def on_test_begin(self, logs: Any = None) -> None:
        if self._is_stale:
            self._calibrate_model()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        # Needed only where the number of steps is unknown, or the epoch ended early.
        if self._is_stale:
            self._calibrate_model()

    def on_train_end(self, logs: Any = None) -> None:
        # An optimizer with `use_ema`, or early stopping, may have replaced the weights.
        self._calibrate_model()

    def _calibrate_model(self, *_: Any) -> None:
        # Reading `self.model` makes JAX write the current weights back to the model.
        self.delta_values = calibrate_on_data(self.model, self._data, is_final=False)
        self._is_stale = False
