"""Figures 1 and 2: what a linear model learns under each constraint."""

import dataclasses
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from keras_powersfa import SeriesBatches, SlownessLoss, calibrate, delta_values, plots
from keras_powersfa.baselines import LinearSFA
from keras_powersfa.datasets.trigonometric import trigonometric_series
from keras_powersfa.paper import synthetic
from keras_powersfa.paper.architectures import build_constraint, build_network
from keras_powersfa.paper.harness.report import create_subplots, print_table
from keras_powersfa.paper.harness.store import Experiment, PathLike
from keras_powersfa.paper.harness.training import TrainingConfig

TITLES = {
    "unconstrained": "No constraint",
    "unit_variance": "Unit variance",
    "power": "Algorithm 1",
    "power_zca": "Symmetric power whitening",
    "exact": "Ours: exact whitening",
    "closed_form": "Closed form (MDP)",
}
_PLOTTED_STEP_COUNT = 100


@dataclasses.dataclass(frozen=True)
class Settings:
    """Experiment settings. The data, `n_iterations` and `paper`'s learning rate are the paper's."""

    n_steps: int = 5000
    degree: int = 30
    dimension: int = 100
    n_iterations: int = 60
    feature_weights: tuple[float, ...] = (5, 4, 3, 2, 1)
    paper: TrainingConfig = TrainingConfig(steps=16_000)  # noqa: RUF009 - frozen
    ours: TrainingConfig = TrainingConfig(steps=4000, learning_rate=0.03, clipnorm=1)  # noqa: RUF009


QUICK = Settings(
    paper=TrainingConfig(steps=12_000),
    ours=TrainingConfig(steps=1500, learning_rate=0.03, clipnorm=1),
)


def run_experiment(out: PathLike, quick: bool = False) -> dict[str, Any]:
    """Trains the linear model under each constraint and compares it with the closed form.

    Args:
        out: The output directory for the figures and `results.json`.
        quick: Whether to train for fewer steps.

    Returns:
        The contents of `results.json`.
    """
    settings = QUICK if quick else Settings()
    experiment = Experiment("linear", out, settings)
    x = trigonometric_series(settings.n_steps, degree=settings.degree, dimension=settings.dimension)
    names = ("unconstrained", "unit_variance", "power", "exact", "closed_form")
    figure_names = "figure1_features", "figure2_covariance"
    summary = compare_constraints(experiment, x, names, settings, figure_names, _PLOTTED_STEP_COUNT)
    return experiment.save_summary(summary)


def compare_constraints(
    experiment: Experiment,
    x: np.ndarray,
    names: Iterable[str],
    settings: Settings,
    figure_names: tuple[str, str],
    step_count: int,
) -> dict[str, Any]:
    """Trains under each constraint in `names`, keys of `TITLES`, and returns the printed scores.

    The two figures show the first `step_count` rows of the features, and their covariance.
    """
    trials = {n: experiment.run_trial(n, partial(_run_trial, n, x, settings)) for n in names}
    optimal_delta, summary, rows = np.mean(trials["closed_form"]["deltas"]), {}, []
    for name, trial in trials.items():
        deltas, features = trial["deltas"], trial["features"]
        mean_delta = np.mean(deltas)
        covariance = synthetic.compute_off_diagonal_covariance(features)
        summary[name] = {
            "deltas": deltas,
            "mean_delta": mean_delta,
            "ratio_to_closed_form": mean_delta / optimal_delta,
            "mean_variance": features.var(axis=0).mean(),
            "off_diagonal_covariance": covariance,
        }
        scores = mean_delta, f"{mean_delta / optimal_delta:.4f}", f"{covariance:.3f}"
        rows.append([TITLES[name], *(f"{delta:.3g}" for delta in deltas), *scores])
    title = "Δ-values (lower is slower), and the mean absolute covariance between features"
    delta_headers = [f"Δ{index + 1}" for index in range(len(deltas))]
    print_table(title, ["Setting", *delta_headers, "Mean Δ", "÷ closed form", "Covariance"], rows)
    for name, figure in zip(figure_names, _plot_trials(trials, step_count), strict=True):
        experiment.save_figure(name, figure)
    return summary


def _run_trial(name: str, x: np.ndarray, settings: Settings) -> dict[str, Any]:
    n_features = len(settings.feature_weights)
    if name == "closed_form":
        features = LinearSFA(n_features).fit_transform(x)
    else:
        constraint = build_constraint(name, settings.n_iterations, seed=0)
        model = build_network(x.shape[1], n_features, constraint=constraint)
        # Feature weights order the outputs only under Algorithm 1; "exact" uses `calibrate`.
        loss = SlownessLoss(settings.feature_weights if name == "power" else None)
        config = settings.ours if name == "exact" else settings.paper
        config.train_model(model, synthetic.make_sampler_factory(x, seed=0), loss)
        if name == "exact":
            calibrate(model, SeriesBatches(x))
            features = model.predict(x, batch_size=len(x), verbose=0)
        else:
            features = synthetic.compute_raw_output(model, x)
        if name == "power_zca":
            # Order by a rotation, which unlike `calibrate` keeps the whitening's error.
            steps = np.diff(features, axis=0)
            features = features @ np.linalg.eigh(steps.T @ steps).eigenvectors
    return {"features": features, "deltas": delta_values(features).tolist()}


def _plot_trials(trials: dict[str, dict[str, Any]], step_count: int) -> tuple[Figure, Figure]:
    size = 0.6 * len(trials["closed_form"]["deltas"])
    feature_figure, feature_axes = create_subplots((14, 4), 1, len(trials))
    matrix_figure, matrix_axes = create_subplots((size * len(trials), size + 0.2), 1, len(trials))
    for feature_ax, matrix_ax, name in zip(feature_axes, matrix_axes, trials, strict=True):
        features, deltas = trials[name]["features"], trials[name]["deltas"]
        # Use a fixed `spacing`: autoscaling would magnify the collapsed features.
        plots.plot_features(features[:step_count], deltas=deltas, spacing=4, ax=feature_ax)
        plots.plot_covariance(features, colorbar=matrix_ax is matrix_axes[-1], ax=matrix_ax)
        feature_ax.set_title(TITLES[name])
        matrix_ax.set_title(TITLES[name])
    return feature_figure, matrix_figure
