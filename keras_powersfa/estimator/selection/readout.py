"""Chooses the readout of an ensemble by cross-validation, in closed form on moments.

Each candidate readout is fitted per member on that member's training pairs. The members are then
aligned to common coordinates, so that their validation pairs together form one out-of-fold data
set. Linear SFA of that data set orders the features, and discards those that are slow only on
training pairs. That last step is itself validated, by leaving out one group of blocks at a time.
"""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import linalg

from keras_powersfa._closed_form import slowness
from keras_powersfa._closed_form.moments import Moments, merge_moments

# Candidate ridges, from no regularisation to the whole variance of the hidden units.
_RIDGES = (0.0, 0.1, 1.0)
# Directions with less relative variance are float32 rounding error.
_RANK_TOLERANCE = 1e-10


class MemberStatistics(NamedTuple):
    """The hidden units of one trained member.

    Attributes:
        trained_readout: Weights of shape (outputs, units).
        linear_count: The number of leading units that are linear in the input.
        training: The moments on the training pairs.
        validation: The moments on the validation pairs of each group.
        sample: The units on a sample of rows that all members share.
    """

    trained_readout: np.ndarray
    linear_count: int
    training: Moments
    validation: list[Moments]
    sample: np.ndarray


class Validation(NamedTuple):
    """Held-out Δ-values, and the jackknife standard errors of their logarithms."""

    deltas: np.ndarray
    log_errors: np.ndarray
    pair_count: float


class HeldOutFeatures(NamedTuple):
    """The training Δ-values of ordered features, and their moments on each held-out group."""

    training_deltas: np.ndarray
    groups: list[Moments]


class Alignment(NamedTuple):
    """Per member, the map `matrix @ (units - mean)` to the coordinates that all members share."""

    matrices: list[np.ndarray]
    means: list[np.ndarray]

    def pool_moments(self, validation: list[list[Moments]]) -> list[Moments]:
        """Return the out-of-fold moments of each group, given those of each member's units."""
        aligned = []
        for groups, matrix, mean in zip(validation, self.matrices, self.means, strict=True):
            # The signs of these features do not matter, so they need no `head`.
            centered = [replace(g, mean=g.mean - mean, head=g.head[:1]) for g in groups]
            aligned.append([replace(g, allows_few_pairs=True).project(matrix) for g in centered])
        return [merge_moments(list(group)) for group in zip(*aligned, strict=True)]


def _align_members(samples: list[np.ndarray], matrices: list[np.ndarray]) -> Alignment:
    """Regress the leading principal components of all whitened members on each member.

    Args:
        samples: Each member's hidden units, on the same rows.
        matrices: Each member's readout of its hidden units.
    """
    means = [sample.mean(axis=0, dtype=float) for sample in samples]
    whitened, outputs = [], []
    for sample, matrix in zip(samples, matrices, strict=True):
        # A product in the units' own precision is faster, and as accurate as the model's.
        values = (sample @ matrix.T.astype(sample.dtype)).astype(float)
        values -= values.mean(axis=0)
        variances, axes = np.linalg.eigh(values.T @ values / len(values))
        is_kept = variances > _RANK_TOLERANCE * variances[-1]
        whitening = axes[:, is_kept] / np.sqrt(variances[is_kept])
        whitened.append(whitening.T @ matrix)
        outputs.append(values @ whitening)
    stacked, widths = np.hstack(outputs), list(map(len, whitened))
    variances, axes = np.linalg.eigh(stacked.T @ stacked / len(stacked))
    leading = (axes * np.sqrt(variances.clip(0)))[:, -max(widths) :]
    # The covariance of whitened outputs with a whitened component is the regression coefficient.
    coefficients = np.split(leading, np.cumsum(widths)[:-1])
    return Alignment([c.T @ w for c, w in zip(coefficients, whitened, strict=True)], means)


