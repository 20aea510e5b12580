"""The steps of `PowerSFA.fit` from a scaled series to a calibrated model."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from keras_powersfa._closed_form.moments import compute_series_moments
from keras_powersfa._closed_form.slowness import solve_readout_sfa
from keras_powersfa.estimator.branches import Branch, HeldOutPart, iter_features
from keras_powersfa.estimator.datasets import SeriesDataset
from keras_powersfa.estimator.ensemble import MAX_CACHED_UNITS, fit_ensemble
from keras_powersfa.estimator.linear import LinearSolver
from keras_powersfa.estimator.models.blocks import build_linear_model
from keras_powersfa.estimator.models.custom import configure_custom_network
from keras_powersfa.estimator.models.mlp import configure_narrow_mlp, configure_wide_mlps
from keras_powersfa.estimator.models.network import ModelConfig, encode_dataset
from keras_powersfa.estimator.models.window import configure_window_network
from keras_powersfa.estimator.preprocessing.scaling import is_image
from keras_powersfa.estimator.preprocessing.states import MAX_FEATURES, find_states
from keras_powersfa.estimator.result import Selection, export_features
from keras_powersfa.estimator.selection.distinct import SAMPLE_ROWS, find_distinct_directions
from keras_powersfa.estimator.selection.folds import Fold, make_folds
from keras_powersfa.estimator.settings import Settings
from keras_powersfa.estimator.training.schedule import History
from keras_powersfa.losses import LogSlownessLoss

_DEFAULT_SPLIT_COUNT = 4
# Tables up to this rank are whitened. In wider ones, whitening would mostly amplify noise.
_MAX_NARROW_RANK = 256
# Wide rows, images and windows get several folds only if a single split would validate on few
# pairs, and fitting an encoder per fold is cheap.
_MAX_FOLDED_PAIRS, _MAX_FOLDED_VALUES = 1 << 14, 1 << 23
# Validation needs a few pairs per feature.
_MIN_VALIDATION_PAIRS, _VALIDATION_PAIRS_PER_FEATURE = 20, 4
# Candidate counts for `distinct=True`, tried in order until enough features are distinct.
_CANDIDATE_COUNTS = (16, 48, 128)


class SeriesFit:
    """Selects features on windows with lag jitter, and exports them at the exact lag.

    Attributes:
        features: The selected features.
        linear_deltas: The Δ-values of the linear candidate, which `linear` solves.
        history: None if no network was trained.
    """

    def __init__(self, dataset: SeriesDataset, settings: Settings) -> None:
        self.dataset, self._jittered = dataset, dataset.add_lag_jitter()
        self.settings, self._count = settings, settings.component_count
        self.linear = LinearSolver(self._jittered, self._count)
        self._is_distinct = settings.distinct and self._count > 1
        self.history: History | None = None
        selection = self._select_features()
        self.features = export_features(dataset, selection, self._find_states(), settings)
        is_linear = self.features.components is not None and not self._is_distinct
        self.linear_deltas = self.features.deltas if is_linear else self._compute_linear_deltas()

    def _select_features(self) -> Selection:
        selection = self._select_linear_features()
        if folds := [] if self.settings.is_linear_only else self._split_pairs():
            selection = self._select_network_features(folds, selection)
        elif self.linear.rank < self._count and not self.settings.is_linear_only:
            raise ValueError(
                f"Too few rows to train {self._count} nonlinear features from "
                f"{self.dataset.recordings.row_size} feature(s): too few pairs can be held out. "
                "Use more data, lower `lag` or `n_splits`, raise `validation_fraction`, or request "
                f"no more components than the rank of the data, {self.linear.rank}."
            )
        distinct_count, candidate_count = selection.combination.shape
        self.settings.require_rank(candidate_count)
        if distinct_count < self._count:
            raise ValueError(
                f"Only {distinct_count} of the {candidate_count} slowest features are distinct, "
                f"but n_components={self._count}. Lower `n_components`, or raise `lag`."
            )
        return selection

    def _select_linear_features(self) -> Selection:
        for count in self._get_candidate_counts(self.linear.rank):
            matrix = self.linear.solve_sfa(count).matrix
            combination = self._combine_candidates([Branch(matrix, self._jittered)])
            if len(combination) == self._count:
                break

        def build_held_out_groups() -> Iterator[list[HeldOutPart]]:
            for solution, pairs in self.linear.iter_held_out_groups(len(matrix), self.dataset):
                # A fold of lower rank has constant features in the remaining positions.
                padding = np.eye(len(matrix), len(solution.matrix))
                branch = Branch(padding @ solution.matrix, self.dataset)
                yield [HeldOutPart(branch, padding @ solution.mean, pairs)]

        branch = Branch(matrix, self.dataset)
        return Selection([branch], combination, build_held_out_groups())

    def _select_network_features(self, folds: list[Fold], linear: Selection) -> Selection:
        """Return `linear` if it has enough features, and the networks do not improve on it."""
        dataset = self._jittered
        baseline = self.linear if len(linear.combination) == self._count else None
        for count in self._get_candidate_counts(_get_max_feature_count(folds)):
            settings = replace(self.settings, candidate_count=count)
            configs = self._configure_networks(folds, settings)
            ensemble, self.history = fit_ensemble(dataset, folds, configs, baseline, settings)
            if ensemble is None:
                return linear
            if not (configs[0].is_custom or configs[0].is_restricted or self._is_distinct):
                ensemble = ensemble.add_products()
            branches = ensemble.build_branches()
            settings.require_rank(len(branches[0].matrix))
            if len(combination := self._combine_candidates(branches)) == self._count:
                break
        assert ensemble is not None
        units = [member.units for member in ensemble.members]
        if self.dataset.recordings.window > 1:  # Remove the jitter. Windows have no encoder.
            inputs = encode_dataset(self.dataset, configs[0])
            units = [inputs.attach_encoder(b.models[-1], MAX_CACHED_UNITS) for b in branches]
            branches = [replace(b, dataset=u) for b, u in zip(branches, units, strict=True)]
        groups = ensemble.build_held_out_groups(units)
        return Selection(branches, combination, groups)

    def _get_candidate_counts(self, max_count: int) -> list[int]:
        if not self._is_distinct:
            return [self._count]
        return sorted({min(max(count, 2 * self._count), max_count) for count in _CANDIDATE_COUNTS})

    def _combine_candidates(self, branches: list[Branch]) -> np.ndarray:
        """Return the requested combinations of the candidates; fewer if too few are distinct."""
        if not self._is_distinct:
            return np.eye(len(branches[0].matrix))
        moments = compute_series_moments(iter_features(branches), self._jittered.pairs)
        deltas, rotation = solve_readout_sfa(moments)
        rows = self._jittered.sample_rows(SAMPLE_ROWS)
        sample = (np.concatenate(list(iter_features(branches, rows))) - moments.mean) @ rotation.T
        return find_distinct_directions(sample, deltas, self._count) @ rotation

    def _compute_linear_deltas(self) -> np.ndarray:
        solution, dataset = self.linear.solve_sfa(self._count), self.dataset
        if dataset.recordings.window == 1:
            return solution.deltas
        features = iter_features([Branch(solution.matrix, dataset)])
        return solve_readout_sfa(compute_series_moments(features, dataset.pairs))[0]

    @property
    def _has_exact_linear_features(self) -> bool:
        return self.dataset.recordings.window == 1 and not self.linear.is_reduced

    @property
    def _is_narrow_table(self) -> bool:
        is_table = self.settings.network is None and not is_image(self.dataset.recordings.row_shape)
        return is_table and self._has_exact_linear_features and self.linear.rank <= _MAX_NARROW_RANK

    def _split_pairs(self) -> list[Fold]:
        """Return the folds, or none if the series is too short to validate a network."""
        dataset, settings = self._jittered, self.settings
        pairs, fraction = dataset.pairs, settings.validation_fraction
        max_pair_count = min(_MAX_FOLDED_PAIRS, _MAX_FOLDED_VALUES / dataset.recordings.row_size)
        is_small = pairs.pair_count <= max_pair_count and settings.network is None
        default_count = _DEFAULT_SPLIT_COUNT if is_small or self._is_narrow_table else 1
        # A single split loses fewer pairs to the margins of a long lag.
        for split_count in [settings.split_count] if settings.split_count else [default_count, 1]:
            folds = make_folds(pairs, split_count, fraction, dataset.span)
            if _get_max_feature_count(folds) >= self._count:
                return folds
        return []

    def _configure_networks(self, folds: list[Fold], settings: Settings) -> list[ModelConfig]:
        """Return a configuration per fold, all with variables of the same shapes."""
        dataset, linear, count = self._jittered, self.linear, settings.candidate_count
        if settings.network is not None:
            matrices = [linear.solve_sfa(count, fold.training).matrix for fold in folds]
            units = [np.eye(max(map(len, matrices)), len(matrix)) @ matrix for matrix in matrices]
            return [configure_custom_network(dataset, settings, LogSlownessLoss, u) for u in units]
        if dataset.recordings.window > 1:
            return [configure_window_network(dataset.recordings.row_shape, settings)] * len(folds)
        if self._is_narrow_table:
            return [configure_narrow_mlp(dataset, settings, linear)] * len(folds)
        trainings = [dataset.select_pairs(fold.training) for fold in folds]
        return configure_wide_mlps(trainings, settings, linear)

    def _find_states(self) -> Branch | None:
        if self.settings.is_linear_only or not self._has_exact_linear_features:
            return None
        states = find_states(self.dataset, self.linear.solve_exact_sfa(MAX_FEATURES))
        if not len(states.matrix):
            return None
        model = build_linear_model(self.dataset.recordings.row_shape, *states, "sigmoid")
        return Branch(np.eye(len(states.matrix)), self.dataset.attach_encoder(model), (model,))


def _get_max_feature_count(folds: list[Fold]) -> int:
    pair_count = min((fold.validation.pair_count for fold in folds), default=0)
    return (pair_count - _MIN_VALIDATION_PAIRS) // _VALIDATION_PAIRS_PER_FEATURE
