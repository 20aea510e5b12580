"""The published version's linear figure, and its Table 1: training from the greedy solution."""

import dataclasses
import os
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from keras_powersfa.baselines import LayerwiseSFA, convert_to_keras
from keras_powersfa.datasets.trigonometric import trigonometric_series
from keras_powersfa.paper import linear, table1
from keras_powersfa.paper.architectures import (
    build_power_whitening,
    quadratic_network,
    tanh_network,
)
from keras_powersfa.paper.harness.store import Experiment
from keras_powersfa.paper.harness.training import TrainingConfig
from keras_powersfa.paper.synthetic import make_sampler_factory
from keras_powersfa.paper.table1 import MeanAndStd, Trials

NETWORKS = ("quadratic", "tanh")
METHODS = {
    "closed_form": "Closed form",
    "greedy_start": "Greedy start",
    "random_start": "Random start",
}
# The methods of the paper's Table 1, and their mean Δ.
PAPER_DELTAS = {
    "quadratic": {
        "closed_form": MeanAndStd(1.53e-3, 9.0e-5),
        "greedy_start": MeanAndStd(3.35e-4, 4.4e-5),
    },
    "tanh": {"closed_form": MeanAndStd(0.184, 0.006), "greedy_start": MeanAndStd(8.94e-4, 6.0e-5)},
}


@dataclasses.dataclass(frozen=True)
class Settings:
    """Experiment settings, stored in `results.json`. The training lengths and batch sizes are ours.

    The paper's noise is N(0, 0.01). `noise_std` interprets that as a standard deviation, and
    `other_noise_std` as a variance.
    """

    n_steps: int = 10_000
    degree: int = 100
    dimension: int = 500
    noise_std: float = 0.01
    other_noise_std: float = 0.1
    n_iterations: int = 100
    linear_feature_count: int = 6
    linear_training: TrainingConfig = TrainingConfig(steps=8000)  # noqa: RUF009 - frozen
    feature_count: int = 5
    run_count: int = 5
    tanh_width: int = 500
    training: TrainingConfig = TrainingConfig(steps=800)  # noqa: RUF009


QUICK = Settings(
    n_steps=4000,
    degree=40,
    dimension=200,
    linear_training=TrainingConfig(steps=3000, batch_size=256),
    run_count=1,
    tanh_width=200,
    training=TrainingConfig(steps=400, batch_size=256),
)


def run(out: str | os.PathLike[str], quick: bool = False) -> dict[str, Any]:
    """Trains a linear model, and both networks from the greedy solution and from random weights.

    Args:
        out: The output directory for the figures and `results.json`.
        quick: Whether to use one run on a smaller problem, which is not comparable to the paper.

    Returns:
        The contents of `results.json`.
    """
    settings = QUICK if quick else Settings()
    experiment = Experiment("warm_start", out, settings)
    summary = {"linear": _run_linear_trials(experiment, settings)}

    def run_table(noise_std: float, methods: Iterable[str]) -> Trials:
        trials: Trials = {}
        for seed in range(settings.run_count):
            for network in NETWORKS:
                for method in methods:
                    key = f"noise {noise_std}, {network}, {method}, run {seed + 1}"
                    compute = partial(_run_trial, settings, noise_std, network, method, seed)
                    trial = experiment.run_trial(key, compute, seed=seed)
                    trials.setdefault((network, method), []).append(trial)
        return trials

    trials = run_table(settings.noise_std, METHODS)
    other_noise_trials = run_table(settings.other_noise_std, ("closed_form", "greedy_start"))

    size_note = " at quick size, not the paper's problem" if quick else ""
    for name, noise_std, table in (
        ("table1", settings.noise_std, trials),
        ("other_noise", settings.other_noise_std, other_noise_trials),
    ):
        title = (
            f"Published Table 1{size_note}: mean Δ of {settings.feature_count} features, "
            f"noise of standard deviation {noise_std}"
        )
        table1.print_scores(title, table, METHODS, PAPER_DELTAS, ".2e")
        summary[name] = table1.summarize_trials(table)
    experiment.save_figure("warm_start_features", table1.plot_features(trials, METHODS), dpi=100)
    labels = {method: title for method, title in METHODS.items() if method != "closed_form"}
    experiment.save_figure("warm_start_training", table1.plot_training_curves(trials, labels))
    return experiment.finish(summary)


def _get_series_options(settings: Settings) -> dict[str, Any]:
    return {"degree": settings.degree, "dimension": settings.dimension, "include_sines": False}


def _run_linear_trials(experiment: Experiment, settings: Settings) -> dict[str, Any]:
    x = trigonometric_series(
        settings.n_steps,
        step_size=2 * np.pi / settings.n_steps,
        noise_std=settings.noise_std,
        **_get_series_options(settings),
    )
    linear_settings = linear.Settings(
        n_iterations=settings.n_iterations,
        feature_weights=(1,) * settings.linear_feature_count,
        paper=settings.linear_training,
    )
    names = ("unconstrained", "unit_variance", "power_zca", "closed_form")
    trials = linear.run_constraint_trials(experiment, x, names, linear_settings)
    summary = linear.summarize_constraints(trials)
    linear.print_constraint_summary(summary)
    experiment.save_figure("published_linear_features", linear.plot_features(trials, len(x)))
    experiment.save_figure("published_linear_covariance", linear.plot_covariances(trials))
    return summary


def _run_trial(
    settings: Settings, noise_std: float, network: str, method: str, seed: int
) -> dict[str, Any]:
    x_train, x_test = table1.generate_distorted_series(
        settings.n_steps, noise_std=noise_std, seed=seed, **_get_series_options(settings)
    )
    if network == "quadratic":
        baseline = LayerwiseSFA(settings.feature_count, unit_norm=True)
        build_network = partial(quadratic_network)
    else:
        widths = (settings.tanh_width,) * 3
        baseline = LayerwiseSFA(settings.feature_count, nonlinearity="tanh", widths=widths)
        build_network = partial(tanh_network, width=settings.tanh_width)
    if method == "closed_form":
        return table1.score_baseline(baseline.fit(x_train), x_train, x_test)

    whitening = build_power_whitening(settings.n_iterations, seed, "power_zca")
    if method == "random_start":
        model = build_network(settings.dimension, settings.feature_count, constraint=whitening)
    else:
        model = convert_to_keras(baseline.fit(x_train), whitening=whitening)
    loss = settings.training.train_model(model, make_sampler_factory(x_train, seed))
    return {**table1.score_model(model, x_train, x_test), "loss": np.array(loss)}
