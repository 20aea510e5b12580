"""The linear candidate: regularised linear SFA, with a ridge that cross-validation selects."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
from scipy import fft, linalg
from sklearn.preprocessing import normalize

from keras_powersfa._closed_form import slowness
from keras_powersfa._closed_form.moments import Moments, compute_series_moments, merge_moments
from keras_powersfa._closed_form.slowness import LinearSolution
from keras_powersfa._data.series.pair_index import PairIndex
from keras_powersfa.estimator.datasets import SeriesDataset
from keras_powersfa.estimator.models.blocks import build_linear_model
from keras_powersfa.estimator.preprocessing.pca import SAMPLE_ROWS, fit_pca
from keras_powersfa.estimator.preprocessing.scaling import is_image

_RIDGES = (0, 1e-4, 1e-3, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 1e3)
# Contiguous blocks, since rows that are close in time are not independent.
_BLOCK_COUNT, _MIN_BLOCK_PAIRS = 5, 4
# A ridge's score adds this fraction of the excess of held-out over training log Δ. Held-out values
# are noisy on short data, and of two that are similar, the one with less overfitting is safer.
_OVERFITTING_PENALTY = 0.2
# The smallest ridge within this of the best score is selected, so long series get exact SFA.
_SCORE_TOLERANCE = 0.02
# `model_` receives centred float32 rows, so it cannot use a finer direction.
_RESOLUTION = 1e-5
# The time is cubic in the dimension. Above this one, only the last block is validated, and images
# and windows are reduced; so are tables above `_MAX_COLUMNS`.
_MAX_FOLDED_DIMENSION, _MAX_COLUMNS = 1024, 4096
# Up to these sizes, rows are reduced to their span, which is exact; else to principal components.
_MAX_SPAN_ROWS, _MAX_SAMPLE_VALUES = 2048, 1 << 27
_PRINCIPAL_COMPONENT_COUNT, _MIN_SAMPLE_ROWS = 256, 1024


class LinearSolver:
    """Selects the ridge for the `count` slowest features of `dataset`, and solves with it.

    Attributes:
        is_reduced: Whether the features are restricted to a basis of the scaled rows.
        rank: The number of independent features.
        ridge: The selected λ of `iter_ridge_solutions`; 0 if the series is too short to validate.
    """

    def __init__(self, dataset: SeriesDataset, count: int) -> None:
        self._basis, is_truncated = _find_basis(dataset, count)
        self.is_reduced, self._dataset = self._basis is not None, dataset
        if self._basis is not None:
            encoder = build_linear_model(dataset.recordings.row_shape, self._basis)
            self._dataset = dataset.attach_encoder(encoder)
        self._metric = _compute_filter_metric(dataset, self._basis)
        self._moments = self._compute_moments(dataset.pairs)
        self._whitening = self._compute_whitening(self._moments)
        self.rank, self.ridge = len(self._whitening), 0.0
        if self.rank == 0:
            raise ValueError("All columns of the data are constant: its rank is 0.")

        self._is_folded = not is_truncated and len(self._moments.mean) <= _MAX_FOLDED_DIMENSION
        self._blocks: list[Moments] = []
        if dataset.pairs.pair_count >= _BLOCK_COUNT * _MIN_BLOCK_PAIRS:
            blocks = _split_blocks(dataset.pairs, dataset.span, self._is_folded)
            self._blocks = list(map(self._compute_moments, blocks))
            self.ridge = self._select_ridge(count)

    def solve_sfa(self, count: int, pairs: PairIndex | None = None) -> LinearSolution:
        """Return up to `count` features of the scaled rows, fitted on `pairs` or on all pairs."""
        moments = self._moments if pairs is None else self._compute_moments(pairs)
        return self._solve_in_input_space(moments, self.ridge, count)

    def solve_exact_sfa(self, count: int) -> np.ndarray:
        """Return the weights of up to `count` features without a ridge."""
        return self._solve_in_input_space(self._moments, 0, count).matrix

    def iter_held_out_groups(
        self, count: int, dataset: SeriesDataset
    ) -> Iterator[tuple[LinearSolution, PairIndex]]:
        """Yield groups of the pairs of `dataset`, each with a solution fitted without it."""
        for index, (training, _) in enumerate(self._iter_folds()):
            solution = self._solve_in_input_space(training, self.ridge, count)
            block = _split_blocks(dataset.pairs, dataset.span)[index if self._is_folded else -1]
            # A standard error needs several groups.
            for group in [block] if self._is_folded else _split_blocks(block, margin=0):
                yield solution, group

    def _iter_folds(self) -> Iterator[tuple[Moments, Moments]]:
        """Yield the training and the validation moments."""
        blocks = self._blocks
        for index in range(0 if self._is_folded else 1, len(blocks)):
            yield merge_moments(blocks[:index] + blocks[index + 1 :]), blocks[index]

    def _select_ridge(self, count: int) -> float:
        scores, total_weight = np.zeros(len(_RIDGES)), 0.0
        weights = 1 / np.arange(1, count + 1)  # Users rely most on the first features.
        for training, validation in self._iter_folds():
            for index, solution in enumerate(self._iter_solutions(training, _RIDGES, count)):
                features = validation.project(solution.matrix)
                # The variance within one block would miss most of a slow feature's.
                offset = features.mean - solution.mean
                features.scatter += features.count * np.outer(offset, offset)
                deltas = [slowness.compute_feature_deltas(features), solution.deltas]
                held_out, fitted = np.log(np.clip(deltas, slowness.MIN_DELTA, slowness.MAX_DELTA))
                score = held_out + _OVERFITTING_PENALTY * (held_out - fitted)
                scores[index] += validation.step_weight * weights[: len(score)] @ score
            total_weight += validation.step_weight * weights.sum()
        return _RIDGES[np.argmax(scores <= scores.min() + _SCORE_TOLERANCE * total_weight)]

    def _solve_in_input_space(self, moments: Moments, ridge: float, count: int) -> LinearSolution:
        (solution,) = self._iter_solutions(moments, [ridge], count)
        if self._basis is None:
            return solution
        return solution._replace(matrix=solution.matrix @ self._basis)

    def _iter_solutions(
        self, moments: Moments, ridges: Iterable[float], count: int
    ) -> Iterator[LinearSolution]:
        whitening = self._whitening
        if moments is not self._moments:
            moments = replace(moments, allows_few_pairs=True)  # Validation rejects such features.
            whitening = self._compute_whitening(moments)
        return slowness.iter_ridge_solutions(moments, whitening, ridges, count, self._metric)

    def _compute_moments(self, pairs: PairIndex) -> Moments:
        dataset = self._dataset.select_pairs(pairs)
        if self.is_reduced:
            return dataset.compute_moments()
        assert dataset.scaling is not None
        mean, factor = dataset.scaling.mean, dataset.scaling.factor
        # Unlike the scaling, this keeps float64.
        chunks = (((rows - mean) * factor).reshape(len(rows), -1) for rows in dataset.iter_rows())
        return compute_series_moments(chunks, pairs)

    def _compute_whitening(self, moments: Moments) -> np.ndarray:
        """Drop the directions within the rounding error, which follows the values' magnitude."""
        recordings, scaling = self._dataset.recordings, self._dataset.scaling
        if self.is_reduced or scaling is None:
            error = slowness.FLOAT32_ERROR
            offset = np.sqrt(np.trace(moments.covariance) + moments.mean @ moments.mean)
        else:
            error = slowness.get_rounding_error(recordings.dtype, computed=False)
            offset = np.broadcast_to(scaling.mean * scaling.factor, recordings.row_shape).ravel()
        uncentered = replace(moments, mean=moments.mean + offset)
        return slowness.compute_whitening_matrix(uncentered, error, _RESOLUTION)


