"""A three-dimensional anvil, its renderer and the random walk that moves it (section 6.2).

A pose is a row (x, y, angle). x runs from 0 at the left to 1 at the right, y from 0 at the
bottom to 1 at the top, and the angle, in degrees, rotates the anvil about its vertical axis.
"""

import functools
import math

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.ndimage import uniform_filter
from scipy.signal import lfilter

from keras_powersfa._data.validation import validate_integer
from keras_powersfa.datasets._poses import validate_poses
from keras_powersfa.datasets._solids import Solid, cast_rays

MIN_SIZE, MAX_SIZE = 8, 156
ELEVATION = 25.0
"""The default camera elevation, in degrees above the horizontal."""
SPEED = 0.03
"""The walk's root mean square step as a fraction of the range: 0.03 in x and y, 10.8° in angle."""
INERTIA = 0.8
"""The lag-1 autocorrelation of the walk's steps."""
LIGHTINGS = (
    ((-0.35, 0.55, 0.45), 0.20),
    ((0.45, 0.45, 0.40), 0.20),
    ((0.00, 0.25, 0.40), 0.10),
    ((0.00, 0.70, 0.10), 0.28),
    ((-0.55, 0.10, 0.30), 0.15),
    ((0.15, 0.15, 0.50), 0.45),
)
"""Per lighting: the light vector (right, up, to the viewer; norm is intensity), ambient light."""


def random_walk(n_frames: int, *, seed: int | None = None) -> NDArray[np.float64]:
    """Generate a random walk of poses, with inertia and reflecting boundaries in x and y.

    The three variables are independent, with a uniform stationary distribution. Each velocity is a
    Gaussian AR(1) process with standard deviation `SPEED` and lag-1 autocorrelation `INERTIA`.

    Args:
        n_frames: The length of the walk.
        seed: The seed of the random number generator.

    Returns:
        Poses of shape (n_frames, 3).

    Raises:
        ValueError: If `n_frames` is not a positive integer.

    Example:
        >>> random_walk(100, seed=0).shape
        (100, 3)
    """
    validate_integer("n_frames", n_frames)
    rng = np.random.default_rng(seed)
    start = rng.uniform(size=3)
    innovations = rng.normal(scale=SPEED, size=(n_frames, 3))
    innovations[1:] *= math.sqrt(1 - INERTIA**2)
    path = start + np.cumsum(lfilter([1], [1, -INERTIA], innovations, axis=0), axis=0)
    return np.column_stack([1 - np.abs(path[:, :2] % 2 - 1), 360 * (path[:, 2] % 1)])


def render_views(
    azimuth: ArrayLike, elevation: ArrayLike = ELEVATION, lighting: ArrayLike = 0, *, size: int = 96
) -> NDArray[np.uint8]:
    """Render the anvil on a turntable: centred, filling the frame, on black.

    Args:
        azimuth: Degrees about the vertical axis. The horn points right at 0 and away at 90.
        elevation: The camera's angle above the horizontal, in degrees.
        lighting: An index into `LIGHTINGS`, from 0 to 5. The light is fixed relative to the camera.
        size: Pixels per side, from 8 to 156.

    Returns:
        Grey images of shape (..., size, size, 1), where ... is the shape to which the first
        three arguments broadcast.

    Raises:
        ValueError: If an angle is not finite, or the lighting or the size is out of range.

    Example:
        >>> render_views([0, 90, 180], size=32).shape
        (3, 32, 32, 1)
    """
    validate_integer("size", size, MIN_SIZE, MAX_SIZE)
    views = np.broadcast_arrays(azimuth, elevation, lighting)
    _validate_view(*views)
    oversampling = _choose_oversampling(size)
    images = np.empty((*views[0].shape, size, size, 1), np.uint8)
    for index in np.ndindex(views[0].shape):
        supersampled = _render_anvil(size * oversampling, *(view[index].item() for view in views))
        pixel_blocks = supersampled.reshape(size, oversampling, size, oversampling, 1)
        images[index] = pixel_blocks.mean(axis=(1, 3)).round()
    return images


