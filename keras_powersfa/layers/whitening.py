"""The differentiable whitening layer."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops
from scipy import linalg

from keras_powersfa import solvers
from keras_powersfa._backend.calls import OutputTag, report_call
from keras_powersfa._backend.fit_hook import attach_fit_callback
from keras_powersfa._backend.ops import (
    Tensor,
    assign_variables,
    get_identity,
    get_working_dtype,
    is_branching_cheap,
    is_matmul_rounded,
    matmul,
    native,
    run_fast_path_if,
    transpose,
    zero_masked_rows,
)
from keras_powersfa.layers.batch_size import BatchSizeCheck
from keras_powersfa.layers.migration import migrate_whitening_weights
from keras_powersfa.solvers import statistics

# `torch.compile` cannot trace `super()` for a property.
_GETTERS = {name: getattr(keras.Layer, name).fget for name in ("metrics", "weights", "variables")}


@keras.saving.register_keras_serializable("keras_powersfa")
class Whitening(keras.layers.Layer):
    """Gives its outputs zero mean, unit variance and no correlation, differentiably.

    **In training** (`fit`, or a call with `training=True`) it whitens each batch with that batch's
    own mean and covariance, across all replicas, and the gradient flows through both. It also
    keeps moving averages of them. Batches of under 4 rows per feature bias slow features, and cause
    a warning: see `PenalizedSlownessLoss`. The last batch of an epoch is skipped if it is too short
    to whiten, and a batch that overflows changes no statistic.

    **In inference**, and when frozen with `trainable = False`, it subtracts a stored mean and
    multiplies by a stored matrix, so a row's output does not depend on its batch. After `fit`, the
    outputs have a mean near 0 and a standard deviation near 1; `calibrate` makes both exact, and
    rotates the features into order. That rotation then applies in training too, except to the
    training outputs of `"power"`, whose signs are random.

    **When `fit` ends**, a callback runs the model on a sample of the training data. It corrects a
    stored mean that the last steps left behind, and raises an error if the features are misleading.

    The features are on the last axis, and all other axes count as rows. Masked rows count in no
    statistic, and their output is 0. The layer computes and returns float32 under half-precision
    policies and `torch.autocast`.

    Args:
        method: `"cholesky"` is exact and fast. `"power"` is the paper's Algorithm 1; converged, it
            differs from the default by a rotation, which changes neither the slowness loss nor its
            gradient. `"zca"` is exact and keeps each output close to its input, which suits the
            inside of a network. `"power_zca"` is the published paper's symmetric form of `"power"`.
            It converges to `"zca"`, so its signs are stable and layers may follow it.
        n_iterations: Power iterations per feature, 100 if not given. Power methods only.
        gamma: Weight of the previous step's covariance in this one's (section 7 of the paper).
            It allows batches with fewer rows than features, but biases the gradient. Nonlinear
            networks usually collapse, and `fit` then raises; prefer `PenalizedSlownessLoss`.
        momentum: Weight of the old value in the moving averages.
        seed: Seed of the random start vectors. Power methods only.
        max_error: If training ends with a larger error in the covariance of a batch's outputs,
            `fit` and `calibrate` raise a `ValueError`; 0.5 if not given. Power methods only.
        collapse_penalty: Added to the model's loss per feature that has no variance of its own,
            which would otherwise count as perfectly slow. A white feature of a series costs at
            most 4. `SlownessLoss` scales it up for edge and feature weights above 1.
        **kwargs: `name`, `dtype` and `trainable`, as for any Keras layer.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(500, 2)) @ [[3, 1], [0, 0.1]] + 7
        >>> y = keras.ops.convert_to_numpy(Whitening()(x, training=True))
        >>> np.allclose(np.cov(y.T, bias=True), np.eye(2), atol=1e-4)
        True
    """

    fit_callback_class: type  # Set by `calibration/fit_check.py`, as layers import no sampler.

    def __init__(
        self,
        method: str = "cholesky",
        *,
        n_iterations: int | None = None,
        gamma: float = 0.0,
        momentum: float = 0.9,
        seed: int | None = None,
        max_error: float | None = None,
        collapse_penalty: float = 4.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        if method not in solvers.METHODS:
            raise ValueError(
                f"`method` must be one of {list(solvers.METHODS)}; the layer takes its width "
                f"from its input. Received: method={method!r}"
            )
        self._power, self._is_symmetric = None, method.endswith("zca")
        if method.startswith("power"):
            power = self._power = solvers.PowerIteration(n_iterations, seed, max_error)
            n_iterations, seed, max_error = power.n_iterations, power.seed, power.max_error
            self.seed_generator = power.seed_generator  # So that Keras tracks its state.
        elif (n_iterations, seed, max_error) != (None, None, None):
            raise ValueError(
                f"Method {method!r} is exact and would ignore `n_iterations`, `seed` and "
                '`max_error`. Omit them, or use `Whitening("power")`. '
                f"Received: {n_iterations=}, {seed=}, {max_error=}"
            )
        if not (0 <= gamma < 1 and 0 <= momentum < 1):
            raise ValueError(
                "`gamma` and `momentum` must be at least 0 and below 1. "
                f"Received: {gamma=}, {momentum=}"
            )
        if not 0 <= collapse_penalty < math.inf:
            raise ValueError(f"`collapse_penalty` must be 0 or more. Received: {collapse_penalty=}")
        self.method, self.gamma, self.momentum = method, float(gamma), float(momentum)
        self.n_iterations, self.seed, self.max_error = n_iterations, seed, max_error
        self.collapse_penalty = float(collapse_penalty)
        self._working_dtype = get_working_dtype(self.variable_dtype)
        self.supports_masking = True
        self.sign_reference: Any = None  # Set by `calibrate`, to keep the features' signs.

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        if len(input_shape) < 2 or input_shape[-1] is None:
            raise ValueError(
                "`Whitening` needs inputs of shape (rows, ..., features) with a known number of "
                f"features. Received shape {input_shape}."
            )
        is_matmul_rounded.cache_clear()
        width = self._width = input_shape[-1]
        if self._power and width > self._power.max_width:
            raise ValueError(
                f"Method {self.method!r} takes at most {self._power.max_width} features, since "
                f"its memory is cubic in their number. Use the default method. Received {width}."
            )
        self.batch_size_check = BatchSizeCheck(width, bool(self.gamma))
        self.input_spec = keras.layers.InputSpec(min_ndim=2, axes={-1: width})
        # Saved files list the weights in this order.
        self.mean = self._add_statistic("mean", (width,))
        # The rounding error of `mean`, which whitening can amplify by a factor of 1e4.
        self.mean_remainder = self._add_statistic("mean_remainder", (width,))
        self.matrix = self._add_statistic("matrix", (width, width), "identity")
        self.covariance_root = self._add_statistic("covariance_root", (width, width))
        self.total_weight = self._add_statistic("total_weight", ())
        self.lost_variance = self._add_statistic("lost_variance", ())
        if self.gamma:
            self.previous_root = self._add_statistic("previous_root", (width, width))
        if self.max_error is not None:
            self.log_error = self._add_statistic("log_error", (), keras.initializers.Constant(-7))
        # 1 after `set_statistics`, 0 after a training step. The migration relies on its shape.
        self.is_calibrated = self._add_statistic("is_calibrated", (1,))
        # From the Cholesky or ZCA axes to the order that `calibrate` found. `matrix` includes it.
        self.rotation = self._add_statistic("rotation", (width, width), "identity")

    def _add_statistic(self, name: str, shape: tuple[int, ...], initializer: Any = "zeros") -> Any:
        options = {"trainable": False, "autocast": False, "aggregation": "only_first_replica"}
        return self.add_weight(shape, initializer, self._working_dtype, name=name, **options)

    def call(self, inputs: Tensor, training: bool | None = None, mask: Tensor = None) -> Tensor:
        x = ops.cast(inputs, self._working_dtype)
        mask = None if mask is None else _broadcast_mask(mask, x)
        row_mask = None if mask is None else ops.reshape(mask, (-1, 1))
        rows = x if len(x.shape) == 2 else ops.reshape(x, (-1, self._width))
        rows = zero_masked_rows(rows, row_mask)
        if training and self.trainable:
            white, lost_variance = self._whiten_batch(rows, row_mask)
        else:
            white, lost_variance = self._apply_stored_statistics(rows), self.lost_variance.value
        white = zero_masked_rows(white, row_mask)
        outputs = white if len(x.shape) == 2 else ops.reshape(white, ops.shape(x))
        penalty = ops.cast(self.collapse_penalty * lost_variance, keras.config.floatx())
        self.add_loss(penalty)
        report_call(self, inputs, outputs, mask, OutputTag(penalty, bool(training), self.trainable))
        return outputs

    def _apply_stored_statistics(self, rows: Tensor) -> Tensor:
        matrix = ops.transpose(self.matrix.value)
        bias = -matmul(self.mean_remainder.value[None], matrix, is_exportable=True)[0]
        return ops.add(matmul(rows - self.mean.value, matrix, is_exportable=True), bias)

    def _whiten_batch(self, rows: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the white rows and the number of collapsed features, and update the averages."""
        is_usable, skipped_loss = self.batch_size_check.check_batch(rows, mask)
        previous_root, gamma = None, 0.0
        if self.gamma:
            previous_root = ops.copy(self.previous_root.value)
            gamma = self.gamma * ops.cast(ops.any(previous_root != 0), self._working_dtype)
        # Bias correction: dividing by `total_weight` removes the initial zeros from the averages.
        total_weight = self.momentum * self.total_weight.value + (1 - self.momentum)
        update_weight = native.clip((1 - self.momentum) / total_weight, 0.0, 1.0)
        history = statistics.History(
            self.covariance_root.value, update_weight, previous_root, gamma
        )
        batch = statistics.compute_batch_statistics(rows, history, mask)
        whiten_rows = self._power.whiten_rows if self._power else solvers.whiten_exactly
        white, matrix = whiten_rows(rows, batch, self._is_symmetric)

        updates = self._compute_updates(batch, matrix, update_weight)
        is_finite = native.isfinite(native.sum(batch.moving_root) + native.sum(matrix))
        assign_variables([*updates, (self.total_weight, total_weight)], is_finite & is_usable)

        def mask_unusable() -> tuple[Tensor, Tensor]:
            stored = ops.stop_gradient(self._apply_stored_statistics(rows))
            lost_variance = ops.where(is_usable, batch.lost_variance, skipped_loss)
            return ops.where(is_usable, white, stored), lost_variance

        if self.method != "power":  # Its signs change in every step, so no rotation orders them.
            white = self._apply_rotation(white)
        return run_fast_path_if(is_usable, lambda: (white, batch.lost_variance), mask_unusable)

    def _apply_rotation(self, white: Tensor) -> Tensor:
        rotation = self.rotation.value
        is_noop = is_branching_cheap(white) and _is_identity(rotation)
        return run_fast_path_if(is_noop, lambda: white, lambda: matmul(white, transpose(rotation)))

    def _compute_updates(
        self, batch: statistics.BatchStatistics, matrix: Tensor, update_weight: Tensor
    ) -> list[tuple[keras.Variable, Tensor]]:
        def compute_average(variable: keras.Variable, value: Tensor) -> Tensor:
            return value - (1 - update_weight) * (value - variable.value)

        updates = [
            (self.mean, compute_average(self.mean, batch.mean)),
            (self.mean_remainder, native.zeros_like(batch.mean)),
            (self.matrix, self._compute_inference_matrix(batch.moving_factor, matrix)),
            (self.covariance_root, batch.moving_root),
            (self.lost_variance, batch.lost_variance),
            (self.is_calibrated, native.zeros_like(batch.mean[:1])),
        ]
        if self.gamma:
            updates.append((self.previous_root, batch.factor.root))
        if self.max_error is not None:
            error = ops.log(statistics.compute_whiteness_error(matrix, batch.factor))
            updates.append((self.log_error, compute_average(self.log_error, error)))
        return updates

    def _compute_inference_matrix(self, factor: statistics.Factor, matrix: Tensor = None) -> Tensor:
        rotation = self.rotation.value
        exact = matmul(rotation, solvers.compute_exact_matrix(factor, self._is_symmetric))
        if self.method != "power":
            return exact
        principal = solvers.compute_principal_matrix(factor, matrix)
        return ops.where(_is_identity(rotation), principal, exact)  # Until `calibrate` orders them.

    def set_statistics(self, mean: np.ndarray, covariance: np.ndarray) -> None:
        """Store an exact `mean` and `covariance` for inference, oriented as in training."""
        variance = np.diag(covariance)
        root = np.linalg.cholesky(covariance + np.diag(np.where(variance > 0, 1e-13 * variance, 1)))
        parts = (ops.convert_to_tensor(a, self._working_dtype) for a in (root, np.linalg.inv(root)))
        self.mean.assign(mean)
        self.mean_remainder.assign(mean - mean.astype(self._working_dtype))
        self.is_calibrated.assign(np.ones(1))
        self.matrix.assign(self._compute_inference_matrix(statistics.Factor(*parts)))
        self.covariance_root.assign(root * (variance > 0))
        self.total_weight.assign(1.0)
        self.lost_variance.assign(0.0)

    def set_matrix(self, matrix: np.ndarray) -> None:
        """Store a rotation of the whitening matrix, such as one sorted by Δ."""
        root = self.covariance_root.numpy().astype(np.float64)
        root += np.diag(np.diag(root) == 0)  # A constant feature has a zero row, and gets scale 1.
        inverse = linalg.polar(root, "left")[1] if self._is_symmetric else root
        self.rotation.assign(linalg.polar(matrix @ inverse)[0])
        self.matrix.assign(matrix)

    # `fit` reads `metrics` before each epoch, unless the model overrides its own, and `weights`
    # before it ends. Both attach the callback that checks the trained model.
    @property
    def metrics(self) -> list[keras.Metric]:
        attach_fit_callback(self.fit_callback_class)
        return _GETTERS["metrics"](self)

    @property
    def weights(self) -> list[keras.Variable]:
        attach_fit_callback(self.fit_callback_class)
        return _GETTERS["weights"](self)

    @property
    def variables(self) -> list[keras.Variable]:
        # Like a seed generator's state, the row counts are passed through steps, but never saved.
        check = getattr(self, "batch_size_check", None)
        return [*_GETTERS["variables"](self), *([] if check is None else [check.row_counts])]

    def load_own_variables(self, store: Any) -> None:
        migrated = migrate_whitening_weights(store, self.weights)
        super().load_own_variables(migrated)
        if migrated is not store and self.is_calibrated.numpy().item():
            self.set_matrix(self.matrix.numpy())  # Earlier formats lack `rotation`.

    def compute_output_spec(self, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        return keras.KerasTensor(inputs.shape, self._working_dtype)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        names = ("method", "n_iterations", "gamma", "momentum", "seed", "max_error")
        options = {name: getattr(self, name) for name in names}
        return {**super().get_config(), **options, "collapse_penalty": self.collapse_penalty}


def _is_identity(matrix: Tensor) -> Tensor:
    return native.all(matrix == get_identity(matrix))


def _broadcast_mask(mask: Tensor, x: Tensor) -> Tensor:
    """Return a mask of the leading axes of `x` in the shape (*x.shape[:-1], 1)."""
    mask = ops.cast(ops.convert_to_tensor(mask), "bool")
    if len(mask.shape) >= len(x.shape):
        raise ValueError(
            "`Whitening` masks whole rows, so `mask` must have no feature axis. Received a mask of "
            f"shape {tuple(mask.shape)} for inputs of shape {tuple(x.shape)}."
        )
    while len(mask.shape) < len(x.shape):
        mask = ops.expand_dims(mask, -1)
    return ops.logical_and(mask, ops.ones_like(x[..., :1], "bool"))
