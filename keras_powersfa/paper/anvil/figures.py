"""The figures of the anvil experiment."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from keras_powersfa.datasets.anvil import AnvilCamera
from keras_powersfa.paper.harness.report import create_subplots, plot_images

# The label, the maximum and the error's unit of each column of a pose.
_POSE_VARIABLES = {"x": ("x", 1, "%"), "y": ("y", 1, "%"), "angle": ("angle (°)", 360, "°")}


def plot_sample_frames(poses: np.ndarray) -> Figure:
    """Plots Figure 3: one frame per pose, at the paper's size."""
    titles = ["x = {:.2f}, y = {:.2f}, Φ = {:.0f}°".format(*pose) for pose in poses]
    size = 2.7 * len(poses), 3
    return plot_images(AnvilCamera()(poses), titles, size, font_size=10, vmin=0, vmax=255)


def plot_predictions(trials: Mapping[str, Mapping[str, Any]], poses: np.ndarray) -> Figure:
    """Plots Figure 4 plus the angle: predicted against true poses, one column per model."""
    figure, axes = create_subplots((2.5 * len(trials) + 0.3, 8), 3, len(trials), sharey="row")
    for column, (name, trial) in zip(axes.T, trials.items(), strict=True):
        for index, (key, (label, maximum, unit)) in enumerate(_POSE_VARIABLES.items()):
            ax, ticks = column[index], np.linspace(0, maximum, 3)
            ax.scatter(poses[:, index], trial["predicted"][:, index], s=3, alpha=0.3, linewidths=0)
            ax.plot([0, maximum], [0, maximum], color="black", linewidth=0.7)
            heading = f"{name}\n" if index == 0 else ""
            ax.set_title(f"{heading}RMSE {trial[key]:.1f}{unit}", fontsize="medium")
            ax.set(xlabel=f"True {label}", xticks=ticks, yticks=ticks, aspect="equal")
            axes[index, 0].set_ylabel(f"Predicted {label}")
    return figure


def plot_output_sweep(sweeps: Mapping[str, Sequence[Sequence[Mapping[str, Any]]]]) -> Figure:
    """Plots each model's mean errors and step time over seeds against the number of outputs."""
    figure, (position_ax, angle_ax, timing_ax) = create_subplots((11, 3.5), 1, 3, sharex=True)
    for name, sweep in sweeps.items():
        output_counts = [runs[0]["n_outputs"] for runs in sweep]
        x, y, degrees, seconds = (
            np.mean([[run.get(key, np.nan) for run in runs] for runs in sweep], axis=1)
            for key in (*_POSE_VARIABLES, "step_seconds")
        )
        position_ax.plot(output_counts, np.hypot(x, y) / np.sqrt(2), "o-", label=name)
        angle_ax.plot(output_counts, degrees, "o-")
        timing_ax.plot(output_counts, 1e3 * seconds, "o-")
    for ax in figure.axes:
        ax.set(xlabel="Number of outputs", xscale="log")
        ax.set_xticks(output_counts, map(str, output_counts))
        ax.set_xticks([], minor=True)
        ax.grid(alpha=0.3)
    position_ax.set(ylabel="RMSE of x and y (% of the range)", ylim=(0, None))
    angle_ax.set(ylabel="RMSE of the angle (°)", ylim=(0, None))
    timing_ax.set(ylabel="Time per training step (ms)", yscale="log")
    figure.legend(loc="outside upper center", ncols=len(sweeps), frameon=False)
    return figure
