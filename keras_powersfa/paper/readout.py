"""Linear regression from slow features to poses: the only step that uses labels."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.linear_model import LinearRegression


def predict_poses(
    features: ArrayLike, poses: ArrayLike, test_features: ArrayLike
) -> NDArray[np.float64]:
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
    predicted_targets = regression.predict(np.asarray(test_features, dtype=np.float64))
    position = np.arccos(predicted_targets[:, :2].clip(-1, 1)) / np.pi
    return np.column_stack(
        [position, np.degrees(np.arctan2(predicted_targets[:, 3], predicted_targets[:, 2])) % 360]
    )


def compute_pose_errors(predicted: ArrayLike, poses: ArrayLike) -> dict[str, float]:
    """Returns the RMSE of `x` and `y` in percent of the range, and of `angle` in degrees.

    Angle errors are wrapped to ±180°, so chance level is 104°. Predicting the centre gives 29%.
    """
    errors = np.subtract(predicted, poses) * [100.0, 100.0, 1.0]
    errors[:, 2] = (errors[:, 2] + 180) % 360 - 180
    return dict(zip(("x", "y", "angle"), np.sqrt(np.mean(errors**2, 0)).tolist(), strict=True))
