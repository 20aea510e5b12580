"""Decides whether networks improve on the linear features.

Each network is compared by itself with linear features of the same training pairs. An ensemble
cannot be: aligning its members uses rows that the others trained on, which on short data makes a
network look slower than it is.
"""

from typing import NamedTuple

import numpy as np

from keras_powersfa._closed_form.moments import Moments, merge_moments
from keras_powersfa._closed_form.slowness import MIN_DELTA, compute_feature_deltas
from keras_powersfa.estimator.selection.readout import HeldOutFeatures, iter_complements

# In log Δ. On white noise, the best of a network's readouts gains up to about this much by chance.
_MIN_GAIN = 0.1
# The gain must exceed that by this many standard errors to go on training, and to be accepted.
_INTERIM_STANDARD_ERRORS, _FINAL_STANDARD_ERRORS = 1, 2
# The most that the first features may lose, with weights that halve from one feature to the next.
_MAX_LEADING_LOSS = 0.05
# A held-out Δ below this fraction of the training Δ means that the blocks miss rare transitions.
_MIN_DELTA_RATIO = 0.5


class Gain(NamedTuple):
    """One network's decrease of held-out log Δ, per feature.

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
    deviations = np.array(list(map(_compute_prefix_means, replicates))) - _compute_prefix_means(
        values
    )
    # A gain that rises without one group, such as that of a rare event, is not in doubt.
    semivariances = np.mean(np.minimum(deviations, 0) ** 2, axis=0)
    return Gain(values, 2 * (len(deviations) - 1) * semivariances)


def has_gain(gains: list[Gain], *, is_final: bool) -> bool:
    """Return whether some first k features gain, and the leading features do not lose.

    Harmonics of a slow feature can replace many fast ones, so a gain over all features says
    nothing about those that users read first.
    """
    count = min(len(gain.values) for gain in gains)
    values = np.mean([gain.values[:count] for gain in gains], axis=0)
    errors = np.sqrt(np.sum([gain.variances[:count] for gain in gains], axis=0)) / len(gains)
    thresholds = _MIN_GAIN + errors * (
        _FINAL_STANDARD_ERRORS if is_final else _INTERIM_STANDARD_ERRORS
    )
    if not (_compute_prefix_means(values) > thresholds).any():
        return False
    return bool(np.average(values, weights=0.5 ** np.arange(count)) > -_MAX_LEADING_LOSS)


def _compute_prefix_means(values: np.ndarray) -> np.ndarray:
    return np.cumsum(values) / np.arange(1, len(values) + 1)
