"""The place-cell experiment's settings, trials and tables."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from keras_powersfa._data.validation import validate_integer
from keras_powersfa.baselines import HierarchicalSFA
from keras_powersfa.datasets.arena import random_walk, render_frames
from keras_powersfa.estimator import PowerSFA
from keras_powersfa.paper.harness.report import Runs, print_runs
from keras_powersfa.paper.harness.store import Experiment, PathLike
from keras_powersfa.paper.harness.training import TrainingConfig
from keras_powersfa.paper.place_cells import figures, trials
from keras_powersfa.paper.place_cells.scores import SCORE_COLUMNS, score_trial
from keras_powersfa.paper.place_cells.videos import HEAD_DIRECTION, PLACE, Motion, make_walks

# Keras's MobileNet needs at least 32 rows of pixels.
_MIN_WIDTH = 64
_MIN_FRAMES, _MAX_FRAMES = 10_000, 10_000_000


@dataclass(frozen=True)
class Settings:
    """Experiment settings. The field names are stored in `results.json`.

    Attributes:
        n_seeds: The number of runs of the estimators on the place-cell walk. MobileNet and the
            head-direction walk have one.
        frame_count: The length of each video.
        width: The width of a frame in pixels. Its height is half of that.
        mobilenet: The training of MobileNet. None skips it.
        options: Further arguments of `PowerSFA`, and of `HierarchicalSFA`.
    """

    n_seeds: int
    frame_count: int
    width: int
    mobilenet: TrainingConfig | None
    options: tuple[dict[str, Any], dict[str, Any]] = {}, {}


_MOBILENET = TrainingConfig(2000, batch_size=256, learning_rate=3e-3, epoch_steps=50)
FULL = Settings(n_seeds=3, frame_count=100_000, width=_MIN_WIDTH, mobilenet=_MOBILENET)
ONE_SEED = Settings(n_seeds=1, frame_count=30_000, width=_MIN_WIDTH, mobilenet=None)
_QUICK_OPTIONS = {"max_epochs": 5}, {"width": 12, "max_patches": 100_000}
QUICK = Settings(n_seeds=1, frame_count=15_000, width=32, mobilenet=None, options=_QUICK_OPTIONS)


def run_experiment(
    out: PathLike,
    quick: bool = False,
    *,
    frames: int | None = None,
    width: int | None = None,
    steps: int | None = None,
) -> dict[str, Any]:
    """Runs the experiment, prints its tables, and writes its figures and `results.json` to `out`.

    Args:
        out: The output directory. A repeated run reuses the finished trials.
        quick: Whether to use one shorter video, and to skip MobileNet unless `steps` is given.
            Without any of the next three options, the frames and estimators are smaller too.
        frames: The length of the video, from 10,000 to ten million. The paper's is 250,000.
        width: The width of a frame, an even number of pixels from 64 to the paper's 240.
        steps: MobileNet's number of batches. Above 50, use a multiple of 50.

    Returns:
        The contents of `results.json`.

    Raises:
        ValueError: If `frames`, `width` or `steps` is out of range.
    """
    is_resized = (frames, width, steps) != (None, None, None)
    settings = (ONE_SEED if is_resized else QUICK) if quick else FULL
    if frames is not None:
        validate_integer("frames", frames, _MIN_FRAMES, _MAX_FRAMES)
        settings = replace(settings, frame_count=frames)
    if width is not None:
        settings = replace(settings, width=validate_integer("width", width, _MIN_WIDTH))
    if steps is not None:
        mobilenet = replace(_MOBILENET, steps=validate_integer("steps", steps))
        settings = replace(settings, mobilenet=mobilenet)
    # Rendering validates the width, so it precedes any change to the output directory.
    frames_figure = figures.plot_frames(random_walk(4, seed=0), settings.width)
    experiment = Experiment("place_cells", out, settings)
    experiment.save_figure("frames", frames_figure)

    place = _run_models(experiment, "place", PLACE, settings)
    for name, figure in figures.plot_place_cells({n: runs[0] for n, runs in place.items()}).items():
        experiment.save_figure(name, figure, dpi=90)
    head_settings = replace(settings, n_seeds=1, mobilenet=None)
    head = _run_models(experiment, "head direction", HEAD_DIRECTION, head_settings)
    curves = {name: runs[0]["responses"] for name, runs in head.items()}
    experiment.save_figure("head_direction_cells", figures.plot_tuning_curves(curves), dpi=90)

    summary = {
        "place": _report_scores("Place cells: the heading changes fast", place),
        "head direction": _report_scores("Head-direction cells: the position changes fast", head),
    }
    return experiment.save_summary(summary)


def _run_models(
    experiment: Experiment, walk_name: str, motion: Motion, settings: Settings
) -> dict[str, Runs]:
    """Returns each model's results of `score_trial`."""
    camera, count = partial(render_frames, width=settings.width), trials.N_FEATURES
    powersfa, hierarchical = settings.options
    runs: dict[str, Runs] = {}
    for seed in range(settings.n_seeds):
        walks = make_walks(motion, settings.frame_count, seed)
        run_estimator = partial(trials.run_estimator_trial, walks=walks, transform=camera)
        config: Any = settings.mobilenet
        mobilenet = partial(trials.run_mobilenet_trial, config, camera, walks, seed)
        models: dict[str, Any] = {
            **({"MobileNet": mobilenet} if config and seed == 0 else {}),
            "PowerSFA": partial(run_estimator, PowerSFA(count, random_state=seed, **powersfa)),
            "HierarchicalSFA": partial(run_estimator, HierarchicalSFA(count, **hierarchical)),
            "True pose": partial(trials.run_true_pose_trial, motion, walks),
        }
        for name, compute in models.items():
            trial = experiment.run_trial(f"{walk_name}, {name}, seed {seed}", compute, seed=seed)
            runs.setdefault(name, []).append(score_trial(trial, motion, walks))
    return runs


def _report_scores(title: str, models: dict[str, Runs]) -> dict[str, Runs]:
    """Prints a table, and returns the scores of each model's runs."""
    title += ". Mean and standard deviation over seeds, on test poses"
    print_runs(title, ["Model"], {(name,): runs for name, runs in models.items()}, SCORE_COLUMNS)
    return {n: [{key: run[key] for key in SCORE_COLUMNS} for run in models[n]] for n in models}