class AnvilCamera:
    """Renders poses as images, for use as a sampler's `transform`.

    The anvil is half as wide as the frame and never leaves it. The projection is orthographic,
    so moving the anvil only translates its image. The camera therefore ray-casts each integer
    degree once, supersampled, and a frame costs one copy. The position resolution is about 1/200
    of the range. The cached views take at most 24 MB.

    Args:
        size: Pixels per side, from 8 to 156.
        elevation: The camera's angle above the horizontal, in degrees.
        lighting: An index into `LIGHTINGS`, from 0 to 5.
        background: A greyscale image of shape (size, size) behind the anvil; by default black.
        half_degrees: Whether to render the angles halfway between integer degrees instead, so
            that test data has no view in common with the training data.

    Raises:
        ValueError: If an argument is out of range.

    Example:
        >>> AnvilCamera(48)(random_walk(5, seed=0)).shape
        (5, 48, 48, 1)
    """

    def __init__(
        self,
        size: int = MAX_SIZE,
        *,
        elevation: float = ELEVATION,
        lighting: int = 0,
        background: ArrayLike | None = None,
        half_degrees: bool = False,
    ) -> None:
        validate_integer("size", size, MIN_SIZE, MAX_SIZE)
        _validate_view(0, elevation, lighting)
        self.size, self.elevation, self.lighting = size, elevation, lighting
        self._background = None if background is None else _validate_background(background, size)
        self._angle_offset = 0.5 * half_degrees
        self._anvil_width = size // 2
        self._oversampling = _choose_oversampling(self._anvil_width)
        self._view_cache: dict[int, NDArray[np.uint8]] = {}

    def __call__(self, poses: ArrayLike) -> NDArray[np.uint8]:
        """Render poses of shape (n, 3) as grey images of shape (n, size, size, 1).

        Raises:
            ValueError: If `poses` has another shape, is not finite, or leaves the frame.
        """
        poses = validate_poses(poses)
        oversampling, patch_size = self._oversampling, self._anvil_width + 1
        max_shift = (self.size - self._anvil_width) * oversampling
        corners = np.rint(max_shift * np.column_stack([1 - poses[:, 1], poses[:, 0]])).astype(int)
        degrees = np.rint((poses[:, 2] - self._angle_offset) % 360).astype(int) % 360
        images = np.zeros((len(poses), self.size, self.size, 1), np.uint8)
        for image, (top, left), degree in zip(images, corners.tolist(), degrees, strict=True):
            row, row_offset = divmod(top, oversampling)
            column, column_offset = divmod(left, oversampling)
            view = self._get_cached_view(degree)[oversampling - row_offset :: oversampling]
            patch = view[:, oversampling - column_offset :: oversampling]
            target = image[row : row + patch_size, column : column + patch_size, 0]
            target[:] = patch[: target.shape[0], : target.shape[1]]
        if self._background is not None:
            np.copyto(images, self._background, where=images == 0)
        return images

    def _get_cached_view(self, degree: int) -> NDArray[np.uint8]:
        """Return the cached, box-filtered view at `degree`, padded by one pixel at the top left.

        Slicing it with a stride of `_oversampling` gives the image at any subpixel offset.
        """
        if degree not in self._view_cache:
            factor = self._oversampling
            view = degree + self._angle_offset, self.elevation, self.lighting
            padded = np.pad(_render_anvil(self._anvil_width * factor, *view), (factor, 1))
            pixels = uniform_filter(padded, factor, mode="constant", origin=-(factor // 2))
            self._view_cache[degree] = pixels.round().astype(np.uint8)
        return self._view_cache[degree]


def _validate_background(background: ArrayLike, size: int) -> NDArray[np.uint8]:
    values = np.asarray(background, dtype=float)
    if values.shape != (size, size) or not ((values >= 0) & (values <= 255)).all():
        raise ValueError(
            f"`background` must contain grey levels from 0 to 255, with shape {size, size}. "
            f"Received shape {values.shape}."
        )
    return values.round().astype(np.uint8)[..., None]


def _validate_view(azimuth: ArrayLike, elevation: ArrayLike, lighting: ArrayLike) -> None:
    if not (np.isfinite(azimuth).all() and np.isfinite(elevation).all()):
        raise ValueError("`azimuth` and `elevation` must be finite numbers of degrees.")
    if not np.isin(lighting, range(len(LIGHTINGS))).all():
        raise ValueError(
            f"`lighting` must be an integer from 0 to {len(LIGHTINGS) - 1}. "
            f"Received: {np.unique(lighting)}."
        )


def _choose_oversampling(pixel_count: int) -> int:
    """Return the rays per pixel and axis that give about 190 rays across `pixel_count` pixels."""
    return math.ceil(190 / pixel_count)


def _render_anvil(resolution: int, azimuth: float, elevation: float, lighting: int) -> np.ndarray:
    light, ambient = LIGHTINGS[int(lighting)]
    solids, angles = _build_anvil(), (azimuth, elevation)
    return 255 * cast_rays(solids, angles, resolution=resolution, light=light, ambient=ambient)


def _make_block(*rectangles: tuple[float, ...]) -> list[tuple[float, ...]]:
    """Return the corners of horizontal rectangles, given as (height, left, right, half depth)."""
    return [(x, y, z) for y, *sides, depth in rectangles for x in sides for z in (-depth, depth)]


@functools.cache
def _build_anvil() -> tuple[Solid, ...]:
    """Build a blacksmith's anvil inside the unit ball, so that no view crops it."""
    horn_angles = np.linspace(0, 2 * np.pi, 10, endpoint=False)
    horn_root = [(0.38, 0.24 + 0.16 * np.sin(angle), 0.18 * np.cos(angle)) for angle in horn_angles]
    neck, shoulder = (-0.14, -0.24, 0.16, 0.11), (0.14, -0.42, 0.34, 0.21)
    return (
        Solid(_make_block((0.48, -0.84, 0.26, 0.21), (0.38, -0.84, 0.26, 0.21))),  # face
        Solid(_make_block((0.40, -0.84, 0.40, 0.21), shoulder), 0.8),  # body, heel and step
        Solid([*horn_root, (0.92, 0.36, 0.0)], 0.9),  # horn
        Solid(_make_block(shoulder, neck), 0.8),  # waist
        Solid(_make_block(neck, (-0.40, -0.48, 0.40, 0.30)), 0.8),  # foot
        Solid(_make_block((-0.40, -0.54, 0.46, 0.35), (-0.52, -0.54, 0.46, 0.35)), 0.7),  # base
        Solid(_make_block((0.485, -0.70, -0.56, 0.07), (0.47, -0.70, -0.56, 0.07)), 0.1),  # hole
    )
