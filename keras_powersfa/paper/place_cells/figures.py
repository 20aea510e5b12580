"""Figures of the place-cell experiment: frames, activation maps and tuning curves."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from keras_powersfa.datasets.arena import render_frames
from keras_powersfa.paper.harness.report import create_subplots, plot_images
from keras_powersfa.paper.place_cells.scores import TUNING_BIN_EDGES, compute_activation_maps
from keras_powersfa.paper.place_cells.videos import HEADINGS
from keras_powersfa.paper.readout import Poses

_SLOW_STYLE = {"cmap": "RdBu_r", "vmin": -3, "vmax": 3}
_SPARSE_STYLE = {"cmap": "magma", "vmin": -1, "vmax": 6}


def plot_frames(poses: Poses, width: int) -> Figure:
    """Plots the view from each pose."""
    titles = ["x {:.2f}, y {:.2f}, heading {:.0f}°".format(*pose) for pose in poses]
    return plot_images(render_frames(poses, width), titles, (2.5 * len(poses), 1.65))


def plot_place_cells(trials: Mapping[str, Mapping[str, Any]]) -> dict[str, Figure]:
    """Plots the maps of each model's result of `score_trial`, and returns the figures by name.

    "field_per_heading" shows the sparse feature that is largest in the arena's centre, and
    "place_fields" the sparse features of `PowerSFA` alone.
    """
    slow_maps, sparse_maps, heading_maps = {}, {}, {}
    for name, trial in trials.items():
        maps = trial["responses"]
        slow_maps[name] = compute_activation_maps(trial["grid"])
        sparse_maps[name] = maps[np.argsort(maps.reshape(len(maps), -1).argmax(axis=1))]
        center = maps.shape[1] // 2
        central_field = trial["sparse_grid"][..., maps[:, center, center].argmax()]
        heading_maps[name] = np.moveaxis(central_field, -1, 0)
    per_heading = _plot_map_rows(heading_maps, _SPARSE_STYLE, "One sparse feature at each heading")
    for ax, heading in zip(per_heading.axes, HEADINGS, strict=False):
        ax.set_title(f"{heading}°", fontsize=9)
    fields, _ = create_subplots((9, 2.3), 2, len(sparse_maps["PowerSFA"]) // 2)
    _draw_maps(fields, sparse_maps["PowerSFA"], _SPARSE_STYLE)
    return {
        "slow_features": _plot_map_rows(slow_maps, _SLOW_STYLE, "Slow features, slowest first"),
        "sparse_features": _plot_map_rows(sparse_maps, _SPARSE_STYLE, "Sparse features"),
        "field_per_heading": per_heading,
        "place_fields": fields,
    }


def plot_tuning_curves(curves_by_model: Mapping[str, np.ndarray]) -> Figure:
    """Plots each model's (features, bins) tuning curves, coloured by their preferred heading."""
    count = len(curves_by_model)
    figure, axes = create_subplots((10, 0.6 + 1.6 * count), count, sharex=True, sharey=True)
    bin_centers = (TUNING_BIN_EDGES[1:] + TUNING_BIN_EDGES[:-1]) / 2
    for ax, (name, curves) in zip(axes, curves_by_model.items(), strict=True):
        ax.plot(bin_centers, curves[np.argsort(curves.argmax(axis=1))].T, linewidth=1)
        ax.set_title(name, fontsize=10)
    axes[-1].set(xlabel="Heading (°)", xlim=(0, 360), xticks=range(0, 361, 45))
    figure.supylabel("Sparse features (standard deviations)", fontsize=10)
    return figure


def _plot_map_rows(rows: Mapping[str, np.ndarray], style: dict[str, Any], title: str) -> Figure:
    column_count = len(next(iter(rows.values())))
    size = 15, 0.7 + 12.7 / column_count * len(rows)
    figure, axes = create_subplots(size, len(rows), column_count, squeeze=False)
    figure.suptitle(title)
    _draw_maps(figure, np.concatenate(list(rows.values())), style)
    for ax, name in zip(axes[:, 0], rows, strict=True):
        ax.set_ylabel(name, rotation=0, ha="right", va="center")
    return figure


def _draw_maps(figure: Figure, maps: np.ndarray, style: dict[str, Any]) -> None:
    for ax, values in zip(figure.axes, maps, strict=True):
        image = ax.imshow(values, origin="lower", **style)
        ax.set(xticks=[], yticks=[])
    figure.colorbar(image, ax=figure.axes, label="Standard deviations", extend="both", pad=0.01)
