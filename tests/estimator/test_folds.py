import numpy as np
import pytest

from keras_powersfa._data.series.pair_index import PairIndex
from keras_powersfa.estimator.selection.folds import make_folds


def get_start_rows(pairs):
    return pairs.get_rows(pairs.find_pairs_ending_at(np.arange(pairs.row_count))[0])


@pytest.mark.parametrize("seed", range(20))
def test_folds_validate_each_pair_once_and_share_no_row_with_their_training_pairs(seed):
    rng = np.random.default_rng(seed)
    edges = np.r_[0, np.sort(rng.choice(5000, rng.integers(30), replace=False)), 5000]
    lag, split_count = int(rng.integers(1, 9)), int(rng.integers(3, 7))
    pairs = PairIndex(np.c_[edges[:-1], edges[1:]], lag)
    folds = make_folds(pairs, split_count, None, lag)
    assert len(folds) == split_count
    validated = np.concatenate([get_start_rows(fold.validation) for fold in folds])
    np.testing.assert_array_equal(np.sort(validated), get_start_rows(pairs))
    for fold in folds:
        training, validation = map(get_start_rows, (fold.training, fold.validation))
        assert not set(np.r_[training, training + lag]) & set(np.r_[validation, validation + lag])
        groups = [pairs.filter_by_start_index(blocks, inside=True) for blocks in fold.groups]
        assert sum(group.pair_count for group in groups) == len(validation)


@pytest.mark.parametrize(
    ("row_count", "fraction", "expected"),
    [(10_001, 0.15, 1500), (10_001, 0.5, 5000), (1_000_001, 0.15, 20_000)],
)
def test_a_single_split_holds_out_the_validation_fraction(row_count, fraction, expected):
    (fold,) = make_folds(PairIndex(np.array([[0, row_count]]), 1), 1, fraction, 1)
    assert fold.validation.pair_count == pytest.approx(expected, abs=40)


def test_two_folds_and_many_folds_are_possible():
    pairs = PairIndex(np.array([[0, 5000]]), 1)
    assert [len(make_folds(pairs, count, None, 1)) for count in (2, 20)] == [2, 20]


def test_a_series_of_a_few_lags_has_no_folds():
    assert make_folds(PairIndex(np.array([[0, 1000]]), 200), 4, None, 200) == []


@pytest.mark.parametrize("fraction", [None, 0.1, 0.15, 0.4])
def test_the_validation_fraction_applies_to_each_fold(fraction):
    folds = make_folds(PairIndex(np.array([[0, 10_001]]), 1), 4, fraction, 1)
    counts = [fold.validation.pair_count for fold in folds]
    assert counts == [10_000 * (fraction or 0.25)] * 4
