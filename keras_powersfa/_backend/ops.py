"""Single-device operations that `keras.ops` lacks, or that need backend-specific code."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_powersfa._backend import BACKEND, Tensor, jax, private, tf, torch

# For functions that torch and Keras define alike. Each call through `keras.ops` adds tens of
# microseconds on torch, where nothing is compiled, and that dominates a step on few features.
native: Any = torch if BACKEND == "torch" else ops


def transpose(x: Tensor) -> Tensor:
    """Transpose a matrix, or each of a stack of matrices."""
    return tf.linalg.matrix_transpose(x) if BACKEND == "tensorflow" else x.mT


def get_identity(matrix: Tensor) -> Tensor:
    """Return the identity matrix of the size and dtype of `matrix`."""
    if BACKEND == "torch":
        return torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    return ops.eye(matrix.shape[-1], dtype=matrix.dtype)


def zero_masked_rows(rows: Tensor, mask: Tensor) -> Tensor:
    """Return `rows` with value and gradient 0 where `mask` is false, even if they hold NaN."""
    return rows if mask is None else ops.where(mask, rows, ops.zeros_like(rows))


def matmul(a: Tensor, b: Tensor, *, is_exportable: bool = False) -> Tensor:
    """Return `a @ b` at the full precision of their dtype, despite TensorFloat-32 and autocast.

    With `is_exportable`, an exported graph holds no float64, which LiteRT cannot run.
    """
    if BACKEND == "jax":
        return jax.numpy.matmul(a, b, precision="highest")
    if len(a.shape) > len(b.shape):  # A batched product would be slower than one 2-D product.
        product = matmul(ops.reshape(a, (-1, a.shape[-1])), b, is_exportable=is_exportable)
        return ops.reshape(product, (*ops.shape(a)[:-1], b.shape[-1]))
    # TensorFlow and torch can disable TensorFloat-32 only globally, so they use float64 instead.
    if BACKEND == "torch":
        if a.is_meta or torch.jit.is_tracing() or torch.compiler.is_exporting():
            return a @ b
        if torch.is_autocast_enabled(a.device.type):
            with torch.autocast(a.device.type, enabled=False):
                return matmul(a, b)
        is_rounded = a.dtype == torch.float32 and _is_torch_matmul_rounded()
        return (a.double() @ b.double()).float() if is_rounded else a @ b
    if a.dtype != tf.float32 or not is_matmul_rounded():
        return a @ b
    if is_exportable:  # TensorFlow does not tell an export from `predict`.
        # Split off the leading 11 bits, which TensorFloat-32 holds exactly.
        a_high, b_high = ((x * 2**13 + x) - x * 2**13 for x in (a, b))
        return a_high @ b_high + (a_high @ (b - b_high) + (a - a_high) @ b)
    return tf.cast(tf.cast(a, "float64") @ tf.cast(b, "float64"), "float32")


@cache
def is_matmul_rounded() -> bool:
    """Return whether float32 products round their factors, as on GPUs from Ampere on.

    A test product is more reliable than device settings. Building a layer clears the cache.
    """
    values = np.full((256, 256), 1 + 2**-12, np.float32)
    with tf.init_scope() if BACKEND == "tensorflow" else nullcontext():
        product = ops.matmul(ops.convert_to_tensor(values), ops.eye(256, dtype="float32"))
        return not np.array_equal(ops.convert_to_numpy(product), values)


if BACKEND == "torch":  # The compiler would trace the test product.
    _is_torch_matmul_rounded = torch.compiler.assume_constant_result(lambda: is_matmul_rounded())


def compute_gelu(x: Tensor, training: bool | None = None) -> Tensor:
    """Return the exact GELU. TensorFlow and JAX use `erfc`, which is slow and not in ONNX."""
    if BACKEND == "torch":
        return ops.gelu(x, False)
    if BACKEND == "jax" or not training:
        return x * (ops.erf(x * 0.5**0.5) * 0.5 + 0.5)

    @tf.custom_gradient  # TensorFlow's own gradient makes twice as many passes over `x`.
    def compute(x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        cdf, log_scale = tf.math.erf(x * 0.5**0.5) * 0.5 + 0.5, np.log(2 * np.pi) / 2
        return x * cdf, lambda upstream: upstream * (cdf + x * tf.exp(x * x * -0.5 - log_scale))

    return compute(x)


def cholesky(matrix: Tensor) -> Tensor:
    """Return the lower Cholesky factor of `matrix`, or NaN if there is none. It never raises.

    Under TensorFlow's XLA it recurses to blocks of at most 32 rows, which is several times faster.
    """
    if BACKEND == "torch":
        root, error_code = torch.linalg.cholesky_ex(matrix)
        return root.masked_fill((error_code != 0)[..., None, None], float("nan"))
    if BACKEND == "jax":
        return jax.numpy.linalg.cholesky(matrix, symmetrize_input=False)
    size = matrix.shape[-1]
    if len(matrix.shape) > 2 or size <= 32 or not private.is_tensorflow_in_xla():
        return tf.linalg.cholesky(matrix)
    half = size // 2
    top_left = cholesky(matrix[:half, :half])
    off_diagonal = ops.solve_triangular(top_left, matrix[:half, half:], lower=True)
    bottom_right = cholesky(matrix[half:, half:] - matmul(tf.transpose(off_diagonal), off_diagonal))
    left = tf.concat([top_left, tf.transpose(off_diagonal)], axis=0)
    return tf.concat([left, tf.concat([tf.zeros_like(off_diagonal), bottom_right], axis=0)], axis=1)


def invert_triangular(root: Tensor) -> Tensor:
    if BACKEND == "torch":
        return torch.linalg.solve_triangular(root, get_identity(root), upper=False)
    return ops.solve_triangular(root, ops.broadcast_to(get_identity(root), root.shape), lower=True)


def try_cholesky(matrix: Tensor) -> Tensor:
    """Return `cholesky(matrix)` for a `matrix` that may well be singular."""
    if BACKEND != "tensorflow" or private.is_tensorflow_in_xla():
        return cholesky(matrix)
    # TensorFlow logs every failure. So first add a ridge that ensures success, and give up if it
    # makes up half of a whitened feature.
    identity, epsilon = get_identity(matrix), np.finfo(matrix.dtype.name).eps
    ridge = 16 * (matrix.shape[0] + 25) * epsilon * tf.linalg.diag_part(matrix)
    inverse = invert_triangular(cholesky(matrix + identity * tf.where(ridge > 0, ridge, 1)))
    is_definite = tf.reduce_all((tf.linalg.matvec(tf.square(inverse), ridge) < 0.5) & (ridge > 0))
    return tf.where(is_definite, cholesky(tf.where(is_definite, matrix, identity)), np.nan)


def get_working_dtype(dtype: str) -> str:
    """Return the dtype for covariances: at least float32, under any dtype policy."""
    if dtype == "float64" and keras.config.x64_mode() == "off":
        raise ValueError(
            f"On {BACKEND}, Keras computes float64 in float32 by default. Before building the "
            'model, call `keras.config.set_x64_mode("explicit_x64")`.'
        )
    return "float64" if dtype == "float64" else "float32"


def is_tracing() -> bool:
    """Return whether a step is being traced or compiled, so that variables have no values."""
    if BACKEND == "tensorflow":
        return not tf.executing_eagerly()
    return torch.compiler.is_compiling() if BACKEND == "torch" else private.is_in_stateless_scope()


def is_readable(x: Tensor) -> bool:
    """Return whether Python can read `x`: it is not traced, nor on a device that torch awaits."""
    if BACKEND == "torch":
        return x.device.type == "cpu" and not torch.compiler.is_compiling()
    return tf.executing_eagerly() if BACKEND == "tensorflow" else not isinstance(x, jax.core.Tracer)


def check_condition(value: Tensor, condition: Tensor, message: str) -> Tensor:
    """Return `value` if `condition` holds. Else raise, or return NaN where a step cannot."""
    if is_readable(condition):
        if not (condition or private.is_inferring_shapes()):
            raise ValueError(message)
        return value
    if BACKEND == "tensorflow" and not private.is_tensorflow_in_xla():  # XLA would only log it.
        tf.raw_ops.Assert(condition=condition, data=[message])
    return ops.where(condition, value, float("nan"))


def assign_variables(updates: list[tuple[keras.Variable, Tensor]], condition: Tensor) -> None:
    """If `condition` holds, assign to each variable a tensor of its shape and dtype."""
    if BACKEND != "torch" or private.is_in_stateless_scope():
        for variable, value in updates:
            variable.assign(ops.where(condition, value, variable.value))
        return
    is_certain = is_readable(condition) and bool(condition)
    with torch.no_grad():  # Keras's conversions would dominate a step on few features.
        for variable, value in updates:
            stored = variable.value
            stored.copy_(value if is_certain else torch.where(condition, value, stored))


def is_branching_cheap(rows: Tensor) -> bool:
    """Return whether a conditional costs less than the work that a fast path saves for `rows`."""
    if BACKEND == "torch":
        return is_readable(rows)
    return BACKEND != "tensorflow" or rows.shape[1] >= 32


def run_fast_path_if(condition: Any, fast: Callable[[], Any], general: Callable[[], Any]) -> Any:
    """Return `fast() if condition else general()`. `general` must be right in both cases."""
    if isinstance(condition, bool) or is_readable(condition):
        return fast() if condition else general()
    # To read `condition`, torch would have to wait for the device.
    return general() if BACKEND == "torch" else ops.cond(condition, fast, general)


def run_for_loop(iteration_count: int, body: Callable[[Tensor, Any], Any], state: Any) -> Any:
    """Run `state = body(i, state)` in a differentiable loop that is not unrolled."""
    if BACKEND != "tensorflow":
        return ops.fori_loop(0, iteration_count, body, state)
    return tf.while_loop(
        lambda i, _: i < iteration_count,
        lambda i, state: (i + 1, body(i, state)),
        (0, state),
        maximum_iterations=iteration_count,  # XLA needs it for the gradient.
    )[1]


def run_while_loop(condition: Callable[..., Any], body: Callable[..., Any], *state: Tensor) -> Any:
    """Run `state = body(*state)` while `condition(*state)`, with no gradient."""
    state = tuple(map(ops.stop_gradient, state))
    is_meta = BACKEND == "torch" and state[0].is_meta
    return state if is_meta else ops.while_loop(condition, body, state)


def compile_with_xla(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compile `function(x, constant)` and its gradient in `x` with XLA, where there is XLA."""
    if BACKEND == "jax":
        return jax.jit(function)
    if BACKEND != "tensorflow":
        return function
    jit_compile = tf.function(jit_compile=True, autograph=False)
    forward = jit_compile(function)

    # XLA cannot return a loop's gradient tape, so the backward pass recomputes `function`.
    @jit_compile
    def run_backward(upstream: Tensor, result: Tensor, x: Tensor, constant: Tensor) -> Tensor:
        with tf.GradientTape() as tape:
            tape.watch(x)
            recomputed = function(x, constant)
        return tape.gradient(recomputed, x, upstream)

    def run_with_gradient(x: Tensor, constant: Tensor) -> Tensor:
        value = tf.stop_gradient(x)  # Hide the forward pass from an eager tape.
        return attach_gradient(x, forward(value, constant), run_backward, value, constant)

    return run_with_gradient


def attach_gradient(
    x: Tensor, result: Tensor, backward: Callable[..., Tensor], *saved: Tensor
) -> Tensor:
    """Return `result`, with `backward(upstream, result, *saved)` as its gradient in `x`."""

    @ops.custom_gradient
    def pass_result(x: Tensor, *constants: Tensor) -> tuple[Tensor, Callable[..., Any]]:
        def compute_gradient(*args: Tensor, upstream: Tensor = None) -> tuple[Any, ...]:
            # torch passes the inputs as `args` and `upstream` by keyword; the others pass only it.
            upstream = args[0] if upstream is None else upstream
            if BACKEND == "tensorflow":
                upstream = tf.convert_to_tensor(upstream)  # A gather yields `IndexedSlices`.
            return backward(upstream, *constants), *[None] * len(constants)

        # torch forbids in-place changes to an input that a custom function returns.
        return constants[0].detach() if BACKEND == "torch" else constants[0], compute_gradient

    return pass_result(x, result, *saved)
