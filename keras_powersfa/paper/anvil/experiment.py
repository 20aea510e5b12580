"""The anvil experiment's settings, trials and tables."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from keras_powersfa.baselines import HierarchicalSFA
from keras_powersfa.estimator import PowerSFA
from keras_powersfa.layers.batch_size import MIN_UNBIASED_ROWS_PER_FEATURE
from keras_powersfa.paper.anvil import figures, trials
from keras_powersfa.paper.anvil.videos import Cameras, get_cameras, make_walks
from keras_powersfa.paper.harness.report import Runs, print_runs
from keras_powersfa.paper.harness.store import Experiment, PathLike
from keras_powersfa.paper.harness.training import TrainingConfig
from keras_powersfa.paper.readout import Walks

# The paper's RMSE of x and y, in percent.
_PAPER_ERRORS = {"Appendix C": "9, 8", "Appendix C, random": "21, 21"}
_BACKGROUNDS = {"": None, ", photograph": "china.jpg"}
_PLOTTED_MODELS = *_PAPER_ERRORS, "PowerSFA", "PowerSFA, photograph", "Hierarchical SFA, photograph"
_ERROR_COLUMNS = {"x": ("x (%)", ".1f"), "y": ("y (%)", ".1f"), "angle": ("Angle (°)", ".1f")}

Trial = Callable[[Walks, int], dict[str, Any]]


@dataclass(frozen=True)
class Settings:
    """Experiment settings. The field names are stored in `results.json`.

    Attributes:
        n_seeds: The number of runs of each model.
        training_frames: The length of the training video.
        scored_frames: The number of labelled frames, and of test frames.
        appendix_c: The training of the Appendix C network.
        sweep: The training of the dense network in the sweep over `sweep_outputs`.
        sweep_outputs: The output counts to compare.
        n_outputs: The output count of the estimators in the main table.
        options: Further arguments of `PowerSFA`, and of `HierarchicalSFA`.
    """

    n_seeds: int = 3
    training_frames: int = 50_000
    scored_frames: int = 4_000
    appendix_c: TrainingConfig = TrainingConfig(400, batch_size=80, epoch_steps=40)  # noqa: RUF009
    sweep: TrainingConfig = TrainingConfig(300, 256, 3e-3, clipnorm=1.0, epoch_steps=30)  # noqa: RUF009
    sweep_outputs: tuple[int, ...] = (8, 32, 128, 512)
    n_outputs: int = 16
    options: tuple[dict[str, Any], dict[str, Any]] = {}, {}


QUICK = Settings(
    n_seeds=1,
    training_frames=20_000,
    scored_frames=400,
    appendix_c=TrainingConfig(10, batch_size=32, epoch_steps=2),
    sweep=TrainingConfig(50, batch_size=128, learning_rate=3e-3, clipnorm=1.0, epoch_steps=5),
    sweep_outputs=(8, 32),
    options=({"max_epochs": 10}, {"max_patches": 100_000}),
)


def run_experiment(out: PathLike, quick: bool = False) -> dict[str, Any]:
    """Runs the experiment, prints its tables, and writes its figures and `results.json` to `out`.

    Args:
        out: The output directory. A repeated run reuses the finished trials.
        quick: Whether to use one shorter video with a black background, shorten the estimators'
            fits, and train the Appendix C network for only ten steps.

    Returns:
        The contents of `results.json`.
    """
    settings = QUICK if quick else Settings()
    experiment = Experiment("anvil", out, settings)
    sample_walks = partial(make_walks, settings.training_frames, settings.scored_frames)

    def run_seeds(name: str, trial: Trial, count: int = settings.n_seeds) -> Runs:
        return experiment.run_seeds(name, lambda seed: trial(sample_walks(seed), seed), count)

    n_outputs, counts = settings.n_outputs, settings.sweep_outputs
    models: dict[str, Trial] = {
        "Appendix C": partial(_run_appendix_c, settings.appendix_c),
        "Appendix C, random": partial(_run_appendix_c, None),
        "SFA on the true pose": lambda walks, _: trials.run_true_pose_trial(walks, n_outputs),
    }
    for suffix, photograph in ({"": None} if quick else _BACKGROUNDS).items():
        cameras = get_cameras(trials.SMALL_SIZE, photograph)
        models[f"PowerSFA{suffix}"] = partial(_run_powersfa, settings, cameras)
        models[f"Hierarchical SFA{suffix}"] = partial(_run_hierarchical, settings, cameras)
    results = {name: run_seeds(name, trial) for name, trial in models.items()}
    if not quick:
        size = trials.APPENDIX_C_SIZE
        name = f"Hierarchical SFA, {size} pixels"
        results[name] = run_seeds(name, partial(_run_hierarchical, settings, get_cameras(size)), 1)
    dense = [run_seeds(f"Dense, {n} outputs", partial(_run_dense, settings, n)) for n in counts]
    sweeps = {"Dense network": dense}
    for name, runs in results.items():
        if name.startswith("Hierarchical") and "photograph" not in name:
            # Transpose from [seed][output count] to [output count][seed].
            sweeps[name] = [*map(list, zip(*(run["sweep"] for run in runs), strict=True))]

    poses = sample_walks(0).test
    experiment.save_figure("anvil_samples", figures.plot_sample_frames(poses[:300:100]))
    plotted_trials = {name: results[name][0] for name in _PLOTTED_MODELS if name in results}
    experiment.save_figure("anvil_spread", figures.plot_predictions(plotted_trials, poses), dpi=90)
    experiment.save_figure("anvil_outputs", figures.plot_output_sweep(sweeps), dpi=100)
    _print_tables(results, sweeps)
    summary = {n: {key: [r[key] for r in results[n]] for key in _ERROR_COLUMNS} for n in results}
    return experiment.save_summary(summary)


def _run_appendix_c(config: TrainingConfig | None, walks: Walks, seed: int) -> dict[str, Any]:
    return trials.run_network_trial(trials.build_appendix_c_network(), walks, config)


def _run_powersfa(settings: Settings, cameras: Cameras, walks: Walks, seed: int) -> dict[str, Any]:
    estimator = PowerSFA(settings.n_outputs, random_state=seed, **settings.options[0])
    return trials.run_estimator_trial(estimator, walks, cameras, [settings.n_outputs])


def _run_hierarchical(settings: Settings, cameras: Cameras, walks: Walks, _: int) -> dict[str, Any]:
    counts = (settings.n_outputs, *settings.sweep_outputs)
    estimator = HierarchicalSFA(max(counts), **settings.options[1])
    return trials.run_estimator_trial(estimator, walks, cameras, counts)


def _run_dense(settings: Settings, n_outputs: int, walks: Walks, seed: int) -> dict[str, Any]:
    batch_size = max(settings.sweep.batch_size, MIN_UNBIASED_ROWS_PER_FEATURE * n_outputs)
    config = replace(settings.sweep, batch_size=batch_size)
    return trials.run_network_trial(trials.build_dense_network(n_outputs), walks, config)


def _print_tables(results: dict[str, Runs], sweeps: dict[str, list[Runs]]) -> None:
    print_runs(
        "RMSE on the test walk: mean and standard deviation over seeds",
        ["Model", "Outputs", "Paper's x, y (%)"],
        {(n, runs[0]["n_outputs"], _PAPER_ERRORS.get(n, "")): runs for n, runs in results.items()},
        _ERROR_COLUMNS | {"seconds": ("Seconds", ".0f")},
    )
    rows = {(name, runs[0]["n_outputs"]): runs for name in sweeps for runs in sweeps[name]}
    print_runs("RMSE against the number of outputs", ["Model", "Outputs"], rows, _ERROR_COLUMNS)
