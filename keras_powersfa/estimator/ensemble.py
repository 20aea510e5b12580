"""One network per fold, and the features that a readout of all of them computes."""

import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from keras_powersfa._closed_form.moments import Chunks, Moments, compute_series_moments
from keras_powersfa.estimator.branches import Branch, HeldOutPart, iter_features
from keras_powersfa.estimator.datasets import SeriesDataset
from keras_powersfa.estimator.linear import LinearSolver
from keras_powersfa.estimator.models.config import ModelConfig
from keras_powersfa.estimator.models.network import Network, encode_dataset
from keras_powersfa.estimator.selection.folds import Fold
from keras_powersfa.estimator.selection.gain import has_gain, measure_gain
from keras_powersfa.estimator.selection.readout import (
    HeldOutFeatures,
    MemberStatistics,
    Readout,
    fit_readout,
    select_readout,
)
from keras_powersfa.estimator.settings import Settings
from keras_powersfa.estimator.training.monitors import SeriesMonitor
from keras_powersfa.estimator.training.schedule import AdaptiveSchedule, TrainingResult
from keras_powersfa.estimator.training.trainer import open_progress_bar, train_network

# Rows on which the members are aligned.
_ALIGNMENT_ROWS = 16_384


class Member(NamedTuple):
    """A trained network, its fold, and the whole dataset encoded for its backbone."""

    config: ModelConfig
    network: Network
    fold: Fold
    encoded: SeriesDataset

    def compute_statistics(self) -> MemberStatistics:
        backbone, encoded = self.network.backbone, self.encoded
        training = encoded.select_pairs(self.fold.training).compute_moments(backbone)
        iter_units = partial(encoded.iter_outputs, backbone)
        return MemberStatistics(
            trained_readout=self.network.get_readout_matrix(),
            linear_count=self.config.layout.linear_count,
            training=replace(training, allows_few_pairs=True),  # Validation rejects such readouts.
            validation=_compute_group_moments(encoded, self.fold, iter_units),
            sample=np.concatenate(list(iter_units(encoded.sample_rows(_ALIGNMENT_ROWS)))),
        )


class Ensemble(NamedTuple):
    members: list[Member]
    readout: Readout

    def build_branches(self) -> list[Branch]:
        """Return the branches whose sum is the mean of the members' features."""
        features = self.readout.features / len(self.members)
        return [
            Branch(
                member.config.encoder, member.network.backbone, features @ matrix, member.encoded
            )
            for member, matrix in zip(self.members, self.readout.alignment.matrices, strict=True)
        ]

    def build_held_out_groups(self, dataset: SeriesDataset) -> list[list[HeldOutPart]]:
        """Assign each pair of `dataset` to the member that has not trained on it."""
        refits, alignment = self.readout.refit_without_groups(), self.readout.alignment
        groups: list[list[HeldOutPart]] = [[] for _ in refits]
        for member, aligned, mean in zip(self.members, *alignment, strict=True):
            # Only windows differ from `member.encoded`, by their jitter, and they have no encoder.
            inputs = member.encoded
            if dataset.recordings.window > 1:
                inputs = encode_dataset(dataset, member.config)
            # Jitter moves the start of a pair, not its end.
            shift = member.encoded.pairs.lag - dataset.pairs.lag
            for group, refit, blocks in zip(groups, refits, member.fold.groups, strict=True):
                branch = Branch(None, member.network.backbone, refit @ aligned, inputs)
                pairs = dataset.pairs.filter_by_start_index(blocks + shift, inside=True)
                group.append(HeldOutPart(branch, branch.matrix @ mean, pairs))
        return groups


def fit_ensemble(
    dataset: SeriesDataset,
    folds: list[Fold],
    configs: Iterable[ModelConfig],
    linear: LinearSolver | None,
    settings: Settings,
) -> tuple[Ensemble | None, TrainingResult]:
    """Train a network per fold, and return no ensemble unless it improves on `linear`.

    That is checked after each network, so that a linear result usually costs only one.
    """
    members, statistics, gains = list[Member](), [], []
    count, min_count = settings.candidate_count, settings.component_count
    with open_progress_bar(settings) as progress:
        for member, training in _iter_members(dataset, folds, configs, settings, progress):
            members.append(member)
            statistics.append(member.compute_statistics())
            if linear is not None:
                # Selecting the candidate on each network's own held-out pairs would bias its gain.
                if len(members) == 1:
                    readout = select_readout(statistics, count, min_count)
                else:
                    readout = fit_readout(statistics[-1], count, readout.candidate)
                baseline = _validate_linear_features(dataset, member.fold, linear, count)
                gains.append(measure_gain(readout.validate_features(), baseline))
                if not has_gain(gains, is_final=len(members) == len(folds)):
                    return None, training
    if linear is None or len(members) > 1:
        readout = select_readout(statistics, count, min_count)
    return Ensemble(members, readout), training


def _iter_members(
    dataset: SeriesDataset,
    folds: list[Fold],
    configs: Iterable[ModelConfig],
    settings: Settings,
    progress: tqdm,
) -> Iterator[tuple[Member, TrainingResult]]:
    """Train a network per fold. The first one's validation pairs set the schedule of all."""
    rng, previous = random.Random(settings.seed), None
    # A sampler returns a short series whole, which would compile a step for each fold's size.
    max_batch_size = min(fold.training.row_count for fold in folds) - (len(folds) > 1)
    for fold, config in zip(folds, configs, strict=True):
        if previous is None or previous.config is not config:
            encoded = encode_dataset(dataset, config)
        network, training_set = Network(config, rng), encoded.select_pairs(fold.training)
        training = config.training._replace(
            batch_size=min(config.training.batch_size, max_batch_size)
        )
        if previous is None:
            monitor = SeriesMonitor(training_set, encoded.select_pairs(fold.validation))
            adaptive = AdaptiveSchedule(monitor, training.learning_rate, settings, len(folds))
        schedule = adaptive if previous is None else adaptive.get_replay()
        train_network(
            network, config._replace(training=training), training_set, schedule, settings, progress
        )
        previous = Member(config, network, fold, encoded)
        yield previous, adaptive.get_result()


def _validate_linear_features(
    dataset: SeriesDataset, fold: Fold, linear: LinearSolver, count: int
) -> HeldOutFeatures:
    solution = linear.solve_sfa(count, fold.training)
    iter_units = partial(iter_features, [Branch(None, None, solution.matrix, dataset)])
    return HeldOutFeatures(solution.deltas, _compute_group_moments(dataset, fold, iter_units))


def _compute_group_moments(
    dataset: SeriesDataset, fold: Fold, iter_units: Callable[[np.ndarray], Chunks]
) -> list[Moments]:
    """Return the moments of each validation group, given the units of row indices."""
    groups = (dataset.pairs.filter_by_start_index(blocks, inside=True) for blocks in fold.groups)
    return [
        compute_series_moments(iter_units(pairs.get_rows(np.arange(pairs.row_count))), pairs)
        for pairs in groups
    ]
