"""Warnings about fits whose features may be misleading."""

import math

import numpy as np

from keras_powersfa._data.caller_warnings import warn
from keras_powersfa._data.series.pair_index import PairIndex
from keras_powersfa._data.series.recordings import Recordings
from keras_powersfa.estimator.pipeline import SeriesFit
from keras_powersfa.estimator.preprocessing.bounds import Bounds
from keras_powersfa.estimator.selection.readout import Validation

# With fewer rows per independent column, white noise has directions with Δ below 1.
_MIN_ROWS_PER_COLUMN = 4
# A held-out Δ above this multiple of the training Δ indicates overfitting.
_MAX_DELTA_RATIO = 1.5
_STANDARD_ERRORS = 2
# A validation autocorrelation above this is significant for any number of pairs.
_SIGNIFICANT_AUTOCORRELATION = 0.5


def warn_about_outliers(
    recordings: Recordings, bounds: Bounds | None, pairs: PairIndex | None = None
) -> None:
    if bounds is None:
        return
    row_count, first = 0, ""
    for row_indices in recordings.iter_row_indices(pairs):
        if not bounds.contains_rows(rows := recordings.take_rows(row_indices)):
            is_changed = bounds.find_changed(rows).reshape(len(rows), -1)
            row_count += is_changed.any(axis=1).sum()
            if row_count and not first:
                row, column = np.unravel_index(is_changed.argmax(), is_changed.shape)
                name = recordings.columns[column] if recordings.columns else int(column)
                value = rows[row].flat[column]
                first = f"row {row_indices[row]}, column {name!r}, value {value:.6g}"
    if row_count:
        warn(
            f"Found {row_count} outlier row(s); the first is {first}. The model replaces a "
            "missing-value code by the column's median. A network clips other extreme values, and "
            "a linear model does not. To use all values as they are, fit with `outliers='keep'`."
        )


def warn_about_fit(fit: SeriesFit) -> None:
    recordings, pairs, rank = fit.dataset.recordings, fit.dataset.pairs, fit.linear.rank
    validation = fit.features.validation
    if validation is None and _MIN_ROWS_PER_COLUMN * rank > pairs.row_count:
        warn(
            f"With {pairs.row_count} rows for {rank} independent columns, even noise has slow "
            "directions, and the features will not generalise. Check that time is the first "
            "axis; then use more rows, or reduce the data with PCA."
        )
    if fit.history is None and not fit.settings.is_linear_only:
        warn(
            f"The series is too short to train a network on: with {pairs.pair_count} pairs at "
            f"lag={pairs.lag}, too few can be held out, so the features are linear. Use more "
            "data; lower `lag`, `window`, `n_components` or `n_splits`; or raise "
            "`validation_fraction`."
        )
    if not _has_temporal_order(fit, pairs.pair_count, recordings.window):
        may_be_trials = len(recordings.row_shape) == 2 and recordings.window == 1
        warn(
            "The rows show no order in time: no feature is slower than shuffled rows would allow "
            f"with {pairs.pair_count} pairs. Check that the rows are sorted by time and not "
            "shuffled (as `train_test_split` does), or lower `lag`."
            + (" If the data is (trials, time, channels), pass `list(x)`." if may_be_trials else "")
        )
    elif validation is not None:
        _warn_about_overfitting(fit.features.deltas, validation, pairs.pair_count)


def _warn_about_overfitting(deltas: np.ndarray, validation: Validation, pair_count: int) -> None:
    # The two Δ-values differ by sampling error only as far as they come from different pairs.
    coverage = validation.pair_count / pair_count
    margins = _STANDARD_ERRORS * validation.log_errors * math.sqrt(max(1 - coverage, 0))
    is_overfitted = validation.deltas * np.exp(-margins) > _MAX_DELTA_RATIO * deltas
    if is_overfitted.any():
        first, numbers = int(np.argmax(is_overfitted)), np.flatnonzero(is_overfitted) + 1
        warn(
            f"Held-out rows do not confirm feature(s) {numbers.tolist()}: feature {first + 1} has "
            f"Δ = {deltas[first]:.3g} on all rows, but {validation.deltas[first]:.3g} on held-out "
            "rows. Such a feature is overfitted, or depends on rare events. Use more data or "
            "fewer components."
        )


def _has_temporal_order(fit: SeriesFit, pair_count: int, window: int) -> bool:
    if (validation := fit.features.validation) is not None:
        threshold = _get_chance_level(len(fit.features.deltas), validation.pair_count / window)
        if 1 - validation.deltas.min() / 2 >= min(threshold, _SIGNIFICANT_AUTOCORRELATION):
            return True
    threshold = _get_chance_level(fit.linear.rank, pair_count / window)
    return 1 - fit.linear_deltas.min(initial=2) / 2 >= threshold


def _get_chance_level(direction_count: int, pair_count: float) -> float:
    """Bound the highest autocorrelation of shuffled rows, about √(2 directions / pairs)."""
    return (1.5 * math.sqrt(direction_count) + 3) / math.sqrt(pair_count)
