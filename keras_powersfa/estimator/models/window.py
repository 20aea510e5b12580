"""The default network for windows of signals."""

import math
import random
from dataclasses import dataclass
from functools import partial

import keras
import numpy as np
from keras import KerasTensor, layers

from keras_powersfa.estimator.models.blocks import (
    concatenate_units,
    draw_seed,
    flatten_units,
    make_dense,
    project_units,
)
from keras_powersfa.estimator.models.network import ModelConfig
from keras_powersfa.estimator.settings import Settings, TrainingConfig

MAX_CHANNELS = 1024
_DEFAULTS = TrainingConfig(8, 512, 0.015, 0.04)
# The deep path has a receptive field of this many rows before it is pooled.
_DEEP_RECEPTIVE_FIELD, _DEEP_WIDTH = 4, 32
# A filter spans a quarter of the window, but 4 to 16 rows, with a stride of a quarter of that.
_FRAME_COUNT, _STRIDES_PER_FILTER, _MAX_STRIDE = 16, 4, 4
_MAX_BANDS_PER_CHANNEL, _MAX_BANDS = 16, 256
# Keeps the logarithm of a zero amplitude finite. Channels have unit standard deviation.
_MIN_AMPLITUDE = 0.003
# Standard deviation of the noise on log amplitudes in training. Without it, features use small
# amplitude differences, which identify the training subjects and do not generalise.
_LOG_AMPLITUDE_NOISE = 0.4


@dataclass(frozen=True)
class WindowNetwork:
    """Computes each channel's trends, log amplitudes of filters, and a small deep path.

    An unrestricted network spends all outputs on functions of the slowest source. So the filters
    and the deep path receive the window without its mean, and the deep path has a short receptive
    field and ends in a bottleneck. The logarithm gives weak and strong signals equal weight.

    Attributes:
        shape: (window, ...) of one input.
        trend_count: Cosine coefficients per channel, of which the first is the mean.
    """

    shape: tuple[int, ...]
    trend_count: int
    filter_count: int
    bottleneck_width: int

    def build_backbone(self, rng: random.Random) -> keras.Model:
        window, dense = self.shape[0], partial(make_dense, rng)
        pool = partial(layers.GlobalAveragePooling1D, "channels_last", dtype="float32")
        inputs = keras.Input(self.shape, dtype="float32")
        signals = layers.Reshape((window, -1), dtype="float32")(inputs)
        channels = layers.Permute((2, 1), dtype="float32")(signals)
        phases = np.pi * np.outer(range(self.trend_count), np.arange(window) + 0.5) / window
        trends = flatten_units(project_units("trends", channels, np.cos(phases) / window))
        centered = layers.Subtract(dtype="float32")([signals, pool()(signals)])
        stride = int(np.clip(window // _FRAME_COUNT, 1, _MAX_STRIDE))

        frames = _extract_frames(centered, stride, _STRIDES_PER_FILTER)
        amplitudes = pool()(dense("filters", self.filter_count, "relu", use_bias=False)(frames))
        levels = [keras.ops.log(amplitudes + _MIN_AMPLITUDE), *_build_bands(centered)]
        options = {"seed": draw_seed(rng), "dtype": "float32", "name": "level_noise"}
        levels = layers.GaussianNoise(_LOG_AMPLITUDE_NOISE, **options)(concatenate_units(levels))

        deep = _extract_frames(centered, stride, math.ceil(_DEEP_RECEPTIVE_FIELD / stride))
        deep = dense("hidden_0", _DEEP_WIDTH, "gelu")(deep)
        deep = pool()(dense("hidden_1", _DEEP_WIDTH, "gelu")(deep))
        deep = dense("hidden_2", _DEEP_WIDTH, "gelu")(deep)
        deep = dense("bottleneck", self.bottleneck_width)(deep)
        return keras.Model(inputs, concatenate_units([trends, levels, deep]))


def configure_window_network(shape: tuple[int, ...], settings: Settings) -> ModelConfig:
    if (channel_count := math.prod(shape[1:])) > MAX_CHANNELS:
        raise ValueError(
            f"With `window`, the default network takes at most {MAX_CHANNELS:,} values per row. "
            f"Received {channel_count:,}. Reduce them with PCA, or pass `network=`."
        )
    training = _DEFAULTS.apply_settings(settings)
    network = WindowNetwork(
        shape=shape,
        # Enough for all requested features to be linear.
        trend_count=min(math.ceil(settings.candidate_count / channel_count), shape[0]),
        filter_count=training.min_width,
        bottleneck_width=max(2, settings.candidate_count // 4),
    )
    linear_count = network.trend_count * channel_count
    return ModelConfig(None, network, linear_count, training, is_restricted=True)


def _build_bands(signals: KerasTensor) -> list[KerasTensor]:
    """Return each channel's log amplitude spectrum (Welch), unless windows are too short or wide.

    A learnt filter gets no gradient from a weak modulation beside a strong one until it already
    rejects the strong one. Fixed bands separate them from the start.
    """
    _, window, channel_count = signals.shape
    max_length = min(window, 2 * _MAX_BANDS_PER_CHANNEL, 2 * _MAX_BANDS // channel_count)
    if (stride := max_length // _STRIDES_PER_FILTER) == 0:
        return []
    length = stride * _STRIDES_PER_FILTER
    angles = np.pi * (np.arange(length) + 0.5) / length
    phases = np.outer(np.arange(1, length, 2), angles)
    kernels = np.vstack([np.cos(phases), np.sin(phases)]) * np.sin(angles) ** 2 * 2 / length

    reshape = partial(layers.Reshape, dtype="float32")
    frames = _extract_frames(signals, stride, _STRIDES_PER_FILTER)
    frames = reshape((-1, length, channel_count))(frames)
    frames = layers.Permute((3, 1, 2), dtype="float32")(frames)
    squares = keras.ops.square(project_units("bands", frames, kernels))
    powers = keras.ops.mean(reshape((channel_count, -1, length // 2))(squares), axis=2)
    return [flatten_units(keras.ops.log(powers + _MIN_AMPLITUDE**2) / 2)]


def _extract_frames(signals: KerasTensor, stride: int, strides_per_frame: int) -> KerasTensor:
    """Return overlapping frames. A dense layer on them is a convolution that Muon can train."""
    step_count, remainder = divmod(signals.shape[1], stride)
    span, crop = min(strides_per_frame, step_count), partial(layers.Cropping1D, dtype="float32")
    steps = layers.Reshape((step_count, -1), dtype="float32")(crop((remainder, 0))(signals))
    return concatenate_units([crop((shift, span - 1 - shift))(steps) for shift in range(span)])
