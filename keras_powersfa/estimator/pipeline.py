"""The steps of `PowerSFA.fit` from a scaled series to a calibrated model."""

from dataclasses import replace
from typing import NamedTuple

import keras
import numpy as np
from scipy import linalg

from keras_powersfa._closed_form.kinetics import Kinetics, KineticsEstimator
from keras_powersfa._closed_form.moments import compute_series_moments
from keras_powersfa._closed_form.slowness import compute_feature_deltas, solve_readout_sfa
from keras_powersfa.estimator.datasets import SeriesDataset
from keras_powersfa.estimator.ensemble import (
    Member,
    append_branch,
    build_branches,
    iter_features,
    match_branch,
    project_branches,
    train_members,
    validate_features,
)
from keras_powersfa.estimator.models.blocks import build_linear_model, build_state_model
from keras_powersfa.estimator.models.config import ModelConfig
from keras_powersfa.estimator.models.custom import configure_custom_network
from keras_powersfa.estimator.models.export import Branch, build_feature_model
from keras_powersfa.estimator.models.mlp import configure_narrow_mlp, configure_wide_mlp
from keras_powersfa.estimator.models.network import encode_dataset
from keras_powersfa.estimator.models.window import configure_window_network
from keras_powersfa.estimator.preprocessing.linear import (
    LinearSolution,
    solve_linear_baseline,
    solve_training_features,
)
from keras_powersfa.estimator.preprocessing.scaling import is_image
from keras_powersfa.estimator.preprocessing.states import find_states
from keras_powersfa.estimator.selection.distinct import SAMPLE_ROWS, find_distinct_directions
from keras_powersfa.estimator.selection.folds import Fold, make_folds
from keras_powersfa.estimator.selection.readout import Readout, Validation, select_readout
from keras_powersfa.estimator.settings import Settings, require_rank
from keras_powersfa.estimator.training.schedule import TrainingResult
from keras_powersfa.losses import LogSlownessLoss

_DEFAULT_SPLIT_COUNT = 4
# Wide rows, images and windows get several folds only if a single split would validate on few
# pairs, and fitting an encoder per fold is cheap.
_MAX_FOLDED_PAIRS, _MAX_FOLDED_VALUES = 1 << 14, 1 << 23
# Validation needs a few pairs per feature.
_MIN_VALIDATION_PAIRS, _VALIDATION_PAIRS_PER_FEATURE = 20, 4
# Candidate counts for `distinct=True`, tried in order until enough features are distinct.
_CANDIDATE_COUNTS = (16, 48, 128)


class SeriesSettings(NamedTuple):
    """The parameters that only `PowerSFA` has."""

    split_count: int | None
    validation_fraction: float
    distinct: bool


class FitResult(NamedTuple):
    """A fitted model. Without enough data to train on, `validation` and `training` are None."""

    feature_model: keras.Model
    deltas: np.ndarray
    kinetics: Kinetics
    linear_deltas: np.ndarray
    linear_rank: int
    is_linear: bool
    validation: Validation | None
    training: TrainingResult | None


class _Candidates(NamedTuple):
    """The slowest features of a trained ensemble; of linear SFA if there are no `members`."""

    config: ModelConfig
    members: list[Member]
    training: TrainingResult | None
    readout: Readout | None
    branches: list[Branch]


def fit_series(dataset: SeriesDataset, settings: Settings, options: SeriesSettings) -> FitResult:
    linear = solve_linear_baseline(dataset, settings)
    jittered = dataset.add_lag_jitter()
    folds = _split_pairs(jittered, linear, settings, options)
    if options.distinct and settings.component_count > 1:
        candidates, combination = _fit_distinct(jittered, linear, folds, settings)
    else:
        candidates = _fit_candidates(jittered, linear, folds, settings)
        combination = np.eye(settings.component_count)
    return _export_features(dataset, linear, candidates, combination, settings)


def _is_narrow_table(
    dataset: SeriesDataset, linear: LinearSolution | None, settings: Settings
) -> bool:
    is_table = settings.network is None and not is_image(dataset.recordings.row_shape)
    return is_table and linear is not None and linear.is_narrow


