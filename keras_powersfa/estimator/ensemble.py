"""One network per fold, and the features that a readout of all of them computes."""

import random
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import linalg

from keras_powersfa._closed_form.moments import Moments, compute_series_moments, merge_moments
from keras_powersfa._data.series.pair_index import PairIndex
from keras_powersfa.estimator.datasets import SeriesDataset
from keras_powersfa.estimator.models.config import ModelConfig
from keras_powersfa.estimator.models.export import Branch
from keras_powersfa.estimator.models.network import Network, encode_dataset
from keras_powersfa.estimator.selection.folds import Fold
from keras_powersfa.estimator.selection.readout import (
    MemberStatistics,
    Readout,
    Validation,
    summarize_validation,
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
        groups = map(encoded.select_pairs, self.get_validation_groups(encoded.pairs))
        sample = encoded.iter_outputs(backbone, encoded.sample_rows(_ALIGNMENT_ROWS))
        return MemberStatistics(
            trained_readout=self.network.get_readout_matrix(),
            linear_count=self.config.layout.linear_count,
            training=replace(training, allows_few_pairs=True),  # Validation rejects such readouts.
            validation=[group.compute_moments(backbone) for group in groups],
            sample=np.concatenate(list(sample)),
        )

    def get_validation_groups(self, pairs: PairIndex) -> list[PairIndex]:
        """Return those of `pairs`, with or without lag jitter, that each group holds out."""
        shift = self.encoded.pairs.lag - pairs.lag  # Jitter moves the start of a pair, not its end.
        return [pairs.filter_by_start_index(b + shift, inside=True) for b in self.fold.groups]


def train_members(
    dataset: SeriesDataset, folds: list[Fold], configs: list[ModelConfig], settings: Settings
) -> tuple[list[Member], TrainingResult]:
    """Train a network per fold. The first one's validation pairs set the schedule of all."""
    rng, members = random.Random(settings.seed), list[Member]()
    # A sampler returns a short series whole, which would compile a step for each fold's size.
    max_batch_size = min(fold.training.row_count for fold in folds) - (len(folds) > 1)
    with open_progress_bar(settings) as progress:
        for fold, config in zip(folds, configs, strict=True):
            is_shared = members and members[-1].config is config
            encoded = members[-1].encoded if is_shared else encode_dataset(dataset, config)
            network, training_set = Network(config, rng), encoded.select_pairs(fold.training)
            training = config.training._replace(
                batch_size=min(config.training.batch_size, max_batch_size)
            )
            if not members:
                monitor = SeriesMonitor(training_set, encoded.select_pairs(fold.validation))
                adaptive = AdaptiveSchedule(monitor, training.learning_rate, settings, len(folds))
            schedule = adaptive.get_replay() if members else adaptive
            train_network(
                network,
                config._replace(training=training),
                training_set,
                schedule,
                settings,
                progress,
            )
            members.append(Member(config, network, fold, encoded))
    return members, adaptive.get_result()


def build_branches(dataset: SeriesDataset, members: list[Member], readout: Readout) -> list[Branch]:
    """Return the branches whose sum is the mean of the members' features."""
    branches = []
    for member, alignment in zip(members, readout.alignment.matrices, strict=True):
        config, matrix = member.config, readout.features @ alignment / len(members)
        if readout.is_linear:
            assert config.linear_model is not None
            branches.append(
                Branch(None, config.linear_model, matrix[:, config.layout.linear], dataset)
            )
        else:
            branches.append(Branch(config.encoder, member.network.backbone, matrix, member.encoded))
    return branches


def iter_features(branches: list[Branch], rows: np.ndarray | None = None) -> Iterator[np.ndarray]:
    """Yield the sum of the branches for `rows`, or for all rows, in chunks."""
    size = min(branch.dataset.get_chunk_size() for branch in branches)
    streams = [replace(b.dataset, chunk_size=size).iter_outputs(b.model, rows) for b in branches]
    for chunks in zip(*streams, strict=True):
        yield np.sum(
            [units @ b.matrix.T for units, b in zip(chunks, branches, strict=True)], axis=0
        )


def project_branches(branches: list[Branch], matrix: np.ndarray) -> list[Branch]:
    return [replace(branch, matrix=matrix @ branch.matrix) for branch in branches]


def append_branch(branches: list[Branch], extra: Branch) -> list[Branch]:
    """Return branches whose sum is the features of `branches`, followed by those of `extra`."""
    count = len(branches[0].matrix)
    identity = np.eye(count + len(extra.matrix))
    return project_branches(branches, identity[:, :count]) + project_branches(
        [extra], identity[:, count:]
    )


def match_branch(branch: Branch, targets: list[Branch]) -> Branch:
    """Rotate the white features of `branch` to the nearest match with those of `targets`."""
    rows = branch.dataset.sample_rows(_ALIGNMENT_ROWS)
    features, expected = (np.concatenate(list(iter_features(b, rows))) for b in ([branch], targets))
    overlap = expected.T @ (features - features.mean(axis=0))
    return replace(branch, matrix=linalg.polar(overlap)[0] @ branch.matrix)


def validate_features(
    dataset: SeriesDataset,
    members: list[Member],
    readout: Readout,
    states: Branch | None,
    matrix: np.ndarray,
) -> Validation:
    """Return the held-out Δ-values of `matrix` @ (the readout's features, then `states`).

    Each pair of `dataset` is evaluated by the member that has not trained on it.
    """
    refits, alignment = readout.refit_without_groups(), readout.alignment
    groups: list[list[Moments]] = [[] for _ in refits]
    for member, aligned, mean in zip(members, alignment.matrices, alignment.means, strict=True):
        # Only windows differ from `member.encoded`, by their jitter, and they have no encoder.
        inputs = member.encoded if dataset.recordings.window == 1 else dataset
        for group, refit, pairs in zip(
            groups, refits, member.get_validation_groups(dataset.pairs), strict=True
        ):
            branches = [Branch(None, member.network.backbone, refit @ aligned, inputs)]
            branches = branches if states is None else append_branch(branches, states)
            rows = pairs.get_rows(np.arange(pairs.row_count))
            moments = compute_series_moments(iter_features(branches, rows), pairs)
            group.append(
                replace(moments, mean=moments.mean - branches[0].matrix @ mean).project(matrix)
            )
    return summarize_validation([merge_moments(group) for group in groups])
