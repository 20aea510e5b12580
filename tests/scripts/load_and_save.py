"""Predicts with each named model file, and saves the last one under this backend's name."""

import sys

import keras
import numpy as np

import keras_powersfa  # noqa: F401

directory, *names = sys.argv[1:]
backend, x = keras.backend.backend(), np.load(f"{directory}/x.npy")
for name in names:
    model = keras.saving.load_model(f"{directory}/{name}.keras", compile=False)
    np.save(f"{directory}/{name} on {backend}.npy", model.predict_on_batch(x))
model.save(f"{directory}/{backend}.keras")
