"""The whitening methods. Their outputs differ only by a rotation."""

from keras_powersfa.solvers.exact import Cholesky, Solver, Zca
from keras_powersfa.solvers.power import Power, PowerZca

SOLVERS: dict[str, type[Solver]] = {cls.name: cls for cls in (Cholesky, Power, PowerZca, Zca)}
