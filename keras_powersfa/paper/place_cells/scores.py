"""Turns slow features into sparse ones, and scores both against the true poses."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import ndimage, stats
from sklearn.decomposition import FastICA

from keras_powersfa.datasets.known import unexplained_variance
from keras_powersfa.paper.place_cells.videos import PLACE, Motion
from keras_powersfa.paper.readout import Walks, compute_pose_errors, predict_poses

SCORE_COLUMNS = {
    "single_peaks": ("Single-peaked fields", ".1f"),
    "unexplained_variance": ("Unexplained variance (%)", ".1f"),
    "heading_variance": ("Variance from heading (%)", ".1f"),
    "max_heading_variance": ("Maximum from heading (%)", ".1f"),
    "position_error": ("Position error (%)", ".1f"),
    "heading_error": ("Heading error (°)", ".1f"),
    "seconds": ("Seconds", ".0f"),
}
TUNING_BIN_EDGES = np.arange(0, 361, 5)
# In standard deviations. It excludes flat maps, and single waves, which reach √2.
_MIN_PEAK = 2


def score_trial(trial: dict[str, Any], motion: Motion, walks: Walks) -> dict[str, Any]:
    """Returns `trial` with its scores, and its sparse features: `sparse_grid` and `responses`.

    The responses are activation maps for `PLACE`, and otherwise tuning curves per heading bin.
    """
    labelled = trial["labelled"].astype(np.float64)
    # Of scikit-learn's three contrasts, only kurtosis reliably localises all 16 exact waves.
    ica = FastICA(fun="cube", max_iter=1000, random_state=trial["seed"]).fit(labelled)
    # ICA leaves signs open, so each component gets a positive skewness, and thus a positive peak.
    matrix = ica.components_.T * np.sign(stats.skew(ica.transform(labelled)))
    grid, test = ((trial[name] - ica.mean_) @ matrix for name in ("grid", "test"))
    if motion is PLACE:
        responses = compute_activation_maps(grid)
    else:
        headings, values = walks.test[..., 2].ravel(), test.reshape(-1, len(matrix)).T
        responses = stats.binned_statistic(headings, values, bins=TUNING_BIN_EDGES).statistic
    scores = score_slow_features(trial, motion, walks)
    scores["single_peaks"] = count_single_peaks(responses)
    return trial | scores | {"sparse_grid": grid, "responses": responses}


def score_slow_features(
    features: Mapping[str, np.ndarray], motion: Motion, walks: Walks
) -> dict[str, float]:
    """Scores the "test" features, with a readout that is fitted on the "labelled" ones.

    Returns:
        In percent: the mean `unexplained_variance` of the exact waves, the mean and the maximum of
        each feature's variance over the headings at one position ÷ its total variance, and the
        RMSE of x and y. In degrees: the RMSE of the heading.
    """
    feature_count = features["test"].shape[-1]
    test_features, poses = features["test"].reshape(-1, feature_count), walks.test.reshape(-1, 3)
    waves = motion.compute_waves(poses, feature_count)
    predicted = predict_poses(features["labelled"], walks.labelled, test_features)
    errors = compute_pose_errors(predicted, poses)
    # The axes are (positions, headings, features).
    heading_variance = features["test"].var(axis=1).mean(axis=0)
    heading_fractions = heading_variance / features["test"].var(axis=(0, 1))
    return {
        "unexplained_variance": 100 * float(unexplained_variance(waves, test_features).mean()),
        "heading_variance": 100 * float(heading_fractions.mean()),
        "max_heading_variance": 100 * float(heading_fractions.max()),
        "position_error": float(np.hypot(errors["x"], errors["y"]) / np.sqrt(2)),
        "heading_error": errors["angle"],
    }


def compute_activation_maps(grid_features: np.ndarray) -> np.ndarray:
    """Averages (y, x, headings, features) over the headings, and returns (features, y, x)."""
    return np.moveaxis(grid_features.mean(axis=2), -1, 0)


def count_single_peaks(responses: np.ndarray) -> int:
    """Counts the maps or tuning curves with a high peak, and one region above half of it."""
    if responses.ndim == 2:
        # A tuning curve is periodic, so cut it at its minimum.
        responses = np.array([np.roll(curve, -curve.argmin())[None] for curve in responses])
    peaked = [response for response in responses if response.max() >= _MIN_PEAK]
    return sum(ndimage.label(r > r.max() / 2, np.ones((3, 3)))[1] == 1 for r in peaked)
