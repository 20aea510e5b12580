"""Selects the slow features that are not functions of slower ones."""

from itertools import combinations

import numpy as np
from scipy import linalg, optimize
from sklearn.model_selection import PredefinedSplit
from sklearn.neighbors import KNeighborsRegressor

SAMPLE_ROWS, _NEIGHBOR_COUNT = 20_000, 10
# Rows that are close in time agree in every slow feature, so neighbours come from other folds.
# A fold consists of many short blocks, so that the other folds cover the same values.
_FOLD_COUNT, _BLOCK_COUNT = 5, 100
# This fraction of the rows, those farthest from the other folds, takes neighbours from any fold.
# They are extremes that the series may reach only once, and they dominate higher harmonics.
_EXTREME_FRACTION = 0.03
# A function of slower features has R² = 1, and a new source R² = 0.
_MAX_R_SQUARED = 0.5
# Sampling noise mixes a source with its products with slower sources within the first ratio of Δ,
# and does not mix features beyond the second.
_MIXING_DELTA_RATIO, _MAX_DELTA_RATIO = 1.5, 2.5
# Products differ most from a source at the extremes of slower features, which needs narrow bins.
_BIN_COUNT = 64
# The optimiser starts from this many of the slowest features, and from each pair of them.
_START_FEATURE_COUNT = 5


def find_distinct_directions(features: np.ndarray, deltas: np.ndarray, count: int) -> np.ndarray:
    """Return up to `count` orthonormal combinations of `features`, slowest first.

    Args:
        features: White features, slowest first, on a sample of the rows in time order.
        deltas: Their Δ-values. The steps of different features must be uncorrelated.
        count: The requested number of combinations.
    """
    selected = np.eye(len(deltas))[:1]
    while len(selected) < min(count, len(deltas)):
        sources, complement = features @ selected.T, linalg.null_space(selected)
        candidates = features @ complement
        explained = candidates.T @ _predict_out_of_fold(sources, candidates)
        # The ridge allows for a feature that is constant on this sample.
        total = candidates.T @ candidates + 1e-9 * np.eye(complement.shape[1])
        r_squared, directions = linalg.eigh((explained + explained.T) / 2, total)
        if not (r_squared < _MAX_R_SQUARED).any():
            break
        unexplained = linalg.orth(complement @ directions[:, r_squared < _MAX_R_SQUARED])
        new_deltas, rotation = np.linalg.eigh(unexplained.T * deltas @ unexplained)
        new_deltas = np.maximum(new_deltas, np.finfo(float).tiny)
        can_mix = new_deltas <= _MIXING_DELTA_RATIO * new_deltas[0]
        basis = unexplained @ rotation[:, can_mix]
        direction = _find_independent_direction(features @ basis, new_deltas[can_mix], sources)
        weights = complement @ complement.T @ _restrict_to_similar_deltas(basis @ direction, deltas)
        selected = np.vstack([selected, weights / np.linalg.norm(weights)])
    return selected[np.argsort(selected**2 @ deltas, kind="stable")]


def _restrict_to_similar_deltas(weights: np.ndarray, deltas: np.ndarray) -> np.ndarray:
    """Zero the weights of much slower or faster features, which only offset uneven sampling."""
    order = np.argsort(deltas)
    median = deltas[order[np.searchsorted(np.cumsum(weights[order] ** 2), 0.5)]]
    return weights * ((deltas >= median / _MAX_DELTA_RATIO) & (deltas <= median * _MAX_DELTA_RATIO))


def _predict_out_of_fold(sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Predict each row of `targets` from its nearest neighbours in `sources`."""
    row_count = len(sources)
    folds = np.arange(row_count) * min(_BLOCK_COUNT, row_count) // row_count % _FOLD_COUNT
    regressor = KNeighborsRegressor(min(_NEIGHBOR_COUNT, max(row_count // 4, 1)))
    predictions, distances = np.zeros_like(targets), np.zeros(row_count)
    for training, validation in PredefinedSplit(folds).split():
        regressor.fit(sources[training], targets[training])
        predictions[validation] = regressor.predict(sources[validation])
        distances[validation] = regressor.kneighbors(sources[validation])[0][:, -1]
    extremes = np.argsort(-distances)[: int(_EXTREME_FRACTION * row_count)]
    if len(extremes):
        regressor.fit(sources, targets)
        neighbors = regressor.kneighbors(sources[extremes], regressor.n_neighbors + 1, False)
        predictions[extremes] = targets[neighbors[:, 1:]].mean(axis=1)  # without the row itself
    return predictions


def _find_independent_direction(
    features: np.ndarray, deltas: np.ndarray, sources: np.ndarray
) -> np.ndarray:
    """Return the slow combination of `features` whose variance depends least on `sources`."""
    bin_count = min(_BIN_COUNT, len(sources))
    bins = [rows for s in sources.T for rows in np.array_split(features[np.argsort(s)], bin_count)]
    covariances = np.array([rows.T @ rows / len(rows) for rows in bins])

    def compute_cost(weights: np.ndarray) -> float:
        variances = covariances @ weights @ weights
        dependence = sources.shape[1] * variances.var() / variances.mean() ** 2
        return np.log(weights**2 @ deltas / (weights @ weights)) + dependence

    # The cost has local minima where the variances of two products cancel.
    axes = np.eye(len(deltas))[:_START_FEATURE_COUNT]
    mixtures = [(a + sign * b) / 2**0.5 for a, b in combinations(axes, 2) for sign in (1, -1)]
    results = [optimize.minimize(compute_cost, start) for start in (*axes, *mixtures)]
    best = min(results, key=lambda result: result.fun).x
    return best / np.linalg.norm(best)
