"""Trains one model on a first-person video, and computes its features of the poses to score."""

from functools import partial
from typing import Any

import keras
import numpy as np

from keras_powersfa import SeriesBatches, calibrate
from keras_powersfa.baselines import LinearSFA
from keras_powersfa.paper import architectures
from keras_powersfa.paper.harness.training import TrainingConfig, refresh_batch_normalization
from keras_powersfa.paper.place_cells.videos import Motion, Video
from keras_powersfa.paper.readout import Camera, Poses, Walks, predict_features

N_FEATURES = 16
_POWER_ITERATIONS = 100
_TRUE_POSE_WAVE_COUNT = 4 * N_FEATURES
_NORMALIZATION_BATCH_COUNT = 16
_CALIBRATION_SEGMENT_COUNT, _CALIBRATION_SEGMENT_LENGTH = 2_000, 5


def run_estimator_trial(estimator: Any, walks: Walks, transform: Camera) -> dict[str, Any]:
    """Fits `estimator` on the frames of the training walk.

    Returns:
        The features of `walks.labelled`, `walks.test` and `walks.grid`, under those names.
    """
    estimator.fit(Video(walks.training, transform))
    return _compute_features(lambda poses: estimator.transform(Video(poses, transform)), walks)


def run_true_pose_trial(motion: Motion, walks: Walks) -> dict[str, Any]:
    """Solves SFA on exact waves of the slow variable, which leaves only sampling error."""
    compute_waves = partial(motion.compute_waves, n_features=_TRUE_POSE_WAVE_COUNT)
    return run_estimator_trial(LinearSFA(N_FEATURES), walks, compute_waves)


def run_mobilenet_trial(
    config: TrainingConfig, camera: Camera, walks: Walks, seed: int
) -> dict[str, Any]:
    """Trains MobileNet with the published whitening, and returns its features and its loss."""

    def render_scaled_frames(poses: Poses) -> np.ndarray:
        return keras.applications.mobilenet.preprocess_input(camera(poses).astype(np.float32))

    shape = render_scaled_frames(walks.training[:1]).shape[1:]
    mobilenet = architectures.build_mobilenet(shape, depth_multiplier=1)
    backbone = architectures.initialize_near_linear(mobilenet)
    whitening = architectures.build_constraint("power_zca", _POWER_ITERATIONS, seed)
    layers = [keras.Input(shape), backbone, keras.layers.Dense(N_FEATURES), whitening]
    model = keras.Sequential(layers)
    make_batches = partial(SeriesBatches, seed=seed, transform=render_scaled_frames)
    loss = config.train_model(model, partial(make_batches, walks.training, run_length=2))

    # Consecutive frames would not have the statistics of a training batch.
    size = _NORMALIZATION_BATCH_COUNT, config.batch_size
    normalization_poses = np.random.default_rng(seed).choice(walks.training, size)
    refresh_batch_normalization(backbone, map(render_scaled_frames, normalization_poses))
    # Short segments from all over the walk give the covariance at a tenth of the cost.
    segments = np.array_split(walks.training, _CALIBRATION_SEGMENT_COUNT)
    segments = [segment[:_CALIBRATION_SEGMENT_LENGTH] for segment in segments]
    calibrate(model, make_batches(segments, config.batch_size, run_length=2))
    encode_poses = partial(predict_features, model, render_scaled_frames, config.batch_size)
    return _compute_features(encode_poses, walks) | {"loss": np.array(loss)}


def _compute_features(transform: Camera, walks: Walks) -> dict[str, Any]:
    pose_sets = {"labelled": walks.labelled, "test": walks.test, "grid": walks.grid}
    return {
        name: transform(poses.reshape(-1, 3)).reshape(*poses.shape[:-1], -1)
        for name, poses in pose_sets.items()
    }