def _get_max_feature_count(folds: list[Fold]) -> int:
    pair_count = min((fold.validation.pair_count for fold in folds), default=0)
    return (pair_count - _MIN_VALIDATION_PAIRS) // _VALIDATION_PAIRS_PER_FEATURE


def _split_pairs(
    dataset: SeriesDataset,
    linear: LinearSolution | None,
    settings: Settings,
    options: SeriesSettings,
) -> list[Fold]:
    """Return the folds, or none if the series is too short to validate a network."""
    recordings, pairs = dataset.recordings, dataset.pairs
    is_small = pairs.pair_count <= min(_MAX_FOLDED_PAIRS, _MAX_FOLDED_VALUES / recordings.row_size)
    is_cheap = _is_narrow_table(dataset, linear, settings) or (
        is_small and settings.network is None
    )
    default_count = _DEFAULT_SPLIT_COUNT if is_cheap else 1
    span = pairs.lag + recordings.window + recordings.max_lag_jitter - 1
    # A single split loses fewer pairs to the margins of a long lag.
    for split_count in [options.split_count] if options.split_count else [default_count, 1]:
        folds = make_folds(pairs, split_count, options.validation_fraction, span)
        if _get_max_feature_count(folds) >= settings.component_count:
            return folds
    return []


def _configure_models(
    dataset: SeriesDataset, linear: LinearSolution | None, folds: list[Fold], settings: Settings
) -> list[ModelConfig]:
    """Return a configuration per fold, and at least one."""
    trainings = [dataset.select_pairs(fold.training) for fold in folds] or [dataset]
    if settings.network is not None:
        count = settings.candidate_count
        linear_units = [solve_training_features(linear, training, count) for training in trainings]
        return [
            configure_custom_network(dataset, settings, LogSlownessLoss, units)
            for units in linear_units
        ]
    if dataset.recordings.window > 1:
        return [configure_window_network(dataset.recordings.row_shape, settings)] * len(trainings)
    if linear is not None and _is_narrow_table(dataset, linear, settings):
        return [configure_narrow_mlp(dataset, settings, linear)] * len(trainings)
    return [configure_wide_mlp(training, settings, linear) for training in trainings]


def _fit_candidates(
    dataset: SeriesDataset, linear: LinearSolution | None, folds: list[Fold], settings: Settings
) -> _Candidates:
    configs, count = _configure_models(dataset, linear, folds, settings), settings.candidate_count
    if not folds:
        if (
            settings.network is not None
            or configs[0].layout.linear_count < settings.component_count
        ):
            raise ValueError(
                f"Too few rows to train {settings.component_count} nonlinear features from "
                f"{dataset.recordings.row_size} feature(s): too few pairs can be held out. Use "
                "more data, lower `lag` or `n_splits`, raise `validation_fraction`, or use the "
                "default network with no more components than the rank of the data."
            )
        members, training, readout = list[Member](), None, None
        branches = [_solve_linear_branch(dataset, linear, configs[0], count)]
    else:
        members, training = train_members(dataset, folds, configs, settings)
        readout = select_readout(
            [member.compute_statistics() for member in members], count, settings.component_count
        )
        branches = build_branches(dataset, members, readout)
        if readout.is_linear and linear is not None and linear.is_narrow:
            exact = _solve_linear_branch(dataset, linear, configs[0], len(readout.features))
            branches = [match_branch(exact, branches)]
    require_rank(len(branches[0].matrix), settings)
    return _Candidates(configs[0], members, training, readout, branches)


def _solve_linear_branch(
    dataset: SeriesDataset, linear: LinearSolution | None, config: ModelConfig, count: int
) -> Branch:
    """Solve linear SFA on all pairs: of the input if that is possible, else of the linear units."""
    if linear is not None:
        model = build_linear_model(dataset.recordings.row_shape, linear.matrix[:count])
        return Branch(None, model, np.eye(model.output_shape[1]), dataset)
    assert config.linear_model is not None
    matrix = solve_readout_sfa(dataset.compute_moments(config.linear_model))[1]
    return Branch(None, config.linear_model, matrix[:count], dataset)


