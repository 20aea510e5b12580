"""The data, scores and figures of Table 1, shared by its review and published versions."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import keras
import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from keras_powersfa import SeriesBatches, calibrate, delta_values, plots
from keras_powersfa.baselines import LayerwiseSFA
from keras_powersfa.datasets.trigonometric import distort, trigonometric_series
from keras_powersfa.paper.harness import report
from keras_powersfa.paper.harness.report import Runs, aggregate_runs, create_subplots
from keras_powersfa.paper.harness.training import TrainingConfig
from keras_powersfa.paper.synthetic import compute_raw_output, make_sampler_factory

_DELTA_TITLES = {
    "raw_delta": "Raw",
    "whitened_delta": "Whitened",
    "fresh_noise_delta": "Fresh noise",
}
_PLOTTED_POINT_COUNT = 5000

Trials = dict[tuple[str, str], Runs]
"""The scores of each run, by network and method."""


def generate_distorted_series(n_steps: int, **options: Any) -> list[np.ndarray]:
    """Returns one period of the distorted `trigonometric_series`, twice, with independent noise."""
    generate = partial(trigonometric_series, n_steps, step_size=2 * np.pi / n_steps, **options)
    return [distort(generate(noise_seed=seed)) for seed in (0, 1)]


def run_greedy_trial(baseline: LayerwiseSFA, series: list[np.ndarray]) -> dict[str, Any]:
    """Fits `baseline` on the first of the two `series`, and returns its scores."""
    features, test_features = map(baseline.fit(series[0]).transform, series)
    return _compute_scores(features, features, test_features)


def run_gradient_trial(
    model: keras.Sequential, config: TrainingConfig, series: list[np.ndarray], seed: int
) -> dict[str, Any]:
    """Trains and calibrates `model` on the first of the two `series`, and returns its scores."""
    loss = config.train_model(model, make_sampler_factory(series[0], seed))
    raw_features = compute_raw_output(model, series[0])
    calibrate(model, SeriesBatches(series[0]))
    features, test_features = (model.predict(x, batch_size=2000, verbose=0) for x in series)
    return _compute_scores(raw_features, features, test_features) | {"loss": np.array(loss)}


def _compute_scores(
    raw_features: np.ndarray, features: np.ndarray, test_features: np.ndarray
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


def report_trials(
    title: str, trials: Trials, titles: Mapping[str, str], paper_deltas: Any, number_format: str
) -> dict[str, dict[str, Any]]:
    """Prints a row per network and method, under its entry in `titles` if it has one.

    `paper_deltas` has the paper's values, by network and method. Returns the scores' statistics.
    """
    summary: dict[str, dict[str, Any]] = {}
    rows = {}
    for (network, method), runs in trials.items():
        summary.setdefault(network, {})[method] = aggregate_runs(runs, [*_DELTA_TITLES, "kurtosis"])
        rows[network, titles.get(method, method), paper_deltas.get((network, method), "")] = runs
    columns = {key: (name, number_format) for key, name in _DELTA_TITLES.items()}
    columns["kurtosis"] = "Kurtosis", ".0f"
    report.print_runs(title, ["Network", "Training", "Paper"], rows, columns, ddof=0)
    return summary


def plot_features(trials: Trials, titles: Mapping[str, str]) -> Figure:
    """Plots the first run's features: a row per network, and a column per method in `titles`."""
    networks = _get_networks(trials)
    size = 13 / 3 * len(titles), 7.5
    figure, axes = create_subplots(size, len(networks), len(titles), squeeze=False)
    for row_axes, network in zip(axes, networks, strict=True):
        for ax, (method, title) in zip(row_axes, titles.items(), strict=True):
            first = trials[network, method][0]
            features, times = first["features"], first["times"]
            plots.plot_features(features, times=times, deltas=first["feature_deltas"], ax=ax)
            ax.set_xlabel("$t$")
            ax.set_title(
                f"{title}, {network} network\nmean Δ {first['whitened_delta']:#.2g}, "
                f"fresh noise {first['fresh_noise_delta']:#.2g}"
            )
    return figure


def plot_training_curves(trials: Trials, labels: Mapping[str, str]) -> Figure:
    """Plots the mean loss of each method in `labels`, and the Δ of the method "closed_form"."""
    networks = _get_networks(trials)
    figure, _ = create_subplots((10, 4.4), 1, len(networks), sharey=True)
    for ax, network in zip(figure.axes, networks, strict=True):
        curves = {}
        for method, label in labels.items():
            runs = trials[network, method]
            test_delta = np.mean([run["fresh_noise_delta"] for run in runs])
            loss = np.mean([trial["loss"] / len(trial["feature_deltas"]) for trial in runs], axis=0)
            curves[f"{label} (fresh noise: {test_delta:#.2g})"] = loss
        greedy_delta = np.mean([run["whitened_delta"] for run in trials[network, "closed_form"]])
        ax.axhline(greedy_delta, color="0.35", linestyle="--", label="Closed form")
        plots.plot_history(curves, ax=ax)
        report.label_log_axis(ax)
        ax.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.17))
        ax.set_title(f"The {network} network")
        ax.set(xlabel="Hundreds of steps", ylabel="Mean Δ per batch")
    return figure


def _get_networks(trials: Trials) -> list[str]:
    return list(dict.fromkeys(network for network, _ in trials))
