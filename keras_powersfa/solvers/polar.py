"""The polar decomposition and its derivative, from matrix products alone.

A singular value decomposition would give both, but under XLA it takes a hundred times as long.
These are Newton-Schulz iterations, each scaled to maximize the smallest singular value.
"""

from keras import ops

from keras_powersfa._backend.ops import Tensor, get_identity, matmul, run_while_loop
from keras_powersfa.solvers.statistics import get_epsilon

# A scale near √3 would map the largest singular value to almost zero, and lose its precision.
_MAX_SCALE = 1.65
# Enough for singular values that span the range of float32.
_MAX_ITERATIONS = 100


def _bound_spectral_norm(x: Tensor) -> Tensor:
    """Return an upper bound on the largest singular value, without overflow or underflow."""
    column_norm, row_norm = (ops.max(ops.sum(ops.abs(x), axis=axis)) for axis in (0, 1))
    return ops.sqrt(column_norm) * ops.sqrt(row_norm)


def _compute_step_coefficients(lower_bound: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return a and b of the update s ← a s − b s³ for s in [lower_bound, 1], and the next bound."""
    scale = ops.minimum(ops.sqrt(3 / (1 + lower_bound + lower_bound * lower_bound)), _MAX_SCALE)
    a, b = 1.5 * scale, 0.5 * scale**3
    return a, b, ops.minimum(a * lower_bound - b * lower_bound**3, a - b)


def compute_polar_factor(x: Tensor, inverse: Tensor = None) -> Tensor:
    """Return the orthogonal matrix nearest to `x`. Passing `inverse` = x⁻¹ saves iterations."""
    identity, norm = get_identity(x), _bound_spectral_norm(x)
    bound = 0.5 / norm if inverse is None else 1 / (norm * _bound_spectral_norm(inverse))

    def run_iteration(x: Tensor, bound: Tensor, _: Tensor, index: Tensor) -> tuple[Tensor, ...]:
        a, b, bound = _compute_step_coefficients(bound)
        gram = matmul(ops.transpose(x), x)
        error = ops.max(ops.abs(gram - identity))
        return matmul(x, a * identity - b * gram), bound, error, index + 1

    def should_continue(_: Tensor, bound: Tensor, error: Tensor, index: Tensor) -> Tensor:
        # `error` was measured before the last iteration, which squared it.
        is_inexact = ops.maximum(error, 1 - bound) > get_epsilon(x) ** 0.5 / 2
        return is_inexact & (index < _MAX_ITERATIONS)

    state = x / norm, ops.minimum(bound, 1.0), ops.ones_like(norm), ops.zeros_like(norm)
    return run_while_loop(should_continue, run_iteration, *state)[0]


def solve_lyapunov(A: Tensor, P: Tensor, inverse: Tensor) -> Tensor:
    """Solve P S + S P = P A + Aᵀ P for S, where P is positive definite.

    2 S is the upper right block of the matrix sign function of [[P, P A + Aᵀ P], [0, −P]].
    `inverse` is any matrix with the spectral norm of P⁻¹.
    """
    identity, norm, ridge = get_identity(A), _bound_spectral_norm(P), 4 * get_epsilon(A)
    # The ridge keeps eigenvalues positive that are smaller than the rounding error.
    P = (P + ops.transpose(P)) / (2 * norm) + ridge * identity
    bound = ops.minimum(ridge + 1 / (norm * _bound_spectral_norm(inverse)), 1.0)
    half_term = matmul(P, A)

    def run_iteration(P: Tensor, block: Tensor, bound: Tensor) -> tuple[Tensor, ...]:
        a, b, bound = _compute_step_coefficients(bound)
        product = matmul(P, block)
        half_term = matmul(P, product - ops.transpose(product) / 2)
        block = a * block - b * (half_term + ops.transpose(half_term))
        return matmul(P, a * identity - b * matmul(P, P)), block, bound

    def should_continue(_: Tensor, __: Tensor, bound: Tensor) -> Tensor:
        return bound < 1 - 100 * get_epsilon(A)

    block = half_term + ops.transpose(half_term)
    return run_while_loop(should_continue, run_iteration, P, block, bound)[1] / 2