def _fit_distinct(
    dataset: SeriesDataset, linear: LinearSolution | None, folds: list[Fold], settings: Settings
) -> tuple[_Candidates, np.ndarray]:
    """Train on more and more candidates, until enough combinations of them are distinct."""
    count = settings.component_count
    max_count = _get_max_feature_count(folds) if folds else _CANDIDATE_COUNTS[-1]
    for candidate_count in sorted({min(max(n, 2 * count), max_count) for n in _CANDIDATE_COUNTS}):
        candidates = _fit_candidates(
            dataset, linear, folds, replace(settings, candidate_count=candidate_count)
        )
        moments = compute_series_moments(iter_features(candidates.branches), dataset.pairs)
        deltas, rotation = solve_readout_sfa(moments)
        sample = np.concatenate(
            list(iter_features(candidates.branches, dataset.sample_rows(SAMPLE_ROWS)))
        )
        directions = find_distinct_directions((sample - moments.mean) @ rotation.T, deltas, count)
        if len(directions) == count:
            return candidates, directions @ rotation
    raise ValueError(
        f"Only {len(directions)} of the {candidate_count} slowest features are distinct, but "
        f"n_components={count}. Lower `n_components`, or raise `lag`."
    )


def _export_features(
    dataset: SeriesDataset,
    linear: LinearSolution | None,
    candidates: _Candidates,
    combination: np.ndarray,
    settings: Settings,
) -> FitResult:
    """Whiten and order `combination` of the candidates on all pairs, at the lag without jitter."""
    members, readout, count = candidates.members, candidates.readout, len(combination)
    window = dataset.recordings.window
    branches = project_branches(candidates.branches, combination)
    if window > 1:  # Windows have no encoder, so the branches read `dataset`.
        dataset = encode_dataset(dataset, candidates.config)
        branches = [replace(branch, dataset=dataset) for branch in branches]
    states = _build_state_branch(dataset, linear)
    if states is not None:
        branches = append_branch(branches, states)
        combination = linalg.block_diag(combination, states.matrix)
    chunks = list(iter_features(branches))
    moments = compute_series_moments(chunks, dataset.pairs)
    # A state is a candidate only if it is slower than one of the selected features.
    own_deltas = compute_feature_deltas(moments)
    is_used = own_deltas < own_deltas[:count].max()
    is_used[:count] = True
    basis = np.eye(len(is_used))[is_used]
    deltas, rotation = (part[:count] for part in solve_readout_sfa(moments.project(basis)))
    require_rank(len(rotation), settings)
    rotation = rotation @ basis
    branches, mean = project_branches(branches, rotation), rotation @ moments.mean

    validation = None
    if readout is not None:
        validation = validate_features(dataset, members, readout, states, rotation @ combination)
        # A lower held-out Δ is sampling noise: the blocks can miss every rare transition.
        validation = validation._replace(deltas=np.maximum(validation.deltas, deltas))
    features = np.concatenate([chunk @ rotation.T - mean for chunk in chunks])
    linear_deltas = linear.deltas if linear else _compute_linear_deltas(dataset, candidates)
    return FitResult(
        feature_model=build_feature_model(branches, mean),
        deltas=deltas,
        kinetics=KineticsEstimator(features, dataset.pairs, window).estimate(),
        linear_deltas=linear_deltas,
        linear_rank=linear.rank if linear else len(linear_deltas),
        is_linear=len(basis) == count and (readout is None or readout.is_linear),
        validation=validation,
        training=candidates.training,
    )


def _build_state_branch(dataset: SeriesDataset, linear: LinearSolution | None) -> Branch | None:
    states = None if linear is None else find_states(dataset, linear.matrix)
    if states is None or not len(states.matrix):
        return None
    model = build_state_model(dataset.recordings.row_shape, states.matrix, states.bias)
    return Branch(None, model, np.eye(len(states.matrix)), dataset)


def _compute_linear_deltas(dataset: SeriesDataset, candidates: _Candidates) -> np.ndarray:
    """Return the Δ-values of SFA on the linear units, for rows too wide for exact linear SFA."""
    config = candidates.config
    if config.linear_model is None:
        return np.zeros(0)
    if config.encoder is not None and candidates.members:  # The encoded rows hold those units.
        chunks = (
            rows[:, config.layout.linear] for rows in candidates.members[0].encoded.iter_inputs()
        )
        return solve_readout_sfa(compute_series_moments(chunks, dataset.pairs))[0]
    return solve_readout_sfa(dataset.compute_moments(config.linear_model))[0]
