"""Measures of slowness."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_powersfa._backend import Tensor, private
from keras_powersfa._backend.ops import get_working_dtype, matmul
from keras_powersfa._closed_form import slowness
from keras_powersfa._closed_form.moments import compute_series_moments
from keras_powersfa._data.series.dataset import read_series
from keras_powersfa.batches.pairing import find_pairs, validate_time_axis
from keras_powersfa.solvers.statistics import compute_lost_variance, factorize_covariance


@keras.saving.register_keras_serializable("keras_powersfa")
class Slowness(keras.metrics.Metric):
    """Mean Δ of the outputs after whitening them over all batches of the epoch.

    Monitor `val_slowness` instead of `val_loss`: the loss depends on the scale that the moving
    statistics happen to leave, and this does not. A feature with no variance of its own counts as
    4, the maximum Δ. The sums are float32, so use it on roughly white outputs.

    Args:
        name: Name of the metric in the logs.
        dtype: `"float32"` or `"float64"`.
        time_axis: As for `SlownessLoss`. Under `weighted_metrics`, the pairs of clips are weighted.
            Masked steps count in no statistic and no pair.

    Example:
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1), Whitening()])
        >>> model.compile("adam", SlownessLoss(), metrics=[Slowness()])
        >>> sorted(model.fit(SeriesBatches(hidden_sine()[0]), verbose=0).history)
        ['loss', 'slowness']
    """

    def __init__(
        self, name: str = "slowness", dtype: str | None = None, *, time_axis: int | None = None
    ) -> None:
        super().__init__(name=name, dtype=get_working_dtype(dtype or keras.config.floatx()))
        self.time_axis = validate_time_axis(time_axis)
        private.mark_lower_as_better(self)
        # The row count, row sum, scatter matrix, total pair weight and step scatter matrix.
        self._sums: list[keras.Variable] = []

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        pairs = find_pairs(self, y_true, y_pred, sample_weight)
        width = y_pred.shape[-1]
        if not self._sums:
            shapes = [(), (width,), (width, width), (), (width, width)]
            self._sums = [self.add_variable(shape, "zeros", self.dtype) for shape in shapes]
        steps = ops.reshape(pairs.check_validity(pairs.compute_weighted_steps()), (-1, width))
        centered, mean, count = pairs.center_rows(lambda total: total)
        # Each batch of a sampler spans the data. Clips may be in time order, so add the scatter
        # between the means of their batches.
        previous_count, previous_sum = (total.value for total in self._sums[:2])
        shift = mean - ops.divide_no_nan(previous_sum, previous_count)
        shift_weight = ops.divide_no_nan(count * previous_count, count + previous_count)
        shift_weight *= float(self.time_axis is not None)
        terms = [
            count,
            count * mean,
            matmul(ops.transpose(centered), centered) + shift_weight * shift * shift[:, None],
            ops.sum(pairs.weights),
            matmul(ops.transpose(steps), steps),
        ]
        for total, term in zip(self._sums, terms, strict=True):
            total.assign_add(ops.stop_gradient(term))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "time_axis": self.time_axis}

    def result(self) -> Tensor:
        if not self._sums:
            return ops.zeros((), self.dtype)
        row_count, _, scatter, total_weight, step_scatter = map(ops.convert_to_tensor, self._sums)
        covariance = ops.divide_no_nan(scatter, row_count)
        variance = ops.diagonal(covariance)
        scale = ops.where(variance > 0, ops.rsqrt(variance), 0.0)
        factor, ridge = factorize_covariance(covariance * scale * scale[:, None])
        matrix = factor.inverse * scale
        step_covariance = ops.divide_no_nan(step_scatter, total_weight)
        deltas = ops.sum(matmul(matrix, step_covariance) * matrix, axis=1)
        return ops.mean(deltas + slowness.MAX_DELTA * compute_lost_variance(factor, ridge))


def delta_values(
    y: Any,
    lag: int = 1,
    *,
    times: Any = None,
    groups: Any = None,
    sample_weight: Any = None,
    whiten: bool = False,
) -> np.ndarray:
    """The Δ-value of each feature: its mean squared step, Equation 1a.

    For a feature of unit variance, 0 is constant, 2 is white noise and 4 flips at every step.

    Args:
        y: Features of shape (time, features), or a list of such recordings.
        lag: Distance in rows between the two ends of a step.
        times: Timestamps, as for `SeriesBatches`.
        groups: A label per row, as for `SeriesBatches`.
        sample_weight: A weight per row, as for `SeriesBatches`.
        whiten: Whether to enforce the constraints exactly first. The result is then the Δ-values
            of the best rotation of the whitened features, slowest first.

    Returns:
        One float64 value per feature.

    Example:
        >>> delta_values(np.tile([[1.0, 5.0], [-1.0, 5.0]], (50, 1)))
        array([4., 0.])
    """
    series = read_series(y, lag, times, groups, sample_weight)
    moments = compute_series_moments(series.recordings.iter_chunks(series.pairs), series.pairs)
    if not whiten:
        return np.diag(moments.step_covariance).copy()
    rounding_error = slowness.get_rounding_error(series.recordings.dtype, computed=True)
    whitening_matrix = slowness.compute_whitening_matrix(moments, rounding_error)
    rank, width = len(whitening_matrix), len(moments.mean)
    if rank < width:
        raise ValueError(f"The {width} features cannot be whitened: their rank is {rank}.")
    return slowness.solve_linear_sfa(moments, whitening_matrix)[0]
