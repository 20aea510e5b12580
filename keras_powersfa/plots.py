"""Plots of slow features. Each takes arrays, draws on `ax` or a new figure, and returns Axes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike, NDArray

from keras_powersfa._data.io.tensors import convert_to_numpy

_MAX_ANNOTATED_FEATURES = 6
# The lowest and highest value that a control chart draws, relative to the limit.
_CHART_RANGE = 1e-3, 1e9


def plot_features(
    features: ArrayLike,
    *,
    times: ArrayLike | None = None,
    deltas: ArrayLike | None = None,
    spacing: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws features over time, one below the other and all to the same scale.

    Args:
        features: One recording, of shape (time, features).
        times: Numbers or datetimes for the horizontal axis; by default the row indices.
        deltas: A Δ-value per feature, shown in the label of its trace.
        spacing: The offset between traces, in the features' units. By default they do not overlap.
        ax: The Axes to draw on; by default those of a new figure.

    Returns:
        The Axes.

    Raises:
        ValueError: If `features` is empty or not 1D or 2D, or `times` or `deltas` does not match
            its shape.

    Example:
        >>> axes = plot_features(hidden_sine(500)[0])
    """
    table = _validate_features(features)
    n_rows, n_features = table.shape
    x_values = _validate_times(times, n_rows)
    tick_labels = [f"$y_{{{number}}}$" for number in range(1, n_features + 1)]
    if deltas is not None:
        values = _validate_vector(deltas, n_features, "deltas", "feature")
        tick_labels = list(map("{}\nΔ = {:.3g}".format, tick_labels, values))
    low, high = np.nanmin(table, axis=0), np.nanmax(table, axis=0)
    if spacing is None:
        spacing = 1.15 * float(np.max(high - low)) or 1.0
    offsets = -spacing * np.arange(n_features)

    ax = get_or_create_axes(ax)
    ax.plot(x_values, table - (low + high) / 2 + offsets, linewidth=1.1)
    ax.set_yticks(offsets, tick_labels)
    ax.set_ylim(offsets[-1] - 0.6 * spacing, 0.6 * spacing)
    ax.set_xlabel("Time step" if times is None else "Time")
    ax.margins(x=0)
    ax.tick_params(axis="y", length=0)
    ax.spines[["left", "right", "top"]].set_visible(False)
    return ax


