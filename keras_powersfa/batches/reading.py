"""Reads a sampler's rows, or clips in any container of `fit`, whole or as a sample."""

import itertools
import math
import types
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_powersfa._backend import private
from keras_powersfa._backend.inference import count_samples
from keras_powersfa._closed_form.moments import Moments
from keras_powersfa._data.chunking import get_chunk_size
from keras_powersfa._data.validation import validate_integer
from keras_powersfa.batches.base import RunBatches
from keras_powersfa.batches.consistency import require_sampler
from keras_powersfa.batches.pairing import select_pair_weights, validate_time_axis
from keras_powersfa.batches.target import has_target_shape

# A sample has this many rows or clips, unless they hold more values; and at least 8 per feature.
_SAMPLE_COUNT, _SAMPLE_VALUE_COUNT, _SAMPLES_PER_FEATURE = 512, 1 << 23, 8
# A sample of a dataset spans this many batches. Keras replays the first two of a generator.
_SAMPLE_SPAN, _GENERATOR_SPAN = 129, 2
# The default of Keras's `fit` and `predict`.
_DEFAULT_BATCH_SIZE = 32

# Maps the indices of some rows or clips, and the model's input for them, to values and their mask.
Evaluate = Callable[[np.ndarray, Any], tuple[np.ndarray, np.ndarray | None]]


class Batch(NamedTuple):
    """The model's input, and the sample weights or `None`."""

    x: Any
    weights: Any = None


@dataclass(eq=False)
class CalibrationData:
    """Every row and pair of a sampler, once; with `time_axis=1`, any clips that `fit` takes."""

    data: Any
    time_axis: int | None
    batch_size: int | None
    steps: int | None
    _adapter: Any = None
    _pass_count: int = 0

    def __post_init__(self) -> None:
        if validate_time_axis(self.time_axis) is None or isinstance(self.data, RunBatches):
            require_sampler(self.data)
        for name, value in {"batch_size": self.batch_size, "steps": self.steps}.items():
            if value is None:
                continue
            validate_integer(name, value)
            if self.time_axis is None:
                raise ValueError(
                    "`batch_size` and `steps` apply only with `time_axis=1`; a sampler is read "
                    f"whole. Received: {name}={value}"
                )
        if self.steps is None and _is_infinite(self.data):
            raise ValueError(
                f"The {type(self.data).__name__} is infinite. Pass `steps`, the number of its "
                "batches to calibrate on."
            )

    def read_sample(self, model: keras.Model, width: int) -> tuple[list[Batch], int]:
        """Return batches that sample `width` features, and the size of a batch in a full pass."""
        if isinstance(data := self.data, RunBatches):
            size = data.get_chunk_size()
            rows = data.draw_rows(_get_sample_count(data.read_inputs(data.draw_rows(1)), width))
            starts = range(0, len(rows), size)
            return [Batch(data.read_arrays(rows[i : i + size])) for i in starts], size
        self._adapter = self._adapter or self._make_adapter(model)
        if not (sample := _sample_adapter(data, self._adapter, width, self.steps)):
            raise ValueError("The data to calibrate on holds no clips.")
        return sample, count_samples(sample[0].x)

    def compute_moments(self, evaluate: Evaluate) -> Moments:
        if self.time_axis is not None:
            return self._compute_clip_moments(evaluate)
        chunks = itertools.starmap(evaluate, self.data.iter_chunks())
        first = next(chunks)
        if first[1] is None:
            return self.data.compute_moments(v for v, _ in itertools.chain([first], chunks))
        moments = Moments.empty(first[0].shape[-1])  # A sampler's pairs take no mask.
        for values, mask in itertools.chain([first], chunks):
            _add_valid_rows(moments, values, mask)
        return moments

    def _compute_clip_moments(self, evaluate: Evaluate) -> Moments:
        moments, clip_count, batch_count = None, 0, 0
        for x, weights in itertools.islice(self._iter_clips(), self.steps):
            values, mask = evaluate(clip_count + np.arange(count_samples(x)), x)
            moments = moments or Moments.empty(values.shape[-1])
            _add_valid_rows(moments, values, mask)
            mask = np.ones(values.shape[:-1], bool) if mask is None else mask
            weights = compute_pair_weights(weights, mask)
            steps = np.diff(values.astype(np.float64), axis=1)
            moments.add_steps(steps[weights != 0], weights[weights != 0])
            clip_count, batch_count = clip_count + len(values), batch_count + 1
        self._pass_count += 1
        is_reread = isinstance(self.data, types.GeneratorType) and self._pass_count > 1
        if moments is None or (is_reread and batch_count != self.steps):
            raise ValueError(
                "The data can be read only once, but this calibration takes several passes. Pass "
                "arrays or a dataset, or an infinite generator and `steps`."
            )
        return moments

    def _make_adapter(self, model: keras.Model) -> Any:
        data = self.data
        if not private.is_array_data(data):
            return private.get_data_adapter(data)
        weights = None
        # A tuple is the model's inputs, as for `fit`, unless it has too many arrays for that.
        inputs = getattr(model, "inputs", None)
        if isinstance(data, tuple) and inputs and len(keras.tree.flatten(data)) > len(inputs):
            data, _, weights = keras.utils.unpack_x_y_sample_weight(data)
        clip_size = sum(math.prod(part.shape[1:]) for part in keras.tree.flatten(data))
        batch_size = self.batch_size or get_chunk_size(clip_size, _DEFAULT_BATCH_SIZE)
        return private.get_data_adapter(data, weights, batch_size)

    def _iter_clips(self) -> Iterator[Batch]:
        if isinstance(self.data, RunBatches):  # Its windows are the clips.
            return (Batch(x) for _, x in self.data.iter_chunks())
        return (Batch(x, weights) for x, _, weights in private.iter_numpy_batches(self._adapter))


