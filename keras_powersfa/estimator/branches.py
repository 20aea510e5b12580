"""Features as sums of linear readouts of several models, and their held-out Δ-values."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import keras
import numpy as np

from keras_powersfa._closed_form.moments import Moments, compute_series_moments, merge_moments
from keras_powersfa._data.series.pair_index import PairIndex
from keras_powersfa.estimator.datasets import Dataset
from keras_powersfa.estimator.selection.readout import Validation, summarize_validation


@dataclass(frozen=True)
class Branch:
    """One summand of the features: `matrix` @ units.

    Attributes:
        dataset: The units of each row.
        models: Those that are not None, applied in turn, compute the units from scaled rows. A
            linear branch has none, and its units are the flattened rows.
    """

    matrix: np.ndarray
    dataset: Dataset
    models: tuple[keras.Model | None, ...] = ()


class HeldOutPart(NamedTuple):
    """Features that were fitted without `pairs`, and their mean."""

    branch: Branch
    mean: np.ndarray
    pairs: PairIndex


def iter_features(branches: list[Branch], rows: np.ndarray | None = None) -> Iterator[np.ndarray]:
    """Yield the sum of the branches for `rows`, or for all rows, in chunks."""
    size = min(branch.dataset.get_chunk_size() for branch in branches)
    streams = [replace(b.dataset, chunk_size=size).iter_flat_inputs(rows) for b in branches]
    for chunks in zip(*streams, strict=True):
        terms = [units @ branch.matrix.T for units, branch in zip(chunks, branches, strict=True)]
        yield np.sum(terms, axis=0)


def project_branches(branches: list[Branch], matrix: np.ndarray) -> list[Branch]:
    return [replace(branch, matrix=matrix @ branch.matrix) for branch in branches]


def append_branch(branches: list[Branch], extra: Branch) -> list[Branch]:
    """Return branches whose sum is the features of `branches`, followed by those of `extra`."""
    count = len(branches[0].matrix)
    leading, trailing = np.hsplit(np.eye(count + len(extra.matrix)), [count])
    return project_branches(branches, leading) + project_branches([extra], trailing)


def validate_features(
    groups: list[list[HeldOutPart]], states: Branch | None, matrix: np.ndarray
) -> Validation:
    """Return the held-out Δ-values of `matrix` @ (the parts' features, then `states`)."""

    def compute_moments(part: HeldOutPart) -> Moments:
        branches = [part.branch] if states is None else append_branch([part.branch], states)
        rows = part.pairs.get_rows(np.arange(part.pairs.row_count))
        moments = compute_series_moments(iter_features(branches, rows), part.pairs)
        moments.mean[: len(part.mean)] -= part.mean
        return moments.project(matrix)

    return summarize_validation([merge_moments(list(map(compute_moments, g))) for g in groups])
