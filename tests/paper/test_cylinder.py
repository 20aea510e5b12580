"""Tests the experiment shared by `reproduce norb` and `reproduce turntable`."""

from dataclasses import replace
from functools import partial

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import pdist
from scipy.stats import special_ortho_group

from keras_powersfa import GraphPowerSFA
from keras_powersfa.cli import main
from keras_powersfa.datasets.views import Views
from keras_powersfa.paper import norb, turntable
from keras_powersfa.paper.cylinder.experiment import (
    TRAINING_FRACTION,
    VALIDATION_FRACTION,
    run_cylinder,
    split_rows,
    split_views_by_lighting,
)
from keras_powersfa.paper.cylinder.figures import _align_embedding
from keras_powersfa.paper.cylinder.networks import (
    ViewTrainingConfig,
    embed_views,
    shift_images_randomly,
)
from keras_powersfa.paper.cylinder.scores import compute_cylinder_coordinates, score_embedding
from keras_powersfa.paper.harness.training import refresh_batch_normalization


@pytest.fixture(scope="module")
def views():
    return turntable.load_views(size=32)


def test_split_has_the_papers_sizes_and_validation_excludes_test_rows():
    training_rows, test_rows = split_rows(np.arange(972), TRAINING_FRACTION, seed=0)
    fitting_rows, validation_rows = split_rows(training_rows, 1 - VALIDATION_FRACTION, seed=0)
    assert (len(training_rows), len(test_rows)) == (660, 312)
    assert sorted([*fitting_rows, *validation_rows, *test_rows]) == list(range(972))


def test_three_seeds_use_each_lighting_once_for_testing(views):
    splits = [split_views_by_lighting(views, seed) for seed in range(3)]
    assert sorted(np.concatenate([test_rows for _, test_rows in splits])) == list(range(972))
    for training_rows, test_rows in splits:
        assert len(training_rows) == 648
        assert not set(views.lighting[training_rows]) & set(views.lighting[test_rows])


def test_the_full_graph_has_a_cylinder_as_its_slowest_embedding(views):
    adjacency = views.neighbor_graph().toarray()
    assert set(adjacency.sum(axis=1)) == {3 * 6, 4 * 6}
    eigenvectors = np.linalg.eigh(np.diag(adjacency.sum(axis=1)) - adjacency)[1][:, 1:4]
    scores = score_embedding(eigenvectors, views, np.arange(972), np.arange(972))
    steps = np.arange(9)
    half_cosine_r2 = np.corrcoef(steps, np.cos(np.pi * (steps + 0.5) / 9))[0, 1] ** 2
    expected = {
        "r2_cos_azimuth": 1,
        "r2_sin_azimuth": 1,
        "r2_elevation": half_cosine_r2,
        "median_azimuth_error_deg": 0,
    }
    assert scores == pytest.approx(expected, rel=0, abs=1e-9)


def test_azimuth_error_wraps_around_and_is_computed_on_test_rows(views):
    training_rows, test_rows = split_rows(np.arange(972), 0.5, seed=0)
    rotated_views = Views(views.images, views.azimuth_deg - 30, views.elevation_deg, views.lighting)
    features = compute_cylinder_coordinates(views)
    features[test_rows] = compute_cylinder_coordinates(rotated_views)[test_rows]
    assert score_embedding(features, views, training_rows, test_rows)[
        "median_azimuth_error_deg"
    ] == pytest.approx(30)


def test_alignment_rotates_the_embedding_and_preserves_distances(views):
    cylinder = compute_cylinder_coordinates(views)
    cylinder = (cylinder - cylinder.mean(axis=0)) / cylinder.std(axis=0)
    rotated, rows = cylinder @ special_ortho_group.rvs(3, random_state=0), np.arange(972)
    assert_allclose(_align_embedding(rotated, views, rows), cylinder, atol=1e-9)
    scaled = rotated * [1, 2, 3]
    assert_allclose(pdist(_align_embedding(scaled, views, rows)), pdist(scaled), atol=1e-9)