class Readout:
    """A candidate readout, with its features ordered by out-of-fold Δ.

    Attributes:
        groups: The out-of-fold moments of the aligned coordinates, per group.
        features: The weights on those of the `count` slowest features, or fewer for a lower rank.
    """

    def __init__(
        self, members: list[MemberStatistics], matrices: list[np.ndarray], count: int
    ) -> None:
        self.count = count
        self.alignment = _align_members([member.sample for member in members], matrices)
        self.groups = self.alignment.pool_moments([member.validation for member in members])
        (self._training,) = self.alignment.pool_moments([[member.training] for member in members])
        self.features = _solve_replicated_sfa(self.groups, count)

    def remove_alignment(self) -> "Readout":
        """Return the same readout, for members whose units are the aligned coordinates."""
        result, size = copy.copy(self), self.features.shape[1]
        count = len(self.alignment.means)
        result.alignment = Alignment([np.eye(size)] * count, [np.zeros(size)] * count)
        return result

    @cached_property
    def refits(self) -> list[np.ndarray]:
        """For each group, the nearest match to `features` that the other groups yield."""
        refits = []
        for others in iter_complements(self.groups):
            slowest = _solve_replicated_sfa(others, self.count)
            overlap = self.features @ merge_moments(others).covariance @ slowest.T
            refits.append(linalg.polar(overlap)[0] @ slowest)
        return refits

    @cached_property
    def score(self) -> float:
        """The summed log of the held-out Δ-values, each multiplied by its concentration."""
        deltas = np.full(self.count, slowness.MAX_DELTA)  # for features beyond the rank
        if len(self.features):
            training = slowness.compute_feature_deltas(self._training.project(self.features))
            groups = list(map(Moments.project, self.groups, self.refits))
            # Use max(training, validation) Δ: a lower validation Δ is sampling noise.
            held_out = np.maximum(slowness.compute_feature_deltas(merge_moments(groups)), training)
            concentration = np.diag(_compute_concentration(self.groups, self.features))
            deltas[: len(held_out)] = held_out * concentration
        return float(np.log(np.clip(deltas, slowness.MIN_DELTA, slowness.MAX_DELTA)).sum())

    def validate_features(self) -> HeldOutFeatures:
        """Order the features on the training pairs, as the export does, and evaluate them."""
        deltas, rotation = slowness.solve_readout_sfa(self._training.project(self.features))
        refits = (rotation @ refit for refit in self.refits)
        return HeldOutFeatures(deltas, list(map(Moments.project, self.groups, refits)))


def summarize_validation(groups: list[Moments]) -> Validation:
    """Pool the moments that features have on each group of held-out pairs."""
    total = merge_moments(groups)
    complements = map(merge_moments, iter_complements(groups))
    replicates = [slowness.compute_feature_deltas(moments) for moments in complements]
    log_deltas = np.log(np.maximum(replicates, slowness.MIN_DELTA))
    log_errors = np.sqrt((len(groups) - 1) * log_deltas.var(axis=0))
    return Validation(slowness.compute_feature_deltas(total), log_errors, total.pair_count)


def iter_complements(groups: list[Moments]) -> Iterator[list[Moments]]:
    return (groups[:index] + groups[index + 1 :] for index in range(len(groups)))


def _compute_concentration(groups: list[Moments], features: np.ndarray) -> np.ndarray:
    """Return the inverse covariance of white `features` without one group, averaged over groups.

    It is near the identity, but very large for a feature that varies in only one group.
    """
    counts = np.array([group.count for group in groups])[:, None, None]
    sums = counts * (np.array([group.mean for group in groups]) @ features.T)[:, None]
    scatters = features @ np.array([group.scatter for group in groups]) @ features.T
    squares = scatters + sums.mT @ sums / counts
    others = 1 - np.eye(len(groups))  # Subtracting from the total would lose light groups.
    counts, sums, squares = (np.tensordot(others, part, 1) for part in (counts, sums, squares))
    variances, axes = np.linalg.eigh((squares - sums.mT @ sums / counts) / counts)
    return (axes / np.maximum(variances, _RANK_TOLERANCE)[:, None] @ axes.mT).mean(axis=0)


def _solve_replicated_sfa(groups: list[Moments], count: int) -> np.ndarray:
    """Return the `count` white, ordered features with the lowest product of Δ and concentration."""
    total = merge_moments(groups)
    deltas, features = slowness.solve_readout_sfa(total)
    if len(features) <= count:
        return features
    roots = np.sqrt(np.maximum(deltas, slowness.MIN_DELTA))
    products = _compute_concentration(groups, features) * roots * roots[:, None]
    axes = np.linalg.eigh(products)[1][:, :count] / roots[:, None]
    return slowness.solve_linear_sfa(total, np.linalg.qr(axes)[0].T @ features)[1]


def select_readout(members: list[MemberStatistics], count: int, min_count: int = 1) -> Readout:
    """Return the candidate whose `count` slowest features have the lowest held-out Δ-values.

    Candidates of a rank below `min_count` come last.
    """
    candidates = _iter_candidates(members, count)
    return min(candidates, key=lambda readout: (len(readout.features) < min_count, readout.score))


def _iter_candidates(members: list[MemberStatistics], count: int) -> Iterator[Readout]:
    """Yield readouts of the trained outputs, and of all units per ridge."""
    width = len(members[0].trained_readout)
    trained = [
        slowness.solve_readout_sfa(m.training.project(m.trained_readout))[1] @ m.trained_readout
        for m in members
    ]
    refitted = [
        [slowness.solve_regularized_sfa(m.training, ridge, width, m.linear_count) for m in members]
        for ridge in _RIDGES
    ]
    for matrices in [trained, *refitted]:
        # With `count` features per member, the training pairs alone choose the features. That is
        # better where few pairs are held out.
        for size in (count, width) if all(map(len, matrices)) else ():
            yield Readout(members, [m[:size] for m in matrices], count)
