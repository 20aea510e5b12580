import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from keras_powersfa.datasets import arena
from keras_powersfa.datasets.arena import (
    compute_heading_waves,
    compute_position_waves,
    random_walk,
    render_frames,
)

CORNERS = np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]])


def cast_ray(pose, rightward, downward):
    """Returns one ray's colour, by solving for its intersection with each wall in turn."""
    origin, angle = 0.1 + 0.8 * pose[:2], np.radians(pose[2]) - np.arctan(rightward)
    direction = np.hypot(1, rightward) * np.array([np.cos(angle), np.sin(angle)])
    for wall, (start, end) in enumerate(itertools.pairwise(CORNERS)):
        depth, fraction = np.linalg.solve(np.c_[direction, start - end], start - origin)
        if depth > 0 and 0 <= fraction < 1:
            column, row = 128 * (wall + fraction), 128 * (1 + depth * downward)
            return arena._build_panorama()[int(column), int(row), :3]
    raise AssertionError("The ray leaves the arena.")


@pytest.mark.parametrize(("width", "oversampling"), [(64, 2), (240, 1)])
def test_pixels_are_the_mean_of_independently_cast_rays(width, oversampling):
    poses = random_walk(100, position_speed=0.4, seed=0)
    pixels = np.random.default_rng(0).integers([width // 2, width], size=(100, 2))
    offsets = (np.arange(oversampling) + 0.5) / oversampling
    for pose, frame, (row, column) in zip(poses, render_frames(poses, width), pixels, strict=True):
        colors = [
            cast_ray(pose, rightward, downward)
            for rightward in 2 * (column + offsets) / width - 1
            for downward in 2 * (row + offsets) / width - 0.5
        ]
        assert_allclose(frame[row, column], np.mean(colors, axis=0), atol=0.5)


def test_from_the_centre_one_wall_fills_the_width_of_the_view():
    frames = render_frames([[0.5, 0.5, heading] for heading in (270, 0, 90, 180)], 128)
    walls = arena._build_panorama().reshape(4, 128, -1, 4)
    # Seen from inside, the anticlockwise arc length runs from right to left.
    assert_array_equal(frames[:, 32, ::-1], walls[:, :, 128, :3])
    assert (frames[:, 0] == arena._SKY_COLOR).all()
    assert (frames[:, -1] == arena._FLOOR_COLOR).all()


def test_a_frame_does_not_depend_on_its_batch_and_extreme_poses_render():
    poses = np.mgrid[0:2, 0:2, -360:720:45].reshape(3, -1).T
    frames = render_frames(poses)
    assert_array_equal(frames, [render_frames([pose])[0] for pose in poses])
    assert render_frames(poses[:0]).shape == (0, 32, 64, 3)


def test_the_walk_is_uniform_and_its_variables_are_independent():
    poses = random_walk(100_000, position_speed=0.1, seed=0) / [1, 1, 360]
    assert max(stats.kstest(column, "uniform").statistic for column in poses.T) < 0.02
    assert_allclose(np.corrcoef(poses.T), np.eye(3), atol=0.04)


def test_the_waves_have_the_delta_values_of_diffusion():
    poses = random_walk(400_000, position_speed=0.05, heading_speed=0.03, seed=0)
    position_orders = np.array([1, 1, 2, 4, 4, 5, 5, 8, 9, 9, 10, 10, 13, 13, 16, 16]) ** 0.5
    for waves, phase_steps in [
        (compute_position_waves(poses), np.pi * 0.05 * position_orders),
        (compute_heading_waves(poses), 2 * np.pi * 0.03 * np.arange(1, 9).repeat(2)),
    ]:
        deltas = np.mean(np.diff(waves, axis=0) ** 2, axis=0) / waves.var(axis=0)
        assert_allclose(deltas, 2 - 2 * np.exp(-(phase_steps**2) / 2), rtol=0.04)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (render_frames, {"poses": [0.5, 0.5, 0]}, "rows of"),
        (render_frames, {"poses": [[0, 0, 0], [1.1, 0, 0]]}, "row 1"),
        (render_frames, {"poses": [[0, 0, np.nan]]}, "finite"),
        (render_frames, {"poses": [[0, 0, 0]], "width": 65}, "even"),
        (render_frames, {"poses": [[0, 0, 0]], "width": 242}, "from 16 to 240"),
        (render_frames, {"poses": [[0, 0, 0]], "width": 8}, "width"),
        (random_walk, {"n_frames": 0}, "n_frames"),
        (random_walk, {"n_frames": 5, "heading_speed": np.nan}, "heading_speed"),
    ],
)
def test_invalid_arguments_are_named(function, options, message):
    with pytest.raises(ValueError, match=message):
        function(**options)
