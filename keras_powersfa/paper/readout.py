"""The poses of a walk, and their linear readout from features: the only step that uses labels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from numpy.typing import ArrayLike
from sklearn.linear_model import LinearRegression

Poses = np.ndarray
Camera = Callable[[Poses], np.ndarray]
TEST_SEED_OFFSET = 100


@dataclass(frozen=True)
class Walks:
    """The poses of one trial. The last axis of each array is (x, y, angle).

    Attributes:
        training: The walk whose images train the models. The models never receive the poses.
        labelled: Evenly spaced poses of `training`, on which the readout is fitted.
        test: Poses of an independent walk, on which the models are scored.
        grid: In the arena, the poses of the activation maps, with shape (y, x, headings, 3).
    """

    training: Poses
    labelled: Poses
    test: Poses
    grid: Any = None


def predict_features(model: keras.Model, camera: Camera, batch_size: int, poses: Poses) -> Any:
    """Returns the outputs of `model` for the images of `poses`, which are rendered per batch."""
    batches = (poses[start : start + batch_size] for start in range(0, len(poses), batch_size))
    return np.vstack([model.predict_on_batch(camera(batch)) for batch in batches])


def predict_poses(features: ArrayLike, poses: ArrayLike, test_features: ArrayLike) -> np.ndarray:
    """Regresses cos(πx), cos(πy) and the angle's cosine and sine on features, and inverts them.

    Args:
        features: The features of labelled frames.
        poses: Their rows of (x, y, angle in degrees).
        test_features: The features of the frames to predict.

    Returns:
        A pose for each row of `test_features`.
    """
    x, y, degrees = np.transpose(poses)
    angle = np.radians(degrees)
    targets = np.column_stack([np.cos(np.pi * x), np.cos(np.pi * y), np.cos(angle), np.sin(angle)])
    regression = LinearRegression().fit(np.asarray(features, dtype=np.float64), targets)
    predicted = regression.predict(np.asarray(test_features, dtype=np.float64))
    position = np.arccos(predicted[:, :2].clip(-1, 1)) / np.pi
    return np.c_[position, np.degrees(np.arctan2(predicted[:, 3], predicted[:, 2])) % 360]


def compute_pose_errors(predicted: ArrayLike, poses: ArrayLike) -> dict[str, float]:
    """Returns the RMSE of `x` and `y` in percent of the range, and of `angle` in degrees.

    Angle errors are wrapped to ±180°, so chance level is 104°. Predicting the centre gives 29%.
    """
    errors = np.subtract(predicted, poses) * [100.0, 100.0, 1.0]
    errors[:, 2] = (errors[:, 2] + 180) % 360 - 180
    return dict(zip(("x", "y", "angle"), np.sqrt(np.mean(errors**2, 0)).tolist(), strict=True))
