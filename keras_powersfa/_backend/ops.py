"""Single-device operations that `keras.ops` lacks, or that need backend-specific code."""

from collections.abc import Callable
from functools import cache
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_powersfa._backend import BACKEND, Tensor, private

if BACKEND == "tensorflow":
    import tensorflow as tf
elif BACKEND == "jax":
    import jax
elif BACKEND == "torch":
    import torch

# For functions that torch and Keras define alike. Each call through `keras.ops` adds tens of
# microseconds on torch, where nothing is compiled, and that dominates a step on few features.
native: Any = torch if BACKEND == "torch" else ops
# On TensorFlow, `try_cholesky` and a conditional cost more than they save for a smaller matrix.
MIN_DIRECT_CHOLESKY_SIZE = 32 if BACKEND == "tensorflow" else 0


def transpose(x: Tensor) -> Tensor:
    return x.T if BACKEND == "torch" else ops.transpose(x)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Multiply `a` by the matrix `b` at the full precision of their dtype."""
    if BACKEND == "jax":
        # On accelerators JAX would round the factors to ten bits or fewer.
        return jax.numpy.matmul(a, b, precision="highest")
    if len(a.shape) > 2:  # A batched product would be slower than one 2-D product.
        product = matmul(ops.reshape(a, (-1, a.shape[-1])), b)
        return ops.reshape(product, (*ops.shape(a)[:-1], b.shape[-1]))
    is_float32 = a.dtype == (torch.float32 if BACKEND == "torch" else tf.float32)
    if is_float32 and not getattr(a, "is_meta", False) and is_matmul_rounded():
        # TensorFlow and torch can disable TensorFloat-32 only globally, so use float64.
        return ops.cast(_cast_to_float64(a) @ _cast_to_float64(b), "float32")
    return a @ b


def _cast_to_float64(x: Tensor) -> Tensor:
    return tf.cast(x, "float64") if BACKEND == "tensorflow" else x.double()


@cache
def is_matmul_rounded() -> bool:
    """Return whether float32 products round their factors, as on GPUs from Ampere on.

    A test product is more reliable than device settings. Building a layer clears the cache.
    """
    values, identity = np.full((256, 256), 1 + 2**-12, np.float32), np.eye(256, dtype=np.float32)

    def is_rounded() -> bool:
        product = ops.matmul(ops.convert_to_tensor(values), ops.convert_to_tensor(identity))
        return not np.array_equal(ops.convert_to_numpy(product), values)

    if BACKEND == "tensorflow":
        with tf.init_scope():
            return is_rounded()
    return is_rounded()


def compute_gelu(x: Tensor) -> Tensor:
    """Return the exact GELU. TensorFlow and JAX use `erfc`, which is slow and not in ONNX."""
    return (
        ops.gelu(x, approximate=False)
        if BACKEND == "torch"
        else x * (1 + ops.erf(x * 0.5**0.5)) / 2
    )


def cholesky(matrix: Tensor) -> Tensor:
    """Return the lower Cholesky factor of `matrix`.

    Under TensorFlow's XLA it recurses to blocks of at most 32 rows, which is several times faster.
    """
    size = matrix.shape[0]
    if size <= 32 or BACKEND != "tensorflow" or not private.is_tensorflow_in_xla():
        return ops.cholesky(matrix)
    half = size // 2
    top_left = cholesky(matrix[:half, :half])
    off_diagonal = ops.solve_triangular(top_left, matrix[:half, half:], lower=True)
    bottom_right = cholesky(matrix[half:, half:] - matmul(tf.transpose(off_diagonal), off_diagonal))
    left = tf.concat([top_left, tf.transpose(off_diagonal)], axis=0)
    return tf.concat([left, tf.concat([tf.zeros_like(off_diagonal), bottom_right], axis=0)], axis=1)


def try_cholesky(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return the lower Cholesky factor of `matrix` and its inverse, or NaN if there is none."""
    size = matrix.shape[0]
    if BACKEND == "torch":
        root, error_code = torch.linalg.cholesky_ex(matrix)
        identity = torch.eye(size, dtype=matrix.dtype, device=matrix.device)
        inverse = torch.linalg.solve_triangular(root, identity, upper=False)
        return root, inverse.masked_fill(error_code != 0, float("nan"))
    identity = ops.eye(size, dtype=matrix.dtype)
    if BACKEND == "jax":
        root = jax.numpy.linalg.cholesky(matrix, symmetrize_input=False)
    elif private.is_tensorflow_in_xla():
        root = cholesky(matrix)
    else:
        # TensorFlow logs every failure. So first add a ridge that ensures success, and give up if
        # it makes up half of a whitened feature.
        ridge = 16 * (size + 25) * np.finfo(matrix.dtype.name).eps * tf.linalg.diag_part(matrix)
        root = cholesky(matrix + identity * tf.where(ridge > 0, ridge, 1))
        inverse = tf.linalg.triangular_solve(root, identity)
        is_definite = tf.reduce_all(
            (tf.linalg.matvec(tf.square(inverse), ridge) < 0.5) & (ridge > 0)
        )
        root = tf.linalg.cholesky(tf.where(is_definite, matrix, identity))
        return root, tf.where(is_definite, tf.linalg.triangular_solve(root, identity), np.nan)
    return root, ops.solve_triangular(root, identity, lower=True)


