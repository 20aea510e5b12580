"""The callback that every `fit` of a model with a `Whitening` layer receives."""

from typing import Any

import keras
import numpy as np

from keras_powersfa._backend import private
from keras_powersfa._backend.replicas import get_process_group
from keras_powersfa.batches.reading import Batch, sample_training_data
from keras_powersfa.calibration.checks import check_model, has_moving_statistics
from keras_powersfa.calibration.probe import Probe, SignReference, find_whitening_layers
from keras_powersfa.layers import Whitening

# The stored mean is replaced if it differs from a sample's by this many standard errors.
_MAX_MEAN_ERROR = 4


class EndOfFitCheck(keras.callbacks.Callback):
    """Corrects the moving means when `fit` ends, and runs the checks that a step cannot."""

    def __init__(self, x: Any, adapter: Any) -> None:
        super().__init__()
        self._x, self._adapter, self._is_first_epoch = x, adapter, True

    def insert_into(self, callbacks: list[Any]) -> list[Any]:
        """Return `callbacks` with this one last, and with those that a `Calibrate` adds."""
        for callback in [other for other in callbacks if hasattr(other, "insert_after_swaps")]:
            callbacks = callback.insert_after_swaps(callbacks)
        return [*callbacks, self]

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        for layer in self._find_layers() if self._is_first_epoch else []:
            layer.batch_size_check.reset_counts()
            if SignReference.is_missing(layer) and (sample := self._read_sample()):
                probe = Probe(self.model, None)
                if layer in probe.run_model(sample[0].x)[0]:
                    layer.sign_reference = SignReference(probe, layer, sample)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        for layer in self._find_layers() if self._is_first_epoch else []:
            layer.batch_size_check.report_batch_size()
        self._is_first_epoch = False

    def on_train_end(self, logs: Any = None) -> None:
        if not self._find_layers():
            return
        self.on_epoch_end(0)  # The callback may have been attached after the last epoch.
        losses = keras.tree.flatten(self.model.loss)
        has_clips = any(getattr(loss, "time_axis", None) for loss in losses)
        probe, sample = Probe(self.model, 1 if has_clips else None), self._read_sample()
        # In call order, because a layer's mean changes the inputs of later layers.
        for layer in probe.run_model(sample[0].x)[0] if sample else []:
            if has_moving_statistics(layer):
                _correct_mean(probe, layer, sample)
        check_model(probe, sample, is_training_data=True)

    def _find_layers(self) -> list[Whitening]:
        return [layer for layer in find_whitening_layers(self.model) if layer.trainable]

    def _read_sample(self) -> list[Batch]:
        """Return some training batches, or none if the model cannot simply be called on them."""
        model = self.model
        if (
            type(model).train_step is not keras.Model.train_step
            or keras.distribution.distribution() is not None
            or get_process_group().size > 1
            or any(getattr(layer, "stateful", False) for layer in private.get_nested_layers(model))
        ):
            return []
        width = max(layer.mean.shape[0] for layer in self._find_layers())
        return sample_training_data(self._x, self._adapter, width)


Whitening.fit_callback_class = EndOfFitCheck


def _correct_mean(probe: Probe, layer: Whitening, sample: list[Batch]) -> None:
    """With unstandardised inputs, the last step can move the mean by many standard deviations."""
    activations = [probe.capture_activation(layer, batch.x) for batch in sample]
    rows = [activation.get_valid_rows().astype(np.float64) for activation in activations]
    batches = [(part - layer.mean.numpy()) @ layer.matrix.numpy().T for part in rows]
    features, count = np.concatenate(batches), sum(len(a.inputs) for a in activations)
    variance = features.var(axis=0).clip(1)
    # Batches of data in time order differ by more than chance, and then misrepresent its mean.
    batch_variance = np.var([batch.mean(axis=0) for batch in batches if len(batch)], axis=0)
    excess = (batch_variance - variance * len(batches) / count).clip(0)
    standard_error = np.sqrt(variance / count + excess)
    if (np.abs(features.mean(axis=0)) > _MAX_MEAN_ERROR * standard_error).any():
        layer.mean.assign(np.concatenate(rows).mean(axis=0))
