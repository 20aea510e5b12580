"""Keras layers."""

from keras_powersfa.layers.bounded_input import BoundedInput
from keras_powersfa.layers.foreground import Foreground
from keras_powersfa.layers.precise import PreciseDense
from keras_powersfa.layers.quadratic import QuadraticExpansion
from keras_powersfa.layers.whitening import Whitening

__all__ = ["BoundedInput", "Foreground", "PreciseDense", "QuadraticExpansion", "Whitening"]
