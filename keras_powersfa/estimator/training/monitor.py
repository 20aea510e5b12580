"""Evaluates a stack of networks after each epoch, on fixed batches."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from keras_powersfa._closed_form.moments import Moments
from keras_powersfa._closed_form.slowness import (
    FLOAT32_ERROR,
    MAX_DELTA,
    MIN_DELTA,
    compute_feature_deltas,
    compute_whitened_deltas,
    compute_whitening_matrix,
    solve_linear_sfa,
)
from keras_powersfa.estimator.datasets import Dataset, SeriesDataset, require_finite_outputs
from keras_powersfa.estimator.training.sampler import IndexBatches, StackSampler

# Rows of all networks together. With more data a network learns finer detail, which a fixed sample
# would not cover. Above the minimum, the sample is at most half of an epoch, to bound its cost.
_MIN_ROWS, _MAX_ROWS, _SAMPLED_FRACTION = 16_384, 65_536, 1 / 8
# A few long runs would miss most values of a slow feature.
_RUN_LENGTH, _MAX_BATCH_SIZE = 8, 1024
# Added to each Δ of a graph, as a fraction of their mean. Disconnected components have Δ = 0,
# near which rounding error would look like progress.
_GRAPH_DELTA_OFFSET = 1e-3
# Maps row indices of shape (networks, rows) to outputs of shape (networks, rows, features).
OutputFunction = Callable[[np.ndarray], np.ndarray]


class Evaluation(NamedTuple):
    """Δ-values of shape (networks, features), in the order of `training`.

    Attributes:
        log_errors: For each feature, the standard error of the logarithm of `validation`, pooled
            over the networks; infinite if unknown.
    """

    training: np.ndarray
    validation: np.ndarray
    log_errors: np.ndarray | float = math.inf


class Monitor:
    """Fits each network's readout on training pairs, and evaluates it on validation pairs.

    A graph has no validation pairs, so its training values serve as both.
    """

    def __init__(
        self, trainings: Sequence[Dataset], validations: list[SeriesDataset], rows_per_epoch: int
    ) -> None:
        run_length = _RUN_LENGTH if validations else 2
        sampled_count = min(_SAMPLED_FRACTION * trainings[0].row_count, rows_per_epoch / 2)
        sampled_count = np.clip(sampled_count, _MIN_ROWS, _MAX_ROWS)
        batch_size = min(trainings[0].get_chunk_size(), _MAX_BATCH_SIZE)
        batch_size += -batch_size % run_length

        def draw_batches(datasets: Sequence[Dataset]) -> IndexBatches:
            row_count = min(sampled_count / len(datasets), 2 * datasets[0].row_count)
            sampler = StackSampler(datasets, batch_size, run_length=run_length)
            return sampler.draw_batches(math.ceil(row_count / batch_size), np.random.default_rng(0))

        self._training = draw_batches(trainings)
        self._validation = draw_batches(validations) if validations else None
        self._duration_in_lags = sum(d.pairs.pair_count / d.pairs.lag for d in validations)

    def evaluate_networks(self, compute_outputs: OutputFunction) -> Evaluation:
        trainings = _compute_moments(self._training, compute_outputs)
        if self._validation is None:
            for moments in trainings:
                mean_delta = compute_whitened_deltas(moments, FLOAT32_ERROR).mean()
                offset = _GRAPH_DELTA_OFFSET * mean_delta * moments.step_weight
                moments.step_scatter += offset * moments.covariance
            return Evaluation(*np.stack(list(map(_compute_deltas, trainings, trainings)), axis=1))
        validations = _compute_moments(self._validation, compute_outputs)
        training, validation = np.stack(list(map(_compute_deltas, trainings, validations)), axis=1)
        # An exponential decay has Δ ≈ 2 / timescale, and var(log Δ) ≈ 2 timescale / duration.
        variances = 4 / (np.maximum(validation.mean(axis=0), MIN_DELTA) * self._duration_in_lags)
        return Evaluation(training, validation, np.sqrt(variances))


def _compute_moments(batches: IndexBatches, compute_outputs: OutputFunction) -> list[Moments]:
    outputs = require_finite_outputs(np.hstack(list(map(compute_outputs, batches.rows))))
    result = []
    for values, weights in zip(outputs, np.hstack(list(batches.weights)), strict=True):
        moments = replace(Moments.from_rows(values), allows_few_pairs=True)
        moments.add_steps(np.diff(values, axis=0).astype(float), weights[:-1].astype(float))
        moments.step_weight = moments.step_weight or 1.0  # A tiny sample can hold no pair.
        result.append(moments)
    return result


def _compute_deltas(training: Moments, validation: Moments) -> np.ndarray:
    """Solve SFA on `training`, and return both Δ-values. Beyond its rank they are `MAX_DELTA`."""
    deltas, matrix = solve_linear_sfa(training, compute_whitening_matrix(training, FLOAT32_ERROR))
    both = np.array([deltas, compute_feature_deltas(validation.project(matrix))])
    return np.pad(both, [(0, 0), (0, len(training.mean) - len(matrix))], constant_values=MAX_DELTA)
