"""Table 1: greedy layer-wise SFA against end-to-end training of the same two networks."""

import dataclasses
from functools import partial
from typing import Any

from keras_powersfa.baselines import LayerwiseSFA
from keras_powersfa.paper import architectures, table1
from keras_powersfa.paper.architectures import build_quadratic_network, build_tanh_network
from keras_powersfa.paper.harness.store import Experiment, PathLike
from keras_powersfa.paper.harness.training import TrainingConfig

NETWORKS: dict[str, Any] = {"quadratic": build_quadratic_network, "tanh": build_tanh_network}
METHODS = {"closed_form": "Closed form", "power": "Algorithm 1", "best": "Best settings"}
# The mean Δ in the paper's Table 1. Its raw and whitened rows agree to three digits.
PAPER_DELTAS = {
    ("quadratic", "closed_form"): "0.3435 ± 0.0035",
    ("quadratic", "power"): "0.0974 ± 0.0167",
    ("tanh", "closed_form"): "0.8562 ± 0.0068",
    ("tanh", "power"): "0.2755 ± 0.0989",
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


def run_experiment(out: PathLike, quick: bool = False) -> dict[str, Any]:
    """Trains both Appendix B networks greedily, with Algorithm 1, and with our best settings.

    Args:
        out: The output directory for the figures and `results.json`.
        quick: Whether to use one run on a shorter series, which is not comparable to the paper.

    Returns:
        The contents of `results.json`.
    """
    settings = QUICK if quick else Settings()
    experiment = Experiment("nonlinear", out, settings)

    def run_table(keys: list[tuple[str, str]]) -> table1.Trials:
        compute, count = partial(_run_trial, settings), settings.n_runs
        return {k: experiment.run_seeds(", ".join(k), partial(compute, *k), count) for k in keys}

    trials = run_table([(network, method) for network in NETWORKS for method in METHODS])
    networks = NETWORKS if settings.other_readings else ()
    others = run_table([(net, name) for net in networks for name in INTERPRETATIONS[net]])

    size_note = " at quick size, an easier problem than the paper's" if quick else ""
    title = f"Table 1{size_note}: mean Δ of {settings.n_features} features"
    summary = {"table1": table1.report_trials(title, trials, METHODS, PAPER_DELTAS, ".4f")}
    if others:
        title = "The closed form under other interpretations of the paper"
        deltas = {key: PAPER_DELTAS[key[0], "closed_form"] for key in others}
        summary["other_readings"] = table1.report_trials(title, others, METHODS, deltas, ".4f")
    experiment.save_figure("table1_features", table1.plot_features(trials, METHODS), dpi=100)
    labels = {"power": METHODS["power"], "best": f"{METHODS['best']}, under dropout"}
    experiment.save_figure("table1_training", table1.plot_training_curves(trials, labels))
    return experiment.save_summary({"other_readings": {}} | summary)


def _run_trial(settings: Settings, network: str, method: str, seed: int) -> dict[str, Any]:
    """Runs one of `METHODS`, or the closed form under one of `INTERPRETATIONS`."""
    options = CLOSED_FORM_OPTIONS[network] | INTERPRETATIONS[network].get(method, {})
    noise_std = options.pop("noise_std", settings.noise_std)
    data_options = {"degree": settings.degree, "noise_std": noise_std, "seed": seed}
    series = table1.generate_distorted_series(settings.n_steps, **data_options)
    build_model = partial(NETWORKS[network], series[0].shape[1], settings.n_features)
    if method == "power":
        whitening = architectures.build_constraint("power", settings.n_iterations, seed)
        model = build_model(constraint=whitening)
        return table1.run_gradient_trial(model, settings.power, series, seed)
    if method == "best":
        model = build_model(input_dropout=settings.best_dropout)
        return table1.run_gradient_trial(model, settings.best, series, seed)
    return table1.run_greedy_trial(LayerwiseSFA(settings.n_features, **options), series)
