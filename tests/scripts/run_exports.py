"""Runs a SavedModel and an ONNX file with their own runtimes, without this package."""

import sys

sys.modules["keras_powersfa"] = None

import numpy as np  # noqa: E402
import onnxruntime  # noqa: E402
import tensorflow as tf  # noqa: E402

directory = sys.argv[1]
x = np.load(f"{directory}/x.npy")
session = onnxruntime.InferenceSession(f"{directory}/model.onnx")
(onnx_output,) = session.run(None, {session.get_inputs()[0].name: x})
saved_model = tf.saved_model.load(f"{directory}/saved")
np.save(f"{directory}/y.npy", [saved_model.serve(x), onnx_output])
