"""The scikit-learn outlier detector for process monitoring."""

import warnings
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
from sklearn.base import OutlierMixin, clone
from sklearn.utils import gen_batches

from keras_powersfa._base.fit_arguments import require_ignorable_y
from keras_powersfa._base.series_transformer import SeriesTransformer
from keras_powersfa._base.transformer import SlowTransformer
from keras_powersfa._closed_form.moments import compute_series_moments
from keras_powersfa._data.caller_warnings import warn
from keras_powersfa._data.chunking import get_chunk_size
from keras_powersfa._data.series.dataset import Series, make_series
from keras_powersfa._data.series.pair_index import PairIndex
from keras_powersfa._data.series.recordings import Recordings
from keras_powersfa._data.time.segmentation import find_segments
from keras_powersfa._data.validation import validate_integer, validate_real
from keras_powersfa.estimator.preprocessing.outliers import find_outliers
from keras_powersfa.monitoring._statistics import (
    STATISTIC_NAMES,
    FeatureModel,
    compute_limits,
    count_slow_features,
    fit_feature_model,
)

# The folds are contiguous, since rows that are close in time are not independent.
_FOLD_COUNT = 5
# Held-out limits above this multiple of those of the training rows would hide large faults.
_MAX_LIMIT_RATIO = 10
# Sampling intervals that differ by this factor give steps that are not comparable.
_MAX_INTERVAL_RATIO = 1.5


class _Inputs:
    """The flattened windows, each followed by the features of a fitted `estimator`, if any."""

    def __init__(self, windows: Recordings, estimator: Any) -> None:
        self._windows, self.estimator = windows, estimator
        self._features = np.zeros((windows.row_count, 0))
        if estimator is not None:
            self._features = estimator.compute_features(windows)

    def _take_rows(self, rows: np.ndarray) -> np.ndarray:
        windows = self._windows.take_rows(rows).reshape(len(rows), -1)
        return np.hstack([windows, self._features[rows]], dtype=float)

    def fit_model(self, pairs: PairIndex) -> FeatureModel:
        chunks = map(self._take_rows, self._windows.iter_row_indices(pairs))
        moments = compute_series_moments(chunks, pairs)
        return fit_feature_model(moments, self._windows.dtype, self._features.shape[1])

    def map_steps(self, function: Callable, steps: np.ndarray) -> np.ndarray:
        """Return `function(rows, differences)` for `steps`; infinity, never NaN, on overflow."""
        results = []
        for chunk in gen_batches(steps.shape[1], get_chunk_size(self._windows.row_size)):
            earlier, later = map(self._take_rows, steps[:, chunk])
            with np.errstate(over="ignore", invalid="ignore"):
                results.append(function(later, later - earlier))
        return np.nan_to_num(np.concatenate(results), nan=np.inf, posinf=np.inf)

    def compute_statistics(self, model: FeatureModel, count: int, steps: np.ndarray) -> np.ndarray:
        statistics = self.map_steps(partial(model.compute_statistics, slow_count=count), steps)
        statistics[steps[0] == steps[1], 2:] = np.nan
        return statistics


