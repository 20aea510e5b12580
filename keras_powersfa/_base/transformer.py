"""The scikit-learn base class of the estimators and the baselines."""

import math
from typing import Any, ClassVar

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from keras_powersfa._base import migrations
from keras_powersfa._data.caller_warnings import warn
from keras_powersfa._data.series.recordings import Recordings


class SlowTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Validates inputs against those of `fit`, and pickles as versioned state.

    `read_inputs`, `compute_features` and `find_outlier_rows` are the interface that `inspection`
    uses. Subclasses of `SeriesTransformer` add `read_series`.
    """

    _output_dtype: ClassVar[str]
    # The mask of the columns that were NaN in every row of `fit`.
    _ignored_columns: np.ndarray | None = None

    def transform(self, X: Any) -> Any:
        """The features of each row, slowest first; a list of arrays for a list of recordings."""
        return self._transform_recordings(self.read_inputs(X))

    def read_inputs(self, X: Any, times: Any = None, groups: Any = None) -> Recordings:
        """Validate `X`, and return the model's input for each of its rows."""
        check_is_fitted(self)
        recordings = Recordings(X, self._ignored_columns, self._columns)
        self._validate_row_shape(recordings)
        return recordings

    def compute_features(self, recordings: Recordings) -> np.ndarray:
        """Return the features of all rows of `recordings`, a result of `read_inputs`."""
        raise NotImplementedError

    def find_outlier_rows(self, recordings: Recordings) -> np.ndarray:
        """Return the indices of the rows of `recordings` that `fit` would exclude."""
        return np.zeros(0, int)

    def _serialize_model(self) -> dict[str, Any]:
        """Return the fitted model as arrays, bytes and built-in types, under stable keys."""
        raise NotImplementedError

    def _deserialize_model(self, stored: dict[str, Any]) -> None:
        raise NotImplementedError

    def _set_input_schema(self, row_shape: tuple[int, ...], columns: list[Any] | None) -> None:
        self._row_shape, self._columns = tuple(row_shape), columns
        self.n_features_in_ = math.prod(row_shape)
        self.__dict__.pop("feature_names_in_", None)
        if columns and all(isinstance(name, str) for name in columns):
            self.feature_names_in_ = np.array(columns, dtype=object)

    def _validate_row_shape(self, recordings: Recordings) -> None:
        if recordings.row_size != self.n_features_in_:
            raise ValueError(
                f"X has {recordings.row_size} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input. Reshape your data so that time is the "
                "first axis."
            )
        if recordings.row_shape != self._row_shape:
            raise ValueError(
                f"Expected rows of shape {self._row_shape}, as in `fit`. "
                f"Received rows of shape {recordings.row_shape}."
            )

    def _transform_recordings(self, recordings: Recordings) -> Any:
        container = self._output_container or get_config()["transform_output"]
        if recordings.is_list and container != "default":
            raise ValueError("With `set_output`, call `transform` on one recording at a time.")
        features = self.compute_features(recordings)
        if len(rows := recordings.find_rows_without_window()):
            warn(
                f"The features of {len(rows)} row(s) are NaN, because their segments are shorter "
                f"than window={recordings.window}; the first is row {rows[0]}."
            )
            features[rows] = np.nan
        return recordings.split_rows(features)

    @property
    def _n_features_out(self) -> int:
        return len(self.delta_values_)

    @property
    def _output_container(self) -> str | None:
        return getattr(self, "_sklearn_output_config", {}).get("transform")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = [self._output_dtype]
        tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        fitted = None
        if hasattr(self, "delta_values_"):
            names = [name for name in vars(self) if name.endswith("_") and name[0] != "_"]
            results = {name: vars(self)[name] for name in names if name not in ("model_", "flow_")}
            fitted = {
                "results": results,
                "row_shape": self._row_shape,
                "columns": self._columns,
                "model": self._serialize_model(),
            }
        return {
            "format": migrations.PICKLE_FORMAT,
            "parameters": self.get_params(deep=False),
            "fitted": fitted,
            "output": self._output_container,
            "requests": vars(self).get("_metadata_request"),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = migrations.migrate_state(state, type(self))
        type(self).__init__(self, **state["parameters"])
        self.set_output(transform=state["output"])
        if state["requests"] is not None:
            self._metadata_request = state["requests"]
        if (fitted := state["fitted"]) is not None:
            self.__dict__.update(fitted["results"])
            self._set_input_schema(fitted["row_shape"], fitted["columns"])
            self._deserialize_model(fitted["model"])
