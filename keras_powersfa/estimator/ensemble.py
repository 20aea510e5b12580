"""One network per fold, and the features that a readout of all of them computes."""

import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from keras_powersfa._closed_form.moments import Chunks, Moments, compute_series_moments
from keras_powersfa._data.series.pair_index import PairIndex
from keras_powersfa.estimator.branches import Branch, HeldOutPart, iter_features
from keras_powersfa.estimator.datasets import SeriesDataset
from keras_powersfa.estimator.linear import LinearSolver
from keras_powersfa.estimator.models.config import ModelConfig
from keras_powersfa.estimator.models.network import Network, encode_dataset
from keras_powersfa.estimator.selection.folds import Fold
from keras_powersfa.estimator.selection.gain import has_gain, measure_gain
from keras_powersfa.estimator.selection.readout import (
    MemberStatistics,
    Readout,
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
        iter_units = partial(self.encoded.iter_outputs, self.network.backbone)
        readout, linear_count = self.network.get_readout_matrix(), self.config.layout.linear_count
        return _compute_statistics(self.encoded, self.fold, iter_units, readout, linear_count)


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

    That is checked after the first network too, so that a linear result usually costs only one.
    """
    members, statistics, linear_statistics = list[Member](), [], []
    count, window = settings.candidate_count, dataset.recordings.window
    with open_progress_bar(settings) as progress:
        for member, training in _iter_members(dataset, folds, configs, settings, progress):
            members.append(member)
            statistics.append(member.compute_statistics())
            is_final = len(members) == len(folds)
            if is_final or (linear is not None and len(members) == 1):
                readout = select_readout(statistics, count, settings.component_count)
            if linear is None:
                continue
            linear_statistics.append(
                _compute_linear_statistics(dataset, member.fold, linear, count)
            )
            if is_final or len(members) == 1:
                matrices = [part.trained_readout for part in linear_statistics]
                baseline = Readout(linear_statistics, matrices, count)
                gain = measure_gain(readout.validate_features(), baseline.validate_features())
                held_out_count = sum(m.fold.validation.pair_count for m in members) / window
                output_count = member.config.training.output_count
                if not has_gain(gain, output_count / held_out_count, is_final=is_final):
                    return None, training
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


def _compute_linear_statistics(
    dataset: SeriesDataset, fold: Fold, linear: LinearSolver, count: int
) -> MemberStatistics:
    """Fit and evaluate the linear features on the same pairs as the network of `fold`."""
    matrix = linear.solve_sfa(count, fold.training).matrix
    iter_units = partial(iter_features, [Branch(None, None, matrix, dataset)])
    return _compute_statistics(dataset, fold, iter_units, np.eye(len(matrix)), len(matrix))


def _compute_statistics(
    dataset: SeriesDataset,
    fold: Fold,
    iter_units: Callable[[np.ndarray], Chunks],
    readout: np.ndarray,
    linear_count: int,
) -> MemberStatistics:
    """Summarize the units that `iter_units` yields for given row indices."""

    def compute_moments(pairs: PairIndex) -> Moments:
        return compute_series_moments(iter_units(pairs.get_rows(np.arange(pairs.row_count))), pairs)

    groups = [dataset.pairs.filter_by_start_index(blocks, inside=True) for blocks in fold.groups]
    return MemberStatistics(
        trained_readout=readout,
        linear_count=linear_count,
        # Validation rejects a readout that has too few pairs.
        training=replace(compute_moments(fold.training), allows_few_pairs=True),
        validation=list(map(compute_moments, groups)),
        sample=np.concatenate(list(iter_units(dataset.sample_rows(_ALIGNMENT_ROWS)))),
    )
