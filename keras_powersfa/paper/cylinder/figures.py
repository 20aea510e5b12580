"""Figures 5 to 7: the object, and its embedding from the front and the side."""

import numpy as np
from matplotlib.figure import Figure
from scipy.linalg import orthogonal_procrustes
from scipy.spatial.distance import cdist

from keras_powersfa.datasets.views import Views
from keras_powersfa.paper.cylinder.scores import Rows, compute_cylinder_coordinates
from keras_powersfa.paper.harness.report import create_subplots, plot_images
from keras_powersfa.plots import plot_embedding

_SAMPLE_VIEW_COUNT = 6
_PROJECTION_COLUMNS = {"front": [0, 1], "side": [0, 2]}


def plot_sample_views(views: Views, credit: str) -> Figure:
    """Plots Figure 5: a few views that differ in azimuth, elevation and lighting."""
    labels = np.column_stack([views.azimuth_deg, views.elevation_deg, views.lighting])
    indices, span = np.arange(_SAMPLE_VIEW_COUNT)[:, None], np.ptp(labels, axis=0)
    target_labels = labels.min(axis=0) + span * indices / (_SAMPLE_VIEW_COUNT - 1) * [0.85, 1, 1]
    rows = cdist(target_labels, labels, "cityblock").argmin(axis=1)
    titles = ["Azimuth {:g}°\nelevation {:g}°, light {:g}".format(*row) for row in labels[rows]]
    color_limits = {"vmin": views.images.min(), "vmax": views.images.max()}
    figure = plot_images(views.images[rows], titles, (10, 2.5), **color_limits)
    figure.supxlabel(credit, fontsize=8)
    return figure


def plot_cylinder(
    features: np.ndarray, views: Views, training_rows: Rows, test_rows: Rows, title: str
) -> Figure:
    """Plots Figure 6 (top, coloured by azimuth) and Figure 7 (bottom, by elevation)."""
    points = _align_embedding(features, views, training_rows)
    axis_limit = 1.05 * max(2.0, float(np.abs(points).max()))
    elevations = views.elevation_deg
    colorings = [
        ("Azimuth (°)", views.azimuth_deg, {"cmap": "hsv", "vmin": 0, "vmax": 360}),
        ("Elevation (°)", elevations, {"vmin": elevations.min(), "vmax": elevations.max()}),
    ]
    subsets = {"Training": training_rows, "Test": test_rows}
    panels = [(subset, projection) for subset in subsets for projection in _PROJECTION_COLUMNS]
    figure, grid = create_subplots((12, 6), 2, 4, sharex=True, sharey=True)
    figure.suptitle(title)
    for axes, (label, color, style) in zip(grid, colorings, strict=True):
        for ax, (subset, projection) in zip(axes, panels, strict=True):
            rows, columns = subsets[subset], _PROJECTION_COLUMNS[projection]
            plot_embedding(points[rows][:, columns], color[rows], ax=ax, **style)
            ax.set(xlabel="", ylabel=f"Rotated feature {columns[1] + 1}", aspect="equal")
            ax.set(xlim=(-axis_limit, axis_limit), ylim=(-axis_limit, axis_limit))
        figure.colorbar(axes[-1].collections[0], ax=axes, label=label, pad=0.015, shrink=0.9)
    for top, bottom, (subset, projection) in zip(grid[0], grid[1], panels, strict=True):
        top.set_title(f"{subset}, {projection}")
        bottom.set_xlabel("Rotated feature 1")
    return figure


def _align_embedding(features: np.ndarray, views: Views, training_rows: Rows) -> np.ndarray:
    """Applies an orthogonal transform to `features` so that elevation is the third axis.

    The three slowest features have nearly equal Δ-values, so their rotation is arbitrary.
    """
    target = compute_cylinder_coordinates(views)[training_rows]
    target = (target - target.mean(axis=0)) / target.std(axis=0)
    return features @ orthogonal_procrustes(features[training_rows], target)[0]
