"""An agent in a square arena with four textured walls, and its first-person view.

A pose is a row (x, y, heading). x runs from 0 in the west to 1 in the east and y from 0 in the
south to 1 in the north, over the floor that the agent can reach. The heading is in degrees,
anticlockwise from east.
"""

import functools
import math

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import fft

from keras_powersfa._data.validation import validate_integer, validate_real
from keras_powersfa.datasets._poses import validate_poses
from keras_powersfa.datasets.known import compute_standing_waves

SLOW_SPEED, FAST_SPEED = 0.02, 0.4
"""From a ratio of 16, the 16 slowest features depend on the slow variable alone, for either one."""
MIN_WIDTH, MAX_WIDTH = 16, 240

# Lengths are in units of a wall's length. The camera is at half the wall's height.
_WALL_HEIGHT, _WALL_CLEARANCE = 0.3, 0.1
_TEXELS_PER_WALL, _MIN_RAYS_PER_ROW = 128, 128
_SKY_COLOR, _FLOOR_COLOR = (190, 210, 235), (90, 90, 90)
# South, east, north and west: the dark colour, the light colour, and the grain's direction.
_WALL_STYLES = (
    ((90, 20, 10), (250, 170, 110), 0),
    ((10, 60, 20), (190, 230, 110), 45),
    ((10, 30, 100), (140, 210, 250), 90),
    ((60, 30, 70), (250, 240, 190), 135),
)
_GRAIN_ELONGATION = 2.0
# Bounds the temporary arrays to a few megabytes.
_PIXELS_PER_CHUNK = 1 << 17


def random_walk(
    n_frames: int,
    *,
    position_speed: float = SLOW_SPEED,
    heading_speed: float = FAST_SPEED,
    seed: int | None = None,
) -> NDArray[np.float64]:
    """Generates poses with independent Gaussian steps. The position is reflected at the edges.

    Args:
        n_frames: The length of the walk.
        position_speed: The standard deviation of a step in x and in y.
        heading_speed: The standard deviation of a step of the heading, in full turns.
        seed: The seed of the random number generator.

    Returns:
        Poses of shape (n_frames, 3).

    Raises:
        ValueError: If `n_frames` is not a positive integer, or a speed is negative or not finite.

    Example:
        >>> random_walk(100, seed=0).shape
        (100, 3)
    """
    validate_integer("n_frames", n_frames)
    validate_real("position_speed", position_speed, "[0, inf)")
    validate_real("heading_speed", heading_speed, "[0, inf)")
    rng = np.random.default_rng(seed)
    speeds = [position_speed, position_speed, heading_speed]
    path = rng.uniform(size=3) + np.cumsum(rng.normal(0, speeds, (n_frames, 3)), axis=0)
    return np.column_stack([1 - np.abs(path[:, :2] % 2 - 1), 360 * (path[:, 2] % 1)])


def compute_position_waves(poses: ArrayLike, n_features: int = 16) -> NDArray[np.float64]:
    """Returns the exact slowest functions of the position, cos(iπx) cos(jπy), slowest first.

    Example:
        >>> compute_position_waves([[0, 1, 90]], 3)
        array([[-1.,  1., -1.]])
    """
    return compute_standing_waves(validate_poses(poses)[:, :2], [1, 1], n_features)


