"""Transformations of pure functions of tensors, which Keras offers only inside `fit`."""

import operator
from collections.abc import Callable
from typing import Any

from keras import ops, tree

from keras_powersfa._backend import BACKEND, Tensor, jax, tf, torch


def compile_function(function: Callable[..., Any], has_user_layers: bool) -> Callable[..., Any]:
    """Compile `function`, of whose arguments only the last may change its shape between calls.

    On TensorFlow, XLA is for GPUs only: on a CPU, compiling takes longer than it saves.
    """
    if BACKEND != "tensorflow":
        return jax.jit(function) if BACKEND == "jax" else function
    # A user's layers may have Python control flow on tensors, or operations that XLA lacks.
    use_xla = not has_user_layers and bool(tf.config.list_physical_devices("GPU"))
    graph = tf.function(function, autograph=has_user_layers, jit_compile=use_xla)
    traces: dict[tuple[int, ...], Any] = {}

    def run_graph(*arguments: Any) -> Any:
        # Calling `graph` would compare all shapes each time.
        if (shape := tuple(arguments[-1].shape)) not in traces:
            traces[shape] = graph.get_concrete_function(*arguments)
        return traces[shape](*arguments)

    return run_graph


def compute_gradients(
    function: Callable[[list[Tensor]], tuple[Tensor, Any]], weights: list[Tensor]
) -> tuple[list[Tensor], Any]:
    """Return the gradients of the first result of `function(weights)`, and its second result."""
    if BACKEND == "jax":
        return jax.grad(function, has_aux=True)(weights)
    if BACKEND == "torch":
        weights = [weight.detach().requires_grad_() for weight in weights]
        with torch.enable_grad():
            value, extra = function(weights)
        gradients = torch.autograd.grad(value, weights, materialize_grads=True)
        return list(gradients), tree.map_structure(torch.Tensor.detach, extra)
    with tf.GradientTape() as tape:
        tape.watch(weights)
        value, extra = function(weights)
    return tape.gradient(value, weights, unconnected_gradients="zero"), extra


def map_leading_axis(function: Callable[..., Any], *arguments: Any) -> Any:
    """Apply `function` along the first axis of all `arguments`, and stack the results."""
    if BACKEND == "jax":
        return jax.vmap(function)(*arguments)
    slices = zip(*map(ops.unstack, tree.flatten(arguments)), strict=True)
    results = [function(*tree.pack_sequence_as(arguments, list(part))) for part in slices]
    return tree.map_structure(lambda *parts: ops.stack(parts), *results)


# Returns `table[indices]`. An eager `ops.take` costs as much as a small training step.
take_rows = tf.gather if tf else jax.jit(operator.getitem) if jax else operator.getitem
