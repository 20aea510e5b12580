"""Principal components of wide rows, computed on a sample."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse
from sklearn.utils.extmath import randomized_svd

from keras_powersfa._closed_form.moments import compute_column_moments
from keras_powersfa.estimator.datasets import Dataset, SeriesDataset

SAMPLE_ROWS = 8192
# A sample of up to 64 MiB is held in memory.
_MAX_CACHED_VALUES = 1 << 24
_OVERSAMPLING, _ITERATIONS = 32, 3
# Relative to the largest variance, or to 1 if that is smaller. Below it lies float32 rounding.
_MIN_RELATIVE_VARIANCE = 1e-10
# Bounds the weight of a column that never changes.
_MIN_COLUMN_DELTA = 1e-3


class Projection(NamedTuple):
    """The affine map `matrix @ x + bias`."""

    matrix: np.ndarray
    bias: np.ndarray


def compute_column_weights(dataset: SeriesDataset) -> np.ndarray:
    """Return the inverse RMS step of each scaled column, which emphasises slow columns."""
    earlier_rows, later_rows = dataset.pairs.get_evenly_spaced_pairs(SAMPLE_ROWS)
    squares = np.zeros(dataset.recordings.row_size)
    for earlier, later in zip(*map(dataset.iter_inputs, (earlier_rows, later_rows)), strict=True):
        squares += np.square(later - earlier).sum(axis=0).ravel()
    squares /= max(len(earlier_rows), 1)
    return (np.maximum(squares, _MIN_COLUMN_DELTA) ** -0.5).astype(np.float32)


def fit_pca(
    dataset: Dataset, count: int, weights: Any = 1.0, row_count: int = SAMPLE_ROWS
) -> Projection:
    """Return the projection on the leading components, each divided by √(standard deviation).

    Full whitening would amplify the noise of the weakest components. It reads up to `row_count`
    flattened model inputs, and multiplies their columns by `weights`.
    """
    row_indices = dataset.sample_rows(row_count)

    def iter_chunks() -> Iterator[np.ndarray]:
        return (chunk * weights for chunk in dataset.iter_flat_inputs(row_indices))

    if next(dataset.iter_inputs(row_indices[:1])).size * SAMPLE_ROWS <= _MAX_CACHED_VALUES:
        rows = np.concatenate(list(iter_chunks()))
        mean = compute_column_moments([rows]).mean.astype(np.float32)
        _, singular_values, components = randomized_svd(
            rows - mean, count, n_oversamples=_OVERSAMPLING, n_iter=_ITERATIONS, random_state=0
        )
        variances = singular_values.astype(float) ** 2 / len(rows)
    else:
        is_sparse = not dataset.encoders and dataset.recordings.is_sparse
        mean, variances, components = _iterate_subspace(iter_chunks, count, is_sparse)
    is_kept = variances > _MIN_RELATIVE_VARIANCE * max(variances[0], 1)
    deviations = np.sqrt(variances[is_kept, None])
    matrix = components[is_kept] / np.sqrt(deviations * deviations.sum() / max(len(deviations), 1))
    return Projection(matrix, -matrix @ mean)


def _iterate_subspace(iter_chunks: Callable, count: int, is_sparse: bool) -> tuple[np.ndarray, ...]:
    """Return the mean, and the leading variances and components, without forming the covariance."""
    if is_sparse:
        # Scaling moves the zeros of a column to another constant, which is then its median.
        origin = np.median(next(iter_chunks()), axis=0)
        rows = sparse.vstack([sparse.csr_array(x - origin) for x in iter_chunks()], format="csr")
        row_count, offset = rows.shape[0], np.ravel(rows.mean(axis=0)).astype(np.float32)
        mean = origin + offset
    else:
        moments = compute_column_moments(iter_chunks())
        mean, row_count = moments.mean.astype(np.float32), int(moments.count)
    width, size = len(mean), min(count + _OVERSAMPLING, row_count, len(mean))
    product: Any = np.random.default_rng(0).standard_normal((width, size), np.float32)
    for _ in range(_ITERATIONS + 1):
        # Unlike NumPy, SciPy factorises float32 in float32, which is three times as fast.
        basis = linalg.qr(product, mode="economic")[0]
        if is_sparse:
            product = rows.T @ (rows @ basis / row_count) - np.outer(offset, offset @ basis)
        else:
            product = sum(c.T @ (c @ basis) for c in (x - mean for x in iter_chunks())) / row_count
    variances, rotation = np.linalg.eigh((basis.T @ product).astype(float))
    leading = np.argsort(-variances)[:count]
    return mean, variances[leading], (basis @ rotation[:, leading]).T