def compute_heading_waves(poses: ArrayLike, n_features: int = 16) -> NDArray[np.float64]:
    """Returns the exact slowest functions of the heading Φ: cos Φ, sin Φ, cos 2Φ and so on.

    Example:
        >>> compute_heading_waves([[0, 1, 30]], 3).round(2)
        array([[0.87, 0.5 , 0.5 ]])
    """
    index = np.arange(validate_integer("n_features", n_features))
    return np.cos(np.radians(validate_poses(poses)[:, 2:] * (index // 2 + 1) - 90 * (index % 2)))


def render_frames(poses: ArrayLike, width: int = 64) -> NDArray[np.uint8]:
    """Renders the view of a pinhole camera with a horizontal field of view of 90°.

    It serves as a sampler's `transform`, so a video need not be held in memory.

    Args:
        poses: Rows of (x, y, heading).
        width: An even number of pixels from 16 to 240. The height is half of it.

    Returns:
        RGB images of shape (n, width / 2, width, 3).

    Raises:
        ValueError: If a pose is outside the arena or not finite, or `width` is not supported.

    Example:
        >>> render_frames(random_walk(5, seed=0), width=240).shape
        (5, 120, 240, 3)
    """
    poses = validate_poses(poses)
    if validate_integer("width", width, MIN_WIDTH, MAX_WIDTH) % 2:
        raise ValueError(f"`width` must be even. Received: {width=}")
    frames = np.empty((len(poses), width // 2, width, 3), np.uint8)
    chunk_size = math.ceil(_PIXELS_PER_CHUNK / (width * width // 2))
    for start in range(0, len(poses), chunk_size):
        frames[start : start + chunk_size] = _render_chunk(poses[start : start + chunk_size], width)
    return frames


def _render_chunk(poses: NDArray[np.float64], width: int) -> NDArray[np.uint16]:
    """Averages a square grid of rays per pixel."""
    panorama, oversampling = _build_panorama(), math.ceil(_MIN_RAYS_PER_ROW / width)
    texels, row_count = panorama.reshape(-1, 4), panorama.shape[1]
    # Coordinates on an image plane at distance 1, which is 2 wide and 1 high.
    rightward = ((np.arange(width * oversampling) + 0.5) * 2 / (width * oversampling)) - 1
    downward = (rightward[: len(rightward) // 2] + 0.5).astype(np.float32)
    depth, arc_length = _intersect_walls(poses, rightward)
    first_texels = (arc_length * _TEXELS_PER_WALL).astype(np.int32) % len(panorama) * row_count
    rows_per_unit = (depth * _TEXELS_PER_WALL).astype(np.float32)
    total = np.full((len(poses), width // 2, width, 4), oversampling**2 // 2, np.uint16)
    for row_offset, column_offset in np.ndindex(oversampling, oversampling):
        columns = np.s_[:, None, column_offset::oversampling]
        rows = downward[row_offset::oversampling, None] * rows_per_unit[columns] + row_count // 2
        total += texels.take(first_texels[columns] + rows.astype(np.int32), axis=0)
    return (total // oversampling**2)[..., :3]


def _intersect_walls(
    poses: NDArray[np.float64], rightward: NDArray[np.float64]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Returns, per pose and ray, the depth of the wall along the optical axis and the arc length.

    The arc length runs anticlockwise from 0 to 4, and starts in the south-west corner.
    """
    x, y = (_WALL_CLEARANCE + (1 - 2 * _WALL_CLEARANCE) * poses[:, :2]).T[:, :, None]
    cos, sin = np.cos(np.radians(poses[:, 2:])), np.sin(np.radians(poses[:, 2:]))
    dx, dy = cos + rightward * sin, sin - rightward * cos
    depth = 1 / np.maximum(dx / ((dx > 0) - x), dy / ((dy > 0) - y))
    x, y = x + depth * dx, y + depth * dy
    return depth, np.where(x > y, x + y, 4 - x - y)


@functools.cache
def _build_panorama() -> NDArray[np.uint16]:
    """Returns the four walls side by side, between sky and floor, as (column, row, channel).

    It is tall enough for the top and bottom rays at any depth. The fourth channel is padding:
    NumPy gathers items of 8 bytes faster than items of 6.
    """
    horizon, half_height = _TEXELS_PER_WALL, round(_WALL_HEIGHT * _TEXELS_PER_WALL / 2)
    panorama = np.zeros((len(_WALL_STYLES), _TEXELS_PER_WALL, 2 * horizon, 4), np.uint16)
    panorama[:, :, :horizon, :3], panorama[:, :, horizon:, :3] = _SKY_COLOR, _FLOOR_COLOR
    for seed, (wall, (dark, light, grain)) in enumerate(zip(panorama, _WALL_STYLES, strict=True)):
        brightness = _generate_texture(grain, seed)[:, : 2 * half_height, None]
        colors = dark + brightness * np.subtract(light, dark)
        wall[:, horizon - half_height : horizon + half_height, :3] = colors.round()
    return panorama.reshape(-1, 2 * horizon, 4)


def _generate_texture(grain_degrees: float, seed: int) -> NDArray[np.float64]:
    """Returns a square of noise in (0, 1), with the 1/f amplitude spectrum of natural images."""
    horizontal, vertical = np.meshgrid(*[fft.fftfreq(_TEXELS_PER_WALL)] * 2, indexing="ij")
    frequency = (horizontal + 1j * vertical) * np.exp(-1j * np.radians(grain_degrees))
    radius = np.hypot(_GRAIN_ELONGATION * frequency.real, frequency.imag)
    radius[0, 0] = np.inf
    # Unlike `default_rng`, `RandomState` gives the same numbers in every version of NumPy.
    white_noise = np.random.RandomState(seed).standard_normal(radius.shape)
    texture = fft.ifft2(fft.fft2(white_noise) / radius).real
    return (1 + np.tanh(texture / texture.std())) / 2
