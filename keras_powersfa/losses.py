"""The slowness loss, Equation 2 of the paper, a scale-free form, and a form for small batches."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_powersfa._backend.calls import get_output_tag
from keras_powersfa._backend.ops import Tensor, attach_gradient, check_condition, matmul
from keras_powersfa._backend.replicas import get_replica_count, sum_over_replicas
from keras_powersfa._closed_form.slowness import MAX_DELTA
from keras_powersfa.batches.pairing import Pairs, find_pairs, validate_time_axis
from keras_powersfa.batches.run_products import count_across_runs, sum_across_runs
from keras_powersfa.batches.target import get_run_length
from keras_powersfa.solvers.statistics import compute_gram_matrix, factorize_covariance

# A whitened feature has variance 1. One with a variance far below this counts as collapsed.
_MIN_VARIANCE = 1e-7
# The weight of tr S in `PenalizedSlownessLoss`. At 1, white noise (Δ = 2) would get variance 0.
_STEP_WEIGHT = 0.9
# The weight w of tr(C S) in `PenalizedSlownessLoss`, times the mean Δ of the outputs. A feature's
# variance at the minimum is (1 − 0.45 Δ) / (1 + w Δ); w on tr S would give fast ones variance 0.
_RELATIVE_STEP_WEIGHT = 1.5
_SINGLE_RUN_MESSAGE = (
    "`PenalizedSlownessLoss` compares different runs or clips, but the batch holds only one. "
    "Raise `batch_size`, or give the sampler `run_length=2`."
)


class _PairLoss(keras.losses.Loss):
    """A loss on pairs of outputs. Subclasses define `compute_values`.

    Keras would convert the target, and apply a mask to whole samples. So the values are computed
    first, and Keras's `__call__` only weights and reduces them.
    """

    def __init__(self, *, time_axis: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.time_axis = validate_time_axis(time_axis)

    def __call__(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> Tensor:
        return self._compute_loss(find_pairs(self, y_true, y_pred, sample_weight))

    def _compute_loss(self, pairs: Pairs, sample_weight: Tensor = None) -> Tensor:
        values = ops.ones_like(pairs.weights[:, 0]) * self.compute_values(pairs)
        return super().__call__(values, pairs.check_validity(values), sample_weight)

    def call(self, _: Tensor, values: Tensor) -> Tensor:
        """Return the values from `_compute_loss` unchanged, for Keras to reduce."""
        return values

    def compute_values(self, pairs: Pairs) -> Tensor:
        """Return the loss of each sample, or one value for the whole batch."""
        raise NotImplementedError

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "time_axis": self.time_axis}


@keras.saving.register_keras_serializable("keras_powersfa")
class SlownessLoss(_PairLoss):
    """Weighted squared distance between the outputs of neighbouring rows.

    This is Equation 2, `(1/N) Σ_ij w_ij ‖g_i − g_j‖²`, summed over the features. The pairs come
    from `SeriesBatches` or `GraphBatches`, or from the outputs' `time_axis`. On a batch that holds
    the whole data set the value is exact; on a smaller one it is an unbiased estimate. A constant
    output has zero loss, so end the model with `Whitening`.

    Args:
        feature_weights: One positive weight per feature. Decreasing weights put the slowest
            feature first during training with `Whitening("power")`, as in the paper's Figure 1.
            `calibrate` orders the features exactly, with every method, and needs no weights.
        time_axis: With 1, outputs have shape (batch, time, features), and consecutive time steps
            are the pairs; a transition is a clip of length 2. Targets are then optional and
            ignored. A `sample_weight` of shape (batch,) weights a clip's pairs, and one of shape
            (batch, time) the pair that starts at each step. Steps that a Keras mask excludes count
            in no pair, and the loss is the mean over the remaining pairs.
        **kwargs: `name`, `reduction` and `dtype`, as for any Keras loss.

    Example:
        >>> rows, pairs = SeriesBatches([0.0, 1.0, 3.0, 3.0])[0]
        >>> float(SlownessLoss()(pairs, rows))  # (1² + 2² + 0²) / 4
        1.25
        >>> float(SlownessLoss(time_axis=1)(None, np.array([[[0.0], [1.0], [3.0]]])))
        2.5
    """

    def __init__(
        self,
        feature_weights: Sequence[float] | None = None,
        *,
        time_axis: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(time_axis=time_axis, **kwargs)
        self.feature_weights = None
        if feature_weights is not None:
            weights = np.asarray(feature_weights, dtype=float)
            if weights.ndim != 1 or not np.all(np.isfinite(weights) & (weights > 0)):
                raise ValueError(
                    "`feature_weights` must be a list of positive numbers. "
                    f"Received: feature_weights={feature_weights!r}"
                )
            self.feature_weights = weights.tolist()

    def __call__(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> Tensor:
        # This loss is a mean over a sampler's rows, so Keras can weight them.
        row_weight = sample_weight if self.time_axis is None else None
        pairs = find_pairs(self, y_true, y_pred, sample_weight if self.time_axis else None)
        if self.feature_weights is not None and len(self.feature_weights) != y_pred.shape[-1]:
            # Keras's handler of a `ValueError` needs a target.
            raise (TypeError if y_true is None else ValueError)(
                f"`feature_weights` has {len(self.feature_weights)} entries, "
                f"but the model has {y_pred.shape[-1]} outputs."
            )
        if self.time_axis is not None:
            pairs = pairs._replace(weights=pairs.weights / _count_pairs_per_clip(pairs.mask))
        value = self._compute_loss(pairs, row_weight)
        if (tag := get_output_tag(y_pred)) is None:
            return value
        if tag.is_trainable and not tag.is_training:
            value = attach_gradient(value, ops.stop_gradient(value), _reject_inference_gradient)
        # The layer's penalty assumes pair and feature weights of 1; add the excess for larger ones.
        scale = ops.mean(ops.sum(pairs.weights, axis=1)) * max(self.feature_weights or [1])
        return value + ops.cast(tag.penalty, self.dtype) * ops.relu(scale - 1)

    def compute_values(self, pairs: Pairs) -> Tensor:
        squares = ops.square(pairs.differences)
        if self.feature_weights is not None:
            # Filled on the device, since torch would wait for a copy from the host.
            weights = [ops.convert_to_tensor(value, self.dtype) for value in self.feature_weights]
            squares = squares * ops.stack(weights)
        return ops.sum(ops.sum(squares, axis=2) * pairs.weights, axis=1)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "feature_weights": self.feature_weights}


def _count_pairs_per_clip(mask: Tensor) -> Tensor:
    """Return the mean number of unmasked pairs in a clip, over all replicas; never 0."""
    counts = ops.sum(mask[:, :-1] * mask[:, 1:], axis=1)
    total, clip_count = (sum_over_replicas(ops.sum(x)) for x in (counts, ops.ones_like(counts)))
    return ops.maximum(total, 1) / clip_count


def _reject_inference_gradient(*_: Tensor) -> Tensor:
    raise ValueError(
        "`SlownessLoss` is being differentiated, but `Whitening` ran in inference mode, so "
        "training would shrink the features to zero. Call `model(x, training=True)`; torch's "
        "`model.train()` is not enough. In a subclassed model, give `call` a `training` "
        "argument. To use the stored statistics, set the layer's `trainable` to False."
    )


@keras.saving.register_keras_serializable("keras_powersfa")
class LogSlownessLoss(_PairLoss):
    """The summed logarithm of the Δ-values, which lets slow features count as much as fast ones.

    It has the optimum of `SlownessLoss`, where the fastest features dominate the sum and the
    slowest are learnt worst. Here, halving any feature's Δ gains the same. The value is the
    log-determinant of the step covariance of the whitened outputs, in which a collapsed feature
    counts as Δ = 4.

    Unlike Equation 2, it is not an average over pairs. A batch that misses the rare large steps
    of a jumping process, or of a neighbour graph, underestimates Δ. So use 1,024 rows or more, and
    finish with `solve_readout`.

    Args:
        time_axis: As for `SlownessLoss`.
        **kwargs: `name` and `dtype`, as for any Keras loss.

    Example:
        >>> rows, pairs = SeriesBatches(np.tile([1.0, -1.0], 50))[0]
        >>> round(float(LogSlownessLoss()(pairs, rows)), 3)  # log 4
        1.386
    """

    def compute_values(self, pairs: Pairs) -> Tensor:
        width = pairs.rows.shape[-1]
        steps = ops.reshape(pairs.compute_weighted_steps(), (-1, width))
        centered, _, row_count = pairs.center_rows(sum_over_replicas)
        ridge = _MIN_VARIANCE * ops.eye(width, dtype=self.dtype)
        total_weight = ops.maximum(sum_over_replicas(ops.sum(pairs.weights)), _MIN_VARIANCE)
        step_covariance = compute_gram_matrix(steps, steps) / total_weight
        value = _compute_log_determinant(step_covariance + MAX_DELTA * ridge)
        covariance = compute_gram_matrix(centered, centered) / ops.maximum(row_count, 1)
        return value - _compute_log_determinant(covariance + ridge)


def _compute_log_determinant(covariance: Tensor) -> Tensor:
    """Return log det `covariance`. Its explicit gradient is cheaper than the factorisation's."""
    factor, _ = factorize_covariance(ops.stop_gradient(covariance))
    identity = ops.eye(covariance.shape[0], dtype=covariance.dtype)
    linearized = ops.sum(matmul(factor.inverse, covariance) * factor.inverse)
    value = 2 * ops.sum(ops.log(ops.sum(factor.root * identity, axis=1)))
    return value + (linearized - ops.stop_gradient(linearized))


