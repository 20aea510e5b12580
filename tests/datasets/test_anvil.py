import itertools

import numpy as np
import pytest

from keras_powersfa.datasets._solids import Solid, cast_rays
from keras_powersfa.datasets.anvil import LIGHTINGS, AnvilCamera, random_walk, render_views

CUBE = np.array(list(itertools.product((-0.5, 0.5), repeat=3)))


def render_solids(solids, azimuth=0, elevation=0, light=(0, 0, 0), ambient=1.0):
    return cast_rays(solids, (azimuth, elevation), resolution=200, light=light, ambient=ambient)


@pytest.mark.parametrize("azimuth, elevation", [(0, 0), (90, 0), (30, 25), (200, 70), (45, 90)])
def test_a_cube_shows_each_face_with_its_projected_area_and_shade(azimuth, elevation):
    yaw, pitch = np.radians([azimuth, elevation])
    cosines = np.abs([np.sin(yaw) * np.cos(pitch), np.sin(pitch), np.cos(yaw) * np.cos(pitch)])
    silhouette = render_solids([Solid(CUBE)], azimuth, elevation)
    shaded = render_solids([Solid(CUBE)], azimuth, elevation, light=(0, 0, 1), ambient=0)
    assert 4 * silhouette.mean() == pytest.approx(cosines.sum(), abs=0.02)
    assert 4 * shaded.mean() == pytest.approx(np.sum(cosines**2), abs=0.02)


@pytest.mark.parametrize("order", [1, -1])
def test_the_nearer_solid_occludes_the_other(order):
    solids = [Solid(CUBE / 2 + [0, 0, 0.5], 0.25), Solid(CUBE / 2 - [0, 0, 0.5], 0.75)][::order]
    assert set(render_solids(solids).flat) == {0, 0.25}
    assert set(render_solids(solids, azimuth=180).flat) == {0, 0.75}


@pytest.mark.parametrize("size", [8, 30, 48, 156])
def test_a_corner_pose_matches_the_turntable_view(size):
    half_size = size // 2
    view = render_views(70, size=max(half_size, 8))
    top_left, bottom_right = AnvilCamera(size)([[0, 1, 70], [1, 0, 70 - 360]]).astype(int)
    np.testing.assert_array_equal(
        top_left[:half_size, :half_size], bottom_right[half_size:, half_size:]
    )
    assert top_left.sum() == top_left[:half_size, :half_size].sum() > 0
    if half_size >= 8:
        np.testing.assert_allclose(top_left[:half_size, :half_size], view, atol=1)


@pytest.mark.parametrize("size", [21, 48, 155])
def test_the_anvil_moves_by_fractions_of_a_pixel_and_is_never_cropped(size):
    poses = np.random.default_rng(0).uniform(size=(40, 3)) * [1, 1, 0]
    poses[:4, :2] = [[0, 0], [0, 1], [1, 0], [1, 1]]
    images = AnvilCamera(size)(poses)[..., 0].astype(float)
    mass = images.sum(axis=(1, 2))
    np.testing.assert_allclose(mass, mass[0], rtol=0.003)
    centres = np.column_stack([images.sum(1), images.sum(2)[:, ::-1]]).reshape(-1, 2, size)
    positions = centres @ np.arange(size) / mass[:, None] / (size - size // 2)
    np.testing.assert_allclose(positions - positions[0], poses[:, :2], atol=0.005)


def test_the_anvil_rotates_in_3d_and_all_azimuths_are_distinct():
    views = render_views(np.arange(0, 360, 15), size=32)[..., 0].astype(float)
    widths = views.any(axis=1).sum(axis=1)
    assert widths[0] > 2 * widths[6]
    distances = np.linalg.norm(views[:, None] - views, axis=(2, 3))
    assert distances[np.triu_indices(24, 1)].min() > 0.1 * np.linalg.norm(views[0])


def test_views_broadcast_and_each_lighting_changes_only_the_shading():
    views = render_views(30, [[30], [70]], range(len(LIGHTINGS)), size=24)
    assert views.shape == (2, 6, 24, 24, 1) and views.dtype == np.uint8
    assert len({view.tobytes() for view in views.reshape(12, -1)}) == 12
    assert ((views > 0) != (views[:, :1] > 0)).mean() < 0.01
    # A brightness above 1 would overflow uint8.
    assert all(np.linalg.norm(light_vector) + ambient <= 1 for light_vector, ambient in LIGHTINGS)


def test_the_walk_is_uniform_and_has_its_documented_speeds():
    walk = random_walk(200_000, seed=0)
    steps = np.diff(walk, axis=0)
    angle_steps = (steps[:, 2] + 180) % 360 - 180
    assert angle_steps.std() == pytest.approx(10.8, rel=0.02)
    assert np.corrcoef(angle_steps[1:], angle_steps[:-1])[0, 1] == pytest.approx(0.8, abs=0.01)
    np.testing.assert_allclose(steps[:, :2].std(axis=0), 0.03, rtol=0.03)
    for column in (walk / [1, 1, 360]).T:
        np.testing.assert_allclose(np.histogram(column, 5, (0, 1))[0], 40_000, rtol=0.08)
    np.testing.assert_array_equal(walk[:9], random_walk(9, seed=0))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: random_walk(0), "n_frames"),
        (lambda: AnvilCamera(157), "from 8 to 156"),
        (lambda: AnvilCamera(48.0), "integer"),
        (lambda: AnvilCamera(lighting=-1), "lighting"),
        (lambda: render_views(0, size=4), "from 8 to 156"),
        (lambda: render_views([0, np.nan]), "finite"),
        (lambda: render_views(0, 30, 1.5), "lighting"),
        (lambda: AnvilCamera(16)([0.5, 0.5, 0]), "rows of"),
        (lambda: AnvilCamera(16)([[0, 0, 0], [1.1, 0, 0]]), "row 1"),
        (lambda: AnvilCamera(16)([[np.nan, 0, 0]]), "row 0"),
        (lambda: AnvilCamera(16)([[0, 0, np.inf]]), "finite angle"),
    ],
)
def test_invalid_arguments_raise_a_descriptive_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()
