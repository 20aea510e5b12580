"""The default network for tables and images: a fixed encoder and an MLP."""

import random
from dataclasses import dataclass, field

import keras
import numpy as np
from keras import KerasTensor
from sklearn.preprocessing import normalize

from keras_powersfa._closed_form.moments import compute_column_moments
from keras_powersfa.estimator.datasets import Dataset, GraphDataset, SeriesDataset
from keras_powersfa.estimator.linear import LinearSolver
from keras_powersfa.estimator.models import blocks
from keras_powersfa.estimator.models.encoders import Encoding, encode_images, encode_table
from keras_powersfa.estimator.models.network import ModelConfig
from keras_powersfa.estimator.preprocessing.pca import compute_column_weights
from keras_powersfa.estimator.preprocessing.scaling import is_image
from keras_powersfa.estimator.settings import LONG_EPOCH_STEPS, Settings, TrainingConfig
from keras_powersfa.losses import SlownessLoss

_NARROW_DEFAULTS = TrainingConfig(8, 1024, 0.03, 0.08, initial_gain=0.2)
_WIDE_DEFAULTS = TrainingConfig(24, 1024, 0.03, 0.12)
# On a long video, a weak source such as an angle emerges only after thousands of small steps.
_LONG_WIDE_DEFAULTS = TrainingConfig(24, 1024, 0.012, 0.3, steps_per_epoch=LONG_EPOCH_STEPS)
_GRAPH_DEFAULTS = TrainingConfig(8, 1024, 0.03, 0.04, min_width=128, loss=SlownessLoss)
_DEPTH = 3
# With more features, the noise of a default batch's covariance limits their accuracy.
_MAX_FEATURES_PER_BATCH = 8
# The network receives no column with a higher kurtosis at unit variance.
_MAX_KURTOSIS = 10
# Hidden layers are as wide as the input, up to this width.
_MAX_INPUT_WIDTH = 160
# The slowest linear features of wide rows are inputs too, beside the principal components.
_LINEAR_FEATURE_COUNT = 16
_FOURIER_FEATURE_COUNT = 64
# The highest Fourier frequency, in radians per kernel bandwidth.
_FREQUENCY_PER_BANDWIDTH = 1.5
# In radians per standard deviation. The MLP alone learns lower frequencies, and overfits less.
_MIN_FREQUENCY = 8
# Weight decay limits overfitting. With more rows per input than this, most of it is removed.
_MAX_ROWS_PER_INPUT, _REDUCED_DECAY_FRACTION = 10_000, 0.25
# More rows resolve finer detail, which takes more steps to show as progress.
_ROWS_PER_EPOCH_STEP = 8192


@dataclass(frozen=True)
class Mlp:
    """An MLP whose input is passed through, so that a readout can be any linear feature.

    Attributes:
        input_gain: Multiplies the initial weights of the first layer.
        fourier_count: The random Fourier features that extend the input, up to `max_frequency`.
    """

    input_count: int
    width: int
    input_gain: float
    fourier_count: int
    max_frequency: float = field(compare=False)

    def build_backbone(self, rng: random.Random) -> keras.Model:
        inputs = keras.Input((self.input_count,), dtype="float32")
        fourier_features = self._build_fourier_features(inputs, rng)
        hidden = extended = blocks.concatenate_units([inputs, *fourier_features])
        for index in range(_DEPTH):
            gain = 1.0 if index else self.input_gain
            layer = blocks.make_dense(rng, f"hidden_{index}", self.width, "gelu", gain=gain)
            hidden = layer(hidden)
        # The inputs come first, so the encoder's linear units lead the backbone's too.
        return keras.Model(inputs, blocks.concatenate_units([extended, hidden]))

    def _build_fourier_features(self, inputs: KerasTensor, rng: random.Random) -> list[KerasTensor]:
        if not (count := self.fourier_count):
            return []
        generator = np.random.default_rng(blocks.draw_seed(rng))
        directions = normalize(generator.standard_normal((count, self.input_count)))
        frequencies = self.max_frequency * np.linspace(1, 0, count, endpoint=False)
        matrix = directions * frequencies[:, None] / (2 * np.pi)
        cycles = blocks.project_units("fourier", inputs, matrix, generator.random(count))
        phase = cycles - keras.ops.round(cycles)
        # This cubic is close to sin(2π phase), which XLA does not vectorise on a CPU.
        return [phase * (1 - 4 * phase * phase) * (6 * 3**0.5)]


