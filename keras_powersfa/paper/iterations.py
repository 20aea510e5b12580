"""Figures 8 and 9: how many power iterations are needed. Also a study of section 7's gamma."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from keras_powersfa import Whitening, delta_values
from keras_powersfa.baselines import LinearSFA
from keras_powersfa.datasets.trigonometric import trigonometric_series
from keras_powersfa.paper import synthetic
from keras_powersfa.paper.architectures import build_constraint, build_network
from keras_powersfa.paper.harness import report
from keras_powersfa.paper.harness.report import create_subplots, print_table
from keras_powersfa.paper.harness.store import Experiment, PathLike
from keras_powersfa.paper.harness.training import TrainingConfig

_REFERENCE_STYLE: dict[str, Any] = {"color": "0.25", "linestyle": "--"}
_EXACT_LABEL = "Ours: exact whitening"

Scores = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Settings:
    """Experiment settings. The field names are stored in `results.json`.

    The data, `n_features`, `n_trials` and the learning rate of `paper` are the paper's.
    A 0 in `iterations` means no whitening: the features are only scaled to unit variance.
    """

    n_features: int = 10
    n_trials: int = 10
    iterations: tuple[int, ...] = (0, 1, 2, 5, 10, 20, 40, 70)
    n_gamma_trials: int = 3
    gammas: tuple[float, ...] = (0.0, 0.25, 0.5, 0.9)
    gamma_batch_sizes: tuple[int, ...] = (8, 32, 512)
    paper: TrainingConfig = TrainingConfig(steps=6000)  # noqa: RUF009 - frozen
    ours: TrainingConfig = TrainingConfig(steps=2000, learning_rate=0.01)  # noqa: RUF009 - frozen


QUICK = Settings(
    n_features=5,
    n_trials=1,
    iterations=(0, 2, 70),
    n_gamma_trials=1,
    gammas=(0.0, 0.9),
    gamma_batch_sizes=(256,),
    paper=TrainingConfig(steps=4000, batch_size=256),
    ours=TrainingConfig(steps=1200, batch_size=256, learning_rate=0.02),
)


def run_experiment(out: PathLike, quick: bool = False) -> dict[str, Any]:
    """Trains a linear model with each number of power iterations, and then with each gamma.

    Args:
        out: The output directory for the figures and `results.json`.
        quick: Whether to use five features and one shorter trial at a few values.

    Returns:
        The contents of `results.json`.
    """
    settings = QUICK if quick else Settings()
    experiment = Experiment("iterations", out, settings)

    def run_seeds(name: str, count: int, config: TrainingConfig, build_layer: Any) -> Scores:
        compute = partial(_run_trial, build_layer, config, settings.n_features)
        runs = experiment.run_seeds(f"{name}, {config.batch_size} rows", compute, count)
        scores = report.aggregate_runs(runs, ["covariance", "ratio_to_optimum"])
        return {"deltas": np.mean([run["deltas"] for run in runs], axis=0), **scores}

    def run_iterations(count: int) -> Scores:
        build_layer = partial(build_constraint, "power" if count else "unit_variance", count)
        return run_seeds(f"{count} iterations", settings.n_trials, settings.paper, build_layer)

    def run_gamma(gamma: float, count: int, batch_size: int) -> Scores:
        config = dataclasses.replace(settings.ours, batch_size=batch_size)
        return run_seeds(f"gamma {gamma:g}", count, config, lambda _: Whitening(gamma=gamma))

    by_iterations = {count: run_iterations(count) for count in settings.iterations}
    exact = run_gamma(0, settings.n_trials, settings.ours.batch_size)
    by_gamma = {
        batch_size: {
            gamma: run_gamma(gamma, settings.n_gamma_trials, batch_size)
            for gamma in settings.gammas
            # With gamma=0, `Whitening` rejects a batch too small for a full-rank covariance.
            if gamma or batch_size > settings.n_features + 1
        }
        for batch_size in settings.gamma_batch_sizes
    }

    _print_iterations({**by_iterations, "exact": exact})
    _print_gammas(by_gamma, settings.gammas)
    experiment.save_figure("figure8_slowness", _plot_slowness(by_iterations, exact))
    experiment.save_figure("figure9_covariance", _plot_covariance(by_iterations, exact))
    experiment.save_figure("gamma", _plot_gamma_sweep(by_gamma))
    return experiment.save_summary({"iterations": by_iterations, "exact": exact, "gamma": by_gamma})


def _run_trial(
    build_layer: Callable[[int], Any], config: TrainingConfig, n_features: int, seed: int
) -> dict[str, Any]:
    x = trigonometric_series(seed=seed)
    model = build_network(x.shape[1], n_features, constraint=build_layer(seed))
    config.train_model(model, synthetic.make_sampler_factory(x, seed))
    features = synthetic.compute_raw_output(model, x)
    # With few iterations, Algorithm 1 can return one direction twice, so `features` may lack rank.
    whitened_deltas = delta_values(synthetic.compute_unconstrained_output(model, x), whiten=True)
    optimal_delta = LinearSFA(n_features).fit(x).delta_values_.mean()
    return {
        "deltas": np.sort(delta_values(features)).tolist(),
        "covariance": synthetic.compute_off_diagonal_covariance(features),
        "ratio_to_optimum": whitened_deltas.mean() / optimal_delta,
    }


def _print_iterations(rows: dict[Any, Scores]) -> None:
    cells = []
    for name, row in rows.items():
        ratios = [f"{row['ratio_to_optimum'][key]:.2f}" for key in ("mean", "max")]
        cells.append([name, row["deltas"].mean(), f"{row['covariance']['mean']:.2g}", *ratios])
    header = ["Iterations", "Raw mean Δ", "Covariance", "Whitened Δ ÷ optimum", "Worst trial"]
    print_table("Slowness and decorrelation against the number of power iterations", header, cells)


def _print_gammas(by_gamma: dict[int, dict[float, Scores]], gammas: Sequence[float]) -> None:
    rows = []
    for batch_size, row in by_gamma.items():
        ratios = {g: f"{scores['ratio_to_optimum']['mean']:.2f}" for g, scores in row.items()}
        rows.append([batch_size, *(ratios.get(gamma, "rejected") for gamma in gammas)])
    header = ["Rows per batch", *(f"γ = {gamma:g}" for gamma in gammas)]
    print_table("Whitened Δ ÷ optimum against gamma", header, rows)


def _plot_with_range(ax: Axes, rows: dict[Any, Scores], name: str, label: str) -> None:
    """Plots the mean of the score `name` against the keys of `rows`, and shades its range."""
    mean, low, high = ([row[name][key] for row in rows.values()] for key in ("mean", "min", "max"))
    (line,) = ax.plot(list(rows), mean, "o-", markersize=4, label=label)
    ax.fill_between(list(rows), low, high, color=line.get_color(), alpha=0.2, linewidth=0)


def _label_iteration_axes(ax: Axes, iterations: Sequence[int], ylabel: str) -> None:
    ax.set_xscale("symlog", linthresh=1, linscale=0.3)
    ax.set_xticks(iterations, map(str, iterations))
    ax.set(xlabel="Power iterations (0: unit variance only)", ylabel=ylabel, yscale="log")
    ax.set_xticks([], minor=True)
    ax.set_xlim(-0.2, 1.2 * max(iterations))


def _plot_slowness(by_iterations: dict[int, Scores], exact: Scores) -> Figure:
    figure, (raw_ax, whitened_ax) = create_subplots((11, 4), 1, 2)
    deltas = np.array([row["deltas"] for row in by_iterations.values()])
    colors = colormaps["viridis"](np.linspace(0, 0.9, deltas.shape[1]))
    for number, (curve, color) in enumerate(zip(deltas.T, colors, strict=True), 1):
        raw_ax.plot(list(by_iterations), curve, ".-", color=color, label=f"Feature {number}")
    raw_ax.axhline(exact["deltas"].mean(), label="Exact, mean", **_REFERENCE_STYLE)
    raw_ax.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    raw_ax.set_title("Raw output")
    _label_iteration_axes(raw_ax, list(by_iterations), "Δ")

    _plot_with_range(whitened_ax, by_iterations, "ratio_to_optimum", "Algorithm 1, mean and range")
    whitened_ax.axhline(exact["ratio_to_optimum"]["mean"], label=_EXACT_LABEL, **_REFERENCE_STYLE)
    whitened_ax.legend(frameon=False, loc="lower left", bbox_to_anchor=(0, 0.06))
    whitened_ax.set_title("After exact whitening")
    _label_iteration_axes(whitened_ax, list(by_iterations), "Mean Δ ÷ optimum")
    report.label_log_axis(whitened_ax)
    return figure


def _plot_covariance(by_iterations: dict[int, Scores], exact: Scores) -> Figure:
    figure, ax = create_subplots((6, 4))
    _plot_with_range(ax, by_iterations, "covariance", "Algorithm 1, mean and range")
    ax.axhline(exact["covariance"]["mean"], label=_EXACT_LABEL, **_REFERENCE_STYLE)
    ax.legend(frameon=False)
    _label_iteration_axes(ax, list(by_iterations), "Mean absolute off-diagonal covariance")
    return figure


def _plot_gamma_sweep(by_gamma: dict[int, dict[float, Scores]]) -> Figure:
    figure, ax = create_subplots((6, 4))
    for batch_size, row in by_gamma.items():
        _plot_with_range(ax, row, "ratio_to_optimum", f"{batch_size} rows per batch")
    ax.axhline(1, label="Closed form", **_REFERENCE_STYLE)
    ax.set(xlabel="γ", ylabel="Mean Δ ÷ optimum, after exact whitening", yscale="log")
    report.label_log_axis(ax)
    ax.legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 0.06))
    return figure
