"""The polar decomposition and its derivative, from matrix products alone.

A singular value decomposition would give both, but under XLA it takes a hundred times as long.
These are Newton-Schulz iterations, each scaled to maximize the smallest singular value.
"""

from keras import ops

from keras_powersfa._backend import Tensor
from keras_powersfa._backend.ops import matmul, run_while_loop
from keras_powersfa.solvers.statistics import get_epsilon

# A scale near √3 would map the largest singular value to almost zero, and lose its precision.
_MAX_SCALE = 1.65
# Enough for singular values that span the range of float32.
_MAX_ITERATIONS = 100


def _bound_spectral_norm(x: Tensor) -> Tensor:
    """Return an upper bound on the largest singular value, without overflow or underflow."""
    magnitudes = ops.abs(x)
    return ops.sqrt(ops.max(ops.sum(magnitudes, axis=0))) * ops.sqrt(
        ops.max(ops.sum(magnitudes, axis=1))
    )


def _compute_step_coefficients(lower_bound: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return a and b of the update s ← a s − b s³ for s in [lower_bound, 1], and the next bound."""
    scale = ops.minimum(ops.sqrt(3 / (1 + lower_bound + lower_bound * lower_bound)), _MAX_SCALE)
    a, b = 1.5 * scale, 0.5 * scale**3
    return a, b, ops.minimum(a * lower_bound - b * lower_bound**3, a - b)


def compute_polar_factor(x: Tensor, inverse: Tensor = None) -> Tensor:
    """Return the orthogonal matrix nearest to `x`. Passing `inverse` = x⁻¹ saves iterations."""
    identity, norm = ops.eye(x.shape[0], dtype=x.dtype), _bound_spectral_norm(x)
    lower_bound = 0.5 / norm if inverse is None else 1 / (norm * _bound_spectral_norm(inverse))

    def run_iteration(
        x: Tensor, lower_bound: Tensor, _: Tensor, iteration: Tensor
    ) -> tuple[Tensor, ...]:
        a, b, lower_bound = _compute_step_coefficients(lower_bound)
        gram = matmul(ops.transpose(x), x)
        error = ops.max(ops.abs(gram - identity))
        return matmul(x, a * identity - b * gram), lower_bound, error, iteration + 1

    def should_continue(_: Tensor, lower_bound: Tensor, error: Tensor, iteration: Tensor) -> Tensor:
        # `error` was measured before the last iteration, which squared it.
        return (ops.maximum(error, 1 - lower_bound) > get_epsilon(x) ** 0.5 / 2) & (
            iteration < _MAX_ITERATIONS
        )

    return run_while_loop(
        should_continue,
        run_iteration,
        x / norm,
        ops.minimum(lower_bound, 1.0),
        ops.ones_like(norm),
        ops.zeros_like(norm),
    )[0]


def solve_lyapunov(square: Tensor, positive_definite: Tensor, inverse: Tensor) -> Tensor:
    """Solve P S + S P = P A + Aᵀ P for S, with A = `square` and P = `positive_definite`.

    2 S is the upper right block of the matrix sign function of [[P, P A + Aᵀ P], [0, −P]].
    `inverse` is any matrix with the spectral norm of P⁻¹.
    """
    identity = ops.eye(square.shape[0], dtype=square.dtype)
    norm, ridge = _bound_spectral_norm(positive_definite), 4 * get_epsilon(square)
    # The ridge keeps eigenvalues positive that are smaller than the rounding error.
    positive_definite = (positive_definite + ops.transpose(positive_definite)) / (
        2 * norm
    ) + ridge * identity
    lower_bound = ops.minimum(ridge + 1 / (norm * _bound_spectral_norm(inverse)), 1.0)
    half_term = matmul(positive_definite, square)

    def run_iteration(
        positive_definite: Tensor, block: Tensor, lower_bound: Tensor
    ) -> tuple[Tensor, ...]:
        a, b, lower_bound = _compute_step_coefficients(lower_bound)
        product = matmul(positive_definite, block)
        half_term = matmul(positive_definite, product - ops.transpose(product) / 2)
        positive_definite = matmul(
            positive_definite, a * identity - b * matmul(positive_definite, positive_definite)
        )
        return (
            positive_definite,
            a * block - b * (half_term + ops.transpose(half_term)),
            lower_bound,
        )

    def should_continue(_: Tensor, __: Tensor, lower_bound: Tensor) -> Tensor:
        return lower_bound < 1 - 100 * get_epsilon(square)

    return (
        run_while_loop(
            should_continue,
            run_iteration,
            positive_definite,
            half_term + ops.transpose(half_term),
            lower_bound,
        )[1]
        / 2
    )