def plot_spectrum(
    deltas: ArrayLike | Mapping[str, ArrayLike],
    *,
    baseline: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws the Δ-value of each feature on a logarithmic axis; lower is slower.

    Args:
        deltas: The Δ-values of one model, or of several by name.
        baseline: The Δ-values of linear SFA, drawn as a dashed reference line.
        ax: The Axes to draw on; by default those of a new figure.

    Returns:
        The Axes.

    Example:
        >>> axes = plot_spectrum([0.01, 0.1], baseline=[0.5, 0.9])
    """
    ax = get_or_create_axes(ax)
    for name, values in (deltas if isinstance(deltas, Mapping) else {"PowerSFA": deltas}).items():
        _plot_one_based_curve(ax, values, "o-", label=name)
    if baseline is not None:
        _plot_one_based_curve(
            ax, baseline, "s--", color="0.35", fillstyle="none", label="Linear SFA"
        )
    ax.set(xlabel="Feature", ylabel="Δ (lower is slower)", yscale="log")
    ax.legend(frameon=False)
    return ax


def plot_covariance(features: ArrayLike, *, colorbar: bool = True, ax: Axes | None = None) -> Axes:
    """Draws the covariance matrix of features, which is the identity if they are white.

    Args:
        features: An array of shape (rows, features).
        colorbar: Whether to add a colour bar. It spans -1 to 1, or more where needed.
        ax: The Axes to draw on; by default those of a new figure.

    Returns:
        The Axes.

    Raises:
        ValueError: If `features` is empty, or not 1D or 2D.

    Example:
        >>> axes = plot_covariance(two_sources()[0])
    """
    covariance = np.atleast_2d(np.cov(_validate_features(features), rowvar=False, bias=True))
    size, limit = len(covariance), max(1.0, float(np.abs(covariance).max()))
    ax = get_or_create_axes(ax)
    extent = (0.5, size + 0.5, size + 0.5, 0.5)
    image = ax.imshow(covariance, cmap="RdBu_r", vmin=-limit, vmax=limit, extent=extent)
    if size <= _MAX_ANNOTATED_FEATURES:
        for (row, column), value in np.ndenumerate(covariance):
            color = "white" if abs(value) > 0.6 * limit else "black"
            ax.text(column + 1, row + 1, f"{value:z.2f}", color=color, ha="center", va="center")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="Feature", ylabel="Feature")
    if colorbar:
        ax.figure.colorbar(image, ax=ax, label="Covariance")
    return ax


def plot_embedding(
    features: ArrayLike,
    color: ArrayLike | None = None,
    *,
    label: str | None = None,
    ax: Axes | None = None,
    **scatter_options: Any,
) -> Axes:
    """Draws each row as a point in a 2D or 3D scatter plot.

    Args:
        features: An array with two or three columns.
        color: A number per row, such as an angle or a class.
        label: The name of `color`. If given, a colour bar is drawn.
        ax: The Axes to draw on; for three columns it needs `projection="3d"`.
        **scatter_options: Passed to `Axes.scatter`, such as `cmap="twilight"` for an angle.

    Returns:
        The Axes.

    Raises:
        ValueError: If the number of columns does not match the Axes, or `color` does not have one
            value per row.

    Example:
        >>> axes = plot_embedding(two_sources(500)[1], np.arange(500), label="Row")
    """
    table = _validate_features(features)
    n_rows, n_features = table.shape
    if n_features not in (2, 3):
        raise ValueError(
            f"An embedding needs 2 or 3 columns; received {n_features}. "
            "Select them, for example with features[:, :2]."
        )
    if ax is not None and (ax.name == "3d") != (n_features == 3):
        raise ValueError(
            'Three columns need Axes with projection="3d", and two need plain Axes; '
            f"received {n_features} columns and {ax.name} Axes."
        )
    color_values = None if color is None else _validate_vector(color, n_rows, "color", "row")
    ax = get_or_create_axes(ax, projection="3d" if n_features == 3 else None)
    options = {"c": color_values, "s": 10, "linewidths": 0, **scatter_options}
    points = ax.scatter(*table.T, **options)
    ax.set(**{f"{axis}label": f"Feature {i}" for i, axis in enumerate("xyz"[:n_features], 1)})
    if color_values is not None and label is not None:
        ax.figure.colorbar(points, ax=ax, label=label, pad=0.12 if n_features == 3 else 0.03)
    return ax


def plot_history(history: Mapping[str, Sequence[float]], *, ax: Axes | None = None) -> Axes:
    """Draws training curves, on a logarithmic axis if all values are positive.

    Args:
        history: Values per epoch by name, such as `model.fit(...).history`.
        ax: The Axes to draw on; by default those of a new figure.

    Returns:
        The Axes.

    Example:
        >>> axes = plot_history({"loss": [1.0, 0.5, 0.4]})
    """
    ax = get_or_create_axes(ax)
    curves = {name: np.asarray(convert_to_numpy(v), float) for name, v in history.items()}
    for name, values in curves.items():
        _plot_one_based_curve(ax, values, "-" if len(values) > 1 else "o", label=name)
    all_positive = not any(np.any(values <= 0) for values in curves.values())
    ax.set(xlabel="Epoch", ylabel="Loss or metric", yscale="log" if all_positive else "linear")
    ax.legend(frameon=False)
    return ax


def plot_control_chart(
    statistics: ArrayLike,
    limits: ArrayLike,
    *,
    times: ArrayLike | None = None,
    names: Sequence[str] = ("T²", "Te²", "S²", "Se²"),
    axes: Sequence[Axes] | None = None,
) -> list[Axes]:
    """Draws each statistic over time on a logarithmic axis, with its limit and its alarms.

    Args:
        statistics: Of shape (time, statistics), such as a result of `SlowFeatureMonitor.transform`.
        limits: A limit per statistic, such as the monitor's `limits_`.
        times: Numbers or datetimes for the horizontal axis; by default the row indices.
        names: A label per statistic.
        axes: One Axes per statistic; by default those of a new figure.

    Returns:
        The Axes of each statistic.

    Raises:
        ValueError: If `limits`, `names` or `times` does not match the shape of `statistics`.

    Example:
        >>> x = two_sources(3000)[0]
        >>> monitor = SlowFeatureMonitor().fit(x[:2000])
        >>> axes = plot_control_chart(monitor.transform(x[2000:]), monitor.limits_)
    """
    table = _validate_features(statistics, "statistics")
    x_values, count = _validate_times(times, len(table)), table.shape[1]
    limit_values = _validate_vector(limits, count, "limits", "statistic")
    labels = _validate_vector(names, count, "names", "statistic")
    if axes is None:
        figure = plt.figure(figsize=(8, 0.6 + 1.7 * count), layout="constrained")
        axes = list(figure.subplots(count, sharex=True, squeeze=False)[:, 0])
    for ax, values, limit, label in zip(axes, table.T, limit_values, labels, strict=True):
        # Infinite values would not be drawn, and values near 0 would take up most of the axis.
        values = np.clip(values, limit * _CHART_RANGE[0], limit * _CHART_RANGE[1])
        ax.plot(x_values, values, linewidth=0.8)
        ax.plot(x_values[values > limit], values[values > limit], ".", color="C3", markersize=3)
        ax.axhline(limit, color="0.2", linestyle="--", linewidth=1)
        ax.set(ylabel=label, yscale="log")
        ax.margins(x=0)
    axes[-1].set_xlabel("Time step" if times is None else "Time")
    return list(axes)


def get_or_create_axes(ax: Axes | None, projection: str | None = None) -> Axes:
    """Returns `ax`, or the Axes of a new pyplot figure if it is None."""
    return plt.figure(layout="constrained").add_subplot(projection=projection) if ax is None else ax


def _plot_one_based_curve(ax: Axes, values: ArrayLike, style: str, **options: Any) -> None:
    y_values = np.atleast_1d(np.asarray(convert_to_numpy(values), dtype=float))
    ax.plot(np.arange(1, len(y_values) + 1), y_values, style, **options)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _validate_times(times: ArrayLike | None, count: int) -> np.ndarray:
    return np.arange(count) if times is None else _validate_vector(times, count, "times", "row")


def _validate_features(features: ArrayLike, argument: str = "features") -> NDArray[np.float64]:
    table = np.asarray(convert_to_numpy(features), dtype=np.float64)
    if table.ndim not in (1, 2) or table.size == 0:
        raise ValueError(
            f"`{argument}` must have the shape (rows, {argument}); received {table.shape}. "
            "For a list of recordings, pass one of them, or join them with np.concatenate."
        )
    return table.reshape(len(table), -1)


def _validate_vector(values: ArrayLike, count: int, argument: str, unit: str) -> np.ndarray:
    array = np.asarray(convert_to_numpy(values))
    if array.shape != (count,):
        raise ValueError(
            f"`{argument}` needs {count} values, one per {unit}; received shape {array.shape}."
        )
    return array
