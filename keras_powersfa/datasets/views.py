"""Images of one object from a grid of viewpoints, and the graph of neighbouring views."""

import io
import os
import zipfile
import zlib
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np
from scipy import sparse


@dataclass(frozen=True, eq=False)
class Views:
    """Greyscale images of one object, each labelled with its viewpoint and lighting.

    Attributes:
        images: An array of shape (views, height, width); a last axis of length 1 is dropped.
        azimuth_deg: Degrees around the object, wrapped to [0, 360).
        elevation_deg: Degrees above the object.
        lighting: The index of the lighting condition.

    Raises:
        ValueError: If the arrays are not finite numbers, or their shapes do not match.

    Example:
        >>> elevation, azimuth = np.mgrid[30:41:10, 0:360:90].reshape(2, -1)
        >>> images = render_views(azimuth, elevation, size=16)
        >>> Views(images, azimuth, elevation, np.zeros(8)).neighbor_graph().sum(axis=1)
        array([3., 3., 3., 3., 3., 3., 3., 3.])
    """

    images: np.ndarray
    azimuth_deg: np.ndarray
    elevation_deg: np.ndarray
    lighting: np.ndarray

    def __post_init__(self) -> None:
        arrays = {field.name: np.asarray(getattr(self, field.name)) for field in fields(self)}
        for name, array in arrays.items():
            if array.dtype.kind not in "iuf" or not np.isfinite(array).all():
                raise ValueError(
                    f"`{name}` must contain finite numbers only; its dtype is {array.dtype}."
                )
        images = arrays.pop("images")
        if images.ndim < 3 or images.shape[3:] not in ((), (1,)) or images.size == 0:
            raise ValueError(
                f"`images` must be greyscale, of shape (views, height, width); "
                f"received {images.shape}."
            )
        object.__setattr__(self, "images", images.reshape(images.shape[:3]))
        for name, array in arrays.items():
            if array.shape not in ((len(images),), (len(images), 1)):
                raise ValueError(
                    f"`{name}` needs one value for each of the {len(images)} images; "
                    f"received shape {array.shape}."
                )
            values = array.ravel().astype(np.float64)
            object.__setattr__(self, name, values % 360 if name == "azimuth_deg" else values)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: Any) -> Self:
        """Selects views by a slice, an array of indices or a mask."""
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    def sorted(self) -> Self:
        """Returns the views in the order of elevation, azimuth and lighting."""
        return self[np.lexsort((self.lighting, self.azimuth_deg, self.elevation_deg))]

    def neighbor_graph(self) -> sparse.csr_array:
        """Links views that are one step apart in azimuth or in elevation, under any lighting.

        The azimuth wraps around. To get the graph of a subset, index the full graph: the step size
        is inferred from the viewpoints present, so a missing viewpoint could change it.

        Returns:
            A symmetric binary adjacency matrix.

        Raises:
            ValueError: Unless three or more azimuths are evenly spaced around the whole circle, and
                there are two or more elevations.
        """
        azimuths, azimuth_index = np.unique(self.azimuth_deg.round(3), return_inverse=True)
        elevations, elevation_index = np.unique(self.elevation_deg.round(3), return_inverse=True)
        if len(azimuths) < 3 or not np.allclose(np.diff(azimuths), 360 / len(azimuths), atol=0.01):
            raise ValueError(
                "`azimuth_deg` must go around the whole circle in equal steps, in degrees, such as "
                f"0, 20, ..., 340; received {len(azimuths)} values from {azimuths[0]:g} to "
                f"{azimuths[-1]:g}."
            )
        if len(elevations) < 2:
            raise ValueError("`elevation_deg` needs at least two different values; received one.")
        azimuth_steps = sparse.csr_array(np.roll(np.eye(len(azimuths)), 1, axis=1))
        elevation_steps = sparse.eye_array(len(elevations), k=1)
        steps = sparse.kronsum(azimuth_steps, elevation_steps)
        viewpoint_graph = sparse.csr_array(steps + steps.T)
        viewpoint_index = elevation_index * len(azimuths) + azimuth_index
        graph = viewpoint_graph[viewpoint_index][:, viewpoint_index]
        graph.eliminate_zeros()
        return graph


def read_views(path: str | os.PathLike[str]) -> Views:
    """Reads an `.npz` file with the arrays `images`, `azimuth_deg`, `elevation_deg` and `lighting`.

    Args:
        path: The file. Other arrays in it are ignored.

    Returns:
        The views, sorted by elevation, azimuth and lighting.

    Raises:
        ValueError: If the file is corrupt, or an array is missing or malformed.

    Example:
        >>> labels = {"azimuth_deg": [180, 0], "elevation_deg": [30, 30], "lighting": [0, 0]}
        >>> np.savez("toy.npz", images=render_views([180, 0], 30), **labels)
        >>> read_views("toy.npz").azimuth_deg
        array([  0., 180.])
    """
    names = [field.name for field in fields(Views)]
    content = io.BytesIO(Path(path).expanduser().read_bytes())
    try:
        with np.lib.npyio.NpzFile(content) as archive:
            if missing := [name for name in names if name not in archive]:
                raise ValueError(f"It lacks {missing} and contains {archive.files}.")
            return Views(*(archive[name] for name in names)).sorted()
    except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(
            f"Cannot read {os.fspath(path)}: {str(error).rstrip('.')}. Expected an intact .npz "
            f"file with the arrays {', '.join(names)}."
        ) from error
