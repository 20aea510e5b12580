"""Networks of one architecture, which one compiled step trains side by side."""

import random
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_powersfa._backend import Tensor
from keras_powersfa._backend.functional import compile_function, compute_gradients, map_leading_axis
from keras_powersfa.estimator.models.network import ModelConfig, Network
from keras_powersfa.estimator.training.muon import update_matrices, update_vectors
from keras_powersfa.estimator.training.objective import compute_output_gradient
from keras_powersfa.losses import LogSlownessLoss, PenalizedSlownessLoss


class StackState(NamedTuple):
    """The values of all variables, with the network on the first axis.

    Attributes:
        weights: The trainable variables.
        buffers: The other variables, such as moving averages and the states of seed generators.
        moments: The optimizer's state, for each of `weights`.
    """

    weights: list[Tensor]
    buffers: list[Tensor]
    moments: list[list[Tensor]]


def read_state(models: list[keras.Model]) -> StackState:
    def stack_values(*variables: keras.Variable) -> Tensor:
        return ops.convert_to_tensor(np.stack([variable.numpy() for variable in variables]))

    weights = list(map(stack_values, *(model.trainable_variables for model in models)))
    buffers = list(map(stack_values, *(model.non_trainable_variables for model in models)))
    moments = [
        [ops.zeros_like(stack)] * (1 if _is_matrix(variable) else 2)
        for variable, stack in zip(models[0].trainable_variables, weights, strict=True)
    ]
    return StackState(weights, buffers, moments)


def write_state(models: list[keras.Model], state: StackState) -> None:
    arrays = list(map(ops.convert_to_numpy, state.weights + state.buffers))
    for index, model in enumerate(models):
        variables = model.trainable_variables + model.non_trainable_variables
        for variable, array in zip(variables, arrays, strict=True):
            variable.assign(array[index])


def _is_matrix(variable: keras.Variable) -> bool:
    """Return whether Muon suits `variable`. An embedding's rows get sparse gradients."""
    return len(variable.shape) == 2 and "embedding" not in variable.path.lower()


class StackFunctions:
    """The compiled functions of a `StackState`.

    Attributes:
        train_step: Maps a state, the pair weights, the array (learning rate, step number) and the
            inputs to the next state.
        compute_outputs: Maps the weights, the buffers and the inputs to the outputs.
    """

    def __init__(self, config: ModelConfig) -> None:
        # Only a template: its variables get their values from the state.
        self._model, self._training = Network(config, random.Random(0)).model, config.training
        self.train_step = compile_function(self._train_step, config.is_custom)
        self.compute_outputs = compile_function(self._compute_outputs, config.is_custom)

    def _compute_outputs(self, weights: list[Tensor], buffers: list[Tensor], x: Tensor) -> Tensor:
        def call_network(*arguments: Tensor) -> Tensor:
            return self._model.stateless_call(*arguments, training=False)[0]

        return map_leading_axis(call_network, weights, buffers, x)

    def _train_step(
        self, state: StackState, pair_weights: Tensor, scalars: Tensor, x: Tensor
    ) -> StackState:
        def call_network(*arguments: Tensor) -> tuple[Tensor, list[Tensor], Tensor]:
            outputs, buffers, losses = self._model.stateless_call(
                *arguments, training=True, return_losses=True
            )
            return outputs, buffers, sum(ops.cast(ops.sum(x), "float32") for x in [0.0, *losses])

        def compute_loss(weights: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            outputs, buffers, penalties = map_leading_axis(call_network, weights, state.buffers, x)
            return self._compute_surrogate_loss(outputs, pair_weights) + ops.sum(penalties), buffers

        gradients, buffers = compute_gradients(compute_loss, state.weights)
        rate, step_number = scalars[0], scalars[1]
        result = StackState([], buffers, [])
        for variable, weights, gradient, moments in zip(
            self._model.trainable_variables, state.weights, gradients, state.moments, strict=True
        ):
            if _is_matrix(variable):
                weights, moments = update_matrices(weights, gradient, moments, rate, self._training)
            else:
                weights, moments = update_vectors(weights, gradient, moments, rate, step_number)
            if variable.constraint is not None:
                weights = map_leading_axis(variable.constraint, weights)
            result.weights.append(weights)
            result.moments.append(moments)
        return result

    def _compute_surrogate_loss(self, outputs: Tensor, pair_weights: Tensor) -> Tensor:
        """Return a scalar that has the gradient of the summed losses of all networks."""
        if self._training.whitens_batches:
            is_logarithmic = self._training.loss is LogSlownessLoss
            values = ops.stop_gradient(outputs)
            return ops.sum(outputs * compute_output_gradient(values, pair_weights, is_logarithmic))
        # Each run is one pair, and so a clip of length 2.
        loss = PenalizedSlownessLoss(time_axis=1, dtype="float32")
        clips = ops.reshape(outputs, (outputs.shape[0], -1, 2, outputs.shape[2]))
        return ops.sum(map_leading_axis(lambda y, w: loss(y, y, w), clips, pair_weights[:, ::2]))


# Compiling is slow and leaks memory.
_get_cached_functions: Callable[..., StackFunctions] = lru_cache(maxsize=4)(StackFunctions)


def get_stack_functions(config: ModelConfig) -> StackFunctions:
    """Reuse the functions of earlier fits, which may differ in what the step does not read."""
    training = config.training._replace(learning_rate=0)
    return _get_cached_functions(config._replace(encoder=None, linear_count=0, training=training))
