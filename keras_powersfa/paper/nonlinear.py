"""Table 1: greedy layer-wise SFA against end-to-end training of the same two networks."""

import dataclasses
import os
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from keras_powersfa.baselines import LayerwiseSFA
from keras_powersfa.paper import table1
from keras_powersfa.paper.architectures import (
    build_power_whitening,
    quadratic_network,
    tanh_network,
)
from keras_powersfa.paper.harness.store import Experiment
from keras_powersfa.paper.harness.training import TrainingConfig
from keras_powersfa.paper.synthetic import make_sampler_factory
from keras_powersfa.paper.table1 import MeanAndStd, Trials

NETWORKS = {"quadratic": quadratic_network, "tanh": tanh_network}
METHODS = {"closed_form": "Closed form", "power": "Algorithm 1", "best": "Best settings"}
# The mean Δ in the paper's Table 1. Its raw and whitened rows agree to three digits.
PAPER_DELTAS = {
    "quadratic": {
        "closed_form": MeanAndStd(0.3435, 0.00354),
        "power": MeanAndStd(0.09744, 0.0167),
    },
    "tanh": {"closed_form": MeanAndStd(0.8562, 0.00679), "power": MeanAndStd(0.2755, 0.09891)},
}
CLOSED_FORM_OPTIONS: dict[str, dict[str, Any]] = {
    "quadratic": {"nonlinearity": "quadratic", "unit_norm": True},
    "tanh": {"nonlinearity": "tanh"},
}
# Other interpretations of the paper, as overrides of CLOSED_FORM_OPTIONS or of `noise_std`.
INTERPRETATIONS: dict[str, dict[str, dict[str, Any]]] = {
    "quadratic": {
        "noise of standard deviation 0.01": {"noise_std": 0.01},
        "no unit norm": {"unit_norm": False},
        "no unit norm, one more stage": {"unit_norm": False, "widths": (33,) * 4},
    },
    "tanh": {
        "noise of standard deviation 0.01": {"noise_std": 0.01},
        "one more stage": {"widths": (100,) * 4},
    },
}


@dataclasses.dataclass(frozen=True)
class Settings:
    """Experiment settings. The field names are stored in `results.json`.

    The data, `n_runs`, `n_iterations` and the learning rate of `power` are the paper's.
    `best` and `best_dropout` were tuned on the data of seed 100, which no run uses.
    `other_readings` enables the trials in `INTERPRETATIONS`.
    """

    n_steps: int = 100_000
    degree: int = 300
    noise_std: float = 0.1
    n_features: int = 5
    n_runs: int = 5
    n_iterations: int = 100
    power: TrainingConfig = TrainingConfig(steps=10_000)  # noqa: RUF009 - frozen
    best: TrainingConfig = TrainingConfig(steps=10_000, learning_rate=0.004, clipnorm=1)  # noqa: RUF009
    best_dropout: float = 0.05
    other_readings: bool = True


QUICK = Settings(
    n_steps=10_000,
    degree=60,
    n_runs=1,
    power=TrainingConfig(steps=750, batch_size=192),
    best=TrainingConfig(steps=750, batch_size=192, learning_rate=0.004, clipnorm=1),
    other_readings=False,
)


def run(out: str | os.PathLike[str], quick: bool = False) -> dict[str, Any]:
    """Trains both Appendix B networks greedily, with Algorithm 1, and with our best settings.

    Args:
        out: The output directory for the figures and `results.json`.
        quick: Whether to use one run on a shorter series, which is not comparable to the paper.

    Returns:
        The contents of `results.json`.
    """
    settings = QUICK if quick else Settings()
    experiment = Experiment("nonlinear", out, settings)

    def run_seeds(
        network: str, name: str, compute: partial[dict[str, Any]]
    ) -> list[dict[str, Any]]:
        return [
            experiment.run_trial(
                f"{network}, {name}, run {seed + 1}", partial(compute, seed), seed=seed
            )
            for seed in range(settings.n_runs)
        ]

    trials: Trials = {}
    for network in NETWORKS:
        for method in METHODS:
            if method == "closed_form":
                compute = partial(_run_greedy_trial, settings, CLOSED_FORM_OPTIONS[network])
            else:
                compute = partial(_run_gradient_trial, settings, network, method)
            trials[network, method] = run_seeds(network, method, compute)
    interpretations: Trials = {}
    for network in NETWORKS if settings.other_readings else ():
        for name, overrides in INTERPRETATIONS[network].items():
            options = {**CLOSED_FORM_OPTIONS[network], **overrides}
            varied_settings = dataclasses.replace(
                settings, noise_std=options.pop("noise_std", settings.noise_std)
            )
            interpretations[network, name] = run_seeds(
                network, name, partial(_run_greedy_trial, varied_settings, options)
            )

    size_note = " at quick size, an easier problem than the paper's" if quick else ""
    title = f"Table 1{size_note}: mean Δ of {settings.n_features} features"
    table1.print_scores(title, trials, METHODS, PAPER_DELTAS, ".4f")
    if interpretations:
        title = "The closed form under other interpretations of the paper"
        paper_deltas = {
            network: dict.fromkeys(names, PAPER_DELTAS[network]["closed_form"])
            for network, names in INTERPRETATIONS.items()
        }
        table1.print_scores(title, interpretations, METHODS, paper_deltas, ".4f")
    experiment.save_figure("table1_features", table1.plot_features(trials, METHODS), dpi=100)
    labels = {"power": METHODS["power"], "best": f"{METHODS['best']}, under dropout"}
    experiment.save_figure("table1_training", table1.plot_training_curves(trials, labels))
    return experiment.finish(
        {
            "table1": table1.summarize_trials(trials),
            "other_readings": table1.summarize_trials(interpretations),
        }
    )


def _generate_series(settings: Settings, seed: int) -> list[NDArray[np.float64]]:
    return table1.generate_distorted_series(
        settings.n_steps, degree=settings.degree, noise_std=settings.noise_std, seed=seed
    )


def _run_greedy_trial(settings: Settings, options: dict[str, Any], seed: int) -> dict[str, Any]:
    x_train, x_test = _generate_series(settings, seed)
    baseline = LayerwiseSFA(settings.n_features, **options).fit(x_train)
    return table1.score_baseline(baseline, x_train, x_test)


def _run_gradient_trial(settings: Settings, network: str, method: str, seed: int) -> dict[str, Any]:
    x_train, x_test = _generate_series(settings, seed)
    build_network = partial(NETWORKS[network], x_train.shape[1], settings.n_features)
    if method == "power":
        model = build_network(constraint=build_power_whitening(settings.n_iterations, seed))
        loss = settings.power.train_model(model, make_sampler_factory(x_train, seed))
    else:
        model = build_network(input_dropout=settings.best_dropout)
        loss = settings.best.train_model(model, make_sampler_factory(x_train, seed))
    return {**table1.score_model(model, x_train, x_test), "loss": np.array(loss)}
