"""Algorithm 1 of the paper, and its symmetric form: whitening by power iteration with deflation."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import keras
from keras import ops

from keras_powersfa._backend import Tensor
from keras_powersfa._backend.ops import compile_with_xla, matmul, run_for_loop, zero_masked_rows
from keras_powersfa._backend.replicas import sum_over_replicas
from keras_powersfa._data.validation import validate_integer, validate_real
from keras_powersfa.solvers import statistics
from keras_powersfa.solvers.polar import compute_polar_factor

# Keeps the norm differentiable at zero. The covariance is scaled to trace 1 first.
_NORM_EPSILON = 1e-24
# With this error in the covariance, a feature has lost half its variance, or duplicates another.
_DEFAULT_MAX_ERROR = 0.5


def _normalize_tensor(x: Tensor, axis: int | None = None) -> Tensor:
    return x * ops.rsqrt(ops.sum(x * x, axis=axis, keepdims=True) + _NORM_EPSILON)


def _run_power_iteration(C: Tensor, r: Tensor, n_iterations: int) -> Tensor:
    """Repeat r ← Cr / ‖Cr‖. A step with C² equals two with C, so square C while that is faster."""
    while n_iterations > max(1, C.shape[0] // 8):
        if n_iterations % 2:
            r = _normalize_tensor(matmul(C, r))
        C, n_iterations = _normalize_tensor(matmul(C, C)), n_iterations // 2
    for _ in range(n_iterations):
        r = _normalize_tensor(matmul(C, r))
    return r


def run_algorithm_1(
    covariance: Tensor, start_vectors: Tensor, *, n_iterations: int, is_symmetric: bool
) -> Tensor:
    """Return the whitening matrix W. Variables are named as in the paper.

    Row i of `start_vectors` is the initial r of component i. In float32, the output is far from
    white if the condition number of `covariance` exceeds about 1e4.

    Row i of W is rᵀ / √λ, as in the review version. If `is_symmetric`, W is the published version's
    sum of r rᵀ / √λ, which does not depend on the signs or the order of the components.
    """
    d = covariance.shape[0]
    identity = ops.eye(d, dtype=covariance.dtype)
    trace = ops.stop_gradient(ops.sum(covariance * identity))
    trace = ops.where(trace > 0, trace, 1.0)

    def extract_component(i: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        C, W = state
        r = _run_power_iteration(C, start_vectors[i][:, None], n_iterations)
        # Clamp λ to the rounding error of C, to avoid dividing by zero.
        λ = ops.sqrt(ops.maximum(ops.sum(ops.square(matmul(C, r))), statistics.get_epsilon(C) ** 2))
        C = C - λ * r * ops.transpose(r)
        output_axis = r if is_symmetric else identity[i][:, None]
        W = W + output_axis * ops.transpose(r) / ops.sqrt(λ)
        return C, W

    _, W = run_for_loop(d, extract_component, (covariance / trace, ops.zeros_like(covariance)))
    return W * ops.rsqrt(trace)


@cache
def _compile_algorithm_1(n_iterations: int, is_symmetric: bool) -> Callable[..., Tensor]:
    function = partial(run_algorithm_1, n_iterations=n_iterations, is_symmetric=is_symmetric)
    return compile_with_xla(function)


class PowerIteration:
    """The validated options of the two power methods, and their random start vectors."""

    max_width = 512  # The backward pass keeps several matrices per feature.

    def __init__(self, n_iterations: int | None, seed: int | None, max_error: float | None) -> None:
        n_iterations = 100 if n_iterations is None else n_iterations
        self.n_iterations = validate_integer("n_iterations", n_iterations)
        self.seed = None if seed is None else validate_integer("seed", seed, 0)
        max_error = _DEFAULT_MAX_ERROR if max_error is None else max_error
        self.max_error = validate_real("max_error", max_error, "(0, inf]")
        self.seed_generator = keras.random.SeedGenerator(self.seed)

    def whiten_rows(self, x: Tensor, batch: statistics.BatchStatistics, is_symmetric: bool) -> Any:
        """Return the whitened rows, differentiable in `x`, and the whitening matrix."""
        shape, dtype = (x.shape[1], x.shape[1]), keras.backend.standardize_dtype(x.dtype)
        start_vectors = keras.random.uniform(shape, -1, 1, dtype, self.seed_generator)
        shifted = zero_masked_rows(x - batch.mean, batch.mask)
        # This second mean is nearly zero, but carries the gradient.
        centered = shifted - sum_over_replicas(ops.sum(shifted, axis=0)) / batch.count
        centered = zero_masked_rows(centered, batch.mask)
        covariance = statistics.compute_gram_matrix(centered, centered) / batch.count
        run_algorithm = _compile_algorithm_1(self.n_iterations, is_symmetric)
        matrix = run_algorithm(batch.history.mix_with_previous(covariance), start_vectors)
        return matmul(centered, ops.transpose(matrix)), ops.stop_gradient(matrix)


def compute_principal_matrix(factor: statistics.Factor, batch_matrix: Tensor = None) -> Tensor:
    """Return Algorithm 1's limit: the principal axes by descending variance, signs fixed."""
    if batch_matrix is None:
        rotation = ops.svd(factor.root)[2]
    else:
        # Training reuses the axes of the last batch's matrix, since an SVD is very slow under XLA.
        # The perturbation restores full rank if that batch has collapsed.
        axes = _normalize_tensor(matmul(batch_matrix, factor.root), axis=1)
        rotation = compute_polar_factor(axes + 1e-4 * ops.eye(axes.shape[0], dtype=axes.dtype))
    matrix = matmul(rotation, factor.inverse)
    is_negative = ops.max(matrix, axis=1) < -ops.min(matrix, axis=1)
    return ops.where(is_negative[:, None], -matrix, matrix)
