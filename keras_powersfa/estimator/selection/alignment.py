"""Maps the features of independently trained networks to common coordinates."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from keras_powersfa._closed_form.moments import Moments, merge_moments

# Directions with less relative variance are float32 rounding error.
RANK_TOLERANCE = 1e-10


class Alignment(NamedTuple):
    """Per member, the map `matrix @ (units - mean)` to the coordinates that all members share."""

    matrices: list[np.ndarray]
    means: list[np.ndarray]

    def pool_moments(self, validation: list[list[Moments]]) -> list[Moments]:
        """Return the out-of-fold moments of each group, given those of each member's units."""
        aligned = []
        for groups, matrix, mean in zip(validation, self.matrices, self.means, strict=True):
            # The signs of these features do not matter, so they need no `head`.
            centered = [replace(g, mean=g.mean - mean, head=g.head[:1]) for g in groups]
            aligned.append([replace(g, allows_few_pairs=True).project(matrix) for g in centered])
        return [merge_moments(list(group)) for group in zip(*aligned, strict=True)]


def align_members(samples: list[np.ndarray], matrices: list[np.ndarray]) -> Alignment:
    """Regress the leading principal components of all whitened members on each member.

    Args:
        samples: Each member's hidden units, on the same rows.
        matrices: Each member's readout of its hidden units.
    """
    means = [sample.mean(axis=0, dtype=float) for sample in samples]
    whitened, outputs = [], []
    for sample, matrix in zip(samples, matrices, strict=True):
        # A product in the units' own precision is faster, and as accurate as the model's.
        values = (sample @ matrix.T.astype(sample.dtype)).astype(float)
        values -= values.mean(axis=0)
        variances, axes = np.linalg.eigh(values.T @ values / len(values))
        is_kept = variances > RANK_TOLERANCE * variances[-1]
        whitening = axes[:, is_kept] / np.sqrt(variances[is_kept])
        whitened.append(whitening.T @ matrix)
        outputs.append(values @ whitening)
    stacked, widths = np.hstack(outputs), list(map(len, whitened))
    variances, axes = np.linalg.eigh(stacked.T @ stacked / len(stacked))
    leading = (axes * np.sqrt(variances.clip(0)))[:, -max(widths) :]
    # The covariance of whitened outputs with a whitened component is the regression coefficient.
    coefficients = np.split(leading, np.cumsum(widths)[:-1])
    return Alignment([c.T @ w for c, w in zip(coefficients, whitened, strict=True)], means)
