"""Scores for how well an embedding of views encodes their azimuth and elevation."""

import numpy as np
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score

from keras_powersfa.datasets.views import Views

SCORE_COLUMNS = {
    "r2_cos_azimuth": ("R² cos", ".3f"),
    "r2_sin_azimuth": ("R² sin", ".3f"),
    "r2_elevation": ("R² elevation", ".3f"),
    "median_azimuth_error_deg": ("Median azimuth error (°)", ".1f"),
}

Rows = np.ndarray


def compute_cylinder_coordinates(views: Views) -> np.ndarray:
    """Returns the cosine and sine of each view's azimuth, and its elevation."""
    angle = np.deg2rad(views.azimuth_deg)
    return np.column_stack([np.cos(angle), np.sin(angle), views.elevation_deg])


def score_embedding(
    features: np.ndarray, views: Views, training_rows: Rows, test_rows: Rows
) -> dict[str, float]:
    """Fits a linear read-out on `training_rows`, and returns its scores on `test_rows`."""
    targets = compute_cylinder_coordinates(views)
    regression = LinearRegression().fit(features[training_rows], targets[training_rows])
    predicted = regression.predict(features[test_rows])
    azimuth = np.rad2deg(np.arctan2(predicted[:, 1], predicted[:, 0]))
    error = np.abs((azimuth - views.azimuth_deg[test_rows] + 180) % 360 - 180)
    values = [*r2_score(targets[test_rows], predicted, multioutput="raw_values"), np.median(error)]
    return dict(zip(SCORE_COLUMNS, map(float, values), strict=True))