def get_working_dtype(dtype: str) -> str:
    """Return the dtype for covariances: at least float32, under any dtype policy."""
    return "float64" if dtype == "float64" else "float32"


def is_tracing() -> bool:
    """Return whether a step is being traced or compiled, so that variables have no values."""
    if BACKEND == "tensorflow":
        return not tf.executing_eagerly()
    return torch.compiler.is_compiling() if BACKEND == "torch" else private.is_in_stateless_scope()


def check_condition(value: Tensor, condition: Tensor, message: str) -> Tensor:
    """Return `value` if `condition` holds; else raise, or return NaN under XLA, which cannot."""
    if private.is_inferring_shapes():
        return value
    if BACKEND == "tensorflow" and not tf.executing_eagerly():
        if not private.is_tensorflow_in_xla():  # XLA would only log a warning.
            tf.raw_ops.Assert(condition=condition, data=[message])
    elif not (BACKEND == "jax" and isinstance(condition, jax.core.Tracer)):
        if not condition:
            raise ValueError(message)
        return value
    return ops.where(condition, value, float("nan"))


def assign_variables(updates: list[tuple[keras.Variable, Tensor]]) -> None:
    """Assign tensors of the variables' shapes and dtypes, on torch without Keras's conversions."""
    if BACKEND == "torch" and not private.is_in_stateless_scope():
        with torch.no_grad():
            for variable, value in updates:
                variable.value.copy_(value)
    else:
        for variable, value in updates:
            variable.assign(value)


def run_conditional(
    condition: Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]
) -> Any:
    """Like `ops.cond`, which eagerly takes 0.2 ms on torch, and compiles both branches on JAX."""
    is_tensorflow_tensor = BACKEND == "tensorflow" and tf.is_tensor(condition)
    if is_tensorflow_tensor or (BACKEND == "jax" and isinstance(condition, jax.core.Tracer)):
        return ops.cond(condition, if_true, if_false)
    return if_true() if getattr(condition, "is_meta", False) or condition else if_false()


def run_for_loop(iteration_count: int, body: Callable[[Tensor, Any], Any], state: Any) -> Any:
    """Run `state = body(i, state)` in a differentiable loop that is not unrolled."""
    if BACKEND == "tensorflow":
        return tf.while_loop(
            lambda i, _: i < iteration_count,
            lambda i, state: (i + 1, body(i, state)),
            (0, state),
            maximum_iterations=iteration_count,
        )[1]
    if BACKEND == "jax":
        return jax.lax.fori_loop(0, iteration_count, body, state)
    for i in range(iteration_count):
        state = body(i, state)
    return state


def run_while_loop(
    condition: Callable[..., Tensor], body: Callable[..., Any], *state: Tensor
) -> Any:
    """Run `state = body(*state)` while `condition(*state)`, with no gradient."""
    state = tuple(map(ops.stop_gradient, state))
    if BACKEND == "torch" and state[0].is_meta:
        return state
    return ops.while_loop(condition, body, state)


