"""Figures of the place-cell experiment: frames, activation maps and tuning curves."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from keras_powersfa.datasets.arena import render_frames
from keras_powersfa.paper.harness.report import create_figure
from keras_powersfa.paper.place_cells.scores import TUNING_BIN_EDGES, compute_activation_maps
from keras_powersfa.paper.place_cells.videos import HEADINGS
from keras_powersfa.paper.readout import Poses

Array = NDArray[Any]

_SLOW_STYLE = {"cmap": "RdBu_r", "vmin": -3, "vmax": 3}
_SPARSE_STYLE = {"cmap": "magma", "vmin": -1, "vmax": 6}


def plot_frames(poses: Poses, width: int) -> Figure:
    """Plots the view from each pose."""
    figure = create_figure(2.5 * len(poses), 1.65)
    frames = render_frames(poses, width)
    for ax, pose, frame in zip(figure.subplots(1, len(poses)), poses, frames, strict=True):
        ax.imshow(frame)
        ax.set_title("x {:.2f}, y {:.2f}, heading {:.0f}°".format(*pose), fontsize=9)
        ax.set_axis_off()
    return figure


def plot_slow_maps(maps_by_model: Mapping[str, Array]) -> Figure:
    """Plots each model's (features, y, x) maps of slow features in a row, slowest first."""
    return _plot_map_rows(maps_by_model, _SLOW_STYLE, "Slow features, slowest first")


def plot_sparse_maps(maps_by_model: Mapping[str, Array]) -> Figure:
    """Plots each model's (features, y, x) maps of sparse features in a row."""
    sorted_maps = {name: _sort_maps_by_peak(maps) for name, maps in maps_by_model.items()}
    return _plot_map_rows(sorted_maps, _SPARSE_STYLE, "Sparse features")


def plot_place_fields(maps: Array) -> Figure:
    """Plots one model's (features, y, x) maps of sparse features in two rows."""
    figure = create_figure(9, 2.3)
    axes = figure.subplots(2, len(maps) // 2)
    _draw_maps(figure, axes.flat, _sort_maps_by_peak(maps), _SPARSE_STYLE)
    return figure


def plot_field_per_heading(grid_features_by_model: Mapping[str, Array]) -> Figure:
    """Plots, for each heading, each model's sparse feature that is largest in the arena's centre.

    Args:
        grid_features_by_model: Arrays of shape (y, x, headings, features).
    """
    rows = {}
    for name, features in grid_features_by_model.items():
        center = len(features) // 2
        index = compute_activation_maps(features)[:, center, center].argmax()
        rows[name] = np.moveaxis(features[..., index], -1, 0)
    figure = _plot_map_rows(rows, _SPARSE_STYLE, "One sparse feature at each heading")
    for ax, heading in zip(figure.axes, HEADINGS, strict=False):
        ax.set_title(f"{heading}°", fontsize=9)
    return figure


def plot_tuning_curves(curves_by_model: Mapping[str, Array]) -> Figure:
    """Plots each model's (features, bins) tuning curves, coloured by their preferred heading."""
    figure = create_figure(10, 0.6 + 1.6 * len(curves_by_model))
    axes = figure.subplots(len(curves_by_model), sharex=True, sharey=True, squeeze=False)[:, 0]
    bin_centers = (TUNING_BIN_EDGES[1:] + TUNING_BIN_EDGES[:-1]) / 2
    for ax, (name, curves) in zip(axes, curves_by_model.items(), strict=True):
        ax.plot(bin_centers, curves[np.argsort(curves.argmax(axis=1))].T, linewidth=1)
        ax.set_title(name, fontsize=10)
    axes[-1].set(xlabel="Heading (°)", xlim=(0, 360), xticks=range(0, 361, 45))
    figure.supylabel("Sparse features (standard deviations)", fontsize=10)
    return figure


def _sort_maps_by_peak(maps: Array) -> Array:
    return maps[np.argsort(maps.reshape(len(maps), -1).argmax(axis=1))]


def _plot_map_rows(rows: Mapping[str, Array], style: dict[str, Any], title: str) -> Figure:
    column_count = len(next(iter(rows.values())))
    figure = create_figure(15, 0.7 + 12.7 / column_count * len(rows))
    figure.suptitle(title)
    axes = figure.subplots(len(rows), column_count, squeeze=False)
    _draw_maps(figure, axes.flat, np.concatenate(list(rows.values())), style)
    for ax, name in zip(axes[:, 0], rows, strict=True):
        ax.set_ylabel(name, rotation=0, ha="right", va="center")
    return figure


def _draw_maps(figure: Figure, axes: Iterable[Axes], maps: Array, style: dict[str, Any]) -> None:
    for ax, values in zip(axes, maps, strict=True):
        image = ax.imshow(values, origin="lower", **style)
        ax.set(xticks=[], yticks=[])
    figure.colorbar(image, ax=figure.axes, label="Standard deviations", extend="both", pad=0.01)
