"""The published version's linear figure, and its Table 1: training from the greedy solution."""

import dataclasses
import itertools
from functools import partial
from typing import Any

import numpy as np

from keras_powersfa.baselines import LayerwiseSFA, convert_to_keras
from keras_powersfa.datasets.trigonometric import trigonometric_series
from keras_powersfa.paper import architectures, linear, table1
from keras_powersfa.paper.harness.store import Experiment, PathLike
from keras_powersfa.paper.harness.training import TrainingConfig

NETWORKS = ("quadratic", "tanh")
METHODS = {
    "closed_form": "Closed form",
    "greedy_start": "Greedy start",
    "random_start": "Random start",
}
# The methods of the paper's Table 1, and their mean Δ.
PAPER_DELTAS = {
    ("quadratic", "closed_form"): "1.53e-03 ± 9.0e-05",
    ("quadratic", "greedy_start"): "3.35e-04 ± 4.4e-05",
    ("tanh", "closed_form"): "1.84e-01 ± 6.0e-03",
    ("tanh", "greedy_start"): "8.94e-04 ± 6.0e-05",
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

    def get_series_options(self, noise_std: float) -> dict[str, Any]:
        sizes = {"degree": self.degree, "dimension": self.dimension}
        return {**sizes, "noise_std": noise_std, "include_sines": False}


QUICK = Settings(
    n_steps=4000,
    degree=40,
    dimension=200,
    linear_training=TrainingConfig(steps=3000, batch_size=256),
    run_count=1,
    tanh_width=200,
    training=TrainingConfig(steps=400, batch_size=256),
)


def run_experiment(out: PathLike, quick: bool = False) -> dict[str, Any]:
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
    size_note = " at quick size, not the paper's problem" if quick else ""

    def run_table(name: str, noise_std: float, methods: list[str]) -> table1.Trials:
        trials = {}
        for network, method in itertools.product(NETWORKS, methods):
            compute = partial(_run_trial, settings, noise_std, network, method)
            key = f"noise {noise_std}, {network}, {method}"
            trials[network, method] = experiment.run_seeds(key, compute, settings.run_count)
        title = (
            f"Published Table 1{size_note}: mean Δ of {settings.feature_count} features, "
            f"noise of standard deviation {noise_std}"
        )
        summary[name] = table1.report_trials(title, trials, METHODS, PAPER_DELTAS, ".2e")
        return trials

    trials = run_table("table1", settings.noise_std, list(METHODS))
    run_table("other_noise", settings.other_noise_std, ["closed_form", "greedy_start"])
    experiment.save_figure("warm_start_features", table1.plot_features(trials, METHODS), dpi=100)
    labels = {method: title for method, title in METHODS.items() if method != "closed_form"}
    experiment.save_figure("warm_start_training", table1.plot_training_curves(trials, labels))
    return experiment.save_summary(summary)


def _run_linear_trials(experiment: Experiment, settings: Settings) -> dict[str, Any]:
    options = settings.get_series_options(settings.noise_std)
    x = trigonometric_series(settings.n_steps, step_size=2 * np.pi / settings.n_steps, **options)
    linear_settings = linear.Settings(
        n_iterations=settings.n_iterations,
        feature_weights=(1,) * settings.linear_feature_count,
        paper=settings.linear_training,
    )
    names = ("unconstrained", "unit_variance", "power_zca", "closed_form")
    figure_names = "published_linear_features", "published_linear_covariance"
    return linear.compare_constraints(experiment, x, names, linear_settings, figure_names, len(x))


def _run_trial(
    settings: Settings, noise_std: float, network: str, method: str, seed: int
) -> dict[str, Any]:
    options = settings.get_series_options(noise_std)
    series = table1.generate_distorted_series(settings.n_steps, seed=seed, **options)
    if network == "quadratic":
        baseline = LayerwiseSFA(settings.feature_count, unit_norm=True)
        build_model = partial(architectures.build_quadratic_network)
    else:
        widths = (settings.tanh_width,) * 3
        baseline = LayerwiseSFA(settings.feature_count, nonlinearity="tanh", widths=widths)
        build_model = partial(architectures.build_tanh_network, width=settings.tanh_width)
    if method == "closed_form":
        return table1.run_greedy_trial(baseline, series)

    whitening = architectures.build_constraint("power_zca", settings.n_iterations, seed)
    if method == "random_start":
        model = build_model(settings.dimension, settings.feature_count, constraint=whitening)
    else:
        model = convert_to_keras(baseline.fit(series[0]), whitening=whitening)
    return table1.run_gradient_trial(model, settings.training, series, seed)
