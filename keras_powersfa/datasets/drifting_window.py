"""A window that drifts over a photograph: real pixels, with known slow latent variables."""

import numpy as np
from scipy import ndimage
from sklearn.datasets import load_sample_image

from keras_powersfa._data.validation import validate_integer

_WINDOW_SIZE = 12
# The range of the window's top left corner in the downsampled photograph: origin and size.
_RANGE_ORIGIN = (10, 20)
_RANGE_SIZE = 40


def photograph() -> np.ndarray:
    """Return scikit-learn's `china.jpg` (by danielbuechele, CC BY 2.0), grey and downsampled by 4.

    Example:
        >>> photograph().shape
        (107, 160)
    """
    grey = load_sample_image("china.jpg").mean(axis=2)
    return ndimage.gaussian_filter(grey, 3)[::4, ::4]


def drifting_window(
    n_steps: int, *, speed: float = 0.04, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Generate a video of 12×12 crops of `photograph()`, along a reflecting random walk.

    Args:
        n_steps: Number of frames.
        speed: Standard deviation of a step, as a fraction of the window's range of 40 pixels.
        seed: Seed of the walk.

    Returns:
        Frames of shape (n_steps, 12, 12), and the row and column of each, scaled to [0, 1].

    Example:
        >>> frames, positions = drifting_window(100)
        >>> frames.shape, positions.shape
        ((100, 12, 12), (100, 2))
    """
    rng = np.random.default_rng(seed)
    steps = rng.normal(scale=speed, size=(validate_integer("n_steps", n_steps), 2))
    positions = np.abs((rng.random(2) + steps.cumsum(axis=0) + 1) % 2 - 1)
    corners = (np.array(_RANGE_ORIGIN) + _RANGE_SIZE * positions).T[:, :, None, None]
    pixel_coordinates = corners + np.indices((_WINDOW_SIZE, _WINDOW_SIZE))[:, None]
    return ndimage.map_coordinates(photograph(), pixel_coordinates, np.float32, order=1), positions
