"""Wraps the network that a user passes as `network=`."""

import random
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import keras
import numpy as np
from keras import layers

from keras_powersfa._backend import private
from keras_powersfa._backend.inference import run_inference
from keras_powersfa._closed_form.moments import Moments
from keras_powersfa._closed_form.slowness import FLOAT32_ERROR, compute_whitening_matrix
from keras_powersfa.estimator.datasets import Dataset
from keras_powersfa.estimator.models import blocks
from keras_powersfa.estimator.models.network import ModelConfig
from keras_powersfa.estimator.settings import LONG_EPOCH_STEPS, Settings, TrainingConfig

# No weight decay, which would erase pretrained weights.
_DEFAULTS = TrainingConfig(8, 512, 0.002, None, steps_per_epoch=LONG_EPOCH_STEPS)
# A wider last layer gets a trained bottleneck, since the closed-form readout takes cubic time.
_MAX_READOUT_INPUTS = 512
_NO_LINEAR_UNITS = np.zeros((0, 0))
_global_seed_lock = threading.Lock()


@dataclass(frozen=True)
class CustomNetwork:
    """A copy of the user's network, beside fixed linear units."""

    network: keras.Model
    row_shape: tuple[int, ...]
    bottleneck_width: int
    linear: np.ndarray = field(compare=False)
    fingerprint: Hashable

    def build_backbone(self, rng: random.Random) -> keras.Model:
        inputs = features = keras.Input(self.row_shape, dtype="float32")
        if getattr(self.network, "input_shape", None) == (None, *self.row_shape, 1):
            features = layers.Reshape((*self.row_shape, 1))(features)  # greyscale images
        with _use_as_global_generator(rng):
            clone = _clone_network(self.network)
            features = clone(features)
        if self.network.built:
            clone.set_weights(self.network.get_weights())
            # A subclassed model's configuration omits which of its parts are frozen.
            originals, copies = map(private.get_nested_layers, (self.network, clone))
            for original, layer in zip(originals, copies, strict=False):
                layer.trainable = original.trainable
            for original, weight in zip(self.network.weights, clone.weights, strict=True):
                weight.trainable = original.trainable
            for layer in copies:
                if hasattr(layer, "finalize_state"):  # `Normalization` caches its weights.
                    layer.finalize_state()
        if not isinstance(features, keras.KerasTensor):
            raise ValueError(f"`network` must have one output. Received outputs {features}.")
        features = blocks.flatten_units(features)
        if features.shape[-1] > max(_MAX_READOUT_INPUTS, self.bottleneck_width):
            bottleneck = blocks.make_dense(rng, "narrow", self.bottleneck_width, use_bias=False)
            features = bottleneck(features)
        linear = blocks.build_linear_units("linear", inputs, self.linear)
        return keras.Model(inputs, blocks.concatenate_units([*linear, features]))


def configure_custom_network(
    dataset: Dataset,
    settings: Settings,
    loss: type[keras.losses.Loss],
    linear: np.ndarray = _NO_LINEAR_UNITS,
) -> ModelConfig:
    """Configure `settings.network`, and reject it before training if its rank is too low."""
    nested = private.get_nested_layers(settings.network)
    if any(isinstance(layer, layers.TorchModuleWrapper) for layer in nested):
        raise TypeError(
            "`network` contains a `torch.nn.Module`, whose parameters the estimators cannot train. "
            "Use Keras layers, or train your own model with `Whitening`."
        )
    training = _DEFAULTS._replace(loss=loss).apply_settings(settings)
    row_shape = dataset.recordings.row_shape
    leaves = [layer for layer in nested if not isinstance(layer, keras.Model | layers.Lambda)]
    configs = [repr(layer.get_config()) for layer in leaves]
    # Non-trainable weights, such as those of `adapt`, can be constants of the compiled step.
    frozen = [hash(weight.numpy().tobytes()) for weight in nested[0].non_trainable_weights]
    fingerprint = len(linear), *map(id, nested), *configs, *frozen
    network = CustomNetwork(settings.network, row_shape, training.output_count, linear, fingerprint)
    inputs = dataset.read_inputs(dataset.sample_rows(training.batch_size))
    backbone = network.build_backbone(random.Random(settings.seed))
    units = run_inference(backbone, inputs)[:, len(linear) :]
    rank = len(compute_whitening_matrix(Moments.from_rows(units), FLOAT32_ERROR))
    settings.require_rank(rank)
    training = training._replace(output_count=min(training.output_count, len(linear) + rank))
    return ModelConfig(None, network, len(linear), training, is_custom=True)


@contextmanager
def _use_as_global_generator(rng: random.Random) -> Iterator[None]:
    """Make Keras draw its default seeds from `rng`, in one thread at a time.

    A user's layers can create their initializers internally, where no seed can be passed.
    """
    with _global_seed_lock:
        original_state = random.getstate()
        random.setstate(rng.getstate())
        try:
            yield
        finally:
            rng.setstate(random.getstate())
            random.setstate(original_state)


def _clone_layer(layer: keras.Layer) -> keras.Layer:
    # A `Lambda` has no weights, and Keras refuses to rebuild it from its configuration.
    return layer if isinstance(layer, layers.Lambda) else layer.from_config(layer.get_config())


def _clone_network(network: keras.Model) -> keras.Model:
    classes = {type(layer).__name__: type(layer) for layer in private.get_nested_layers(network)}
    try:
        with keras.saving.custom_object_scope(classes):
            if isinstance(network, keras.Sequential | keras.Function):
                return keras.models.clone_model(
                    network, clone_function=_clone_layer, recursive=True
                )
            return _clone_layer(network)
    except (TypeError, NotImplementedError) as error:
        raise TypeError(
            "`network` cannot be copied from its configuration. Let custom models and layers "
            "pass `**kwargs` on to `super().__init__`, and give them `get_config` if they take "
            "other layers as arguments."
        ) from error
