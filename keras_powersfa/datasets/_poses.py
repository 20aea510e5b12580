"""Validation of the (x, y, angle) rows that the renderers take."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def validate_poses(poses: ArrayLike) -> NDArray[np.float64]:
    """Returns `poses` in float64, if x and y are from 0 to 1 and the angle is finite."""
    poses = np.asarray(poses, dtype=np.float64)
    if poses.ndim != 2 or poses.shape[1] != 3:
        raise ValueError(f"`poses` must be rows of (x, y, angle). Received: {poses.shape}.")
    is_valid = (np.abs(poses[:, :2] - 0.5) <= 0.5).all(axis=1) & np.isfinite(poses[:, 2])
    if not is_valid.all():
        raise ValueError(
            "A pose needs x and y from 0 to 1 and a finite angle. "
            f"Received in row {is_valid.argmin()}: {poses[is_valid.argmin()]}."
        )
    return poses
