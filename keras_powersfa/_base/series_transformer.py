"""The base class of the transformers for time series, which adds windows and segments."""

from collections.abc import Mapping
from itertools import permutations
from typing import Any

import numpy as np

from keras_powersfa._base.transformer import SlowTransformer
from keras_powersfa._data.caller_warnings import warn
from keras_powersfa._data.series.dataset import Series
from keras_powersfa._data.series.recordings import Recordings
from keras_powersfa._data.series.windows import Windows
from keras_powersfa._data.time.segmentation import Segmentation, find_segments


class SeriesTransformer(SlowTransformer):
    """A transformer whose features are functions of a window of rows within one segment."""

    # The metadata of `fit` ("times", "groups") that later input is expected to have too, and
    # whether it split or reordered the training rows.
    _expected_metadata: Mapping[str, bool] = {}
    _is_fitted_on_list = False

    def transform(self, X: Any, times: Any = None, groups: Any = None) -> Any:
        """The features of each row, slowest first; a list of arrays for a list of recordings.

        With `window`, a row's features are those of the window that ends there, and the leading
        rows of a segment take those of its first complete window. A segment shorter than `window`
        gives NaN. Pass `times` and `groups` if `fit` received them: they say where segments start.
        """
        return self._transform_recordings(self.read_inputs(X, times, groups))

    def fit_transform(
        self,
        X: Any,
        y: Any = None,
        times: Any = None,
        groups: Any = None,
        sample_weight: Any = None,
        **unknown: Any,
    ) -> Any:
        """`fit`, then `transform` the same rows."""
        return self.fit(X, y, times, groups, sample_weight, **unknown).transform(X, times, groups)

    def read_inputs(self, X: Any, times: Any = None, groups: Any = None) -> Recordings:
        recordings, window = super().read_inputs(X), self._fitted_window
        if window == 1:
            return recordings
        segmentation = self._segment_inputs(X, recordings, times, groups, window)
        return Windows(recordings, window, segmentation)

    def _segment_inputs(
        self, X: Any, recordings: Recordings, times: Any, groups: Any, online_row_count: int
    ) -> Segmentation:
        """Return the segments of `X`. The output of one new row reads `online_row_count` rows."""
        window = self._fitted_window
        segmentation = find_segments(X, recordings.starts, recordings.is_list, times, groups)
        if (max_length := np.diff(segmentation.segments).max()) < window:
            raise ValueError(
                f"The input has no complete window: window={window} needs that many consecutive "
                f"rows, and the longest segment has {max_length}. For the features of one new row, "
                f"pass the last {online_row_count} rows, and take the last output."
            )
        # In online use, the caller has assembled the rows.
        if np.diff(recordings.starts).max() > online_row_count:
            self._check_metadata(segmentation, recordings.is_list, is_required=True)
        return segmentation

    @property
    def _fitted_window(self) -> int:
        """The `window` of the last `fit`, which `set_params` does not change."""
        raise NotImplementedError

    def _set_expected_metadata(self, series: Series, times: Any, groups: Any) -> None:
        """Store the metadata that `fit` received as arguments, or that segmented its input."""
        arguments = {"times": times, "groups": groups}
        self._expected_metadata = {
            name: has_effect
            for name, has_effect in series.segmentation.metadata_effects.items()
            if has_effect or arguments[name] is not None
        }
        self._is_fitted_on_list = series.recordings.is_list

    def _check_metadata(self, segmentation: Segmentation, is_list: bool, is_required: bool) -> None:
        """Warn of missing metadata that had an effect in `fit`, or that `is_required`.

        Raise a `ValueError` instead if both hold.
        """
        # A list of recordings is equivalent to the groups of a single table.
        implied = {"groups"} if is_list and not self._is_fitted_on_list else set()
        missing = self._expected_metadata.keys() - segmentation.metadata_effects - implied
        for name in sorted(missing):
            message = (
                f"{type(self).__name__} was fitted with `{name}`, from that argument or an index, "
                f"but this input has none, so unrelated rows could be joined. Pass `{name}=`; "
                "for a single segment, `times=numpy.arange(len(x))` and "
                "`groups=numpy.zeros(len(x))`. In a Pipeline or cross-validation, keep them in a "
                f"pandas index, or enable metadata routing and call `set_fit_request({name}=True)`."
            )
            if self._expected_metadata[name] and is_required:
                raise ValueError(message)
            if self._expected_metadata[name] or is_required:
                warn(message)

    def get_metadata_routing(self) -> Any:
        """Return the routing, in which a request of `fit` or `transform` applies to both.

        scikit-learn rejects `fit_transform`, and so any Pipeline, if the two requests differ.
        """
        routing = super().get_metadata_routing()
        for name in ("times", "groups"):
            for target, source in permutations([routing.fit, routing.transform]):
                if target.requests.get(name) is None:
                    target.add_request(param=name, alias=source.requests.get(name))
        return routing

    def __getstate__(self) -> dict[str, Any]:
        metadata = {"expected": dict(self._expected_metadata), "is_list": self._is_fitted_on_list}
        return super().__getstate__() | {"metadata": metadata}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # Formats 1 and 2 have no such entry, so their estimators expect no metadata.
        if metadata := state.get("metadata"):
            self._expected_metadata = metadata["expected"]
            self._is_fitted_on_list = metadata["is_list"]
