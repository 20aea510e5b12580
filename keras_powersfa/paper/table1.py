"""The data, scores and figures of Table 1, shared by its review and published versions."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy import stats

from keras_powersfa import SeriesBatches, calibrate, delta_values, plots
from keras_powersfa.baselines import LayerwiseSFA
from keras_powersfa.datasets.trigonometric import distort, trigonometric_series
from keras_powersfa.paper.harness.report import create_figure, label_log_axis, print_table
from keras_powersfa.paper.synthetic import compute_raw_output

_DELTA_SCORES = ("raw_delta", "whitened_delta", "fresh_noise_delta")
_SCORES = (*_DELTA_SCORES, "kurtosis")
_PLOTTED_POINT_COUNT = 5000

Trials = dict[tuple[str, str], list[dict[str, Any]]]
"""The scores of each run, by network and method."""


class MeanAndStd(NamedTuple):
    mean: float
    std: float


def generate_distorted_series(n_steps: int, **options: Any) -> list[NDArray[np.float64]]:
    """Returns one period of the distorted `trigonometric_series`, twice, with independent noise."""
    step_size = 2 * np.pi / n_steps
    return [
        distort(trigonometric_series(n_steps, step_size=step_size, noise_seed=seed, **options))
        for seed in (0, 1)
    ]


def score_baseline(
    baseline: LayerwiseSFA, x_train: NDArray[Any], x_test: NDArray[Any]
) -> dict[str, Any]:
    features = baseline.transform(x_train)
    return _compute_scores(features, features, baseline.transform(x_test))


def score_model(
    model: keras.Sequential, x_train: NDArray[Any], x_test: NDArray[Any]
) -> dict[str, Any]:
    """Calibrates the trained `model`, and returns its scores."""
    raw_features = compute_raw_output(model, x_train)
    calibrate(model, SeriesBatches(x_train))
    features = model.predict(x_train, batch_size=2000, verbose=0)
    test_features = model.predict(x_test, batch_size=2000, verbose=0)
    return _compute_scores(raw_features, features, test_features)


def _compute_scores(
    raw_features: NDArray[Any], features: NDArray[Any], test_features: NDArray[Any]
) -> dict[str, Any]:
    stride = max(1, len(features) // _PLOTTED_POINT_COUNT)
    return {
        "raw_delta": delta_values(raw_features).mean(),
        "whitened_delta": delta_values(features, whiten=True).mean(),
        # Whiten again, so that a smaller variance on the test data does not lower Δ.
        "fresh_noise_delta": delta_values(test_features, whiten=True).mean(),
        "kurtosis": stats.kurtosis(features, fisher=False).mean(),
        "feature_deltas": delta_values(features).tolist(),
        "features": features[::stride].astype("float32"),
        "times": np.linspace(0, 2 * np.pi, len(features), endpoint=False)[::stride],
    }


def _aggregate_scores(runs: list[dict[str, Any]]) -> dict[str, dict[str, float]]:
    values = {score: [trial[score] for trial in runs] for score in _SCORES}
    return {score: {"mean": np.mean(v), "std": np.std(v)} for score, v in values.items()}


def summarize_trials(trials: Trials) -> dict[str, dict[str, Any]]:
    summary: dict[str, dict[str, Any]] = {}
    for (network, name), runs in trials.items():
        summary.setdefault(network, {})[name] = _aggregate_scores(runs)
    return summary


def print_scores(
    title: str,
    trials: Trials,
    titles: Mapping[str, str],
    paper_deltas: Mapping[str, Mapping[str, MeanAndStd]],
    number_format: str,
) -> None:
    """Prints a row per network and method, under its entry in `titles` if it has one."""
    rows = []
    for (network, method), runs in trials.items():
        statistics = _aggregate_scores(runs)
        paper = paper_deltas[network].get(method)
        template = "{mean:{spec}} ± {std:{spec}}"
        own_template = template if len(runs) > 1 else "{mean:{spec}}"
        rows.append(
            [
                network,
                titles.get(method, method),
                template.format(**paper._asdict(), spec=number_format) if paper else "",
                *(own_template.format(**statistics[s], spec=number_format) for s in _DELTA_SCORES),
                f"{statistics['kurtosis']['mean']:.0f}",
            ]
        )
    header = ["Network", "Training", "Paper", "Raw", "Whitened", "Fresh noise", "Kurtosis"]
    print_table(title, header, rows)


def plot_features(trials: Trials, titles: Mapping[str, str]) -> Figure:
    """Plots the first run's features: a row per network, and a column per method in `titles`."""
    networks = _get_networks(trials)
    figure = create_figure(13 / 3 * len(titles), 7.5)
    axes = figure.subplots(len(networks), len(titles), squeeze=False)
    for row_axes, network in zip(axes, networks, strict=True):
        for ax, (method, title) in zip(row_axes, titles.items(), strict=True):
            first = trials[network, method][0]
            plots.plot_features(
                first["features"], times=first["times"], deltas=first["feature_deltas"], ax=ax
            )
            ax.set_xlabel("$t$")
            ax.set_title(
                f"{title}, {network} network\nmean Δ {first['whitened_delta']:#.2g}, "
                f"fresh noise {first['fresh_noise_delta']:#.2g}"
            )
    return figure


def plot_training_curves(trials: Trials, labels: Mapping[str, str]) -> Figure:
    """Plots the mean loss of each method in `labels`, and the Δ of the method "closed_form"."""
    networks = _get_networks(trials)
    figure = create_figure(10, 4.4)
    axes = figure.subplots(1, len(networks), sharey=True, squeeze=False).flat
    for ax, network in zip(axes, networks, strict=True):
        curves = {}
        for method, label in labels.items():
            runs = trials[network, method]
            test_delta = _aggregate_scores(runs)["fresh_noise_delta"]["mean"]
            loss = np.mean([trial["loss"] / len(trial["feature_deltas"]) for trial in runs], axis=0)
            curves[f"{label} (fresh noise: {test_delta:#.2g})"] = loss
        greedy_delta = _aggregate_scores(trials[network, "closed_form"])["whitened_delta"]["mean"]
        ax.axhline(greedy_delta, color="0.35", linestyle="--", label="Closed form")
        plots.plot_history(curves, ax=ax)
        label_log_axis(ax)
        ax.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.17))
        ax.set(
            title=f"The {network} network", xlabel="Hundreds of steps", ylabel="Mean Δ per batch"
        )
    return figure


def _get_networks(trials: Trials) -> list[str]:
    return list(dict.fromkeys(network for network, _ in trials))
