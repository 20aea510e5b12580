"""The interface of a whitening method, and the two exact methods with their shared gradient."""

from collections.abc import Callable
from functools import partial

import keras

from keras_powersfa._backend.ops import Tensor, attach_gradient, matmul, native, transpose
from keras_powersfa._backend.replicas import sum_over_replicas
from keras_powersfa.solvers.polar import compute_polar_factor, solve_lyapunov
from keras_powersfa.solvers.statistics import BatchStatistics, Factor, compute_gram_matrix
from keras_powersfa.solvers.triangular import compute_symmetrized_gram, multiply_triangular


class Solver:
    """A whitening method and its options. The defaults are for exact methods, which have none."""

    name: str
    has_stable_axes = True  # Whether similar batches give similar whitening matrices.
    max_width = float("inf")
    n_iterations: int | None = None
    seed: int | None = None
    max_error: float | None = None
    seed_generator: keras.random.SeedGenerator | None = None

    def __init__(self, n_iterations: int | None, seed: int | None, max_error: float | None) -> None:
        if n_iterations is not None or seed is not None or max_error is not None:
            raise ValueError(
                f"Method {self.name!r} is exact and would ignore `n_iterations`, `seed` and "
                '`max_error`. Omit them, or use `Whitening("power")`. '
                f"Received: {n_iterations=}, {seed=}, {max_error=}"
            )

    def compute_inference_matrix(self, factor: Factor, batch_matrix: Tensor = None) -> Tensor:
        """Return the whitening matrix for inference, in this method's orientation.

        Args:
            factor: The Cholesky factor of the covariance.
            batch_matrix: During training, the matrix that `whiten` returned for the last batch.
        """
        raise NotImplementedError

    def whiten(self, x: Tensor, batch: BatchStatistics) -> tuple[Tensor, Tensor]:
        """Return the whitened rows, differentiable in `x`, and the whitening matrix."""
        raise NotImplementedError


class Cholesky(Solver):
    """Output i is the normalized residual of input i given inputs 0 to i − 1."""

    name = "cholesky"

    def compute_inference_matrix(self, factor: Factor, batch_matrix: Tensor = None) -> Tensor:
        return factor.inverse

    def whiten(self, x: Tensor, batch: BatchStatistics) -> tuple[Tensor, Tensor]:
        def compute_coupling(white: Tensor, upstream: Tensor) -> Tensor:
            return sum_over_replicas(compute_symmetrized_gram(white, upstream))

        matrix, multiply = batch.factor.inverse, partial(multiply_triangular, is_lower=True)
        return _attach_gradient(x, batch.white, matrix, batch, compute_coupling, multiply), matrix


class Zca(Solver):
    """C^(−1/2): of all white outputs, the ones closest to the inputs.

    With the root L of the covariance and its polar factor R, C^(−1/2) = R L⁻¹. The output is a
    rotation of the Cholesky output, so it is equally white even if R is inexact.
    """

    name = "zca"

    def compute_inference_matrix(self, factor: Factor, batch_matrix: Tensor = None) -> Tensor:
        return matmul(compute_polar_factor(*factor), factor.inverse)

    def whiten(self, x: Tensor, batch: BatchStatistics) -> tuple[Tensor, Tensor]:
        def compute_coupling(white: Tensor, upstream: Tensor, *matrices: Tensor) -> Tensor:
            return solve_lyapunov(compute_gram_matrix(white, upstream), *matrices)

        rotation = compute_polar_factor(*batch.factor)
        matrix = matmul(rotation, batch.factor.inverse)
        root, white = (matmul(a, transpose(rotation)) for a in (batch.factor.root, batch.white))
        outputs = _attach_gradient(x, white, matrix, batch, compute_coupling, matmul, root, matrix)
        return outputs, matrix


def _attach_gradient(
    x: Tensor,
    white: Tensor,
    matrix: Tensor,
    batch: BatchStatistics,
    compute_coupling: Callable[..., Tensor],
    multiply: Callable[[Tensor, Tensor], Tensor],
    *saved: Tensor,
) -> Tensor:
    """Return `white` = (x − mean) matrixᵀ with its full gradient with respect to `x`.

    The gradient includes the dependence of the mean and of `matrix` on `x`. With upstream gradient
    G, it is (G − mean G − white S / N) matrix, which takes three large matrix products. The methods
    differ in the symmetric matrix S = `compute_coupling(white, G, *saved)`, a linear function of
    whiteᵀ G over all replicas, and in the structure of `matrix` that `multiply` can exploit.
    """

    def compute_input_gradient(upstream: Tensor, white: Tensor, *constants: Tensor) -> Tensor:
        matrix, count, batch_weight, *saved = constants
        coupling = compute_coupling(white, upstream, *saved) * (-batch_weight / count)
        mean = sum_over_replicas(native.sum(upstream, axis=0)) / count
        # In this order, TensorFlow fuses both additions into the product.
        projected = native.add(matmul(white, coupling), -mean)
        projected += upstream
        return multiply(projected, matrix)

    batch_weight = keras.ops.convert_to_tensor(1 - batch.history.gamma, x.dtype)
    constants = matrix, batch.count, batch_weight, *saved
    return attach_gradient(x, white, compute_input_gradient, *constants)