@dataclass(eq=False, repr=False)
class SlowFeatureMonitor(OutlierMixin, SeriesTransformer):
    """Raises alarms where a process departs from the normal operation that `fit` has seen.

    All white features are split into the slow ones and the rest. T² and Te² are the two groups'
    sums of squares, and show a change of operating point. S² and Se² are their sums of squared
    steps, each divided by its Δ, and show abnormal dynamics (Shang et al., AIChE Journal, 2015).
    The limits come from five contiguous blocks, each held out in turn.

    `fit` excludes spikes and missing-value codes, and ignores columns that are NaN in every row.
    Later values are never clipped or replaced, and a change in a constant column raises Te².

    Args:
        estimator: `PowerSFA` or a baseline for series, which supplies the slow features and is
            fitted six times. The rest are its other features, and all that remains of the columns.
            By default, all features are those of exact linear SFA.
        n_slow: The number of slow features; by default those that are slower than white noise.
        window: Above 1, each feature is a function of so many rows, the last being its own. At 1,
            the `window` of `estimator` applies. Steps are always over one row.
        false_alarm_rate: The fraction of normal rows at which any of the four may exceed its limit.

    Attributes:
        limits_: The limits of T², Te², S² and Se².
        n_slow_: The number of slow features.
        delta_values_: The Δ-value of each feature, the slow ones first.
        estimator_: The fitted clone of `estimator`, or None.
        glitch_rows_: The indices of the training rows with a code or an isolated spike.
        time_step_: The time from one row to the next, as in `PowerSFA`; NaN without times.
        offset_: −1, the value of `score_samples` below which a row is an alarm.

    Example:
        >>> x = two_sources(6000)[0]
        >>> monitor = SlowFeatureMonitor().fit(x[:5000])
        >>> x[5500:, 3] += 5
        >>> monitor.predict(x[5500:5503]).tolist()
        [-1, -1, -1]
        >>> int(monitor.compute_contributions(x[5500:]).mean(axis=0).argmax())
        3
    """

    _output_dtype = "float64"

    estimator: Any = None
    _: KW_ONLY
    n_slow: int | None = None
    window: int = 1
    false_alarm_rate: float = 0.01

    def fit(self, X: Any, y: Any = None, times: Any = None, groups: Any = None) -> Self:
        """Learn the features and the limits from normal operation.

        Args:
            X: One recording with time first, or a list of them, as for `SeriesBatches`.
            y: Ignored.
            times: Timestamps, as for `SeriesBatches`. A time index serves as them.
            groups: A label per row, as for `SeriesBatches`.
        """
        window = self._validate_parameters()
        require_ignorable_y(X, y)
        recordings = Recordings(X, "nan")
        segmentation = find_segments(X, recordings.starts, recordings.is_list, times, groups)
        windows, pairs, _ = series = make_series(recordings, segmentation, 1, window)
        pairs, outlier_rows = self._exclude_outliers(series)
        folds = _split_folds(pairs, windows)
        order = segmentation.row_order
        time_indices = np.arange(windows.row_count) if order is None else np.argsort(order)

        def fit_inputs(excluded: np.ndarray) -> _Inputs:
            """Fit `estimator` without the pairs that read one of the `excluded` time indices."""
            if self.estimator is None:
                return _Inputs(windows, None)
            estimator = clone(self.estimator).set_params(window=window)
            starts = np.r_[excluded, excluded - (estimator.lag or window)][:, None] + range(window)
            weights = np.where(np.isin(time_indices, starts), 0.0, 1.0) if len(excluded) else None
            return _Inputs(windows, estimator.fit(X, None, times, groups, weights))

        inputs = fit_inputs(time_indices[outlier_rows])
        model = inputs.fit_model(pairs)
        slow_count = self._select_slow_count(model, inputs.estimator, window, pairs.pair_count)
        held_out, steps = [], _get_steps(pairs)
        for block, training, validation in folds:
            with warnings.catch_warnings(action="ignore"):  # They repeat those of the first fit.
                fold_inputs = fit_inputs(np.r_[time_indices[outlier_rows], block])
            # A direction that varies only in the held-out block has a variance in `model`.
            fold_model = fold_inputs.fit_model(training).remove_residuals()
            fold_steps = steps[:, validation]
            held_out.append(fold_inputs.compute_statistics(fold_model, slow_count, fold_steps))
        statistics = np.concatenate(held_out)
        limits = compute_limits(statistics, self.false_alarm_rate)
        training_statistics = inputs.compute_statistics(model.remove_residuals(), slow_count, steps)
        ratios = limits / compute_limits(training_statistics, self.false_alarm_rate)
        if ratios[index := ratios.argmax()] > _MAX_LIMIT_RATIO:
            warn(
                f"The limit of {STATISTIC_NAMES[index]} from held-out rows is {ratios[index]:.3g} "
                "times that from training rows, so even large faults may raise no alarm. Look for "
                "a fault, a stuck sensor or a unique operating point at row "
                f"{steps[1, statistics[:, index].argmax()]}, and remove such rows. If there is "
                "none, use more rows or lower `window`."
            )

        # Set last, so that a failed fit leaves the previous result intact.
        is_linear = self.estimator is None
        self._linear_model = model if is_linear else _Inputs(windows, None).fit_model(pairs)
        self._model, self._ignored_columns = model, recordings.ignored_columns
        self._set_input_schema(recordings.row_shape, recordings.columns)
        self._set_expected_metadata(series, times, groups)
        self.limits_, self.n_slow_, self.delta_values_ = limits, slow_count, model.deltas
        self.estimator_, self.glitch_rows_, self.offset_ = inputs.estimator, outlier_rows, -1.0
        self.time_step_ = np.nan if segmentation.time_unit == "rows" else segmentation.time_step
        return self

    def transform(self, X: Any, times: Any = None, groups: Any = None) -> Any:
        """T², Te², S² and Se² of each row; a list of arrays for a list of recordings.

        S² and Se² are NaN in the first `window` rows of a segment, which have no step. For one new
        row, pass the last `window + 1` rows and take the last output. Pass `times` and `groups` if
        `fit` received them.
        """
        windows, statistics = self._compute_statistics(X, times, groups)
        return windows.split_rows(statistics)

    def score_samples(self, X: Any, times: Any = None, groups: Any = None) -> Any:
        """Minus each row's largest ratio of a statistic to its limit."""
        return self._map_ratios(X, times, groups, np.negative)

    def decision_function(self, X: Any, times: Any = None, groups: Any = None) -> Any:
        """1 minus each row's largest ratio of a statistic to its limit; negative for an alarm."""
        return self._map_ratios(X, times, groups, lambda ratios: 1 - ratios)

    def predict(self, X: Any, times: Any = None, groups: Any = None) -> Any:
        """−1 for each row at which a statistic of `transform` exceeds its limit, else 1."""
        return self._map_ratios(X, times, groups, lambda ratios: np.where(ratios > 1, -1, 1))

    def compute_contributions(self, X: Any, times: Any = None, groups: Any = None) -> Any:
        """Of shape (rows, columns), how far correcting one column would lower the statistics' sum.

        A faulty sensor has the largest. They come from linear features, even with `estimator`.
        """
        windows, steps = self._read_steps(X, times, groups)
        function = partial(self._linear_model.compute_contributions, window=windows.window)
        return windows.split_rows(_Inputs(windows, None).map_steps(function, steps))

    def fit_predict(self, X: Any, y: Any = None, times: Any = None, groups: Any = None) -> Any:
        """`fit`, then `predict` the same rows."""
        return self.fit(X, y, times, groups).predict(X, times, groups)

    def fit_transform(self, X: Any, y: Any = None, times: Any = None, groups: Any = None) -> Any:  # type: ignore[override]
        """`fit`, then `transform` the same rows."""
        return self.fit(X, y, times, groups).transform(X, times, groups)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The names of the four statistics."""
        super().get_feature_names_out(input_features)  # Validates the state and the argument.
        return np.array(STATISTIC_NAMES, dtype=object)

    def _validate_parameters(self) -> int:
        """Return the window, which `estimator` may set."""
        window = validate_integer("window", self.window)
        if self.n_slow is not None:
            validate_integer("n_slow", self.n_slow)
        validate_real("false_alarm_rate", self.false_alarm_rate, "(0, 1)")
        if self.estimator is None:
            return window
        if not hasattr(self.estimator, "read_series"):
            raise TypeError(
                "`estimator` must be None, `PowerSFA` or a baseline for series. "
                f"Received a {type(self.estimator).__name__}."
            )
        if len({1, window, self.estimator.window}) > 2:
            raise ValueError(
                f"The monitor has window={window}, but `estimator` has "
                f"window={self.estimator.window}. Set only one of them."
            )
        return max(window, self.estimator.window)

    def _exclude_outliers(self, series: Series) -> tuple[PairIndex, np.ndarray]:
        """Return the steps that read no code or spike, which would inflate the limits."""
        (windows, pairs, segmentation), window = series, series.recordings.window
        if getattr(self.estimator, "outliers", None) == "keep" or not pairs.pair_count:
            return pairs, np.zeros(0, int)
        scanned = PairIndex(segmentation.segments, 1, segmentation.row_order)
        indices = np.union1d(*find_outliers(windows.unwindowed, scanned, True, window)[1:])
        if len(rows := np.sort(scanned.get_rows(indices))):
            warn(
                f"`fit` excludes {len(rows)} row(s) with a missing-value code or an isolated "
                f"spike; the first is row {rows[0]}. `glitch_rows_` lists them."
            )
        return pairs.exclude_time_indices(scanned.get_time_indices(indices), window), rows

    def _select_slow_count(
        self, model: FeatureModel, estimator: Any, window: int, pair_count: int
    ) -> int:
        max_count = len(model.deltas if estimator is None else estimator.delta_values_)
        if self.n_slow is None:
            return count_slow_features(model.deltas[:max_count], window, pair_count)
        if self.n_slow > max_count:
            raise ValueError(
                f"n_slow={self.n_slow} exceeds the {max_count} feature(s), which is the rank of "
                "the data or the `n_components` of `estimator`. Lower `n_slow`."
            )
        return self.n_slow

    def _read_steps(self, X: Any, times: Any, groups: Any) -> tuple[Recordings, np.ndarray]:
        """Return the windows, and a step to each row: from itself, if it has no previous row."""
        recordings, window = SlowTransformer.read_inputs(self, X), self._fitted_window
        segmentation = self._segment_inputs(X, recordings, times, groups, window + 1)
        windows, pairs, _ = make_series(recordings, segmentation, 1, window)
        if len(rows := windows.find_rows_without_window()):
            warn(
                f"{len(rows)} row(s) are in segments shorter than window={window}, so their "
                f"windows repeat the segment's first row; the first is row {rows[0]}."
            )
        steps = np.tile(np.arange(windows.row_count), (2, 1))
        # Without this check, two rows would always be adjacent, whatever the time between them.
        ratio = segmentation.time_step / self.time_step_
        has_intervals = segmentation.time_unit != "rows" and pairs.pair_count
        if has_intervals and max(ratio, 1 / ratio) > _MAX_INTERVAL_RATIO:
            warn(
                f"The rows are {segmentation.time_step:g} apart, but were {self.time_step_:g} "
                "apart in `fit`, so S² and Se² are NaN. Unless that is a gap in time, resample "
                "them, or use one unit of time."
            )
        else:
            earlier, later = _get_steps(pairs)
            steps[0, later] = earlier
        return windows, steps

    def _compute_statistics(self, X: Any, times: Any, groups: Any) -> tuple[Recordings, np.ndarray]:
        windows, steps = self._read_steps(X, times, groups)
        inputs = _Inputs(windows, self.estimator_)
        return windows, inputs.compute_statistics(self._model, self.n_slow_, steps)

    def _map_ratios(self, X: Any, times: Any, groups: Any, function: Callable) -> Any:
        windows, statistics = self._compute_statistics(X, times, groups)
        return windows.split_rows(function(np.nanmax(statistics / self.limits_, axis=1)))

    @property
    def _fitted_window(self) -> int:
        return len(self._linear_model.mean) // self.n_features_in_

    def _serialize_model(self) -> dict[str, Any]:
        models = {"model": self._model._asdict(), "linear_model": self._linear_model._asdict()}
        return models | {"ignored_columns": self._ignored_columns}

    def _deserialize_model(self, stored: dict[str, Any]) -> None:
        self._model = FeatureModel(**stored["model"])
        self._linear_model = FeatureModel(**stored["linear_model"])
        self._ignored_columns = stored["ignored_columns"]


def _get_steps(pairs: PairIndex) -> np.ndarray:
    """Return the earlier and the later row index of each pair, with shape (2, pairs)."""
    return np.stack([*map(pairs.get_rows, pairs.find_pairs_ending_at(np.arange(pairs.row_count)))])


def _split_folds(pairs: PairIndex, windows: Recordings) -> list[tuple[slice, PairIndex, slice]]:
    """Per block, return the time indices it reads, the pairs that read none, and its pairs."""
    folds, margins = [], np.array([[-windows.window, windows.window]])
    edges = [index * pairs.pair_count // _FOLD_COUNT for index in range(_FOLD_COUNT + 1)]
    for first, stop in pairwise(edges if pairs.pair_count >= _FOLD_COUNT else []):
        block = pairs.get_start_indices(np.array([first, stop - 1])) + np.array([0, 1])
        training = pairs.filter_by_start_index(block + margins, inside=False)
        time_indices = slice(block[0] - windows.window + 1, block[1] + 1)
        folds.append((time_indices, training, slice(first, stop)))
    if min((training.pair_count for _, training, _ in folds), default=0) <= windows.row_size:
        raise ValueError(
            f"The series is too short: its {windows.row_count} sample(s) have {pairs.pair_count} "
            f"usable steps, but four fifths of them must exceed the {windows.row_size} values per "
            "window. Use more rows, fewer columns or a lower `window`, and check that time is the "
            "first axis."
        )
    return folds
