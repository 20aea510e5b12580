"""Gradient-based Slow Feature Analysis (PowerSFA) for Keras."""

from typing import TYPE_CHECKING, Any

from keras_powersfa import _startup  # noqa: F401 - must run before Keras is imported
from keras_powersfa._version import __version__
from keras_powersfa.batches import GraphBatches, SeriesBatches, class_graph
from keras_powersfa.calibration import calibrate, solve_readout
from keras_powersfa.callbacks import Calibrate
from keras_powersfa.layers import PreciseDense, QuadraticExpansion, Whitening
from keras_powersfa.losses import LogSlownessLoss, PenalizedSlownessLoss, SlownessLoss
from keras_powersfa.metrics import Slowness, delta_values

if TYPE_CHECKING:
    from keras_powersfa.estimator import GraphPowerSFA, PowerSFA

__all__ = [
    "Calibrate",
    "GraphBatches",
    "GraphPowerSFA",
    "LogSlownessLoss",
    "PenalizedSlownessLoss",
    "PowerSFA",
    "PreciseDense",
    "QuadraticExpansion",
    "SeriesBatches",
    "Slowness",
    "SlownessLoss",
    "Whitening",
    "__version__",
    "calibrate",
    "class_graph",
    "delta_values",
    "solve_readout",
]


def __getattr__(name: str) -> Any:
    # Import the estimators lazily, because importing scikit-learn is slow.
    if name in ("GraphPowerSFA", "PowerSFA"):
        from keras_powersfa import estimator

        return getattr(estimator, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
