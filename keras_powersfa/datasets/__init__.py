"""Data sets, one per module: the paper's, the notebooks', and series with `known` solutions."""

from keras_powersfa.datasets._alanine_dipeptide import load_alanine_dipeptide
from keras_powersfa.datasets._phone_sensors import load_phone_sensors
from keras_powersfa.datasets._tennessee_eastman import load_tennessee_eastman

__all__ = ["load_alanine_dipeptide", "load_phone_sensors", "load_tennessee_eastman"]
