"""The anvil experiment's networks, and the training and scoring of one model on a random walk."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import layers
from keras.callbacks import LambdaCallback
from numpy.polynomial.chebyshev import chebvander2d

from keras_powersfa import SeriesBatches, Whitening, calibrate, delta_values
from keras_powersfa.baselines import LinearSFA
from keras_powersfa.paper import readout
from keras_powersfa.paper.anvil.videos import Cameras, get_cameras
from keras_powersfa.paper.architectures import build_constraint
from keras_powersfa.paper.harness.training import TrainingConfig
from keras_powersfa.paper.readout import Camera, Poses, Walks, predict_features

APPENDIX_C_SIZE = 156
APPENDIX_C_CONVOLUTIONS = ((10, 1), (10, 5), (4, 1), (4, 2), (4, 1), (4, 2))
"""Kernel size and stride of each convolution."""
SMALL_SIZE = 48
_PIXEL_SCALE = 32  # Dividing by it gives about unit variance and keeps the background at zero.
_INFERENCE_BATCH_SIZE = 50  # The first layer of Appendix C takes 3 MB per frame.
_CALIBRATION_FRAMES_PER_OUTPUT = 32
# The 16 slowest functions of the walk are of lower order than these, in x and y and in the angle.
_MAX_POSITION_ORDER, _MAX_ANGLE_ORDER = 5, 2


def build_appendix_c_network() -> keras.Sequential:
    """Builds Appendix C's network: 174,218 parameters, ten outputs, whitened by Algorithm 1.

    The paper gives neither the dropout rate nor the number of iterations for this experiment.

    Returns:
        An uncompiled model for images of shape (156, 156, 1).
    """
    stack = [keras.Input((APPENDIX_C_SIZE, APPENDIX_C_SIZE, 1))]
    for kernel_size, stride in APPENDIX_C_CONVOLUTIONS:
        stack.append(layers.Conv2D(32, kernel_size, stride))
        stack += [layers.Activation("elu"), layers.Dropout(0.02)]
    stack += [layers.Flatten(), layers.Dense(10), build_constraint("power", n_iterations=100)]
    return keras.Sequential(stack, name="appendix_c")


def build_dense_network(n_outputs: int) -> keras.Sequential:
    """Builds a perceptron on average-pooled pixels, fast enough for hundreds of outputs.

    Returns:
        An uncompiled model for images of shape (48, 48, 1).
    """
    stack = [keras.Input((SMALL_SIZE, SMALL_SIZE, 1)), layers.AveragePooling2D(4), layers.Flatten()]
    # Linearly independent outputs need a last hidden layer wider than `n_outputs`.
    stack += [layers.Dense(width, "gelu") for width in (128, 128, max(128, 2 * n_outputs))]
    return keras.Sequential([*stack, layers.Dense(n_outputs), Whitening()], name="dense")


def run_network_trial(
    model: keras.Model, walks: Walks, config: TrainingConfig | None
) -> dict[str, Any]:
    """Trains a network on images without labels, calibrates it, and scores it.

    Args:
        model: A network that ends in `Whitening`; its input shape sets the image size.
        walks: The data.
        config: The training configuration. None keeps the random initial weights.

    Returns:
        The errors, predictions and Δ-values on the test walk. With a `config`, also the loss per
        epoch and the seconds per step.
    """
    camera, test_camera = (partial(_render_scaled, c) for c in get_cameras(model.input_shape[1]))
    training_log = _train_network(model, walks.training, camera, config) if config else {}
    segment = walks.training[: _CALIBRATION_FRAMES_PER_OUTPUT * model.output_shape[1]]
    calibrate(model, SeriesBatches(segment, _INFERENCE_BATCH_SIZE, transform=camera))
    labelled_features = predict_features(model, camera, _INFERENCE_BATCH_SIZE, walks.labelled)
    test_features = predict_features(model, test_camera, _INFERENCE_BATCH_SIZE, walks.test)
    return _score_features(labelled_features, test_features, walks) | training_log


def run_estimator_trial(
    estimator: Any, walks: Walks, cameras: Cameras, output_counts: Sequence[int]
) -> dict[str, Any]:
    """Fits an estimator once, and scores its slowest features.

    Args:
        estimator: An object with `fit` and `transform` methods.
        walks: The data.
        cameras: Map the poses to the estimator's input.
        output_counts: The numbers of features to score. The first gives the main result, and each
            of the others an entry of `sweep`.
    """
    video = cameras.training(walks.training)
    start_time = time.perf_counter()
    estimator.fit(video)
    fit_seconds = time.perf_counter() - start_time
    labelled = estimator.transform(cameras.training(walks.labelled))
    test = estimator.transform(cameras.test(walks.test))
    scores = [_score_features(labelled[:, :n], test[:, :n], walks) for n in output_counts]
    sweep = [{key: score[key] for key in ("n_outputs", "x", "y", "angle")} for score in scores[1:]]
    return {**scores[0], "sweep": sweep, "fit_seconds": fit_seconds}


def run_true_pose_trial(walks: Walks, n_outputs: int) -> dict[str, Any]:
    """Scores closed-form SFA on a Fourier basis of the true pose: the bound for image models."""
    cameras = Cameras(training=_expand_fourier_basis, test=_expand_fourier_basis)
    return run_estimator_trial(LinearSFA(n_outputs), walks, cameras, [n_outputs])


def _expand_fourier_basis(poses: Poses) -> np.ndarray:
    """Returns all products of cos(iπx), cos(jπy), and cos(kΦ) or sin(kΦ), except the constant."""
    x, y = np.cos(np.pi * poses[:, :2].T)
    position_basis = chebvander2d(x, y, [_MAX_POSITION_ORDER, _MAX_POSITION_ORDER])
    angles = np.radians(poses[:, 2:]) * np.arange(_MAX_ANGLE_ORDER + 1)
    angle_basis = np.c_[np.cos(angles), np.sin(angles[:, 1:])]
    return (position_basis[:, :, None] * angle_basis[:, None]).reshape(len(poses), -1)[:, 1:]


def _render_scaled(camera: Camera, poses: Poses) -> np.ndarray:
    return np.divide(camera(poses), _PIXEL_SCALE, dtype=np.float32)


def _train_network(
    model: keras.Model, poses: Poses, camera: Camera, config: TrainingConfig
) -> dict[str, Any]:
    end_times = []
    timer = LambdaCallback(on_epoch_end=lambda *_: end_times.append(time.perf_counter()))
    make_batches = partial(SeriesBatches, poses, run_length=2, transform=camera)
    loss = config.train_model(model, make_batches, callbacks=[timer])
    # Differences of end times exclude the first epoch, which includes compilation.
    epoch_seconds = float(np.median(np.diff(end_times)))
    return {"step_seconds": epoch_seconds / config.epoch_steps, "loss": loss}


def _score_features(labelled_features: Any, test_features: Any, walks: Walks) -> dict[str, Any]:
    predicted = readout.predict_poses(labelled_features, walks.labelled, test_features)
    errors = readout.compute_pose_errors(predicted, walks.test)
    deltas = delta_values(test_features, whiten=True)
    return {"n_outputs": len(deltas), **errors, "deltas": deltas, "predicted": predicted}