def test_shifts_cover_exactly_the_offsets_up_to_max_shift():
    images = np.zeros((300, 7, 9, 1))
    images[:, 3, 4] = 1
    _, rows, columns, _ = shift_images_randomly(images, 2, np.random.default_rng(0)).nonzero()
    assert set(zip(rows - 3, columns - 4, strict=True)) == {
        (i, j) for i in range(-2, 3) for j in range(-2, 3)
    }


def test_batch_normalization_gets_the_statistics_of_the_data():
    x = np.random.default_rng(0).normal(5, 3, size=(600, 2)).astype("float32")
    layer = keras.layers.BatchNormalization()
    refresh_batch_normalization(keras.Sequential([keras.Input((2,)), layer]), np.split(x, 5))
    assert_allclose(layer.moving_mean.numpy(), x.mean(axis=0), rtol=1e-4)
    assert_allclose(layer.moving_variance.numpy(), x.var(axis=0), rtol=0.03)
    assert layer.momentum == 0.99


@pytest.mark.usefixtures("run_eagerly")
@pytest.mark.slow
def test_training_does_not_depend_on_test_images(views):
    views = views[views.lighting < 2]
    training_rows, test_rows = split_rows(np.arange(len(views)), TRAINING_FRACTION, seed=0)
    blanked = views.images.copy()
    blanked[test_rows] = 0
    results = []
    for images in (views.images, blanked):
        keras.utils.set_random_seed(0)
        config = ViewTrainingConfig(steps=3, max_shift=1)
        results.append(
            embed_views("small_cnn", config, replace(views, images=images), training_rows, 0)
        )
    assert_allclose(*(result["features"][training_rows] for result in results), atol=1e-3)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.slow
def test_a_small_run_finds_the_cylinder(views, tmp_path, monkeypatch):
    # With its defaults, the estimator trains for a minute.
    fast_estimator = partial(GraphPowerSFA, batch_size=128, max_epochs=1)
    monkeypatch.setattr("keras_powersfa.paper.cylinder.experiment.GraphPowerSFA", fast_estimator)
    views = views[views.lighting < 2]
    # Images that are quick to learn: one blob circles with azimuth, another moves with elevation.
    cos, sin, elevation = compute_cylinder_coordinates(views).T[..., None, None]
    y, x = np.mgrid[-16:16, -16:16]
    images = np.exp(-((x - 7 * cos) ** 2 + (y + 5 - 7 * sin) ** 2) / 60)
    images += np.exp(-((x - (elevation - 50) / 3) ** 2 + (y - 13) ** 2) / 40)
    images += np.random.default_rng(0).normal(scale=0.02, size=images.shape)
    blobs = Views(images, views.azimuth_deg, views.elevation_deg, 0 * views.lighting)
    config = ViewTrainingConfig(steps=150, batch_size=32, max_shift=0)
    monkeypatch.setattr("keras_powersfa.paper.cylinder.networks.SMALL_CNN_CONFIG", config)
    record = run_cylinder("blobs", tmp_path, blobs, credit="")
    for (scores,) in record["summary"]["random"].values():
        assert (
            min(scores[f"r2_{name}"] for name in ("cos_azimuth", "sin_azimuth", "elevation")) > 0.8
        )
        assert scores["median_azimuth_error_deg"] < 12
    assert len(list(tmp_path.glob("*.png"))) == 4


def test_loading_the_norb_file_returns_its_attribution(data_dir):
    path = data_dir / "smallnorb_airplane_0.npz"
    photographs, credit = norb.load_views(path)
    assert_array_equal(photographs.images, np.load(path)["images"])
    assert "LeCun" in credit


def test_norb_never_falls_back_to_the_turntable(tmp_path, capsys):
    assert main(["reproduce", "norb", "--data", str(tmp_path), "--out", str(tmp_path / "out")]) == 1
    assert "testing-cat.mat" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_too_few_views_raise_before_anything_is_written(views, tmp_path):
    with pytest.raises(ValueError, match="at least 100 images"):
        run_cylinder("norb", tmp_path / "out", views[:50], credit="")
    assert not (tmp_path / "out").exists()
