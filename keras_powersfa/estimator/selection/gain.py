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


class Gain(NamedTuple):
    """One network's decrease of held-out log Δ, per feature.

    Attributes:
        variances: For each k, the jackknife variance of the mean of the first k `values`.
    """

    values: np.ndarray
    variances: np.ndarray


def measure_gain(network: HeldOutFeatures, linear: HeldOutFeatures) -> Gain:
    count = min(len(network.training_deltas), len(linear.training_deltas))
    # A held-out Δ below both training values is sampling noise.
    min_deltas = np.minimum(network.training_deltas[:count], linear.training_deltas[:count])

    def compute_logs(groups: list[Moments]) -> np.ndarray:
        deltas = compute_feature_deltas(merge_moments(groups))[:count]
        return np.log(np.maximum(deltas, np.maximum(min_deltas, MIN_DELTA)))

    complements = zip(
        iter_complements(network.groups), iter_complements(linear.groups), strict=True
    )
    means = [_compute_prefix_means(compute_logs(b) - compute_logs(a)) for a, b in complements]
    values = compute_logs(linear.groups) - compute_logs(network.groups)
    return Gain(values, (len(means) - 1) * np.var(means, axis=0))


def has_gain(gains: list[Gain], *, is_final: bool) -> bool:
    """Return whether some first k features gain, and the very first ones do not pay for it.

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
