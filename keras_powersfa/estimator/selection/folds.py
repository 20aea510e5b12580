"""Splits the pairs of a series into training and validation pairs, in contiguous blocks."""

import math
from typing import NamedTuple

import numpy as np

from keras_powersfa._data.series.pair_index import PairIndex

# Validation blocks of all folds together. The variance of a slow feature needs many.
_BLOCK_COUNT = 40
# Validation blocks are assigned to this many groups, which cross-validate the readout.
_GROUP_COUNT = 10
# A single split holds out no more pairs: they would not change any decision.
_MAX_VALIDATION_PAIRS, _SINGLE_SPLIT_FRACTION = 20_000, 0.15
_MIN_GROUP_COUNT = 3
# A series of fewer pairs than this many spans has too few independent ones to validate on.
_MIN_SPAN_COUNT = 10
# In a shorter block, a network could interpolate between the training rows on either side.
_MIN_BLOCK_PAIRS = 150


class Fold(NamedTuple):
    """The pairs of one ensemble member.

    Attributes:
        training: The pairs that share no row with a validation pair.
        groups: For each group, the intervals of time indices in which its validation pairs start.
    """

    training: PairIndex
    validation: PairIndex
    groups: list[np.ndarray]


def make_folds(
    pairs: PairIndex, split_count: int, validation_fraction: float | None, span: int
) -> list[Fold]:
    """Cut the pairs into equal periods, and give each fold one validation block in every period.

    Args:
        pairs: All pairs.
        split_count: The number of folds.
        validation_fraction: The fraction of the pairs that each fold validates. By default, several
            folds together validate every pair once.
        span: The distance between the first and the last row that a pair reads.

    Returns:
        The folds, or an empty list if the series is too short for them.
    """
    if split_count == 1:
        fraction = validation_fraction or _SINGLE_SPLIT_FRACTION
        fraction = min(fraction, _MAX_VALIDATION_PAIRS / pairs.pair_count)
        offsets = np.array([(1 - fraction) / 2])
    else:
        fraction = validation_fraction or 1 / split_count
        offsets = np.linspace(0, 1 - fraction, split_count)
    # Each block costs `span` training pairs on either side, so a long lag gets fewer blocks.
    held_out_count = fraction * pairs.pair_count
    min_length = max(4 * span, _MIN_BLOCK_PAIRS)
    period_count = max(min(_BLOCK_COUNT // split_count, int(held_out_count / min_length)), 1)
    # Too few blocks to fill the groups are divided into adjacent parts.
    max_group_count = min(int(held_out_count / (4 * span)), _GROUP_COUNT)
    part_count = max(max_group_count // period_count, math.ceil(_MIN_GROUP_COUNT / period_count))
    group_count = min(period_count * part_count, _GROUP_COUNT)
    if held_out_count < period_count * part_count or pairs.pair_count < _MIN_SPAN_COUNT * span:
        return []
    folds = []
    for offset in offsets:
        offsets_in_period = offset + np.linspace(0, fraction, part_count + 1)
        edges = np.arange(period_count)[:, None] + offsets_in_period
        edges = np.rint(edges * pairs.pair_count / period_count).astype(int)
        first, stop = edges[:, :-1].ravel(), edges[:, 1:].ravel()
        blocks = np.c_[pairs.get_start_indices(first), pairs.get_start_indices(stop - 1) + 1]
        training = pairs.filter_by_start_index(blocks + np.array([-span, span]), inside=False)
        groups = [blocks[index::group_count] for index in range(group_count)]
        folds.append(Fold(training, pairs.filter_by_start_index(blocks, inside=True), groups))
    # With a lag near the length of a period, the margins leave too few pairs to train on.
    return folds if min(4 * fold.training.pair_count for fold in folds) >= pairs.pair_count else []
