"""Helpers for the experiments' figures and tables."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Runs = list[dict[str, Any]]
"""The results of one trial, for each seed."""


def create_subplots(size: tuple[float, float], *shape: int, **options: Any) -> tuple[Figure, Any]:
    """Works as `pyplot.subplots`, with `size` in inches, but needs no display and no `close`."""
    figure = Figure(figsize=size, layout="constrained")
    return figure, figure.subplots(*shape, **options)


def plot_images(
    images: Any, titles: Sequence[str], size: tuple[float, float], font_size: int = 9, **style: Any
) -> Figure:
    """Plots `images` in a row, each under its title. `style` is passed to `imshow`."""
    figure, _ = create_subplots(size, 1, len(images))
    for ax, image, title in zip(figure.axes, images, titles, strict=True):
        ax.imshow(image, cmap="gray", **style)
        ax.set_title(title, fontsize=font_size)
        ax.set_axis_off()
    return figure


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Prints an aligned Markdown table, with floats to four significant digits."""
    cells = [
        [f"{cell:.4g}" if isinstance(cell, float | np.floating) else str(cell) for cell in row]
        for row in (header, *rows)
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells]
    print("", title, "", *lines, "", sep="\n", flush=True)


def label_log_axis(ax: Axes) -> None:
    """Labels a logarithmic y axis that spans few decades with ticks at 1, 2, 5, 10 and so on."""
    ax.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    ax.yaxis.set_major_formatter("{x:g}")
    ax.yaxis.set_minor_formatter(ticker.NullFormatter())


def aggregate_runs(runs: Runs, keys: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Returns the `mean`, `std`, `min` and `max` over `runs` of each result in `keys`."""
    functions = {name: getattr(np, name) for name in ("mean", "std", "min", "max")}
    values = {key: [run[key] for run in runs] for key in keys}
    return {key: {name: f(values[key], axis=0) for name, f in functions.items()} for key in values}


def print_runs(
    title: str, header: list[str], rows: Mapping[Any, Runs], columns: Any, ddof: int = 1
) -> None:
    """Prints the mean and the standard deviation of results over seeds.

    Args:
        title: The table's title.
        header: The titles of the first columns.
        rows: Maps a tuple with the cells of those columns to the runs of that row.
        columns: Maps the key of each result to its column's title and its number format.
        ddof: As for `numpy.std`.
    """

    def format_cell(runs: Runs, key: str) -> str:
        values, spec = [run[key] for run in runs], columns[key][1]
        spread = f" ± {np.std(values, ddof=ddof):{spec}}" if len(runs) > 1 else ""
        return f"{np.mean(values):{spec}}{spread}"

    cells = [[*k, len(runs), *(format_cell(runs, c) for c in columns)] for k, runs in rows.items()]
    print_table(title, [*header, "Seeds", *(name for name, _ in columns.values())], cells)
