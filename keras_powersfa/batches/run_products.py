"""Unbiased estimates of products of second moments, from a batch of independent runs."""

from keras import ops

from keras_powersfa._backend.ops import Tensor, matmul, run_while_loop
from keras_powersfa._backend.replicas import sum_over_replicas


def sum_across_runs(a: Tensor, b: Tensor, run_length: Tensor) -> Tensor:
    """Return Σ (aᵢ · bⱼ)² over all vectors i and j in different runs, on all replicas.

    It subtracts the terms within runs from the sum of all terms, which is a product of two scatter
    matrices. Time and memory are therefore linear in the batch size.

    Args:
        a: Shape (samples, vectors per sample, features).
        b: The same, with any number of vectors per sample.
        run_length: The number of consecutive samples in a run. With 0, no term is left out.
    """
    total = ops.sum(_compute_scatter(a) * _compute_scatter(b))
    return total - sum_over_replicas(_sum_within_runs(a, b, run_length))


def count_across_runs(a_weights: Tensor, b_weights: Tensor, run_length: Tensor) -> Tensor:
    """Return the total weight of the terms in `sum_across_runs`.

    Both arguments have shape (samples,), and the entries of `a_weights` must be equal within a run.
    """
    _, run_sizes = _locate_runs(ops.shape(a_weights)[0], run_length)
    inside_weights = a_weights * ops.cast(ops.minimum(run_sizes, run_length), a_weights.dtype)
    outside_weights = sum_over_replicas(ops.sum(a_weights)) - inside_weights
    return sum_over_replicas(ops.sum(outside_weights * b_weights))


def _compute_scatter(vectors: Tensor) -> Tensor:
    rows = ops.reshape(vectors, (-1, vectors.shape[-1]))
    return sum_over_replicas(matmul(ops.transpose(rows), rows))


def _locate_runs(sample_count: Tensor, run_length: Tensor) -> tuple[Tensor, Tensor]:
    """Return the first index and the size of each sample's run. The last run can be shorter."""
    indices, run_length = ops.arange(sample_count, dtype="int32"), ops.maximum(run_length, 1)
    starts = indices - indices % run_length
    return starts, ops.minimum(sample_count - starts, run_length)


def _apply_scatter(a: Tensor, b: Tensor) -> Tensor:
    """Return a bᵀ b per sample, in the order with the smaller intermediate result."""
    vector_count, width = a.shape[1:]
    if vector_count == 1 == b.shape[1]:
        return ops.sum(a * b, axis=2, keepdims=True) * b
    if vector_count is not None and vector_count < width:
        return matmul(matmul(a, ops.swapaxes(b, 1, 2)), b)
    return matmul(a, matmul(ops.swapaxes(b, 1, 2), b))


def _sum_within_runs(a: Tensor, b: Tensor, run_length: Tensor) -> Tensor:
    # JAX cannot differentiate a loop of data-dependent length, so the loop computes the gradient.
    a_values, b_values = ops.stop_gradient(a), ops.stop_gradient(b)
    starts, run_sizes = _locate_runs(ops.shape(a)[0], run_length)

    def add_run_member(index: Tensor, a_sum: Tensor, b_sum: Tensor) -> tuple[Tensor, ...]:
        members = starts + ops.minimum(index, run_sizes - 1)
        mask = ops.cast(index < run_sizes, a.dtype)[:, None, None]
        a_term = _apply_scatter(a_values, ops.take(b_values, members, axis=0))
        b_term = _apply_scatter(b_values, ops.take(a_values, members, axis=0))
        return index + 1, a_sum + mask * a_term, b_sum + mask * b_term

    state = ops.zeros((), "int32"), ops.zeros_like(a_values), ops.zeros_like(b_values)
    _, a_sum, b_sum = run_while_loop(lambda index, *_: index < run_length, add_run_member, *state)
    # Each term equals the result, and has half of its gradient in `a` or `b`.
    linearized = ops.sum(a * a_sum) + ops.sum(b * b_sum)
    return 2 * linearized - 1.5 * ops.stop_gradient(linearized)
