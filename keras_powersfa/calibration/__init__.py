"""Checks a trained model, and replaces its moving statistics with exact, ordered ones."""

from keras_powersfa.calibration import fit_check  # noqa: F401 - gives `Whitening` its callback
from keras_powersfa.calibration.exact import calibrate
from keras_powersfa.calibration.readout import solve_readout

__all__ = ["calibrate", "solve_readout"]
