"""The base class of `PowerSFA` and `GraphPowerSFA`."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import keras
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state

from keras_powersfa._backend.inference import compile_inference, run_inference
from keras_powersfa._base.transformer import SlowTransformer
from keras_powersfa._closed_form.moments import Chunks
from keras_powersfa._data.chunking import get_inference_chunk_size
from keras_powersfa._data.series.pair_index import PairIndex
from keras_powersfa._data.series.recordings import Recordings
from keras_powersfa._data.validation import validate_choice, validate_integer, validate_real
from keras_powersfa.estimator.diagnostics import warn_about_outliers
from keras_powersfa.estimator.models import export
from keras_powersfa.estimator.preprocessing.bounds import Bounds
from keras_powersfa.estimator.preprocessing.scaling import Scaling, fit_standard_scaling, is_image
from keras_powersfa.estimator.settings import Settings

# The PCA matrix takes about 1 kB per column, and several times that while it is computed.
MAX_COLUMNS = 1 << 18


@dataclass(eq=False, repr=False)
class NetworkTransformer(SlowTransformer):
    """A transformer whose fitted state is a scaling and a Keras model."""

    _output_dtype, _allows_linear = "float32", False

    n_components: int = 2
    _: KW_ONLY
    network: keras.Model | str | None = None
    random_state: int | np.random.RandomState | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    max_epochs: int = 200
    scale: bool = True
    outliers: str = "auto"
    verbose: bool = True

    def _validate_parameters(self) -> Settings:
        validate_integer("n_components", self.n_components)
        if self.batch_size is not None:
            validate_integer("batch_size", self.batch_size, 4)
        validate_integer("max_epochs", self.max_epochs)
        if self.learning_rate is not None:
            validate_real("learning_rate", self.learning_rate, "(0, inf)")
        if not (isinstance(self.network, keras.Model | None) or self._is_linear_only):
            raise TypeError(
                "`network` must be a Keras model or, for `PowerSFA`, 'linear'. "
                f"Received: network={self.network!r}"
            )
        if not self.scale and self.network is None:
            raise ValueError("`scale=False` needs `network`: the default one whitens its input.")
        validate_choice("outliers", self.outliers, ("auto", "keep"))
        # `check_random_state(None)` would consume NumPy's global generator.
        state = np.random.RandomState() if self.random_state is None else self.random_state
        return Settings(
            component_count=self.n_components,
            candidate_count=self.n_components,
            network=None if self._is_linear_only else self.network,
            batch_size=self.batch_size,
            learning_rate=self.learning_rate,
            max_epochs=self.max_epochs,
            verbose=self.verbose,
            seed=int(check_random_state(state).randint(2**31)),
        )

    @property
    def _is_linear_only(self) -> bool:
        return self._allows_linear and isinstance(self.network, str) and self.network == "linear"

    def _is_table(self, recordings: Recordings) -> bool:
        """Return whether the default network treats each value of a row as a column."""
        is_table = not isinstance(self.network, keras.Model) and not is_image(recordings.row_shape)
        if is_table and recordings.row_size > MAX_COLUMNS:
            raise ValueError(
                f"The default network takes tables of at most {MAX_COLUMNS:,} columns. Received "
                f"{recordings.row_size:,}. Check that time is the first axis; then give images "
                "their own axes, or pass `network=`."
            )
        return is_table

    def _fit_scaling(
        self, rows: Recordings, pairs: PairIndex | None, bounds: Bounds | None
    ) -> Scaling:
        if not self.scale and not self._is_linear_only:
            return Scaling(np.zeros(1), np.ones(1), bounds)
        standard = fit_standard_scaling(rows, pairs, self._is_table(rows), bounds)
        return standard if self.scale else standard.scale_uniformly()

    def _set_model(self, model: keras.Model, scaling: Scaling) -> None:
        self.model_, self._scaling, bounds = model, scaling, scaling.bounds
        self._ignored_columns = bounds.is_ignored if bounds and bounds.is_ignored.any() else None
        # Keras requires one call before an export to ONNX.
        run_inference(model, np.zeros((1, *model.input_shape[1:]), np.float32))
        # `transform` scales in float64, where `model_` itself would use float32.
        max_rows = get_inference_chunk_size(math.prod(model.input_shape[1:]))
        self._run_model = compile_inference(model.get_layer(export.FEATURE_MODEL_NAME), max_rows)

    def read_inputs(self, X: Any, times: Any = None, groups: Any = None) -> Recordings:
        recordings = super().read_inputs(X)
        warn_about_outliers(recordings, self._scaling.bounds)
        return recordings

    def compute_features(self, recordings: Recordings) -> np.ndarray:
        return np.concatenate(list(self._iter_features(recordings, None)))

    def _iter_features(self, recordings: Recordings, pairs: PairIndex | None) -> Chunks:
        chunk_size = get_inference_chunk_size(recordings.row_size)
        return map(self._run_model, map(self._scaling, recordings.iter_chunks(pairs, chunk_size)))

    def _serialize_model(self) -> dict[str, Any]:
        scaling = self._scaling
        return {
            "keras": export.serialize_model(self.model_),
            "mean": scaling.mean,
            "factor": scaling.factor,
            "bounds": None if scaling.bounds is None else scaling.bounds._asdict(),
        }

    def _deserialize_model(self, stored: dict[str, Any]) -> None:
        model = export.deserialize_model(stored["keras"])
        bounds = Bounds(**stored["bounds"]) if stored.get("bounds") else None
        self._set_model(model, Scaling(stored["mean"], stored["factor"], bounds))

    def __sklearn_clone__(self) -> Self:
        # `fit` never changes the network, and a deep copy would fail on unregistered layers.
        template = type(self).__new__(type(self))
        template.__dict__.update(vars(self), network=None)
        return BaseEstimator.__sklearn_clone__(template).set_params(network=self.network)
