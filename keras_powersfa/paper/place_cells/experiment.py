"""The place-cell experiment's settings, trials and tables."""

import os
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from numpy.typing import NDArray

from keras_powersfa._data.validation import validate_integer
from keras_powersfa.baselines import HierarchicalSFA
from keras_powersfa.datasets.arena import random_walk, render_frames
from keras_powersfa.estimator import PowerSFA
from keras_powersfa.paper.harness.report import print_runs
from keras_powersfa.paper.harness.store import Experiment
from keras_powersfa.paper.harness.training import TrainingConfig
from keras_powersfa.paper.place_cells import figures, scores, trials
from keras_powersfa.paper.place_cells.videos import HEAD_DIRECTION, PLACE, Motion, make_walks
from keras_powersfa.paper.readout import Walks

# Keras's MobileNet needs at least 32 rows of pixels.
_MIN_WIDTH = 64
_MIN_FRAMES, _MAX_FRAMES = 10_000, 10_000_000
_SCORE_TITLES = {
    "single_peaks": "Single-peaked fields",
    "unexplained_variance": "Unexplained variance (%)",
    "heading_variance": "Variance from heading (%)",
    "max_heading_variance": "Maximum from heading (%)",
    "position_error": "Position error (%)",
    "heading_error": "Heading error (°)",
}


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


class _Run(NamedTuple):
    """One model's features of the labelled, test and grid poses, and its scores."""

    slow: dict[str, NDArray[Any]]
    sparse: dict[str, NDArray[Any]]
    responses: NDArray[Any]
    scores: dict[str, float]


def run_experiment(
    out: str | os.PathLike[str],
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
    quick_settings = QUICK if (frames, width, steps) == (None, None, None) else ONE_SEED
    settings = _resolve_settings(quick_settings if quick else FULL, frames, width, steps)
    # Rendering validates the width, so it precedes any change to the output directory.
    frames_figure = figures.plot_frames(random_walk(4, seed=0), settings.width)
    experiment = Experiment("place_cells", out, settings)
    experiment.save_figure("frames", frames_figure)

    place = _run_models(experiment, "place", PLACE, settings)
    _save_place_figures(experiment, {name: runs[0] for name, runs in place.items()})
    head = _run_models(
        experiment, "head direction", HEAD_DIRECTION, replace(settings, n_seeds=1, mobilenet=None)
    )
    curves = {name: runs[0].responses for name, runs in head.items()}
    experiment.save_figure("head_direction_cells", figures.plot_tuning_curves(curves), dpi=90)

    summary = {
        "place": _report_scores("Place cells: the heading changes fast", place),
        "head direction": _report_scores("Head-direction cells: the position changes fast", head),
    }
    return experiment.save_summary(summary)


def _resolve_settings(
    settings: Settings, frames: int | None, width: int | None, steps: int | None
) -> Settings:
    if frames is not None:
        if validate_integer("frames", frames, _MIN_FRAMES) > _MAX_FRAMES:
            raise ValueError(f"`frames` must be at most {_MAX_FRAMES}. Received: frames={frames}")
        settings = replace(settings, frame_count=frames)
    if width is not None:
        settings = replace(settings, width=validate_integer("width", width, _MIN_WIDTH))
    if steps is not None:
        mobilenet = replace(_MOBILENET, steps=validate_integer("steps", steps))
        settings = replace(settings, mobilenet=mobilenet)
    return settings


def _define_trials(motion: Motion, settings: Settings, walks: Walks, seed: int) -> dict[str, Any]:
    camera, count = partial(render_frames, width=settings.width), trials.N_FEATURES
    powersfa, hierarchical = settings.options
    run_estimator = partial(trials.run_estimator_trial, walks=walks, transform=camera)
    config: Any = settings.mobilenet
    mobilenet = partial(trials.run_mobilenet_trial, config, settings.width, walks, seed)
    return {
        **({"MobileNet": mobilenet} if config and seed == 0 else {}),
        "PowerSFA": partial(run_estimator, PowerSFA(count, random_state=seed, **powersfa)),
        "HierarchicalSFA": partial(run_estimator, HierarchicalSFA(count, **hierarchical)),
        "True pose": partial(trials.run_true_pose_trial, motion, walks),
    }


def _run_models(
    experiment: Experiment, walk_name: str, motion: Motion, settings: Settings
) -> dict[str, list[_Run]]:
    runs: dict[str, list[_Run]] = {}
    for seed in range(settings.n_seeds):
        walks = make_walks(motion, settings.frame_count, seed)
        for name, compute in _define_trials(motion, settings, walks, seed).items():
            trial = experiment.run_trial(f"{walk_name}, {name}, seed {seed}", compute, seed=seed)
            runs.setdefault(name, []).append(_score_trial(trial, motion, walks))
    return runs


def _score_trial(trial: dict[str, Any], motion: Motion, walks: Walks) -> _Run:
    slow = {name: trial[name] for name in ("labelled", "test", "grid")}
    sparse = scores.compute_sparse_features(slow, trial["seed"])
    if motion is PLACE:
        responses = scores.compute_activation_maps(sparse["grid"])
    else:
        responses = scores.compute_tuning_curves(sparse["test"], walks)
    values = scores.score_slow_features(slow, motion, walks)
    values |= {"single_peaks": scores.count_single_peaks(responses), "seconds": trial["seconds"]}
    return _Run(slow, sparse, responses, values)


def _save_place_figures(experiment: Experiment, runs: dict[str, _Run]) -> None:
    slow_maps = {name: scores.compute_activation_maps(runs[name].slow["grid"]) for name in runs}
    sparse_maps = {name: run.responses for name, run in runs.items()}
    sparse_grids = {name: run.sparse["grid"] for name, run in runs.items()}
    for name, figure in {
        "slow_features": figures.plot_slow_maps(slow_maps),
        "sparse_features": figures.plot_sparse_maps(sparse_maps),
        "field_per_heading": figures.plot_field_per_heading(sparse_grids),
        "place_fields": figures.plot_place_fields(sparse_maps["PowerSFA"]),
    }.items():
        experiment.save_figure(name, figure, dpi=90)


def _report_scores(title: str, models: dict[str, list[_Run]]) -> dict[str, Any]:
    """Prints a table, and returns the scores of each model's runs."""
    summary = {name: [run.scores for run in runs] for name, runs in models.items()}
    columns = {key: (name, ".1f") for key, name in _SCORE_TITLES.items()}
    title += ". Mean and standard deviation over seeds, on test poses"
    rows = {(name,): runs for name, runs in summary.items()}
    print_runs(title, ["Model"], rows, columns | {"seconds": ("Seconds", ".0f")})
    return summary
