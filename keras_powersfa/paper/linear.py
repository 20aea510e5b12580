"""Figures 1 and 2: what a linear model learns under each constraint."""

import dataclasses
import os
from collections.abc import Iterable
from functools import partial
from typing import Any

import keras
import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from keras_powersfa import SeriesBatches, SlownessLoss, Whitening, calibrate, delta_values, plots
from keras_powersfa.baselines import LinearSFA
from keras_powersfa.datasets.trigonometric import trigonometric_series
from keras_powersfa.paper.architectures import build_linear_network, build_power_whitening
from keras_powersfa.paper.harness.report import create_figure, print_table
from keras_powersfa.paper.harness.store import Experiment
from keras_powersfa.paper.harness.training import TrainingConfig
from keras_powersfa.paper.synthetic import (
    build_unit_variance_layer,
    compute_off_diagonal_covariance,
    compute_raw_output,
    make_sampler_factory,
)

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
    noise_std: float = 0.1
    n_iterations: int = 60
    feature_weights: tuple[float, ...] = (5, 4, 3, 2, 1)
    paper: TrainingConfig = TrainingConfig(steps=16_000)  # noqa: RUF009 - frozen
    ours: TrainingConfig = TrainingConfig(steps=4000, learning_rate=0.03, clipnorm=1)  # noqa: RUF009
    seed: int = 0


QUICK = Settings(
    paper=TrainingConfig(steps=12_000),
    ours=TrainingConfig(steps=1500, learning_rate=0.03, clipnorm=1),
)


def run(out: str | os.PathLike[str], quick: bool = False) -> dict[str, Any]:
    """Trains the linear model under each constraint and compares it with the closed form.

    Args:
        out: The output directory for the figures and `results.json`.
        quick: Whether to train for fewer steps.

    Returns:
        The contents of `results.json`.
    """
    settings = QUICK if quick else Settings()
    experiment = Experiment("linear", out, settings)
    x = trigonometric_series(
        settings.n_steps,
        degree=settings.degree,
        dimension=settings.dimension,
        noise_std=settings.noise_std,
        seed=settings.seed,
    )
    names = ("unconstrained", "unit_variance", "power", "exact", "closed_form")
    trials = run_constraint_trials(experiment, x, names, settings)
    summary = summarize_constraints(trials)
    print_constraint_summary(summary)
    experiment.save_figure("figure1_features", plot_features(trials, _PLOTTED_STEP_COUNT))
    experiment.save_figure("figure2_covariance", plot_covariances(trials))
    return experiment.finish(summary)


def run_constraint_trials(
    experiment: Experiment, x: NDArray[np.float64], names: Iterable[str], settings: Settings
) -> dict[str, dict[str, Any]]:
    """Returns the features and Δ-values under each constraint in `names`, keys of `TITLES`."""
    return {
        name: experiment.run_trial(name, partial(_run_trial, name, x, settings), seed=settings.seed)
        for name in names
    }


def summarize_constraints(trials: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    optimal_delta = np.mean(trials["closed_form"]["deltas"])
    return {
        name: {
            "deltas": trial["deltas"],
            "mean_delta": np.mean(trial["deltas"]),
            "ratio_to_closed_form": np.mean(trial["deltas"]) / optimal_delta,
            "mean_variance": trial["features"].var(axis=0).mean(),
            "off_diagonal_covariance": compute_off_diagonal_covariance(trial["features"]),
        }
        for name, trial in trials.items()
    }


def _run_trial(name: str, x: NDArray[np.float64], settings: Settings) -> dict[str, Any]:
    n_features = len(settings.feature_weights)
    if name == "closed_form":
        features = LinearSFA(n_features).fit_transform(x)
    else:
        model = build_linear_network(
            x.shape[1], n_features, constraint=_build_constraint(name, settings)
        )
        # Feature weights order the outputs only under Algorithm 1; "exact" uses `calibrate`.
        loss = SlownessLoss(settings.feature_weights if name == "power" else None)
        config = settings.ours if name == "exact" else settings.paper
        config.train_model(model, make_sampler_factory(x, settings.seed), loss)
        if name == "exact":
            calibrate(model, SeriesBatches(x))
            features = model.predict(x, batch_size=len(x), verbose=0)
        else:
            features = compute_raw_output(model, x)
        if name == "power_zca":
            # Order by a rotation, which unlike `calibrate` keeps the whitening's error.
            steps = np.diff(features, axis=0)
            features = features @ np.linalg.eigh(steps.T @ steps).eigenvectors
    return {"features": features, "deltas": delta_values(features).tolist()}


def _build_constraint(name: str, settings: Settings) -> keras.layers.Layer:
    if name == "unconstrained":
        return keras.layers.Identity()
    if name == "unit_variance":
        return build_unit_variance_layer()
    if name in ("power", "power_zca"):
        return build_power_whitening(settings.n_iterations, settings.seed, name)
    return Whitening()


def print_constraint_summary(summary: dict[str, dict[str, Any]]) -> None:
    delta_headers = [f"Δ{index + 1}" for index in range(len(summary["closed_form"]["deltas"]))]
    print_table(
        "Δ-values (lower is slower), and the mean absolute covariance between features",
        ["Setting", *delta_headers, "Mean Δ", "÷ closed form", "Covariance"],
        [
            [
                TITLES[name],
                *(f"{delta:.3g}" for delta in row["deltas"]),
                row["mean_delta"],
                f"{row['ratio_to_closed_form']:.4f}",
                f"{row['off_diagonal_covariance']:.3f}",
            ]
            for name, row in summary.items()
        ],
    )


def plot_features(trials: dict[str, dict[str, Any]], step_count: int) -> Figure:
    figure = create_figure(14, 4)
    for ax, (name, trial) in zip(figure.subplots(1, len(trials)), trials.items(), strict=True):
        # Use a fixed `spacing`: autoscaling would magnify the collapsed features.
        plotted_features = trial["features"][:step_count]
        plots.plot_features(plotted_features, deltas=trial["deltas"], spacing=4, ax=ax)
        ax.set_title(TITLES[name])
    return figure


def plot_covariances(trials: dict[str, dict[str, Any]]) -> Figure:
    panel_size = 0.6 * len(trials["closed_form"]["deltas"])
    figure = create_figure(panel_size * len(trials), panel_size + 0.2)
    axes = figure.subplots(1, len(trials))
    for ax, (name, trial) in zip(axes, trials.items(), strict=True):
        plots.plot_covariance(trial["features"], colorbar=ax is axes[-1], ax=ax)
        ax.set_title(TITLES[name])
    return figure
