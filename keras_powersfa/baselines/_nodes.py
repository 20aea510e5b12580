"""The MDP nodes of the baselines.

Format 1 pickles refer to this module, its classes, `SlowNode._solve_in_range` and the attributes
`_n_outputs` and `_origin` by name.
"""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from keras_powersfa._closed_form.moments import Moments
from keras_powersfa._closed_form.slowness import (
    compute_whitening_matrix,
    get_rounding_error,
    solve_linear_sfa,
)
from keras_powersfa._data.caller_warnings import warn
from keras_powersfa.baselines._mdp import mdp

FloatArray = NDArray[np.float64]

MAX_WIDTH = 10_000


def require_max_width(width: int, description: str, advice: str) -> None:
    """Raise a ValueError if `width` exceeds `MAX_WIDTH`. Call it before allocating matrices."""
    if width > MAX_WIDTH:
        raise ValueError(
            f"{description} has {width:,} dimensions, too many to fit in memory: closed-form SFA "
            f"needs about eight matrices of {width**2 * 8 / 1e9:,.1f} GB each, and the limit is "
            f"{MAX_WIDTH:,} dimensions. {advice}"
        )


def get_quadratic_width(width: int) -> int:
    """Return the number of monomials of degree one and two in `width` variables."""
    return width * (width + 3) // 2


class SlowNode(mdp.nodes.GSFANode):
    """MDP's graph SFA node, made numerically robust to offsets, mixed units and dependent columns.

    A time series is the graph that links each row to the one `lag` steps later, so this node serves
    all baselines. Unlike `SFANode` it takes rows and differences separately, which lets one call
    cover many recordings, and it divides by N as the paper does.

    Args:
        output_count: The maximum number of outputs. There are fewer if the input's rank is lower.
        source_dtype: The dtype in which the input was stored. Directions whose variance is within
            its rounding error are discarded.
    """

    def __init__(self, output_count: int, source_dtype: DTypeLike = np.float64) -> None:
        super().__init__(dtype="float64")
        self._n_outputs = output_count
        self._symeig = self._solve_in_range
        self._origin: Any = None
        self._rounding_error = get_rounding_error(np.dtype(source_dtype), computed=False)
        self._moments: Moments | None = None

    def get_solution(self) -> dict[str, Any]:
        """Return the trained state as arrays. The keys are part of the pickle format."""
        return {
            "origin": self._origin,
            "mean": self.avg,
            "matrix": self.sf,
            "inverse": np.linalg.pinv(self.sf) if self.pinv is None else self.pinv,
            "deltas": self.d,
        }

    @classmethod
    def from_solution(cls, solution: dict[str, Any]) -> "SlowNode":
        """Create a trained node from a result of `get_solution`."""
        node = cls(len(solution["deltas"]))
        node.input_dim, node.output_dim = solution["matrix"].shape
        node._origin, node.avg, node.d = solution["origin"], solution["mean"], solution["deltas"]
        node.sf, node.pinv = solution["matrix"], solution["inverse"]
        node._bias = node.avg @ node.sf
        node._training, node._train_phase = False, 1
        return node

    def apply_signs(self, signs: FloatArray) -> None:
        """Multiply each output by its entry in `signs`."""
        self.sf *= signs
        self._bias *= signs
        self.pinv *= signs[:, None]

    def _train(self, x: FloatArray, moments: Moments) -> None:
        """Add the `moments` of one chunk. MDP reads only the width from its rows `x`."""
        if self._moments is None:
            self._moments = moments
        else:
            self._moments.merge(moments)

    def _stop_training(self) -> None:
        assert self._moments is not None
        # MDP gets centred sums: it subtracts the mean after squaring, which cancels at an offset.
        moments, self._origin = self._moments, self._moments.mean
        self._covdcovmtx.add_samples(moments.scatter, np.zeros_like(moments.mean), moments.count)
        self._covdcovmtx.add_diffs(moments.step_scatter, moments.step_weight)
        super()._stop_training()
        self._moments = None

    def _execute(self, x: FloatArray) -> FloatArray:
        return super()._execute(x - self._origin)

    def _inverse(self, y: FloatArray) -> FloatArray:
        return super()._inverse(y) + self._origin

    def _set_range(self) -> None:
        """Disable MDP's choice of `output_dim`: `_solve_in_range` sets it from the rank."""

    def _solve_in_range(
        self, step_covariance: FloatArray, covariance: FloatArray, **_: Any
    ) -> tuple[FloatArray, FloatArray]:
        """Solve the eigenproblem in the subspace whose variance exceeds the rounding error.

        Format 1 pickles refer to this method by name.
        """
        assert self._moments is not None
        moments, row_count, width = self._moments, int(self._moments.count), len(covariance)
        whitening_matrix = compute_whitening_matrix(moments, self._rounding_error)
        if len(whitening_matrix) == 0:
            raise ValueError("The data is constant (rank 0), so it has no slow features.")
        self.output_dim = min(self._n_outputs, len(whitening_matrix))
        # Whitening leaves an error that grows with the condition number; MDP's solver removes it.
        whitened_covariance = whitening_matrix @ covariance @ whitening_matrix.T
        solve = partial(mdp.utils.symeig, B=whitened_covariance, range=(1, self.output_dim))
        deltas, matrix = solve_linear_sfa(moments, whitening_matrix, solve)
        if len(whitening_matrix) >= row_count - 1:
            warn(
                f"{row_count} rows in {width} dimensions can be mapped to any output, so the "
                "features will not generalize to new data. Use more rows or fewer dimensions."
            )
        # The least-squares reconstruction. Unlike a pseudoinverse, it is independent of the units.
        self.pinv = matrix @ covariance
        return deltas, matrix.T


class _FixedNode(mdp.PreserveDimNode):
    """A node without trainable parameters."""

    @staticmethod
    def is_trainable() -> bool:
        return False

    @staticmethod
    def is_invertible() -> bool:
        return False


class TanhNode(_FixedNode):
    """Applies tanh to each value."""

    def _execute(self, x: FloatArray) -> FloatArray:
        return np.tanh(x)


class UnitNormNode(_FixedNode):
    """Scales each row to unit norm. Zero rows are unchanged."""

    def _execute(self, x: FloatArray) -> FloatArray:
        norms = np.linalg.norm(x, axis=1, keepdims=True)
        return x / np.where(norms > 0, norms, 1)