def sample_training_data(data: Any, adapter: Any, width: int) -> list[Batch]:
    """Return whole batches of the `data` of a `fit`, if they are dense numeric arrays."""
    if hasattr(data, "element_spec") and not hasattr(data, "as_numpy_iterator"):
        return []  # A distributed `tf.data` dataset yields one value per replica.
    try:
        sample = _sample_adapter(data, adapter, width)
    except (AttributeError, TypeError, ValueError):  # Keras has no NumPy form of these batches.
        return []
    return sample if all(_is_numeric_batch(batch.x) for batch in sample) else []


def _is_numeric_batch(x: Any) -> bool:
    parts = keras.tree.flatten(x)
    is_numeric = all(isinstance(a, np.ndarray) and a.ndim and a.dtype.kind in "biuf" for a in parts)
    return is_numeric and len({len(part) for part in parts}) == 1


def compute_pair_weights(sample_weight: Any, mask: np.ndarray) -> np.ndarray:
    """Return the weight of the pair that starts at each step of the clips but the last."""
    weights = (mask[:, :-1] & mask[:, 1:]).astype(np.float64)
    # Nested weights belong to several outputs.
    if sample_weight is None or keras.tree.is_nested(sample_weight) or not weights.size:
        return weights
    return (weights.T * select_pair_weights(np.asarray(sample_weight), mask.shape[1]).T).T


def _add_valid_rows(moments: Moments, values: np.ndarray, mask: np.ndarray | None) -> None:
    if len(rows := values if mask is None else values[mask]):
        moments.add_rows(rows)


def _get_sample_count(x: Any, width: int) -> int:
    size = sum(math.prod(np.shape(part)[1:]) for part in keras.tree.flatten(x))
    return max(min(_SAMPLE_COUNT, _SAMPLE_VALUE_COUNT // size), _SAMPLES_PER_FEATURE * width, 1)


def _sample_adapter(data: Any, adapter: Any, width: int, steps: int | None = None) -> list[Batch]:
    """Return the first batches, and then 2ⁿ-th ones, since the data may be in time order."""
    span = _GENERATOR_SPAN if isinstance(data, Iterator) else _SAMPLE_SPAN
    sample, count = [], 0
    with closing(private.iter_numpy_batches(adapter)) as batches:
        for index, (x, y, weights) in zip(range(min(span, steps or span)), batches, strict=False):
            min_count = _get_sample_count(x, width)
            if count < min_count or index & (index - 1) == 0:
                sample.append(Batch(x, weights))
                count += count_samples(x)
            if count >= min_count and any(map(has_target_shape, keras.tree.flatten(y))):
                break  # Each batch of a sampler spans the data.
    return sample


def _is_infinite(data: Any) -> bool:
    if isinstance(data, keras.utils.PyDataset):
        return data.num_batches is None
    # This is the value of `tf.data.INFINITE_CARDINALITY`.
    return callable(getattr(type(data), "cardinality", None)) and int(data.cardinality()) == -1
