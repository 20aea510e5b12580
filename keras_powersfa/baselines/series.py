"""Linear, quadratic and greedy layer-wise SFA."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from keras_powersfa._data.series.recordings import Recordings
from keras_powersfa._data.validation import validate_choice, validate_integer
from keras_powersfa.baselines import _nodes
from keras_powersfa.baselines._base import SeriesBaseline, make_input_node
from keras_powersfa.baselines._mdp import mdp
from keras_powersfa.baselines._training import GreedyTrainer

_APPENDIX_B_WIDTHS = {"quadratic": (33, 33, 33), "tanh": (100, 100, 100)}


class LinearSFA(SeriesBaseline):
    """The slowest affine functions of the input: the optimum that a linear network can reach.

    Args:
        n_components: The number of features.
        lag: The number of rows between the two ends of a pair; by default `window`.
        window: Above 1, each feature is a function of so many rows, the last being its own.

    Attributes:
        delta_values_: Each feature's mean squared step on the training data, slowest first.
        flow_: The trained `mdp.Flow`.

    Example:
        >>> t = np.linspace(0, 2 * np.pi, 1000)
        >>> x = np.column_stack([np.sin(t) + np.sin(40 * t), np.sin(40 * t)])
        >>> y = LinearSFA(1).fit_transform(x)
        >>> bool(abs(np.corrcoef(y[:, 0], np.sin(t))[0, 1]) > 0.999)
        True
    """

    def _train_layers(self, trainer: GreedyTrainer, recordings: Recordings) -> None:
        trainer.add_layer([make_input_node(recordings, self.n_components)])


class QuadraticSFA(SeriesBaseline):
    """The slowest polynomials of degree two in the input, for up to 139 values per window.

    Args:
        n_components: The number of features.
        lag: The number of rows between the two ends of a pair; by default `window`.
        window: Above 1, each feature is a function of so many rows, the last being its own.

    Attributes:
        delta_values_: Each feature's mean squared step on the training data, slowest first.
        flow_: The trained `mdp.Flow`.

    Example:
        >>> x, sine = hidden_sine()
        >>> bool(unexplained_variance(sine, QuadraticSFA(1).fit_transform(x))[0] < 0.01)
        True
    """

    def _train_layers(self, trainer: GreedyTrainer, recordings: Recordings) -> None:
        _nodes.require_max_width(
            _nodes.get_quadratic_width(trainer.width),
            f"The quadratic expansion of {trainer.width:,} input values",
            "Use LayerwiseSFA, which reduces before it expands, or HierarchicalSFA for images.",
        )
        # Whitened columns span the same polynomials, and their products are well conditioned.
        trainer.add_layer([make_input_node(recordings, trainer.width)])
        trainer.add_layer([mdp.nodes.QuadraticExpansionNode(), _nodes.SlowNode(self.n_components)])


@dataclass(eq=False, repr=False, kw_only=True)
class LayerwiseSFA(SeriesBaseline):
    """Linear SFA layers with a nonlinearity between them, each solved before the next.

    With the default widths, `"quadratic"` and `"tanh"` are the two networks of the paper's
    Appendix B. Each layer is optimized greedily, so the result is not the network's optimum.

    Args:
        n_components: The number of features.
        lag: The number of rows between the two ends of a pair; by default `window`.
        window: Above 1, each feature is a function of so many rows, the last being its own.
        nonlinearity: `"quadratic"` for all monomials of degree one and two, or `"tanh"`.
        widths: The output count of each hidden layer; by default (33, 33, 33) for `"quadratic"` and
            (100, 100, 100) for `"tanh"`. A layer has at most as many outputs as its input's rank.
        unit_norm: Whether to scale each quadratically expanded row to unit norm, as the paper
            does. Without it, features can grow very large on new data.

    Attributes:
        delta_values_: Each feature's mean squared step on the training data, slowest first.
        flow_: The trained `mdp.Flow`.

    Example:
        >>> x, sine = hidden_sine()
        >>> bool(unexplained_variance(sine, LayerwiseSFA(1, widths=[2]).fit_transform(x))[0] < 0.01)
        True
    """

    nonlinearity: Literal["quadratic", "tanh"] = "quadratic"
    widths: Sequence[int] | None = None
    unit_norm: bool = False

    def _validate_parameters(self) -> None:
        super()._validate_parameters()
        validate_choice("nonlinearity", self.nonlinearity, _APPENDIX_B_WIDTHS)
        if self.unit_norm and self.nonlinearity != "quadratic":
            raise ValueError('`unit_norm` applies to nonlinearity="quadratic" only; omit it.')
        if not hasattr(self._widths, "__len__") or len(self._widths) == 0:
            raise ValueError(
                "`widths` must list one number per hidden layer, such as (33, 33); "
                f"received {self.widths!r}."
            )
        for index, width in enumerate(self._widths):
            validate_integer(f"widths[{index}]", width)
            _nodes.require_max_width(
                _nodes.get_quadratic_width(width) if self.nonlinearity == "quadratic" else width,
                f"The {self.nonlinearity} expansion of {width:,} features",
                "Choose smaller `widths`.",
            )

    @property
    def _widths(self) -> Sequence[int]:
        return _APPENDIX_B_WIDTHS[self.nonlinearity] if self.widths is None else self.widths

    def _train_layers(self, trainer: GreedyTrainer, recordings: Recordings) -> None:
        trainer.add_layer([make_input_node(recordings, self._widths[0])])
        for width in (*self._widths[1:], self.n_components):
            is_tanh = self.nonlinearity == "tanh"
            nodes = [_nodes.TanhNode() if is_tanh else mdp.nodes.QuadraticExpansionNode()]
            nodes += [_nodes.UnitNormNode()] if self.unit_norm else []
            trainer.add_layer([*nodes, _nodes.SlowNode(width)])
