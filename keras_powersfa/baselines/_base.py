"""The base classes of the baselines: feature computation, sign convention and serialization."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from keras_powersfa._base.fit_arguments import require_ignorable_y
from keras_powersfa._base.series_transformer import SeriesTransformer
from keras_powersfa._base.transformer import SlowTransformer
from keras_powersfa._data.series.checks import require_no_transitions, warn_about_delayed_columns
from keras_powersfa._data.series.dataset import Series, read_series
from keras_powersfa._data.series.recordings import Recordings
from keras_powersfa._data.validation import validate_integer
from keras_powersfa.baselines._mdp import mdp
from keras_powersfa.baselines._nodes import SlowNode, require_max_width
from keras_powersfa.baselines._serialization import deserialize_node, serialize_node
from keras_powersfa.baselines._training import GreedyTrainer, execute_in_chunks


def make_input_node(recordings: Recordings, output_count: int) -> SlowNode:
    """Return an untrained node for whole rows of `recordings`, with their dtype's rounding."""
    require_max_width(
        recordings.row_size,
        "A row of the input" if recordings.window == 1 else f"A window of {recordings.window} rows",
        "Reduce the columns first, for example with PCA, or use HierarchicalSFA for images.",
    )
    return SlowNode(output_count, recordings.dtype)


@dataclass(eq=False, repr=False)
class Baseline(SlowTransformer):
    """A network of trained MDP nodes."""

    _output_dtype = "float64"
    n_components: int = 2

    def _validate_parameters(self) -> None:
        validate_integer("n_components", self.n_components)

    def compute_features(self, recordings: Recordings) -> np.ndarray:
        return execute_in_chunks(self.flow_, recordings.take_rows, recordings.row_count)

    def _set_fitted_state(self, recordings: Recordings, nodes: Any) -> None:
        """Store the trained `nodes`, which end in a `SlowNode`, and set the fitted attributes."""
        output_node = nodes[-1] if isinstance(nodes[-1], SlowNode) else nodes[-1].flow[-1]
        if output_node.output_dim < self.n_components:
            raise ValueError(
                f"n_components={self.n_components} exceeds the rank of the data: only "
                f"{output_node.output_dim} independent features reach the last node of "
                f"{type(self).__name__}, from {recordings.row_size} feature(s). Constant and "
                f"dependent columns do not count. Set `n_components` to at most "
                f"{output_node.output_dim}."
            )
        self.flow_: Any = mdp.Flow(nodes)
        self.delta_values_: np.ndarray = output_node.d
        self._set_input_schema(recordings.unwindowed.row_shape, recordings.columns)

    def _serialize_model(self) -> dict[str, Any]:
        return {"nodes": [serialize_node(node) for node in self.flow_]}

    def _deserialize_model(self, stored: dict[str, Any]) -> None:
        self.flow_ = mdp.Flow([deserialize_node(node) for node in stored["nodes"]])


@dataclass(eq=False, repr=False, kw_only=True)
class SeriesBaseline(SeriesTransformer, Baseline):
    """A baseline that learns from the order of rows in time."""

    lag: int | None = None
    window: int = 1

    def fit(
        self,
        X: Any,
        y: Any = None,
        times: Any = None,
        groups: Any = None,
        sample_weight: Any = None,
    ) -> Self:
        """Finds the slowest features in closed form.

        Args:
            X: One recording with time first, or a list of recordings, as for `SeriesBatches`.
            y: Ignored.
            times: A timestamp per row, as for `SeriesBatches`.
            groups: A label per row, as for `SeriesBatches`.
            sample_weight: A weight per row, as for `SeriesBatches`.

        Returns:
            The baseline itself.

        Raises:
            ValueError: If the data has missing values or too few pairs, has a rank below
                `n_components`, or needs an eigenproblem of more than 10,000 dimensions.
        """
        self._validate_parameters()
        require_ignorable_y(X, y)
        series = self.read_series(X, times, groups, sample_weight)
        require_no_transitions(series, y)
        warn_about_delayed_columns(series)
        trainer = GreedyTrainer(series.recordings, series.pairs)
        self._train_layers(trainer, series.recordings)
        self._set_fitted_state(series.recordings, trainer.nodes)
        self._set_expected_metadata(series, times, groups)
        return self

    def read_series(self, X: Any, times: Any, groups: Any, sample_weight: Any) -> Series:
        return read_series(X, self.lag, times, groups, sample_weight, self.window)

    @property
    def _fitted_window(self) -> int:
        return self.flow_[0].input_dim // self.n_features_in_

    def _train_layers(self, trainer: GreedyTrainer, recordings: Recordings) -> None:
        """Add all layers to `trainer`."""
        raise NotImplementedError
