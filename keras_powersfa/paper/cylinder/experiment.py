"""Section 6.3 for any object: embed its views in three dimensions, and score the cylinder."""

import hashlib
from functools import partial
from typing import Any

import numpy as np
from sklearn.decomposition import PCA

from keras_powersfa.baselines import GraphSFA
from keras_powersfa.datasets.views import Views
from keras_powersfa.estimator import GraphPowerSFA
from keras_powersfa.paper.cylinder import figures, networks
from keras_powersfa.paper.cylinder.networks import N_FEATURES, standardize_images
from keras_powersfa.paper.cylinder.scores import SCORE_COLUMNS, Rows, score_embedding
from keras_powersfa.paper.harness.report import Runs, print_runs
from keras_powersfa.paper.harness.store import Experiment, PathLike

TRAINING_FRACTION = 660 / 972
VALIDATION_FRACTION = 1 / 6
_TEST_LIGHTING_COUNT = 2
_PCA_SIZES = (10, 20, 40, 80, 160, 240, 320, 400, 480)
_MIN_VIEW_COUNT = 100
_MIN_IMAGE_SIZE, _MAX_IMAGE_SIZE = 32, 256
_MODEL_TITLES = {
    "mobilenet": "MobileNet, Algorithm 1",
    "mobilenet_v2": "MobileNetV2, Algorithm 1",
    "small_cnn": "Small CNN",
    "estimator": "GraphPowerSFA",
    "graph_sfa": "Linear graph SFA",
}


def run_cylinder(
    name: str,
    output_directory: PathLike,
    views: Views,
    credit: str,
    *,
    quick: bool = False,
    include_mobilenets: bool = False,
) -> dict[str, Any]:
    """Trains each model on a training subset of the views, and scores it on the test subset.

    The first split is the paper's random one. With at least four lightings, a second split uses
    two of them as the test set. `GraphPowerSFA` and linear graph SFA run for the small CNN's seeds.

    Args:
        name: The experiment's name.
        output_directory: The directory for the figures and `results.json`.
        views: The labelled images.
        credit: The images' attribution, printed on the figure of sample views.
        quick: Whether to use one seed and split, no MobileNet, and a briefly trained CNN.
        include_mobilenets: Whether to train both MobileNets too, on the first split only.

    Returns:
        The content of `results.json`.

    Raises:
        ValueError: If there are too few views, or their size or angles are not supported.
    """
    height, width = views.images.shape[1:]
    has_valid_size = all(_MIN_IMAGE_SIZE <= size <= _MAX_IMAGE_SIZE for size in (height, width))
    if len(views) < _MIN_VIEW_COUNT or not has_valid_size:
        raise ValueError(
            f"The experiment needs at least {_MIN_VIEW_COUNT} images with sides of "
            f"{_MIN_IMAGE_SIZE} to {_MAX_IMAGE_SIZE} pixels; received {len(views)} images of "
            f"{height}×{width} pixels."
        )
    cnn_config = networks.QUICK_CONFIG if quick else networks.SMALL_CNN_CONFIG
    paper_configs = networks.PAPER_CONFIGS if include_mobilenets and not quick else {}
    configs = {**paper_configs, "small_cnn": cnn_config}
    views.neighbor_graph()  # Validates the angles before anything is written.
    checksum = hashlib.sha256(b"".join(a.tobytes() for a in vars(views).values())).hexdigest()
    settings = {
        "data": {"credit": credit, "sha256": checksum, "shape": views.images.shape},
        "pca_sizes": _PCA_SIZES,
        "networks": configs,
    }
    experiment = Experiment(name, output_directory, settings)
    experiment.save_figure("figure5_views", figures.plot_sample_views(views, credit))

    splits = {"random": partial(split_rows, np.arange(len(views)), TRAINING_FRACTION)}
    if not quick and len(np.unique(views.lighting)) >= 2 * _TEST_LIGHTING_COUNT:
        splits["lighting"] = partial(split_views_by_lighting, views)

    def run_seeds(split: str, model: str, embed: Any, count: int) -> Runs:
        rows = [splits[split](seed) for seed in range(count)]
        key, title = f"{split} split, {model}", _MODEL_TITLES[model]
        runs = experiment.run_seeds(key, lambda seed: embed(rows[seed][0], seed), count)
        if split == "random":
            figure = figures.plot_cylinder(runs[0]["features"], views, *rows[0], title)
            experiment.save_figure(f"figures6_7_{model}", figure, dpi=100)
        return [
            score_embedding(run["features"], views, *rows[seed]) | {"seconds": run["seconds"]}
            for seed, run in enumerate(runs)
        ]

    summary: dict[str, dict[str, Runs]] = {split: {} for split in splits}
    for split, models in summary.items():
        for model, config in configs.items():
            if split == "random" or not config.n_iterations:
                embed = partial(networks.embed_views, model, config, views)
                models[model] = run_seeds(split, model, embed, config.n_seeds)
        for model, fit_model in (("estimator", _fit_estimator), ("graph_sfa", _fit_graph_sfa)):
            models[model] = run_seeds(split, model, partial(fit_model, views), cnn_config.n_seeds)
    print_runs(
        f"Linear read-out of {N_FEATURES} features on the test images: mean and standard deviation",
        ["Split", "Model"],
        {(s, _MODEL_TITLES[model]): runs for s in summary for model, runs in summary[s].items()},
        SCORE_COLUMNS | {"seconds": ("Seconds", ".0f")},
    )
    return experiment.save_summary(summary)


