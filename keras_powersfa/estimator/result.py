"""The last step of `PowerSFA.fit`: from selected features to a model and its attributes."""

from collections.abc import Iterable
from typing import NamedTuple

import keras
import numpy as np
from scipy import linalg

from keras_powersfa._closed_form.kinetics import Kinetics, KineticsEstimator
from keras_powersfa._closed_form.moments import Moments, compute_series_moments
from keras_powersfa._closed_form.slowness import (
    MIN_DELTA,
    compute_feature_deltas,
    solve_readout_sfa,
)
from keras_powersfa.estimator.branches import (
    Branch,
    HeldOutPart,
    append_branch,
    iter_features,
    project_branches,
    validate_features,
)
from keras_powersfa.estimator.datasets import SeriesDataset
from keras_powersfa.estimator.models.export import build_feature_model
from keras_powersfa.estimator.selection.gain import Gain, has_gain
from keras_powersfa.estimator.selection.readout import Validation
from keras_powersfa.estimator.settings import Settings


class Selection(NamedTuple):
    """The features `combination` @ (the sum of `branches`).

    Attributes:
        held_out_groups: The same candidates, fitted without each group of pairs.
    """

    branches: list[Branch]
    combination: np.ndarray
    held_out_groups: Iterable[list[HeldOutPart]]


class Features(NamedTuple):
    """A model of scaled rows, and the attributes of `PowerSFA` that describe it."""

    model: keras.Model
    deltas: np.ndarray
    validation: Validation | None
    kinetics: Kinetics
    mean: np.ndarray
    components: np.ndarray | None
    patterns: np.ndarray


def export_features(
    dataset: SeriesDataset, selection: Selection, states: Branch | None, settings: Settings
) -> Features:
    """Whiten and order the features on all pairs, together with the `states` that improve them."""
    combination, count = selection.combination, len(selection.combination)
    branches = project_branches(selection.branches, combination)
    if states is not None:
        branches = append_branch(branches, states)
        combination = linalg.block_diag(combination, states.matrix)
    chunks = list(iter_features(branches))
    moments = compute_series_moments(chunks, dataset.pairs)
    basis = _select_states(moments, count)
    deltas, rotation = (part[:count] for part in solve_readout_sfa(moments.project(basis)))
    settings.require_rank(len(rotation))
    rotation = rotation @ basis
    branches, offset = project_branches(branches, rotation), rotation @ moments.mean
    if len(basis) == count:
        branches = branches[: len(selection.branches)]

    validation = None
    if groups := list(selection.held_out_groups):
        validation = validate_features(groups, states, rotation @ combination)
        # A lower held-out Δ is sampling noise: the blocks can miss every rare transition.
        validation = validation._replace(deltas=np.maximum(validation.deltas, deltas))
    features = np.concatenate([chunk @ rotation.T - offset for chunk in chunks])
    mean, patterns = _regress_inputs(dataset, features)
    estimator = KineticsEstimator(features, dataset.pairs, dataset.recordings.window)
    model = build_feature_model(dataset.recordings.row_shape, branches, offset)
    kinetics, components = estimator.estimate_kinetics(), _compute_components(dataset, branches)
    return Features(model, deltas, validation, kinetics, mean, components, patterns)


def _select_states(moments: Moments, count: int) -> np.ndarray:
    """Return unit vectors: the first `count` features, and the states that improve on them."""
    own_deltas, identity = compute_feature_deltas(moments), np.eye(len(moments.mean))
    is_used = own_deltas < own_deltas[:count].max()
    is_used[:count] = True
    bases = identity[:count], identity[is_used]
    before, after = (solve_readout_sfa(moments.project(basis))[0][:count] for basis in bases)
    gains = np.log(np.maximum(before, MIN_DELTA) / np.maximum(after[: len(before)], MIN_DELTA))
    return bases[has_gain(Gain(gains, np.zeros_like(gains)), 0)]


def _compute_components(dataset: SeriesDataset, branches: list[Branch]) -> np.ndarray | None:
    """Return the weights in the input's units, or None unless the features are linear."""
    if any(branch.models for branch in branches):
        return None
    assert dataset.scaling is not None
    factor, is_ignored = dataset.scaling.factor, dataset.recordings.unwindowed.ignored_columns
    factor = factor if is_ignored is None else factor * ~is_ignored
    return branches[0].matrix * np.broadcast_to(factor, dataset.recordings.row_shape).ravel()


def _regress_inputs(dataset: SeriesDataset, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of the flattened inputs, and the last row's slopes on white `features`."""
    weights = dataset.pairs.get_row_weights(np.arange(dataset.row_count))
    weights = np.ones(dataset.row_count) if weights is None else weights
    predictors = np.c_[np.ones(len(features)), features] * (weights / weights.sum())[:, None]
    sums, start, origin = np.zeros((predictors.shape[1], dataset.recordings.row_size)), 0, None
    for chunk in dataset.iter_rows():
        rows = chunk.reshape(len(chunk), -1)
        # Subtracting the first row keeps a large offset out of the products.
        origin = rows[0].astype(float) if origin is None else origin
        sums += predictors[start : start + len(rows)].T @ (rows - origin)
        start += len(rows)
    unwindowed = dataset.recordings.unwindowed
    patterns = sums[1:, -unwindowed.row_size :].copy()
    if unwindowed.ignored_columns is not None:
        patterns[:, unwindowed.ignored_columns.ravel()] = np.nan
    return sums[0] + origin, patterns
