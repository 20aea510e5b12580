"""The MDP nodes of the baselines.

Format 1 pickles refer to this module, its classes, `SlowNode._solve_in_range` and the attributes
`_n_outputs` and `_origin` by name.
"""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from keras_powersfa._closed_form import slowness
from keras_powersfa._closed_form.moments import Moments
from keras_powersfa._data.caller_warnings import warn
from keras_powersfa.baselines._mdp import mdp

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
        self._origin: Any = None
        self._rounding_error = slowness.get_rounding_error(np.dtype(source_dtype), computed=False)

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

    def fit_moments(self, moments: Moments) -> None:
        """Train the node on the `moments` of all its inputs, in place of `train`."""
        whitening = slowness.compute_whitening_matrix(moments, self._rounding_error)
        (rank, width), row_count = whitening.shape, int(moments.count)
        if rank == 0:
            raise ValueError("The data is constant (rank 0), so it has no slow features.")
        self.input_dim, self.output_dim = width, min(self._n_outputs, rank)
        # MDP gets centred sums: it subtracts the mean after squaring, which cancels at an offset.
        self._origin = moments.mean
        self._covdcovmtx.add_samples(moments.scatter, np.zeros_like(moments.mean), moments.count)
        self._covdcovmtx.add_diffs(moments.step_scatter, moments.step_weight)
        self._symeig = partial(self._solve_in_range, moments, whitening)
        self._train_phase_started = True
        self.stop_training()
        del self._symeig  # Releases `moments`.
        if rank >= row_count - 1:
            warn(
                f"{row_count} rows in {width} dimensions can be mapped to any output, so the "
                "features will not generalize to new data. Use more rows or fewer dimensions."
            )

    def _execute(self, x: np.ndarray) -> np.ndarray:
        return super()._execute(x - self._origin)

    def _inverse(self, y: np.ndarray) -> np.ndarray:
        return super()._inverse(y) + self._origin

    def _solve_in_range(
        self, moments: Moments, whitening: np.ndarray, _: Any, covariance: np.ndarray, **__: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """Solve the eigenproblem in the subspace whose variance exceeds the rounding error.

        MDP passes the step covariance and `covariance`. Format 1 pickles refer to this by name.
        """
        # Whitening leaves an error that grows with the condition number; MDP's solver removes it.
        whitened_covariance = whitening @ covariance @ whitening.T
        solve = partial(mdp.utils.symeig, B=whitened_covariance, range=(1, self.output_dim))
        deltas, matrix = slowness.solve_linear_sfa(moments, whitening, solve)
        # The least-squares reconstruction. Unlike a pseudoinverse, it is independent of the units.
        self.pinv = matrix @ covariance
        return deltas, matrix.T


class _FixedNode(mdp.nodes.IdentityNode):
    """A node without trainable parameters, which keeps the width."""

    @staticmethod
    def is_invertible() -> bool:
        return False


class TanhNode(_FixedNode):
    """Applies tanh to each value."""

    def _execute(self, x: np.ndarray) -> np.ndarray:
        return np.tanh(x)


class UnitNormNode(_FixedNode):
    """Scales each row to unit norm. Zero rows are unchanged."""

    def _execute(self, x: np.ndarray) -> np.ndarray:
        norms = np.linalg.norm(x, axis=1, keepdims=True)
        return x / np.where(norms > 0, norms, 1)
