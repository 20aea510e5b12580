"""Decides whether networks improve on the linear features."""

import math
from typing import NamedTuple

import numpy as np

from keras_powersfa._closed_form.moments import Moments, merge_moments
from keras_powersfa._closed_form.slowness import MIN_DELTA, compute_feature_deltas
from keras_powersfa.estimator.selection.readout import HeldOutFeatures, iter_complements

# In log Δ. On white noise, the best of a network's readouts gains up to about this much by chance.
_MIN_GAIN = 0.1
# The most that the first features may lose, with weights that halve from one feature to the next.
_MAX_LEADING_LOSS = 0.05
# A held-out Δ below this fraction of the training Δ means that the blocks miss rare transitions.
_MIN_DELTA_RATIO = 0.5


class Gain(NamedTuple):
    """The decrease of held-out log Δ, per feature.

    Attributes:
        variances: For each k, the variance of the mean of the first k `values`, estimated from
            the jackknife replicates below it.
    """

    values: np.ndarray
    variances: np.ndarray


def measure_gain(network: HeldOutFeatures, linear: HeldOutFeatures) -> Gain:
    count = min(len(network.training_deltas), len(linear.training_deltas))

    def compute_logs(features: HeldOutFeatures, groups: list[Moments]) -> np.ndarray:
        min_deltas = np.maximum(_MIN_DELTA_RATIO * features.training_deltas, MIN_DELTA)
        return np.log(np.maximum(compute_feature_deltas(merge_moments(groups)), min_deltas))[:count]

    def compute_gains(network_groups: list[Moments], linear_groups: list[Moments]) -> np.ndarray:
        return compute_logs(linear, linear_groups) - compute_logs(network, network_groups)

    replicates = map(compute_gains, *map(iter_complements, (network.groups, linear.groups)))
    values = compute_gains(network.groups, linear.groups)
    deviations = np.array([_compute_prefix_means(replicate - values) for replicate in replicates])
    # A gain that rises without one group, such as that of a rare event, is not in doubt.
    semivariances = np.mean(np.minimum(deviations, 0) ** 2, axis=0)
    return Gain(values, 2 * (len(deviations) - 1) * semivariances)


def has_gain(gain: Gain, outputs_per_pair: float, may_be_harmonics: bool = True) -> bool:
    """Return whether some first k features gain, and the leading features do not lose.

    Harmonics of a slow feature can replace many fast ones, so a gain over all features says
    nothing about those that users read first.

    Args:
        gain: A result of `measure_gain`.
        outputs_per_pair: A network's outputs, divided by the independent held-out pairs. Aligning
            and selecting the outputs uses those pairs, and gains about the root of this by chance.
        may_be_harmonics: If False, later features are new sources, and their gain suffices.
    """
    thresholds = max(_MIN_GAIN, math.sqrt(outputs_per_pair)) + 2 * np.sqrt(gain.variances)
    if not (_compute_prefix_means(gain.values) > thresholds).any():
        return False
    weights = 0.5 ** np.arange(len(gain.values))
    leading_gain = np.average(gain.values, weights=weights)
    return not may_be_harmonics or bool(leading_gain > -_MAX_LEADING_LOSS)


def _compute_prefix_means(values: np.ndarray) -> np.ndarray:
    return np.cumsum(values) / np.arange(1, len(values) + 1)
