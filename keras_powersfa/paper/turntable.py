"""The NORB experiment on the rendered anvil, which needs no download."""

from typing import Any

import numpy as np

from keras_powersfa.datasets.anvil import render_views
from keras_powersfa.datasets.views import Views
from keras_powersfa.paper.cylinder.experiment import run_cylinder
from keras_powersfa.paper.harness.store import PathLike

CREDIT = "Rendered anvil; these are not NORB photographs"


def load_views(size: int = 96) -> Views:
    """Renders the anvil from NORB's 9 elevations and 18 azimuths, under 6 lightings."""
    elevation, azimuth, lighting = np.mgrid[30:71:5, 0:360:20, 0:6].reshape(3, -1)
    images = render_views(azimuth, elevation, lighting, size=size)
    return Views(images, azimuth, elevation, lighting)


def run_experiment(out: PathLike, quick: bool = False) -> dict[str, Any]:
    """Embeds the anvil with a small CNN, `GraphPowerSFA` and linear graph SFA.

    Args:
        out: The output directory for the figures and `results.json`.
        quick: Whether to use one seed and split, and train the small CNN briefly.

    Returns:
        The content of `results.json`.
    """
    return run_cylinder("turntable", out, load_views(), CREDIT, quick=quick)
