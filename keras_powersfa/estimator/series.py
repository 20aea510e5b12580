"""The scikit-learn transformer for time series."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_array, check_is_fitted

from keras_powersfa._backend.threads import limit_blas_threads
from keras_powersfa._base.fit_arguments import require_ignorable_y, require_no_graph
from keras_powersfa._base.series_transformer import SeriesTransformer
from keras_powersfa._closed_form.moments import Chunks, compute_series_moments
from keras_powersfa._closed_form.slowness import FLOAT32_ERROR, compute_whitened_deltas
from keras_powersfa._data.io.lists import is_list_of_recordings
from keras_powersfa._data.io.tensors import convert_to_numpy
from keras_powersfa._data.series.checks import require_no_transitions, warn_about_delayed_columns
from keras_powersfa._data.series.dataset import Series, get_unwindowed_series, read_series
from keras_powersfa._data.series.pair_index import PairIndex
from keras_powersfa._data.series.recordings import Recordings
from keras_powersfa._data.validation import validate_integer, validate_real
from keras_powersfa.estimator import diagnostics
from keras_powersfa.estimator.base import NetworkTransformer
from keras_powersfa.estimator.datasets import SeriesDataset
from keras_powersfa.estimator.models.export import prepend_scaling
from keras_powersfa.estimator.pipeline import SeriesFit
from keras_powersfa.estimator.preprocessing.bounds import Bounds, apply_bounds
from keras_powersfa.estimator.preprocessing.outliers import exclude_outliers, make_open_bounds
from keras_powersfa.estimator.settings import Settings


@dataclass(eq=False, repr=False, kw_only=True)
class PowerSFA(SeriesTransformer, NetworkTransformer):
    """Finds the slowest nonlinear features of a time series, with no tuning needed.

    `fit` solves regularised linear SFA, and trains one network per cross-validation fold. The
    features are the slowest combinations of the networks' hidden units, and of their products, if
    the networks are significantly slower on held-out rows; otherwise they are the linear ones. The
    default network suits tables, images of any size, and windows of signals. Columns or pixels that
    are NaN in every row are ignored.

    Args:
        n_components: Number of features. Past the slowest source, they may be its harmonics.
        network: `"linear"` for regularised linear SFA alone, which needs no training. Or a Keras
            model to train instead of the default one. It is copied with its weights, and gets a
            linear readout. To pickle the estimator, register custom layers as for
            `keras.saving.load_model`.
        lag: Distance in rows between the two ends of a pair; by default `window`.
        window: Above 1, each feature is a function of so many rows, the last being its own.
        distinct: Whether to skip features that are functions of slower ones, such as harmonics.
        random_state: Seed or `RandomState` of the initial weights and the batches.
        batch_size: Rows per batch, rounded down to a multiple of 4; by default 1,024, or 512 with
            `window` or `network`; more for many features. Under 4 rows per feature, training uses
            `PenalizedSlownessLoss`.
        learning_rate: Muon's rate before it decays; by default 0.01 to 0.03, or 0.002 with
            `network`.
        max_epochs: Maximum number of epochs. An epoch is 32 batches, or one per 8,192 rows up to
            100. It is 100 with `network`, small batches, or one split of wide rows or images.
        n_splits: Cross-validation folds, each of which trains a network; the features average
            them. By default 4, but 1 for `network` and for long series of wide rows, images or
            windows. With 1, a fit is faster, but less robust.
        validation_fraction: The fraction of the pairs that each network holds out; by default
            1 / `n_splits`. A single split holds out 0.15 by default, and at most 20,000 pairs.
        scale: Whether to standardise the input of `network`: each column, or each image channel.
            Turn it off for a network that expects raw values, or for `"linear"` on columns of one
            unit, where the weak ones should count less.
        outliers: With `"auto"`, `fit` excludes isolated spikes and missing-value codes such as
            -9999, the model replaces such codes, and a network clips new values far outside the
            training range. `"keep"` does none of this.
        verbose: Whether fits of more than five seconds show a progress bar.

    Attributes:
        delta_values_: Δ-value of each feature on the training data, slowest first.
        held_out_delta_values_: The same on rows that the features were not fitted to; `fit` warns
            where it is much higher. None if the series is too short to hold any out.
        timescales_: Rows in which each feature's autocorrelation falls by a factor of e. For a
            noisy feature it is measured between `lag` and a longer shift, so that white noise
            cancels. Otherwise it is `−lag / ln(1 − Δ/2)` and 0 for Δ ≥ 2, or from a regression if
            several runs start out of equilibrium. For an oscillation it is the decay time of the
            amplitude. It is infinite where the data shows no decay.
        periods_: Each feature's period in rows; infinite without a significant oscillation.
        time_step_: The time from one row to the next, in the unit of `times`; in seconds for
            datetimes, and 1 without times.
        linear_delta_values_: The Δ-values of regularised linear SFA, for comparison; fewer if the
            data's rank is lower.
        is_linear_: Whether the features are linear, and so those of `network="linear"`.
        mean_: The mean of each value of the flattened row or window, oldest row first.
        components_: If `is_linear_`, the weights for which `(X - mean_) @ components_.T` gives the
            features of flattened rows or windows; else None. Ignored columns have weight 0, so
            pass `numpy.nan_to_num(X)` if they hold NaN. The formula replaces no code like -9999.
        patterns_: Of shape (components, columns), the regression of each column on the features,
            in the input's units. Unlike the weights, it shows where a feature appears in the data.
            It is NaN for ignored columns.
        glitch_rows_: The indices of the training rows with a code or an isolated spike.
        history_: Per epoch, the mean Δ of the networks' slowest `n_components` outputs on
            training rows, `"loss"`, and on held-out ones, `"val_slowness"`.
        model_: The calibrated Keras model, which takes raw float32 rows, or windows of them.

    Example:
        >>> t = np.arange(2000)
        >>> slow, fast = np.sin(0.01 * t), np.sin(t)
        >>> y = PowerSFA(1, random_state=0).fit_transform(np.c_[slow + fast**2, fast])
        >>> bool(np.corrcoef(y[:, 0], slow)[0, 1] > 0.99)
        True
    """

    _allows_linear = True

    lag: int | None = None
    window: int = 1
    distinct: bool = False
    n_splits: int | None = None
    validation_fraction: float | None = None

    def fit(
        self,
        X: Any,
        y: Any = None,
        times: Any = None,
        groups: Any = None,
        sample_weight: Any = None,
        **unknown: Any,
    ) -> Self:
        """Learn the features.

        Args:
            X: One recording with time first, or a list of them, as for `SeriesBatches`; no dict.
            y: Ignored.
            times: Timestamps, as for `SeriesBatches`. A time index serves as them.
            groups: A label per row, as for `SeriesBatches`.
            sample_weight: A weight per row, as for `SeriesBatches`.
            **unknown: Rejected. For `adjacency`, use `GraphPowerSFA`.
        """
        if unknown:
            raise TypeError(
                f"`PowerSFA.fit` takes no {', '.join(map(repr, unknown))}. For a graph, call "
                "`GraphPowerSFA().fit(x, adjacency=graph)`."
            )
        settings = self._validate_parameters()
        require_ignorable_y(X, y)
        require_no_graph(y, X, times)
        series = read_series(X, self.lag, times, groups, sample_weight, self.window, "nan")
        unwindowed = get_unwindowed_series(series)
        series, bounds, outlier_rows = self._exclude_outliers(series)
        require_no_transitions(series, y)
        warn_about_delayed_columns(series)
        scaling = self._fit_scaling(unwindowed.recordings, series.pairs, bounds)
        dataset = SeriesDataset(recordings=series.recordings, pairs=series.pairs, scaling=scaling)
        with limit_blas_threads():
            fit = SeriesFit(dataset, settings)
        diagnostics.warn_about_outliers(unwindowed.recordings, bounds, unwindowed.pairs)
        diagnostics.warn_about_fit(fit)
        features = fit.features
        if features.components is not None and bounds is not None:
            scaling = replace(scaling, bounds=bounds.remove_clipping())

        # Set last, so that a failed fit leaves the previous result intact.
        self._set_model(prepend_scaling(features.model, scaling), scaling)
        self._set_input_schema(unwindowed.recordings.row_shape, unwindowed.recordings.columns)
        self._set_expected_metadata(series, times, groups)
        self.delta_values_ = features.deltas
        self.held_out_delta_values_ = features.validation and features.validation.deltas
        self.timescales_, self.periods_ = features.kinetics
        self.time_step_ = series.segmentation.time_step
        self.linear_delta_values_ = fit.linear_deltas
        self.is_linear_ = features.components is not None
        self.mean_, self.components_ = features.mean, features.components
        self.patterns_ = features.patterns
        self.glitch_rows_ = outlier_rows
        self.history_ = fit.history or {"loss": [], "val_slowness": []}
        return self

    def inverse_transform(self, X: Any) -> Any:
        """The least-squares reconstruction of the rows from their features `X`, by `patterns_`.

        It returns rows in the shape of `fit`, and a list for a list of recordings.
        """
        check_is_fitted(self)
        if self.patterns_ is None:
            raise ValueError("This estimator was saved without `patterns_`. Fit it again.")
        if is_list_of_recordings(X):
            return list(map(self.inverse_transform, X))
        # Rows without a complete window have features of NaN.
        features = check_array(convert_to_numpy(X), dtype=float, ensure_all_finite="allow-nan")
        if features.shape[1] != len(self.patterns_):
            raise ValueError(
                f"Expected {len(self.patterns_)} feature(s) per row. Received {features.shape[1]}."
            )
        rows = features @ self.patterns_ + self.mean_[-self.n_features_in_ :]
        return rows.reshape(-1, *self._row_shape)

    def score(
        self,
        X: Any,
        y: Any = None,
        times: Any = None,
        groups: Any = None,
        sample_weight: Any = None,
    ) -> float:
        """Minus the summed Δ of the features, whitened on `X`, so that higher is better.

        Outlier rows are excluded, as in `fit`, and values that the model changes cause a warning.
        Scores compare only between equal `lag` and `n_components`.
        """
        check_is_fitted(self)
        require_ignorable_y(X, y)
        window, bounds = self._fitted_window, self._scaling.bounds
        ignored, columns = self._ignored_columns, self._columns
        series = read_series(X, self.lag, times, groups, sample_weight, window, ignored, columns)
        recordings, pairs, *_ = get_unwindowed_series(series)
        self._validate_row_shape(recordings)
        self._check_metadata(series.segmentation, recordings.is_list, is_required=False)
        diagnostics.warn_about_outliers(recordings, bounds, pairs)
        series, _, _ = self._exclude_outliers(series, bounds)
        features = self._iter_features(series.recordings, series.pairs)
        moments = compute_series_moments(features, series.pairs)
        return -float(compute_whitened_deltas(moments, FLOAT32_ERROR).sum())

    def read_series(self, X: Any, times: Any, groups: Any, sample_weight: Any) -> Series:
        """Return the rows and pairs that `fit` uses."""
        series = read_series(X, self.lag, times, groups, sample_weight, self.window, "nan")
        return self._exclude_outliers(series)[0]

    def find_outlier_rows(self, recordings: Recordings) -> np.ndarray:
        all_rows = PairIndex(np.array([[0, recordings.row_count]]), 1)
        return self._exclude_outliers(Series(recordings, all_rows))[2]

    def _iter_features(self, recordings: Recordings, pairs: PairIndex | None) -> Chunks:
        if self.components_ is None:
            return super()._iter_features(recordings, pairs)
        # In float64, which ill-conditioned columns need, and without the latency of Keras.
        chunks, bounds = recordings.iter_chunks(pairs), self._scaling.bounds
        rows = (apply_bounds(chunk, bounds).reshape(len(chunk), -1) for chunk in chunks)
        return (((x - self.mean_) @ self.components_.T).astype(np.float32) for x in rows)

    def _validate_parameters(self) -> Settings:
        if self.n_splits is not None:
            validate_integer("n_splits", self.n_splits)
        if self.validation_fraction is not None:
            validate_real("validation_fraction", self.validation_fraction, "(0, 0.5]")
        return replace(
            super()._validate_parameters(),
            split_count=self.n_splits,
            validation_fraction=self.validation_fraction,
            distinct=self.distinct,
            is_linear_only=self._is_linear_only,
        )

    def _exclude_outliers(
        self, series: Series, fitted_bounds: Bounds | None = None
    ) -> tuple[Series, Bounds | None, np.ndarray]:
        recordings, pairs, *_ = get_unwindowed_series(series)
        is_table = self._is_table(recordings)
        if self.outliers == "keep":
            return series, make_open_bounds(recordings, pairs, is_table), np.zeros(0, int)
        return exclude_outliers(series, per_value=is_table, fitted_bounds=fitted_bounds)

    @property
    def _fitted_window(self) -> int:
        shape = self.model_.input_shape[1:]
        return shape[0] if len(shape) > len(self._row_shape) else 1
