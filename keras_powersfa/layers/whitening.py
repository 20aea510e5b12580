"""The differentiable whitening layer."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_powersfa._backend import Tensor, keras_hooks
from keras_powersfa._backend.ops import (
    add_backward_hook,
    assign_variables,
    get_working_dtype,
    is_matmul_rounded,
    matmul,
    native,
    run_conditional,
)
from keras_powersfa._backend.output_tags import OutputTag, set_output_tag
from keras_powersfa._base.migrations import migrate_whitening_weights
from keras_powersfa._closed_form.moments import Moments
from keras_powersfa._closed_form.slowness import MAX_DELTA, compute_whitening_matrix
from keras_powersfa._data.validation import validate_fraction
from keras_powersfa.layers.batch_size import BatchSizeCheck
from keras_powersfa.layers.calls import record_call
from keras_powersfa.layers.fit_checks import FitChecks
from keras_powersfa.layers.snapshot import CalibrationSnapshot
from keras_powersfa.solvers import SOLVERS, statistics

# A direction has collapsed if the stored statistics leave it less variance than this. With `gamma`,
# linear models stay above 0.4, and collapsing networks fall below 0.02 within 300 steps.
_MIN_OUTPUT_VARIANCE = 0.1
# With `gamma`, so has one whose standard deviation is under this fraction of the inputs' magnitude.
_MIN_GAMMA_RESOLUTION = 1e-3
_TRAINING_ARGUMENT_MESSAGE = (
    "To train the features, call `model(x, training=True)`; torch's `model.train()` is not enough. "
    "To use the stored statistics, pass `training=False`."
)


@keras.saving.register_keras_serializable("keras_powersfa")
class Whitening(keras.layers.Layer):
    """Gives its outputs zero mean, unit variance and no correlation, differentiably.

    **In training** (`fit`, or a call with `training=True`) it whitens each batch with that batch's
    own mean and covariance, across all replicas, and the gradient flows through both. It also
    keeps moving averages of them. Batches of under 4 rows per feature bias slow features, and cause
    a warning: see `PenalizedSlownessLoss`. `fit` skips a last batch that is too short to whiten.

    **In inference**, and when frozen with `trainable = False`, it subtracts a stored mean and
    multiplies by a stored matrix, so a row's output does not depend on its batch. After `fit` on a
    sampler, the outputs have a mean near 0 and a standard deviation near 1; `calibrate` makes both
    exact, and orders the features.

    The features are on the last axis, and all other axes count as rows. The layer computes and
    returns float32 under half-precision policies. It takes no mask.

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

    def __init__(
        self,
        method: str = "cholesky",
        *,
        n_iterations: int | None = None,
        gamma: float = 0.0,
        momentum: float = 0.9,
        seed: int | None = None,
        max_error: float | None = None,
        collapse_penalty: float = MAX_DELTA,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        if not isinstance(method, str) or method not in SOLVERS:
            raise ValueError(
                f"`method` must be one of {list(SOLVERS)}; the layer takes its width from its "
                f"input. Received: method={method!r}"
            )
        self._solver = SOLVERS[method](n_iterations, seed, max_error)
        if not 0 <= collapse_penalty < math.inf:
            raise ValueError(f"`collapse_penalty` must be 0 or more. Received: {collapse_penalty=}")
        self.method = method
        self.n_iterations = self._solver.n_iterations
        self.gamma = validate_fraction("gamma", gamma)
        self.momentum = validate_fraction("momentum", momentum)
        self.seed = self._solver.seed
        self.max_error = self._solver.max_error
        self.seed_generator = self._solver.seed_generator  # So that Keras tracks its state.
        self.collapse_penalty = float(collapse_penalty)
        self._working_dtype = get_working_dtype(self.variable_dtype)
        self.snapshot = CalibrationSnapshot(self)
        self._fit_checks = FitChecks(self)
        self._has_inference_gradient = False

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        if len(input_shape) < 2 or input_shape[-1] is None:
            raise ValueError(
                "`Whitening` needs inputs of shape (rows, ..., features) with a known number of "
                f"features. Received shape {input_shape}."
            )
        is_matmul_rounded.cache_clear()
        width = self._width = input_shape[-1]
        self._solver.validate_feature_count(width)
        self.batch_size_check = BatchSizeCheck(width, bool(self.gamma), self._fit_checks)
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

    # Keras has no `fit` hooks for layers, but every `fit` reads these two properties. It reads
    # `metrics` before each epoch, unless the model overrides its own `metrics`, and `weights` just
    # before `on_train_end`, unless the model is compiled with `optimizer=None`.
    @property
    def metrics(self) -> list[keras.Metric]:
        keras_hooks.add_fit_observer(self, self._fit_checks)
        return super().metrics

    @property
    def weights(self) -> list[keras.Variable]:
        keras_hooks.add_fit_observer(self, self._fit_checks)
        return super().weights

    @property
    def variables(self) -> list[keras.Variable]:
        # Like a seed generator's state, the row count is passed through steps, but never saved.
        check = getattr(self, "batch_size_check", None)
        return [*super().variables, *([] if check is None else [check.max_row_count])]

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(migrate_whitening_weights(store, self.weights))

    def _add_statistic(self, name: str, shape: tuple[int, ...], initializer: Any = "zeros") -> Any:
        return self.add_weight(
            name=name,
            shape=shape,
            initializer=initializer,
            dtype=self._working_dtype,
            trainable=False,
            autocast=False,
            aggregation="only_first_replica",
        )

    def call(self, inputs: Tensor, training: bool | None = None, mask: Tensor = None) -> Tensor:
        if mask is not None:
            raise ValueError(
                "`Whitening` takes no mask: padding would enter its statistics. Pool over the "
                "masked axis first, or give `SeriesBatches` the recordings without padding."
            )
        x = ops.cast(inputs, self._working_dtype)
        rows = x if len(x.shape) == 2 else ops.reshape(x, (-1, self._width))
        if training and self.trainable:
            whitened, lost_variance = self._whiten_batch(rows)
        else:
            whitened, lost_variance = self._apply_stored_statistics(rows), self.lost_variance.value
            if training is None and self.trainable:
                add_backward_hook(whitened, self._record_inference_gradient)
        penalty = ops.cast(self.collapse_penalty * lost_variance, keras.config.floatx())
        self.add_loss(penalty)
        outputs = whitened if len(x.shape) == 2 else ops.reshape(whitened, ops.shape(x))
        set_output_tag(outputs, OutputTag(penalty, bool(training), self.trainable))
        record_call(self, inputs, outputs)
        return outputs

    def _apply_stored_statistics(self, rows: Tensor) -> Tensor:
        matrix = ops.transpose(self.matrix.value)
        bias = -matmul(self.mean_remainder.value[None], matrix)[0]
        return ops.add(matmul(rows - self.mean.value, matrix), bias)

    def _record_inference_gradient(self) -> None:
        """Handle a torch loop that may have meant to train. `model.train()` never reaches here."""
        if not self.total_weight.numpy():
            raise ValueError(
                f"A gradient passed through layer {self.name!r}, which has no statistics yet. "
                f"{_TRAINING_ARGUMENT_MESSAGE}"
            )
        self._has_inference_gradient = True

    def _whiten_batch(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        is_usable = self.batch_size_check.check_batch(rows)
        previous_root, gamma = None, 0.0
        if self.gamma:
            previous_root = ops.copy(self.previous_root.value)
            gamma = self.gamma * ops.cast(ops.any(previous_root != 0), self._working_dtype)
        # Bias correction: dividing by `total_weight` removes the initial zeros from the averages.
        total_weight = self.momentum * self.total_weight.value + (1 - self.momentum)
        update_weight = native.clip((1 - self.momentum) / total_weight, 0.0, 1.0)
        moving = statistics.MovingCovariance(self.covariance_root.value, update_weight)
        batch = statistics.compute_batch_statistics(rows, moving, previous_root, gamma)
        whitened, matrix = self._solver.whiten(rows, batch)

        lost_variance = native.sum(statistics.compute_lost_variance(batch.variance))
        updates = [
            (self.total_weight, total_weight),
            (self.lost_variance, lost_variance),
            *self._compute_updates(batch, matrix, update_weight),
        ]
        if is_usable is None:
            assign_variables(updates)
            check = self.batch_size_check.check_dynamic_size
            return whitened, check(rows, lost_variance, batch.count)
        assign_variables([(v, ops.where(is_usable, value, v.value)) for v, value in updates])
        return run_conditional(
            is_usable,
            lambda: (whitened, lost_variance),
            # The zero gradient keeps the outputs in the graph, which torch requires.
            lambda: (
                ops.stop_gradient(self._apply_stored_statistics(rows)) + 0 * rows,
                0 * lost_variance,
            ),
        )

    def _compute_updates(
        self, batch: statistics.BatchStatistics, matrix: Tensor, update_weight: Tensor
    ) -> list[tuple[keras.Variable, Tensor]]:
        def compute_average(variable: keras.Variable, value: Tensor) -> Tensor:
            return value - (1 - update_weight) * (value - variable.value)

        updates = [
            (self.mean, compute_average(self.mean, batch.mean)),
            (self.mean_remainder, native.zeros_like(batch.mean)),
            (self.is_calibrated, native.zeros_like(batch.mean[:1])),
            (self.matrix, self._solver.compute_inference_matrix(batch.moving_factor, matrix)),
            (self.covariance_root, batch.moving_root),
        ]
        if self.gamma:
            updates.append((self.previous_root, batch.factor.root))
        if self.max_error is not None:
            error = ops.log(statistics.compute_whiteness_error(matrix, batch.factor))
            updates.append((self.log_error, compute_average(self.log_error, error)))
        return updates

    def require_no_collapse(self, moments: Moments) -> None:
        """Raise a `ValueError` if the `moments` of the inputs show that training collapsed them.

        With `gamma`, the gradient ignores the previous batch's part of the covariance. So a network
        can lower the loss by changing its features after each step, until no variance is left.
        The stored statistics lag behind that, but catch up if the learning rate decays.
        """
        has_inference_gradient, self._has_inference_gradient = self._has_inference_gradient, False
        has_used_gamma = self.gamma and self.total_weight.numpy() and not self.is_calibrated.numpy()
        if not (self.trainable and (has_used_gamma or has_inference_gradient)):
            return
        matrix = self.matrix.numpy().astype(float)
        variance = max(np.linalg.eigvalsh(matrix @ moments.covariance @ matrix.T)[0], 0)
        has_shrunk = variance < _MIN_OUTPUT_VARIANCE
        if has_inference_gradient and has_shrunk:
            raise ValueError(
                f"The features of layer {self.name!r} collapsed, to a variance of {variance:.1g}, "
                f"after gradients passed through it in inference mode. {_TRAINING_ARGUMENT_MESSAGE}"
            )
        rank = len(compute_whitening_matrix(moments, _MIN_GAMMA_RESOLUTION))
        if has_used_gamma and (has_shrunk or rank < self._width):
            raise ValueError(
                f"The features of layer {self.name!r} collapsed in training with gamma="
                f"{self.gamma}: some have almost no variance of their own, so the loss is "
                f"misleading. Use `gamma=0` with batches of {8 * self._width} rows or more. For "
                "smaller batches, train without `Whitening` on `PenalizedSlownessLoss`."
            )

    def require_convergence(self) -> None:
        """Raise a `ValueError` if the covariance error in training ended above `max_error`."""
        if self.max_error is None or not self.trainable:
            return
        if (error := np.exp(self.log_error.numpy())) > self.max_error:
            raise ValueError(
                f"Training ended with outputs that are far from white: Algorithm 1 left an error "
                f"of {error:.3g} in their covariance. Its input is too ill-conditioned, or "
                f"{self.n_iterations} iterations are too few. Use the exact method, "
                '`Whitening("cholesky")`, which is the default. To study this failure, pass '
                "`max_error=math.inf`."
            )

    def set_statistics(self, mean: np.ndarray, covariance: np.ndarray) -> None:
        """Store an exact `mean` and `covariance` for inference, oriented as in training."""
        variance = np.diag(covariance)
        root = np.linalg.cholesky(covariance + np.diag(np.where(variance > 0, 1e-13 * variance, 1)))
        factor = statistics.Factor(
            root=ops.convert_to_tensor(root, self._working_dtype),
            inverse=ops.convert_to_tensor(np.linalg.inv(root), self._working_dtype),
        )
        self.mean.assign(mean)
        self.mean_remainder.assign(mean - mean.astype(self._working_dtype))
        self.is_calibrated.assign(np.ones(1))
        self.matrix.assign(self._solver.compute_inference_matrix(factor))
        self.covariance_root.assign(root * (variance > 0))
        self.total_weight.assign(1.0)
        self.lost_variance.assign(0.0)

    def set_matrix(self, matrix: np.ndarray) -> None:
        """Store a rotation of the whitening matrix for inference, such as one sorted by Δ."""
        self.matrix.assign(matrix)

    def compute_output_spec(self, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        return keras.KerasTensor(inputs.shape, self._working_dtype)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        names = (
            "method",
            "n_iterations",
            "gamma",
            "momentum",
            "seed",
            "max_error",
            "collapse_penalty",
        )
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}