def _compute_filter_metric(dataset: SeriesDataset, basis: np.ndarray | None) -> np.ndarray | None:
    """Return the ridge's metric for windows, which favours filters that are smooth in time.

    The j-th cosine along a window costs (1 + j)² times as much as its mean.
    """
    window = dataset.recordings.window
    if window == 1:
        return None
    basis = np.eye(dataset.recordings.row_size) if basis is None else basis
    cosines = fft.dct(basis.reshape(len(basis), window, -1).astype(float), axis=1, norm="ortho")
    weighted = (cosines * np.arange(1, window + 1)[:, None]).reshape(len(basis), -1)
    return weighted @ weighted.T


def _split_blocks(pairs: PairIndex, margin: int, is_folded: bool = True) -> list[PairIndex]:
    """Return blocks that are `margin` pairs apart, if that leaves half of them.

    Unless `is_folded`, all but the last are joined into one.
    """
    count = min(_BLOCK_COUNT, pairs.pair_count)
    edges = np.arange(count + 1) * pairs.pair_count // count
    starts, stops = edges[:-1], np.append(edges[1:-1] - min(margin, edges[1] // 2), edges[-1])
    if not is_folded:
        starts, stops = starts[[0, -1]], stops[-2:]
    return list(map(pairs.slice_pairs, starts, stops))


def _find_basis(dataset: SeriesDataset, count: int) -> tuple[np.ndarray | None, bool]:
    """Return orthonormal directions of wide rows, and whether they omit some of the variance."""
    recordings, row_count = dataset.recordings, dataset.row_count
    is_table = recordings.window == 1 and not is_image(recordings.row_shape)
    if recordings.row_size <= min(row_count, _MAX_COLUMNS if is_table else _MAX_FOLDED_DIMENSION):
        return None, False
    max_rows = _MAX_SAMPLE_VALUES // recordings.row_size
    if row_count <= min(_MAX_SPAN_ROWS, max_rows):
        rows = np.concatenate(list(dataset.iter_flat_inputs()))
        return linalg.qr(rows.T, mode="economic", overwrite_a=True)[0].T, False
    # Leading components are slow on the rows that determine them, so omit the validation block.
    training = dataset.select_pairs(_split_blocks(dataset.pairs, dataset.span, is_folded=False)[0])
    sample_size = int(np.clip(max_rows, _MIN_SAMPLE_ROWS, SAMPLE_ROWS))
    pca = fit_pca(training, max(_PRINCIPAL_COMPONENT_COUNT, count), row_count=sample_size)
    return normalize(pca.matrix), True
