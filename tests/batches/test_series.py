import numpy as np
import pytest
from oracles import get_paired_rows, to_numpy

from keras_powersfa import SeriesBatches, SlownessLoss


def make_index_recordings(lengths):
    """Return recordings whose only column is the global row index."""
    return np.split(np.arange(sum(lengths), dtype="float32")[:, None], np.cumsum(lengths)[:-1])


def collect_pairs(batches):
    pairs = set()
    for rows, target in batches:
        row_indices, columns = np.nonzero(target[:, :, 0, 2])
        neighbor_indices = row_indices + target[row_indices, columns, 0, 1].astype(int)
        pairs |= set(
            zip(rows[row_indices, 0].tolist(), rows[neighbor_indices, 0].tolist(), strict=True)
        )
    return pairs


@pytest.mark.parametrize("seed", range(30))
def test_epoch_contains_exactly_the_valid_pairs(seed):
    rng = np.random.default_rng(seed)
    lag, batch_size, run_length = rng.integers(1, 9), rng.integers(2, 90), rng.integers(2, 7)
    recordings = make_index_recordings([*rng.integers(0, 25, rng.integers(0, 8)), lag + 1])
    batches = SeriesBatches(recordings, batch_size, lag=lag, run_length=run_length, seed=seed)
    expected = {(a, a + lag) for r in recordings for a in r[:-lag, 0].tolist()}
    for _ in range(2):
        assert collect_pairs(batches) == expected
        assert len({rows.shape for rows, _ in batches}) == 1
        batches.on_epoch_end()


@pytest.mark.core
@pytest.mark.parametrize("lag", [1, 3])
def test_full_batch_loss_is_equation_2(lag):
    rng = np.random.default_rng(0)
    recordings = [rng.normal(size=(n, 3)).astype("float32") for n in (40, 1, 5, 17)]
    squares = sum(((r[lag:] - r[:-lag]) ** 2).sum(0) for r in recordings)
    squares /= len(get_paired_rows(recordings, lag))
    rows, target = SeriesBatches(recordings, 63, lag=lag)[0]
    assert to_numpy(SlownessLoss()(target, rows)) == pytest.approx(squares.sum(), rel=1e-5)
    weighted = SlownessLoss([3, 2, 1])(target, rows)
    assert to_numpy(weighted) == pytest.approx(squares @ [3, 2, 1], rel=1e-5)


def test_rows_count_equally_and_the_loss_is_unbiased():
    recordings = make_index_recordings([2, 3, 30, 2, 11])
    batches = SeriesBatches(recordings, 18, steps=4000, seed=0)
    rows, targets = (np.array(part) for part in zip(*batches, strict=True))
    counts = np.bincount(rows.astype(int).ravel())
    np.testing.assert_allclose(counts, counts.mean(), rtol=0.1)
    # Every step is 1, so the loss is the mean weight, and Equation 2 is pairs over rows.
    assert targets[..., 2].mean() == pytest.approx(43 / 48, rel=0.01)


def test_batches_depend_only_on_seed_epoch_and_index():
    (x,) = make_index_recordings([500])
    a, b = SeriesBatches(x, 32, seed=3), SeriesBatches(x, 32, seed=3)
    first = a[0][0]
    np.testing.assert_array_equal(a[5][0], b[5][0])
    np.testing.assert_array_equal(b[0][0], first)
    assert not np.array_equal(SeriesBatches(x, 32, seed=4)[0][0], first)
    a.on_epoch_end()
    assert not np.array_equal(a[0][0], first)


def test_rows_keep_their_shape_and_dtype_and_can_be_transformed():
    frames = np.random.default_rng(0).integers(256, size=(90, 4, 5, 1), dtype="uint8")
    direct = SeriesBatches(frames, 16, seed=0)[1][0]
    assert (direct.shape, direct.dtype) == ((16, 4, 5, 1), np.uint8)
    by_index = SeriesBatches(np.arange(90), 16, seed=0, transform=lambda n: frames[n[:, 0]])
    np.testing.assert_array_equal(by_index[1][0], direct)


def test_no_pair_spans_a_gap_in_time():
    kept = np.flatnonzero(np.random.default_rng(0).random(300) > 0.3)
    expected = {(t, t + 2) for t in kept if t + 1 in kept and t + 2 in kept}
    assert collect_pairs(SeriesBatches(kept, 32, lag=2, times=kept)) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lag": 10}, "too short for lag=10"),
        ({"lag": 0}, "`lag`"),
        ({"lag": 1.5}, "`lag`"),
        ({"batch_size": 1}, "`batch_size`"),
        ({"steps": 0}, "`steps`"),
        ({"seed": -1}, "`seed`"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        SeriesBatches(make_index_recordings([10, 4]), **options)
