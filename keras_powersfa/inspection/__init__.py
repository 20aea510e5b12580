"""Tools for interpreting fitted features."""

from keras_powersfa.inspection.importance import InputImportance, input_importance
from keras_powersfa.inspection.timescales import ImpliedTimescales, implied_timescales

__all__ = ["ImpliedTimescales", "InputImportance", "implied_timescales", "input_importance"]