def split_rows(rows: Rows, fraction: float, seed: int) -> tuple[Rows, Rows]:
    """Returns a random `fraction` of `rows`, and the remaining rows, both sorted."""
    shuffled = np.random.default_rng(seed).permutation(rows)
    count = round(fraction * len(rows))
    return np.sort(shuffled[:count]), np.sort(shuffled[count:])


def split_views_by_lighting(views: Views, seed: int) -> tuple[Rows, Rows]:
    """Returns training and test rows, where `seed` selects the pair of lightings to test on."""
    lightings = np.roll(np.unique(views.lighting), -_TEST_LIGHTING_COUNT * seed)
    is_test = np.isin(views.lighting, lightings[:_TEST_LIGHTING_COUNT])
    return np.flatnonzero(~is_test), np.flatnonzero(is_test)


def _fit_estimator(views: Views, training_rows: Rows, seed: int) -> dict[str, Any]:
    x, graph = standardize_images(views.images), views.neighbor_graph()
    model = GraphPowerSFA(N_FEATURES, normalize_degrees=False, random_state=seed)
    model.fit(x[training_rows], adjacency=graph[training_rows][:, training_rows])
    return {"features": model.transform(x)}


def _fit_graph_sfa(views: Views, training_rows: Rows, seed: int) -> dict[str, Any]:
    """Fits linear graph SFA after PCA, choosing the number of components on validation rows.

    There are more pixels than images, so without PCA it would overfit the training graph.
    """
    pixels = standardize_images(views.images).reshape(len(views), -1).astype(np.float64)
    graph = views.neighbor_graph()

    def compute_principal_components(rows: Rows) -> np.ndarray:
        size = min(_PCA_SIZES[-1], len(rows) * 9 // 10)
        return PCA(size, svd_solver="full").fit(pixels[rows]).transform(pixels)

    def compute_slow_features(x: np.ndarray, rows: Rows) -> np.ndarray:
        return GraphSFA(N_FEATURES).fit(x[rows], graph[rows][:, rows]).transform(x)

    fitting_rows, validation_rows = split_rows(training_rows, 1 - VALIDATION_FRACTION, seed)
    components = compute_principal_components(fitting_rows)
    mean_r2_by_size = {}
    for size in [size for size in _PCA_SIZES if size <= components.shape[1]]:
        features = compute_slow_features(components[:, :size], fitting_rows)
        scores = score_embedding(features, views, fitting_rows, validation_rows)
        mean_r2_by_size[size] = np.mean([scores[key] for key in scores if key.startswith("r2")])
    best_size = max(mean_r2_by_size, key=mean_r2_by_size.__getitem__)
    components = compute_principal_components(training_rows)[:, :best_size]
    return {
        "features": compute_slow_features(components, training_rows),
        "n_principal_components": best_size,
        "validation_mean_r2": mean_r2_by_size,
    }
