"""The four statistics of Shang et al. (AIChE Journal 61(11), 2015), and their limits."""

from typing import NamedTuple

import numpy as np
from scipy import linalg, stats

from keras_powersfa._closed_form import slowness
from keras_powersfa._closed_form.moments import Moments

STATISTIC_NAMES = ("T2", "Te2", "S2", "Se2")
# Minimum standard deviation of a feature, relative to those of the columns.
_RESOLUTION = 1e-5
# A relation that was exact in training is violated beyond this multiple of the resolution.
_TOLERANCE_FACTOR = 100
_MIN_TOLERANCE = 1e-30


class FeatureModel(NamedTuple):
    """Linear functions of the inputs, which are a flattened window and any estimator's features.

    Attributes:
        mean: The mean of the inputs.
        matrix: Maps centred inputs to white features.
        deltas: The Δ-value of each feature.
        residual_matrix: Maps centred inputs to their part that had no variance in training, as in
            constant or duplicated columns, in units of its tolerance. Empty at full rank.
    """

    mean: np.ndarray
    matrix: np.ndarray
    deltas: np.ndarray
    residual_matrix: np.ndarray

    def remove_residuals(self) -> "FeatureModel":
        return self._replace(residual_matrix=self.residual_matrix[:0])

    def compute_statistics(
        self, rows: np.ndarray, steps: np.ndarray, slow_count: int
    ) -> np.ndarray:
        """Return T², Te², S² and Se² for each row."""
        centered = rows - self.mean
        squares = (centered @ self.matrix.T) ** 2, (steps @ self.matrix.T) ** 2 / self.deltas
        sums = [part.sum(axis=1) for s in squares for part in np.hsplit(s, [slow_count])]
        sums[1] += np.sum((centered @ self.residual_matrix.T) ** 2, axis=1)
        return np.stack(sums, axis=1)

    def compute_contributions(self, rows: np.ndarray, steps: np.ndarray, window: int) -> np.ndarray:
        """Return how far the best correction of each column lowers the sum of the statistics.

        These are the reconstruction-based contributions of Alcala and Qin (Automatica 45(7), 2009).
        """
        centered, shape = rows - self.mean, (window, len(self.mean) // window)
        contributions = np.zeros((len(rows), shape[1]))
        step_matrix = self.matrix / np.sqrt(self.deltas)[:, None]
        for values, matrix in ((centered, self.matrix), (steps, step_matrix)):
            features = values @ matrix.T
            for column, directions in enumerate(matrix.reshape(-1, *shape).transpose(2, 0, 1)):
                projections = features @ linalg.orth(directions)
                contributions[:, column] += np.sum(projections**2, axis=1)
        if self.residual_matrix.size:
            residuals = (centered @ self.residual_matrix.T).reshape(-1, *shape)
            contributions += np.sum(residuals**2, axis=1)
        return contributions


def fit_feature_model(moments: Moments, dtype: np.dtype, leading_count: int = 0) -> FeatureModel:
    """Return all linear features, slowest first, after those of the last `leading_count` inputs."""
    error, identity = slowness.get_rounding_error(dtype, computed=False), np.eye(len(moments.mean))
    whitening = slowness.compute_whitening_matrix(moments, error, _RESOLUTION)
    if not len(whitening):
        raise ValueError("All columns of the data are constant, in at least 80% of the rows.")
    parts = []
    if leading_count:
        selection = identity[-leading_count:]
        leading = slowness.solve_readout_sfa(moments.project(selection))[1] @ selection
        whitening = linalg.null_space(leading @ moments.covariance @ whitening.T).T @ whitening
        parts.append(leading)
    if len(whitening):
        parts.append(slowness.solve_linear_sfa(moments, whitening)[1])
    matrix = np.vstack(parts)
    deltas = np.maximum(np.diag(moments.project(matrix).step_covariance), slowness.MIN_DELTA)
    # Later rows may be float32, whatever the training rows were.
    error = max(error, slowness.get_rounding_error("float32", computed=False))
    resolution = np.hypot(_RESOLUTION * np.diag(moments.covariance) ** 0.5, error * moments.mean)
    tolerances = np.maximum(_TOLERANCE_FACTOR * resolution, _MIN_TOLERANCE)
    residuals = identity[:0]
    if len(matrix) < len(identity):
        residuals = (identity - moments.covariance @ matrix.T @ matrix) / tolerances[:, None]
    return FeatureModel(moments.mean, matrix, deltas, residuals)


def count_slow_features(deltas: np.ndarray, window: int, pair_count: int) -> int:
    """Return how many features are slower than any that windows of white noise would have."""
    noise_delta = 2 - 2 * np.cos(np.pi / (window + 1))
    chance_level = np.sqrt(2 * len(deltas) / pair_count)
    return max(int(np.sum(deltas < noise_delta * (1 - chance_level))), 1)


def compute_limits(statistics: np.ndarray, false_alarm_rate: float) -> np.ndarray:
    """Return limits that at most `false_alarm_rate` of the rows of `statistics` exceed.

    Each statistic gets an equal share of the rate, by a gamma distribution with its moments. If
    their tails are heavier than that, all limits are raised by one factor.
    """
    mean, variance = statistics.mean(axis=0), statistics.var(axis=0)
    is_used, limits = variance > 0, np.ones(len(mean))
    scale = variance[is_used] / mean[is_used]
    share = false_alarm_rate / is_used.sum()
    limits[is_used] = stats.gamma.isf(share, mean[is_used] / scale, scale=scale)
    ratios = (statistics / limits).max(axis=1)
    return limits * max(np.quantile(ratios, 1 - false_alarm_rate), 1)
