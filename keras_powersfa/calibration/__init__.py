"""Replaces a trained model's moving statistics with exact, ordered ones."""

from keras_powersfa.calibration.exact import calibrate
from keras_powersfa.calibration.readout import solve_readout

__all__ = ["calibrate", "solve_readout"]
