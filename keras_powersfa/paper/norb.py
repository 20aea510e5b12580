"""Section 6.3, Figures 5 to 7: photographs of a toy plane, embedded as a cylinder."""

from pathlib import Path
from typing import Any

from keras_powersfa.datasets.smallnorb import load_smallnorb
from keras_powersfa.datasets.views import Views, read_views
from keras_powersfa.paper.cylinder.experiment import run_cylinder
from keras_powersfa.paper.harness.store import PathLike

CREDIT = "smallNORB, by Fu Jie Huang and Yann LeCun (LeCun, Huang and Bottou, CVPR 2004)"


def load_views(data: PathLike | None = None) -> tuple[Views, str]:
    """Returns the photographs and their attribution line.

    Args:
        data: A directory with the official smallNORB files, or an `.npz` file as `read_views`
            describes it. By default the official files are downloaded, once.
    """
    if data is None or Path(data).expanduser().is_dir():
        return load_smallnorb(data), f"Photographs: {CREDIT}"
    credit = f"Photographs: {Path(data).name}"
    # An `.npz` file may show any object, so credit smallNORB only if the filename contains "norb".
    if "norb" in Path(data).name.lower():
        credit += f", from {CREDIT}"
    return read_views(data), credit


def run_experiment(
    out: PathLike, quick: bool = False, data: PathLike | None = None
) -> dict[str, Any]:
    """Embeds the plane with both MobileNets, a small CNN, `GraphPowerSFA` and linear graph SFA.

    Args:
        out: The output directory for the figures and `results.json`.
        quick: Whether to use one seed and split, no MobileNet, and a briefly trained CNN.
        data: The path of the photographs; see `load_views`.

    Returns:
        The content of `results.json`.
    """
    return run_cylinder("norb", out, *load_views(data), quick=quick, include_mobilenets=True)
