"""The anvil experiment's settings, trials and tables."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from keras_powersfa.baselines import HierarchicalSFA
from keras_powersfa.estimator import PowerSFA
from keras_powersfa.paper.anvil.figures import (
    plot_output_sweep,
    plot_predictions,
    plot_sample_frames,
)
from keras_powersfa.paper.anvil.networks import (
    APPENDIX_C_SIZE,
    SMALL_SIZE,
    build_appendix_c_network,
    build_dense_network,
)
from keras_powersfa.paper.anvil.trials import (
    run_estimator_trial,
    run_network_trial,
    run_true_pose_trial,
)
from keras_powersfa.paper.anvil.videos import Walks, get_cameras, make_walks
from keras_powersfa.paper.harness.report import format_mean_and_std, print_table
from keras_powersfa.paper.harness.store import Experiment
from keras_powersfa.paper.harness.training import TrainingConfig

# The paper's RMSE of x and y, in percent.
_PAPER_ERRORS = {"Appendix C": "9, 8", "Appendix C, random": "21, 21"}
_BACKGROUNDS = {"": None, ", photograph": "china.jpg"}
_PLOTTED_MODELS = (
    *_PAPER_ERRORS,
    "PowerSFA",
    "PowerSFA, photograph",
    "Hierarchical SFA, photograph",
)
_ERROR_KEYS = ("x", "y", "angle")
_MIN_BATCH_ROWS_PER_OUTPUT = 4

Trial = Callable[[Walks, int], dict[str, Any]]
Runs = list[dict[str, Any]]


@dataclass(frozen=True)
class Settings:
    """Experiment settings. The field names are stored in `results.json`.

    Attributes:
        n_seeds: The number of runs of each model.
        training_frames: The length of the training video.
        scored_frames: The number of labelled frames, and of test frames.
        large_frames: The number of training frames for one run of hierarchical SFA at Appendix C's
            image size. 0 skips that run.
        appendix_c: The training of the Appendix C network.
        sweep: The training of the dense network in the sweep over `sweep_outputs`.
        sweep_outputs: The output counts to compare.
        n_outputs: The output count of the estimators in the main table.
    """

    n_seeds: int
    training_frames: int
    scored_frames: int
    large_frames: int
    appendix_c: TrainingConfig
    sweep: TrainingConfig
    sweep_outputs: tuple[int, ...]
    n_outputs: int = 16


FULL = Settings(
    n_seeds=3,
    training_frames=50_000,
    scored_frames=4_000,
    large_frames=50_000,
    appendix_c=TrainingConfig(400, batch_size=80, epoch_steps=40),
    sweep=TrainingConfig(300, batch_size=256, learning_rate=3e-3, clipnorm=1.0, epoch_steps=30),
    sweep_outputs=(8, 32, 128, 512),
)
QUICK = Settings(
    n_seeds=1,
    training_frames=25_000,
    scored_frames=400,
    large_frames=0,
    appendix_c=TrainingConfig(10, batch_size=32, epoch_steps=2),
    sweep=TrainingConfig(50, batch_size=128, learning_rate=3e-3, clipnorm=1.0, epoch_steps=5),
    sweep_outputs=(8, 32),
)


def run(out: str | os.PathLike[str], quick: bool = False) -> dict[str, Any]:
    """Runs the experiment, prints its tables, and writes its figures and `results.json` to `out`.

    Args:
        out: The output directory. A repeated run reuses the finished trials.
        quick: Whether to use one shorter video with a black background, and train the Appendix C
            network for only ten steps.

    Returns:
        The contents of `results.json`.
    """
    settings = QUICK if quick else FULL
    experiment = Experiment("anvil", out, settings)
    walks = [
        make_walks(settings.training_frames, settings.scored_frames, seed)
        for seed in range(settings.n_seeds)
    ]

    def run_seeds(name: str, trial: Trial, walks_by_seed: list[Walks] = walks) -> Runs:
        return [
            experiment.run_trial(f"{name}, seed {seed}", partial(trial, walk, seed), seed=seed)
            for seed, walk in enumerate(walks_by_seed)
        ]

    trials = _define_trials(settings, {"": None} if quick else _BACKGROUNDS)
    results = {name: run_seeds(name, trial) for name, trial in trials.items()}
    if settings.large_frames:
        name = f"Hierarchical SFA, {APPENDIX_C_SIZE} pixels"
        shortened_walks = replace(walks[0], training=walks[0].training[: settings.large_frames])
        trial = partial(_run_hierarchical_trial, settings, APPENDIX_C_SIZE, None)
        results[name] = run_seeds(name, trial, [shortened_walks])
    sweeps = {
        "Dense network": [
            run_seeds(f"Dense network, {n} outputs", partial(_run_dense_trial, settings.sweep, n))
            for n in settings.sweep_outputs
        ]
    }
    for name, runs in results.items():
        if name.startswith("Hierarchical") and "photograph" not in name:
            # Transpose from [seed][output count] to [output count][seed].
            sweeps[name] = [*map(list, zip(*(run["sweep"] for run in runs), strict=True))]

    test_poses = walks[0].test
    experiment.save_figure("anvil_samples", plot_sample_frames(test_poses[:300:100]))
    plotted_trials = {name: results[name][0] for name in _PLOTTED_MODELS if name in results}
    experiment.save_figure("anvil_spread", plot_predictions(plotted_trials, test_poses), dpi=90)
    experiment.save_figure("anvil_outputs", plot_output_sweep(sweeps), dpi=100)
    _print_tables(results, sweeps)
    return experiment.finish(
        {
            name: {key: [r[key] for r in runs] for key in _ERROR_KEYS}
            for name, runs in results.items()
        }
    )


def _define_trials(settings: Settings, backgrounds: dict[str, str | None]) -> dict[str, Trial]:
    def run_appendix_c(config: TrainingConfig | None, walks: Walks, seed: int) -> dict[str, Any]:
        return run_network_trial(build_appendix_c_network(), walks, config)

    def run_default_estimator(photograph: str | None, walks: Walks, seed: int) -> dict[str, Any]:
        model = PowerSFA(settings.n_outputs, random_state=seed)
        return run_estimator_trial(
            model, walks, get_cameras(SMALL_SIZE, photograph), [settings.n_outputs]
        )

    trials: dict[str, Trial] = {
        "Appendix C": partial(run_appendix_c, settings.appendix_c),
        "Appendix C, random": partial(run_appendix_c, None),
        "SFA on the true pose": lambda walks, seed: run_true_pose_trial(walks, settings.n_outputs),
    }
    for suffix, photograph in backgrounds.items():
        trials[f"PowerSFA{suffix}"] = partial(run_default_estimator, photograph)
        trials[f"Hierarchical SFA{suffix}"] = partial(
            _run_hierarchical_trial, settings, SMALL_SIZE, photograph
        )
    return trials


def _run_hierarchical_trial(
    settings: Settings, size: int, photograph: str | None, walks: Walks, seed: int
) -> dict[str, Any]:
    output_counts = (settings.n_outputs, *settings.sweep_outputs)
    return run_estimator_trial(
        HierarchicalSFA(max(output_counts)), walks, get_cameras(size, photograph), output_counts
    )


def _run_dense_trial(
    config: TrainingConfig, n_outputs: int, walks: Walks, seed: int
) -> dict[str, Any]:
    batch_size = max(config.batch_size, _MIN_BATCH_ROWS_PER_OUTPUT * n_outputs)
    return run_network_trial(
        build_dense_network(n_outputs), walks, replace(config, batch_size=batch_size)
    )


def _print_tables(results: dict[str, Runs], sweeps: dict[str, list[Runs]]) -> None:
    header = ["Model", "Seeds", "Outputs", "x (%)", "y (%)", "Angle (°)"]

    def format_row(name: str, runs: Runs) -> list[Any]:
        errors = [format_mean_and_std([run[key] for run in runs], 1) for key in _ERROR_KEYS]
        return [name, len(runs), runs[0]["n_outputs"], *errors]

    print_table(
        "RMSE on the test walk: mean and standard deviation over seeds",
        [*header, "Paper's x, y (%)", "Seconds"],
        [
            [
                *format_row(name, runs),
                _PAPER_ERRORS.get(name, ""),
                format_mean_and_std([run["seconds"] for run in runs], 0),
            ]
            for name, runs in results.items()
        ],
    )
    print_table(
        "RMSE against the number of outputs",
        header,
        [format_row(name, runs) for name, sweep in sweeps.items() for runs in sweep],
    )
