"""Detects two inputs whose pairs would mislead: shuffled transitions, and delayed columns."""

from typing import Any

import numpy as np

from keras_powersfa._data.caller_warnings import warn
from keras_powersfa._data.chunking import get_chunk_size, sample_indices
from keras_powersfa._data.series.dataset import Series
from keras_powersfa._data.series.recordings import Recordings

_MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE = 64, 2048
# Two arrays are transitions if their rows correlate by this many standard errors, and this many
# times more than consecutive rows do.
_MIN_STANDARD_ERRORS = 5
_MIN_CORRELATION_RATIO = 4
_SAMPLED_PAIR_COUNT = 256
_MAX_TESTED_COLUMNS = 128
_MAX_ROW_SIZE = 4096
# A column is a delayed copy if its squared distance from the other column is below this fraction
# of its own squared difference within a pair.
_MAX_RELATIVE_DISTANCE = 1e-6
# Columns that change in fewer of the sampled pairs could match by chance.
_MIN_CHANGE_COUNT = 20


def warn_about_delayed_columns(series: Series) -> None:
    """Warn if one column at time t + lag equals another at time t, up to scale and offset."""
    recordings, pairs = series.recordings, series.pairs
    if len(recordings.row_shape) > 1 or not 1 < recordings.row_size <= _MAX_ROW_SIZE:
        return
    earlier_rows, later_rows = pairs.get_evenly_spaced_pairs(_SAMPLED_PAIR_COUNT)
    if len(earlier_rows) < _MIN_CHANGE_COUNT:
        return
    earlier, later = (recordings.take_rows(rows) for rows in (earlier_rows, later_rows))
    varying_columns = np.flatnonzero((earlier != later).sum(axis=0) >= _MIN_CHANGE_COUNT)
    tested_columns = varying_columns[:: -(-len(varying_columns) // _MAX_TESTED_COLUMNS) or 1]
    earlier, later = _normalize_columns(earlier), _normalize_columns(later[:, tested_columns])
    distances = 1 - later.T @ earlier
    self_distances = distances[np.arange(len(tested_columns)), tested_columns][:, None]
    is_copy = (distances < _MAX_RELATIVE_DISTANCE * self_distances) & (self_distances > 1e-8)
    if len(matches := np.argwhere(is_copy)):
        names = recordings.columns or range(recordings.row_size)
        warn(
            f"Column {names[tested_columns[matches[0, 0]]]!r} is a delayed copy of column "
            f"{names[matches[0, 1]]!r}. At lag={pairs.lag}, both rows of a pair then contain the "
            "same values, so even noise has slow features. Pass the undelayed columns with "
            "`window=`, or raise `lag` above the largest delay."
        )


def require_no_transitions(series: Series, y: Any = None) -> None:
    """Raise a ValueError if the input is `[s, s_next]`, or if the input and `y` are those two.

    Successors are a valid `y` for rows in time order, as in a Pipeline that forecasts them.
    """
    recordings, pairs = series.recordings, series.pairs
    if pairs.lag > 1 or recordings.window > 1:
        return
    if (read_counterparts := _make_counterpart_reader(recordings, y)) is None:
        return
    count = int(np.clip(get_chunk_size(recordings.row_size), _MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE))
    # Of two recordings, only the first is sampled, so that no two rows are compared twice.
    indices = sample_indices(pairs.row_count // (len(recordings.starts) - 1), count)
    earlier, later = map(pairs.get_rows, pairs.find_pairs_ending_at(indices))
    if earlier.size and _are_transitions(
        recordings.take_rows(earlier), read_counterparts(earlier), recordings.take_rows(later)
    ):
        counterpart_name = "the other recording" if recordings.is_list else "`y`, which is ignored"
        raise ValueError(
            "Consecutive rows are unrelated, so the features would be noise, but each row "
            f"resembles the same row of {counterpart_name}. If these are transitions, make each "
            "one a recording of two rows: pass `list(numpy.stack([s, s_next], axis=1))`, or "
            "`numpy.concatenate([s, s_next])` with `groups=numpy.tile(numpy.arange(len(s)), 2)`."
        )


def _make_counterpart_reader(recordings: Recordings, y: Any) -> Any:
    """Return a reader of the same rows of the other of two recordings, or of `y`, or None."""
    if recordings.is_list:
        starts = recordings.starts
        if len(starts) != 3 or starts[2] != 2 * starts[1]:
            return None
        return lambda rows: recordings.take_rows((rows + starts[1]) % starts[2])
    if y is None:
        return None
    try:
        target = recordings.align_values(y, "`y`")
    except (TypeError, ValueError):  # `y` is ignored, so it need not be valid data.
        return None
    return target.take_rows if target.input_row_shape == recordings.input_row_shape else None


def _are_transitions(rows: np.ndarray, counterparts: np.ndarray, next_rows: np.ndarray) -> bool:
    """Whether `rows` correlate with `counterparts` far more than with `next_rows`."""
    if np.array_equal(rows, counterparts):
        return False
    normalized = _normalize_columns(rows)
    correlations, is_correlated = _compute_correlations(normalized, counterparts)
    autocorrelations, is_ordered = _compute_correlations(normalized, next_rows)
    max_autocorrelation = autocorrelations[is_correlated | is_ordered].max(initial=0)
    return correlations[is_correlated].max(initial=0) > _MIN_CORRELATION_RATIO * max_autocorrelation


def _compute_correlations(
    normalized: np.ndarray, other_rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the absolute correlation of each column and of all pooled, and which exceed chance."""
    products = normalized * _normalize_columns(other_rows)
    products = np.c_[products, products.mean(axis=1)]
    correlations = np.abs(products.sum(axis=0))
    # These standard errors hold for heavy tails too. The logarithm corrects for the many tests.
    threshold = np.sqrt(_MIN_STANDARD_ERRORS**2 + 2 * np.log(len(correlations)))
    return correlations, correlations > threshold * np.linalg.norm(products, axis=0)


def _normalize_columns(rows: np.ndarray) -> np.ndarray:
    """Flatten `rows`, center each column and scale it to unit norm. Constant ones become zero."""
    columns = rows.reshape(len(rows), -1).astype(float)
    centered = columns - columns[0]
    centered -= centered.mean(axis=0)
    norms = np.linalg.norm(centered, axis=0)
    return centered / np.where(norms > 0, norms, 1)