def compile_with_xla(
    function: Callable[[Tensor, Tensor], Tensor],
) -> Callable[[Tensor, Tensor], Tensor]:
    """Compile `function(x, constant)` and its gradient in `x` with XLA, where there is XLA."""
    if BACKEND == "jax":
        return jax.jit(function)
    if BACKEND != "tensorflow":
        return function
    jit_compile = tf.function(jit_compile=True, autograph=False)
    forward = jit_compile(function)

    # XLA cannot return a loop's gradient tape, so the backward pass recomputes `function`.
    @jit_compile
    def backward(x: Tensor, constant: Tensor, upstream: Tensor) -> Tensor:
        with tf.GradientTape() as tape:
            tape.watch(x)
            result = function(x, constant)
        return tape.gradient(result, x, upstream)

    @tf.custom_gradient
    def run_with_gradient(x: Tensor, constant: Tensor) -> tuple[Tensor, Callable[..., Any]]:
        result = forward(tf.stop_gradient(x), constant)  # Hide it from an eager tape.
        return result, lambda upstream: (backward(x, constant, upstream), None)

    return run_with_gradient


def attach_gradient(
    x: Tensor, result: Tensor, backward: Callable[..., Tensor], *saved: Tensor
) -> Tensor:
    """Return `result`, with `backward(upstream, result, *saved)` as its gradient in `x`."""

    @ops.custom_gradient
    def attach(x: Tensor, *constants: Tensor) -> tuple[Tensor, Callable[..., Any]]:
        def compute_gradient(*args: Tensor, upstream: Tensor = None) -> tuple[Any, ...]:
            # torch passes the inputs as `args` and `upstream` by keyword; the others pass only it.
            upstream = args[0] if upstream is None else upstream
            if BACKEND == "tensorflow":
                upstream = tf.convert_to_tensor(upstream)  # A gather yields `IndexedSlices`.
            return backward(upstream, *constants), *[None] * len(constants)

        # torch forbids in-place changes to an input that a custom function returns.
        return constants[0].detach() if BACKEND == "torch" else constants[0], compute_gradient

    return attach(x, result, *saved)


def add_backward_hook(x: Tensor, hook: Callable[[], None]) -> None:
    """On torch, outside of `torch.compile`, call `hook` whenever a gradient reaches `x`."""
    if BACKEND == "torch" and x.requires_grad and not torch.compiler.is_compiling():
        x.register_hook(lambda _: hook())


def compile_inference(function: Callable[[Any], Any]) -> Callable[[keras.Model, Any], Any]:
    """Compile a function that calls a model, to run in the current process only."""
    if BACKEND == "tensorflow":
        graph = tf.function(function, autograph=False)

        def run(model: keras.Model, x: Any) -> Any:
            x = keras.tree.map_structure(tf.constant, x)
            # Called directly, `graph` would warn of retracing once a few models have been probed.
            return graph.get_concrete_function(x)(x)

    elif BACKEND == "jax":
        variables: list[keras.Variable] = []

        @jax.jit
        def run_stateless(values: list[Tensor], x: Any) -> Any:
            with keras.StatelessScope(list(zip(variables, values, strict=True))):
                return function(x)

        def run(model: keras.Model, x: Any) -> Any:
            if not variables:
                variables.extend(model.trainable_variables + model.non_trainable_variables)
            return run_stateless([_get_local_copy(variable.value) for variable in variables], x)

    else:

        def run(model: keras.Model, x: Any) -> Any:
            with torch.no_grad():
                return function(x)

    return run


def _get_local_copy(value: Tensor) -> Tensor:
    """Return the current process's copy of a JAX array."""
    if value.is_fully_addressable:
        return value
    if not value.is_fully_replicated:
        raise NotImplementedError(
            "The model's weights are sharded between processes, and `calibrate` needs all of them. "
            "Save the model, and calibrate it in one process."
        )
    return value.addressable_data(0)
