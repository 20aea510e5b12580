"""A shaded, orthographic ray caster for unions of convex solids."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation


class Solid:
    """The convex hull of a set of points, with a uniform albedo.

    Args:
        points: Coordinates of shape (n, 3): right, up and towards the viewer.
        albedo: The fraction of light that the surface reflects.
    """

    def __init__(self, points: ArrayLike, albedo: float = 1.0) -> None:
        self.points = np.asarray(points, dtype=np.float64)
        self.albedo = albedo
        # Qhull triangulates the faces, so it returns duplicate plane equations.
        planes = np.unique(ConvexHull(self.points).equations.round(9), axis=0)
        self.normals, self.offsets = planes[:, :3], planes[:, 3]


def cast_rays(
    solids: Sequence[Solid],
    view_angles: tuple[float, float],
    *,
    resolution: int,
    light: ArrayLike,
    ambient: float,
) -> NDArray[np.float32]:
    """Render the square [-1, 1]² with one ray per pixel and Lambertian shading, on black.

    Args:
        solids: The model.
        view_angles: The rotation about the vertical axis and then the elevation, in degrees.
        resolution: Pixels per side.
        light: The direction to the light, in the viewer's coordinates. Its norm is the intensity.
        ambient: The brightness of a white face that receives no directional light.

    Returns:
        Brightness of shape (resolution, resolution), top row first.
    """
    rotation = Rotation.from_euler("yx", view_angles, degrees=True).as_matrix()
    pixel_centres = ((np.arange(resolution) + 0.5) * 2 / resolution - 1).astype(np.float32)
    image = np.zeros((resolution, resolution), np.float32)
    z_buffer = np.full_like(image, -np.inf)
    for solid in solids:
        points, normals = solid.points @ rotation.T, solid.normals @ rotation.T
        columns, rows = (
            slice(*np.searchsorted(pixel_centres, [coordinates.min(), coordinates.max()]))
            for coordinates in points.T[:2]
        )
        # Avoid dividing by zero for edge-on faces; a very steep face gives the same silhouette.
        normal_z = np.copysign(np.maximum(np.abs(normals[:, 2]), 1e-6), normals[:, 2])
        coefficients = np.array([normals[:, 0], normals[:, 1], solid.offsets]) / -normal_z
        x_slope, y_slope, intercept = coefficients.astype(np.float32)[..., None, None]
        row_z = y_slope * pixel_centres[rows, None] + intercept
        face_z = x_slope * pixel_centres[columns] + row_z

        # A ray is inside a convex solid behind all front faces and before all back faces.
        is_front = normal_z > 0
        front_z = face_z[is_front]
        entry_z = front_z.min(axis=0)
        exit_z = face_z[~is_front].max(axis=0)
        is_visible = (entry_z >= exit_z) & (entry_z > z_buffer[rows, columns])
        shades = solid.albedo * (ambient + np.maximum(normals[is_front] @ np.asarray(light), 0))
        for face, shade in zip(front_z, shades, strict=True):
            image[rows, columns][is_visible & (face == entry_z)] = shade
        np.copyto(z_buffer[rows, columns], entry_z, where=is_visible)
    return image[::-1]
