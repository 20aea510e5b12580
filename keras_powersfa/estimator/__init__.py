"""The scikit-learn transformers, and the steps of their `fit`."""

from keras_powersfa.estimator.graph import GraphPowerSFA
from keras_powersfa.estimator.series import PowerSFA

# Pickles name this module, whichever file holds a class.
GraphPowerSFA.__module__ = PowerSFA.__module__ = __name__

__all__ = ["GraphPowerSFA", "PowerSFA"]