def compute_input_whitening(whitening: np.ndarray, dataset: SeriesDataset) -> np.ndarray:
    """Return `whitening` of the scaled rows, changed so that it shrinks heavy-tailed columns.

    At unit variance, a rare category would be an input of a hundred or more, for which no network
    that has not seen it gives sensible outputs.
    """
    squares = (np.square(rows, dtype=float) for rows in dataset.iter_flat_inputs())
    kurtosis = compute_column_moments(squares).covariance + 1
    ridge = np.maximum(kurtosis / _MAX_KURTOSIS - 1, 0)
    variances, axes = np.linalg.eigh(np.eye(len(whitening)) + whitening * ridge @ whitening.T)
    return (axes / np.sqrt(variances)).T @ whitening


def configure_narrow_mlp(
    dataset: SeriesDataset, settings: Settings, linear: LinearSolver
) -> ModelConfig:
    """Whiten the input, which makes the result independent of units and of duplicated columns."""
    inputs = keras.Input(dataset.recordings.row_shape, dtype="float32")
    whitening = compute_input_whitening(linear.solve_exact_sfa(linear.rank), dataset)
    units = blocks.build_linear_units("linear", inputs, whitening)
    # Scott's kernel bandwidth is the finest detail that this many rows resolve.
    frequency = _FREQUENCY_PER_BANDWIDTH * dataset.row_count ** (1 / (linear.rank + 4))
    defaults, batch_size = _NARROW_DEFAULTS, 2 * _NARROW_DEFAULTS.batch_size
    if settings.candidate_count > _MAX_FEATURES_PER_BATCH and dataset.row_count > batch_size:
        defaults = defaults._replace(batch_size=batch_size)
    return _configure_mlps(dataset, inputs, [Encoding(units, [])], settings, defaults, frequency)[0]


def configure_wide_mlps(
    datasets: list[SeriesDataset], settings: Settings, linear: LinearSolver
) -> list[ModelConfig]:
    """Fit an encoder on each of `datasets`, which must not include validation pairs."""
    row_shape, count = datasets[0].recordings.row_shape, settings.candidate_count
    inputs, encodings = keras.Input(row_shape, dtype="float32"), []
    for dataset in datasets:
        if is_image(row_shape):
            encoding = encode_images(inputs, dataset, count)
        else:
            encoding = encode_table(inputs, dataset, count, compute_column_weights(dataset))
        matrix = linear.solve_sfa(max(count, _LINEAR_FEATURE_COUNT), dataset.pairs).matrix
        units = blocks.build_linear_units("linear", inputs, matrix) + encoding.linear
        encodings.append(encoding._replace(linear=units))
    defaults = _WIDE_DEFAULTS if len(datasets) > 1 else _LONG_WIDE_DEFAULTS
    return _configure_mlps(datasets[0], inputs, encodings, settings, defaults)


def configure_graph_mlp(dataset: GraphDataset, settings: Settings) -> ModelConfig:
    row_shape = dataset.recordings.row_shape
    inputs = keras.Input(row_shape, dtype="float32")
    encode = encode_images if is_image(row_shape) else encode_table
    encoding = encode(inputs, dataset, settings.candidate_count)
    return _configure_mlps(dataset, inputs, [encoding], settings, _GRAPH_DEFAULTS)[0]


def _configure_mlps(
    dataset: Dataset,
    inputs: KerasTensor,
    encodings: list[Encoding],
    settings: Settings,
    defaults: TrainingConfig,
    max_frequency: float = 0.0,
) -> list[ModelConfig]:
    """Return configurations of one architecture. Encodings of lower rank are padded with zeros."""
    if not all(encoding.linear for encoding in encodings):
        raise ValueError("All rows of the data are the same: its rank is 0.")
    input_count = max(blocks.count_units(e.linear + e.nonlinear) for e in encodings)
    training = defaults.apply_settings(settings)
    if dataset.row_count > _MAX_ROWS_PER_INPUT * input_count and training.weight_decay:
        training = training._replace(weight_decay=_REDUCED_DECAY_FRACTION * training.weight_decay)
    step_count = min(dataset.row_count // _ROWS_PER_EPOCH_STEP, LONG_EPOCH_STEPS)
    training = training._replace(steps_per_epoch=max(training.steps_per_epoch, step_count))
    width = max(training.min_width, min(input_count, _MAX_INPUT_WIDTH))
    fourier_count = _FOURIER_FEATURE_COUNT if max_frequency > _MIN_FREQUENCY else 0
    architecture = Mlp(input_count, width, training.initial_gain, fourier_count, max_frequency)
    configs = []
    for encoding in encodings:
        encoded = blocks.concatenate_units(encoding.linear + encoding.nonlinear)
        if padding := input_count - encoded.shape[1]:
            encoded = keras.ops.pad(encoded, [(0, 0), (0, padding)])
        encoder, linear_count = keras.Model(inputs, encoded), blocks.count_units(encoding.linear)
        configs.append(ModelConfig(encoder, architecture, linear_count, training))
    return configs
