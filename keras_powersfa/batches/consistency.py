"""Rejects a sampler whose inputs in `calibrate` would differ from its inputs in training."""

import copy
from typing import Any

import keras
import numpy as np

from keras_powersfa._data.io.tensors import convert_to_numpy
from keras_powersfa.batches.base import RunBatches

# Repeat the comparison, to detect a `transform` that is random in only some calls.
_TRIAL_COUNT = 8
_SAMPLE_ROW_COUNT = 24


def require_sampler(batches: Any) -> None:
    if not isinstance(batches, RunBatches):
        raise TypeError(
            "Calibration needs a sampler, which defines the pairs: `SeriesBatches(x)` or "
            "`GraphBatches(x, adjacency)`. For clips or transitions in any container, pass "
            f"`time_axis=1`. Received a {type(batches).__name__}."
        )
    if batches.transform is not None:
        rows = batches.draw_rows(_SAMPLE_ROW_COUNT)
        half = len(rows) // 2
        expected = _flatten_to_arrays(batches.read_inputs(rows), slice(half))
        # Read the first half again, at other batch indices and beside other rows.
        repeated_rows = np.concatenate([rows[:half][::-1], rows[:half]])
        repeats = (batches.read_inputs(repeated_rows) for _ in range(_TRIAL_COUNT))
        if any(_are_different(expected, _flatten_to_arrays(x, slice(half, None))) for x in repeats):
            raise ValueError(
                "The sampler's `transform` is random, or depends on the other rows of a batch, so "
                "the features cannot be calibrated. Pass such a function as `augment=`."
            )
    if type(batches).__getitem__ is not RunBatches.__getitem__:
        unaugmented = copy.copy(batches)
        unaugmented.augment = None
        inputs = unaugmented[0][0], RunBatches.__getitem__(unaugmented, 0)[0]
        if _are_different(*map(_flatten_to_arrays, inputs)):
            raise ValueError(
                f"`{type(batches).__name__}.__getitem__` changes the model's input, and "
                "calibration would not see that. Pass the change as `transform=`, or as "
                "`augment=` if it is for training only."
            )


def _flatten_to_arrays(x: Any, rows: slice = slice(None)) -> list[np.ndarray]:
    return [np.asarray(convert_to_numpy(part), float)[rows] for part in keras.tree.flatten(x)]


def _are_different(first: list[np.ndarray], second: list[np.ndarray]) -> bool:
    """Return whether the arrays differ in shape, or by more than float32 rounding error."""
    return [a.shape for a in first] != [b.shape for b in second] or any(
        (np.abs(a - b) > 1e-4 * np.ptp(a, axis=0) + 1e-6 * np.abs(a)).any()
        for a, b in zip(first, second, strict=True)
    )
