"""The whitening methods. Their outputs differ only by a rotation."""

from keras_powersfa.solvers.exact import Cholesky, Solver, Zca
from keras_powersfa.solvers.power import Power, PowerZca
from keras_powersfa.solvers.statistics import (
    BatchStatistics,
    Factor,
    MovingCovariance,
    compute_batch_statistics,
    compute_whiteness_error,
    convert_root_to_factor,
)

__all__ = [
    "SOLVERS",
    "BatchStatistics",
    "Factor",
    "MovingCovariance",
    "compute_batch_statistics",
    "compute_whiteness_error",
    "convert_root_to_factor",
]

SOLVERS: dict[str, type[Solver]] = {
    solver.name: solver for solver in (Cholesky, Power, PowerZca, Zca)
}
