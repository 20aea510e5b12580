"""Principal components of wide rows, computed on a sample."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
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


@dataclass(frozen=True)
class Sample:
    """A fixed sample of flattened model inputs, which can be iterated in chunks repeatedly.

    Attributes:
        dataset: The source of the rows.
        weights: A factor per column.
        row_count: The maximum number of rows.
    """

    dataset: Dataset
    weights: np.ndarray | float = 1.0
    row_count: int = SAMPLE_ROWS

    def __iter__(self) -> Iterator[np.ndarray]:
        rows = self.dataset.sample_rows(self.row_count)
        return (chunk * self.weights for chunk in self.dataset.iter_flat_inputs(rows))


def compute_column_weights(dataset: SeriesDataset) -> np.ndarray:
    """Return the inverse RMS step of each scaled column, which emphasises slow columns."""
    earlier_rows, later_rows = dataset.pairs.get_evenly_spaced_pairs(SAMPLE_ROWS)
    squares = np.zeros(dataset.recordings.row_size)
    if len(earlier_rows):
        chunks = zip(
            dataset.iter_inputs(earlier_rows), dataset.iter_inputs(later_rows), strict=True
        )
        for earlier, later in chunks:
            squares += np.square(later - earlier).sum(axis=0).ravel()
        squares /= len(earlier_rows)
    return (np.maximum(squares, _MIN_COLUMN_DELTA) ** -0.5).astype(np.float32)


def fit_pca(sample: Sample, component_count: int) -> Projection:
    """Return the projection on the leading components, each divided by √(standard deviation).

    Full whitening would amplify the noise of the weakest components.
    """
    if next(iter(replace(sample, row_count=1))).size * SAMPLE_ROWS <= _MAX_CACHED_VALUES:
        rows = np.concatenate(list(sample))
        mean = compute_column_moments([rows]).mean.astype(np.float32)
        _, singular_values, components = randomized_svd(
            rows - mean,
            component_count,
            n_oversamples=_OVERSAMPLING,
            n_iter=_ITERATIONS,
            random_state=0,
        )
        variances = singular_values.astype(float) ** 2 / len(rows)
    else:
        mean, variances, components = _iterate_subspace(sample, component_count)
    is_kept = variances > _MIN_RELATIVE_VARIANCE * max(variances[0], 1)
    deviations = np.sqrt(variances[is_kept, None])
    matrix = components[is_kept] / np.sqrt(deviations * deviations.sum() / max(len(deviations), 1))
    return Projection(matrix, -matrix @ mean)


def _iterate_subspace(sample: Sample, component_count: int) -> tuple[np.ndarray, ...]:
    """Return the mean, and the leading variances and components, without forming the covariance."""
    if is_sparse := not sample.dataset.encoders and sample.dataset.recordings.is_sparse:
        # Scaling moves the zeros of a column to another constant, which is then its median.
        origin = np.median(next(iter(sample)), axis=0)
        rows = sparse.vstack([sparse.csr_array(chunk - origin) for chunk in sample], format="csr")
        row_count, offset = rows.shape[0], np.ravel(rows.mean(axis=0)).astype(np.float32)
        mean = origin + offset
    else:
        moments = compute_column_moments(sample)
        mean, row_count = moments.mean.astype(np.float32), int(moments.count)
    width, size = len(mean), min(component_count + _OVERSAMPLING, row_count, len(mean))
    product: Any = np.random.default_rng(0).standard_normal((width, size), np.float32)
    for _ in range(_ITERATIONS + 1):
        # Unlike NumPy, SciPy factorises float32 in float32, which is three times as fast.
        basis = linalg.qr(product, mode="economic")[0]
        if is_sparse:
            product = rows.T @ (rows @ basis / row_count) - np.outer(offset, offset @ basis)
        else:
            product = sum(c.T @ (c @ basis) for c in (chunk - mean for chunk in sample)) / row_count
    variances, rotation = np.linalg.eigh((basis.T @ product).astype(float))
    leading = np.argsort(-variances)[:component_count]
    return mean, variances[leading], (basis @ rotation[:, leading]).T
