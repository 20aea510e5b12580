"""Process monitoring: alarms for changes of the operating point and of the dynamics."""

from keras_powersfa.monitoring._monitor import SlowFeatureMonitor

__all__ = ["SlowFeatureMonitor"]
