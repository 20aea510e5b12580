"""The whitening methods. Their outputs differ only by a rotation."""

from keras_powersfa.solvers.base import Solver
from keras_powersfa.solvers.cholesky import Cholesky
from keras_powersfa.solvers.power import Power, PowerZca
from keras_powersfa.solvers.zca import Zca

SOLVERS: dict[str, type[Solver]] = {
    solver.name: solver for solver in (Cholesky, Power, PowerZca, Zca)
}
