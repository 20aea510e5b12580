"""Fails if importing the package loads an optional library or does not register its layers."""

import sys

import keras

initial_modules = set(sys.modules)
import keras_powersfa  # noqa: E402

lazy_modules = {"mdp", "matplotlib", "sklearn", "tensorflow", "torch"}
assert not [
    name for name in set(sys.modules) - initial_modules if name.split(".")[0] in lazy_modules
]
assert keras.saving.get_registered_object("keras_powersfa>Whitening") is keras_powersfa.Whitening