@keras.saving.register_keras_serializable("keras_powersfa")
class PenalizedSlownessLoss(_PairLoss):
    """Slowness plus a whiteness penalty, for batches that are too small to whiten.

    Train a model without a final `Whitening`; then append that layer and call `calibrate`. With
    the outputs' mean μ, second moment C and step covariance S, the loss is

        ‖C − I‖² + 2 ‖μ‖² + 0.9 tr S + w tr(C S),

    where w is 1.5 divided by the outputs' mean Δ, and has no gradient. Its minimum spans the
    slowest features, and leaves some variance to each with Δ below 2.2. Every product is estimated
    from two different runs or clips, so a batch needs only two, drawn independently. Short runs
    are best: give `SeriesBatches` `run_length=2`. Since w changes, monitor `Slowness`.

    Args:
        time_axis: As for `SlownessLoss`. The clips must be shuffled.
        **kwargs: `name` and `dtype`, as for any Keras loss.

    Example:
        >>> x = np.sin(np.outer(np.arange(5000), [1.0, 0.1])) @ [[1, 2], [-2, 1]]
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        >>> model.compile(keras.optimizers.Adam(0.01), PenalizedSlownessLoss())
        >>> batches = SeriesBatches(x, batch_size=16, run_length=2)
        >>> history = model.fit(batches, epochs=3, verbose=0)
        >>> calibrate(keras.Sequential([model, Whitening()]), batches).round(1)
        array([0.])
    """

    _has_seen_several_clips = False

    def __call__(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> Tensor:
        tag = get_output_tag(y_pred)
        if tag is not None and tag.is_trainable and tag.is_training:
            raise TypeError(
                "`PenalizedSlownessLoss` replaces the final `Whitening` in training. Train the "
                "model without it, then calibrate `keras.Sequential([model, Whitening()])`."
            )
        # The first batch is a full one, so a single clip there is not the remainder of an epoch.
        if y_pred.shape[0] == 1 == get_replica_count() and not self._has_seen_several_clips:
            raise TypeError(_SINGLE_RUN_MESSAGE)
        self._has_seen_several_clips = True
        return super().__call__(y_true, y_pred, sample_weight)

    def compute_values(self, pairs: Pairs) -> Tensor:
        run_length = ops.ones((), "int32") if self.time_axis else get_run_length(pairs.target)
        rows, steps, width = pairs.rows, pairs.compute_weighted_steps(), pairs.rows.shape[-1]
        row_counts, step_weights = ops.sum(pairs.mask, axis=1), ops.sum(pairs.weights, axis=1)
        centered, _, row_count = pairs.center_rows(sum_over_replicas)
        row_count = ops.maximum(row_count, 1)
        mean_square = sum_over_replicas(ops.sum(ops.square(rows))) / row_count
        step_square = sum_over_replicas(ops.sum(ops.square(steps)))
        mean_step_square = ops.divide_no_nan(step_square, sum_over_replicas(ops.sum(step_weights)))
        # With a constant feature appended, the squared second moment is ‖C‖² + 2 ‖μ‖² + 1.
        extended = ops.concatenate([rows, pairs.mask[..., None]], axis=2)
        term_count = count_across_runs(row_counts, row_counts, run_length)
        moment_sum = sum_across_runs(extended, extended, run_length)
        moment_square = ops.divide_no_nan(moment_sum, term_count)
        product_count = count_across_runs(row_counts, step_weights, run_length)
        step_product = ops.divide_no_nan(sum_across_runs(rows, steps, run_length), product_count)

        variance = sum_over_replicas(ops.sum(ops.square(centered))) / row_count
        inverse_delta = ops.divide_no_nan(variance, mean_step_square + _MIN_VARIANCE * variance)
        value = moment_square - 2 * mean_square + (width - 1) + _STEP_WEIGHT * mean_step_square
        value += _RELATIVE_STEP_WEIGHT * ops.stop_gradient(inverse_delta) * step_product
        if self.time_axis is None:
            is_valid = (term_count > 0) | ~pairs.is_valid
            return check_condition(value, is_valid, _SINGLE_RUN_MESSAGE)
        # The last batch of an epoch can hold a single clip, which is skipped.
        return ops.where(term_count > 0, value, 0)
