"""The two exact methods, and their shared gradient."""

import keras

from keras_powersfa._backend.ops import Tensor, attach_gradient, matmul, native, transpose
from keras_powersfa._backend.replicas import sum_over_replicas
from keras_powersfa.solvers.polar import compute_polar_factor, solve_lyapunov
from keras_powersfa.solvers.statistics import BatchStatistics, Factor, compute_gram_matrix
from keras_powersfa.solvers.triangular import compute_symmetrized_gram, multiply_triangular


def compute_exact_matrix(factor: Factor, is_symmetric: bool) -> Tensor:
    """Return the whitening matrix L⁻¹ of the Cholesky root L, or if `is_symmetric` that of ZCA.

    With L⁻¹, output i is the normalized residual of input i given inputs 0 to i − 1. ZCA gives the
    white outputs closest to the inputs: C^(−1/2) = R L⁻¹, with the polar factor R of L.
    """
    return matmul(compute_polar_factor(*factor), factor.inverse) if is_symmetric else factor.inverse


def whiten_exactly(x: Tensor, batch: BatchStatistics, is_symmetric: bool) -> tuple[Tensor, Tensor]:
    """Return white = (x − mean) matrixᵀ with its full gradient with respect to `x`, and matrix.

    The gradient includes the dependence of the mean and of the matrix on `x`. With upstream
    gradient G, it is (G − mean G − white S / N) matrix, which takes three large matrix products.
    The methods differ in the symmetric matrix S, a linear function of whiteᵀ G over all replicas.
    """
    white, (root, matrix) = batch.white, batch.factor
    if is_symmetric:  # A rotation of the Cholesky output is equally white even if R is inexact.
        rotation = compute_polar_factor(root, matrix)
        root, white = (matmul(a, transpose(rotation)) for a in (root, white))
        matrix = matmul(rotation, matrix)

    def compute_gradient(upstream: Tensor, white: Tensor, *constants: Tensor) -> Tensor:
        root, matrix, count, batch_weight = constants
        if is_symmetric:
            coupling = solve_lyapunov(compute_gram_matrix(white, upstream), root, matrix)
        else:
            coupling = sum_over_replicas(compute_symmetrized_gram(white, upstream))
        mean = sum_over_replicas(native.sum(upstream, axis=0)) / count
        # In this order, TensorFlow fuses both additions into the product.
        projected = native.add(matmul(white, coupling * (-batch_weight / count)), -mean)
        projected += upstream
        if is_symmetric:
            return matmul(projected, matrix)
        return multiply_triangular(projected, matrix, is_lower=True)

    batch_weight = keras.ops.convert_to_tensor(1 - batch.history.gamma, x.dtype)
    constants = root, matrix, batch.count, batch_weight
    return attach_gradient(x, white, compute_gradient, *constants), matrix
