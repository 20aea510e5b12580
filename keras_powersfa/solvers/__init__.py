"""The whitening methods: exact or iterative, symmetric or not. They differ only by a rotation."""

from keras_powersfa.solvers.exact import compute_exact_matrix, whiten_exactly
from keras_powersfa.solvers.power import PowerIteration, compute_principal_matrix

__all__ = ["PowerIteration", "compute_exact_matrix", "compute_principal_matrix", "whiten_exactly"]
METHODS = ("cholesky", "power", "power_zca", "zca")
