"""Helpers for the experiments' figures and tables."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure


def create_figure(width: float, height: float) -> Figure:
    """Returns an empty figure of that size in inches. It bypasses pyplot: no display, no close."""
    return Figure(figsize=(width, height), layout="constrained")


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


def format_mean_and_std(values: Sequence[float], decimals: int) -> str:
    """Formats `values` as "mean ± standard deviation", or as the mean if there is only one."""
    mean = f"{np.mean(values):.{decimals}f}"
    return f"{mean} ± {np.std(values, ddof=1):.{decimals}f}" if len(values) > 1 else mean


def summarize_runs(runs: Sequence[Mapping[str, Any]], decimals: Mapping[str, int]) -> list[str]:
    """Returns table cells: the run count, then the mean and spread of each key of `decimals`."""
    cells = [format_mean_and_std([run[key] for run in runs], n) for key, n in decimals.items()]
    return [str(len(runs)), *cells]
