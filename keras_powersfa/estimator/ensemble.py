"""One network per fold, and the features that a readout of all of them computes."""

import random
from dataclasses import replace
from typing import NamedTuple

import keras
import numpy as np

from keras_powersfa._closed_form.moments import merge_moments
from keras_powersfa._closed_form.slowness import compute_feature_deltas
from keras_powersfa.estimator.branches import Branch, HeldOutPart
from keras_powersfa.estimator.datasets import SeriesDataset
from keras_powersfa.estimator.linear import LinearSolver
from keras_powersfa.estimator.models.blocks import build_linear_model
from keras_powersfa.estimator.models.network import ModelConfig, Network, encode_dataset
from keras_powersfa.estimator.models.products import build_product_model
from keras_powersfa.estimator.selection.folds import Fold
from keras_powersfa.estimator.selection.gain import has_gain, measure_gain
from keras_powersfa.estimator.selection.readout import MemberStatistics, Readout, select_readout
from keras_powersfa.estimator.settings import Settings
from keras_powersfa.estimator.training.schedule import History
from keras_powersfa.estimator.training.trainer import train_networks

# Each round of products can double the order of the harmonics. It must lower the mean held-out
# log Δ by this much.
_MAX_PRODUCT_ROUNDS, _MIN_PRODUCT_GAIN = 6, 0.01
# Per member, 16 MiB. More units are computed again in each pass.
MAX_CACHED_UNITS = 1 << 22
# Rows on which the members are aligned.
_ALIGNMENT_ROWS = 16_384


class Member(NamedTuple):
    """The units that were fitted on one fold.

    Attributes:
        models: As in `Branch`.
        units: The units of all rows.
    """

    fold: Fold
    units: SeriesDataset
    models: tuple[keras.Model | None, ...]

    def append_model(self, model: keras.Model) -> "Member":
        units = self.units.attach_encoder(model, MAX_CACHED_UNITS)
        return Member(self.fold, units, (*self.models, model))

    def compute_statistics(self, readout: np.ndarray, linear_count: int) -> MemberStatistics:
        units = self.units
        groups = [units.pairs.filter_by_start_index(b, inside=True) for b in self.fold.groups]
        training = units.select_pairs(self.fold.training).compute_moments()
        return MemberStatistics(
            trained_readout=readout,
            linear_count=linear_count,
            # Validation rejects a readout that has too few pairs.
            training=replace(training, allows_few_pairs=True),
            validation=[units.select_pairs(pairs).compute_moments() for pairs in groups],
            sample=np.concatenate(list(units.iter_inputs(units.sample_rows(_ALIGNMENT_ROWS)))),
        )


class Ensemble(NamedTuple):
    members: list[Member]
    readout: Readout

    def build_branches(self) -> list[Branch]:
        """Return the branches whose sum is the mean of the members' features."""
        features = self.readout.features / len(self.members)
        return [
            Branch(features @ matrix, member.units, member.models)
            for member, matrix in zip(self.members, self.readout.alignment.matrices, strict=True)
        ]

    def build_held_out_groups(self, units: list[SeriesDataset]) -> list[list[HeldOutPart]]:
        """Assign each pair to the member that has not trained on it, given each one's `units`."""
        refits = self.readout.refits
        groups: list[list[HeldOutPart]] = [[] for _ in refits]
        for member, dataset, aligned, mean in zip(
            self.members, units, *self.readout.alignment, strict=True
        ):
            # Jitter moves the start of a pair, not its end.
            shift = member.units.pairs.lag - dataset.pairs.lag
            for group, refit, blocks in zip(groups, refits, member.fold.groups, strict=True):
                branch = Branch(refit @ aligned, dataset)
                pairs = dataset.pairs.filter_by_start_index(blocks + shift, inside=True)
                group.append(HeldOutPart(branch, branch.matrix @ mean, pairs))
        return groups

    def reduce_units(self) -> "Ensemble":
        """Return the same features from fewer units, the aligned outputs, for cheaper passes."""
        members = [
            member.append_model(build_linear_model(mean.shape, matrix, -matrix @ mean))
            for member, matrix, mean in zip(self.members, *self.readout.alignment, strict=True)
        ]
        return Ensemble(members, self.readout.remove_alignment())

    def add_products(self) -> "Ensemble":
        """Extend the features by their products, for as long as held-out pairs confirm a gain."""
        ensemble, count = self, self.readout.count
        for _ in range(_MAX_PRODUCT_ROUNDS if count > 1 else 0):
            ensemble = ensemble.reduce_units()
            features, members, statistics = ensemble.readout.features, [], []
            moments = merge_moments(ensemble.readout.groups).project(features)
            deltas = compute_feature_deltas(moments)
            for member in ensemble.members:
                chunks = member.units.select_pairs(member.fold.training).iter_inputs()
                model = build_product_model(features, deltas, chunks)
                members.append(member.append_model(model))
                outputs = np.eye(features.shape[1], model.output_shape[1])
                statistics.append(members[-1].compute_statistics(outputs, len(outputs)))
            readout = select_readout(statistics, count, min_count=count)
            if readout.score > ensemble.readout.score - _MIN_PRODUCT_GAIN * count:
                break
            ensemble = Ensemble(members, readout)
        return ensemble


def fit_ensemble(
    dataset: SeriesDataset,
    folds: list[Fold],
    configs: list[ModelConfig],
    linear: LinearSolver | None,
    settings: Settings,
) -> tuple[Ensemble | None, History]:
    """Train a network per fold, and return no ensemble unless it improves on `linear`."""
    rng, count = random.Random(settings.seed), settings.candidate_count
    distinct_configs = set(configs)
    encoded = {c: encode_dataset(dataset, c, len(distinct_configs)) for c in distinct_configs}
    networks = [Network(config, rng) for config in configs]
    members = [Member(f, encoded[c], (c.encoder,)) for f, c in zip(folds, configs, strict=True)]
    trainings = [member.units.select_pairs(member.fold.training) for member in members]
    validations = [member.units.select_pairs(member.fold.validation) for member in members]
    history = train_networks(networks, configs[0], trainings, validations, settings)
    statistics = []
    for index, (network, config) in enumerate(zip(networks, configs, strict=True)):
        members[index] = member = members[index].append_model(network.backbone)
        outputs = network.get_readout_matrix()
        statistics.append(member.compute_statistics(outputs, config.linear_count))
    readout = select_readout(statistics, count, settings.component_count)
    if linear is not None:
        parts = [_compute_linear_statistics(dataset, fold, linear, count) for fold in folds]
        baseline = Readout(parts, [part.trained_readout for part in parts], count)
        gain = measure_gain(readout.validate_features(), baseline.validate_features())
        held_out_count = min(sum(f.validation.pair_count for f in folds), dataset.pairs.pair_count)
        independent_count = held_out_count / dataset.recordings.window
        outputs_per_pair = configs[0].training.output_count / independent_count
        if not has_gain(gain, outputs_per_pair, may_be_harmonics=not configs[0].is_restricted):
            return None, history
    return Ensemble(members, readout), history


def _compute_linear_statistics(
    dataset: SeriesDataset, fold: Fold, linear: LinearSolver, count: int
) -> MemberStatistics:
    """Fit and evaluate the linear features on the same pairs as the network of `fold`."""
    matrix = linear.solve_sfa(count, fold.training).matrix
    units = replace(dataset, encoders=(lambda x: x.reshape(len(x), -1) @ matrix.T,))
    return Member(fold, units, ()).compute_statistics(np.eye(len(matrix)), len(matrix))
