import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

from keras_powersfa.baselines import LinearSFA
from keras_powersfa.cli import main
from keras_powersfa.datasets.arena import random_walk, render_frames
from keras_powersfa.paper import architectures
from keras_powersfa.paper.architectures import build_mobilenet, initialize_near_linear
from keras_powersfa.paper.place_cells import experiment, scores, trials, videos
from keras_powersfa.paper.place_cells.videos import HEAD_DIRECTION, PLACE, Video, make_walks


@pytest.fixture(scope="module")
def walks():
    return make_walks(PLACE, 100_000, seed=7)


def test_test_poses_are_independent_and_cover_all_headings_at_each_position(walks):
    assert not np.isin(walks.test[..., 0], walks.training[:, 0]).any()
    assert np.isin(walks.labelled, walks.training).all()
    assert np.ptp(walks.test[..., :2], axis=1).max() == 0
    assert_allclose(np.diff(walks.test[..., 2]) % 360, 20)
    assert_allclose(walks.grid[0, -1, 2], [47 / 48, 1 / 48, 40])


def test_scores_of_exact_waves_with_a_known_fraction_of_heading(walks):
    def add_heading(poses):
        waves = PLACE.compute_waves(poses, 16)
        # Both terms have variance 1/2, so the last feature is half heading.
        waves[:, -1] += np.cos(np.radians(poses[:, 2]))
        return waves

    result = scores.score_slow_features(trials._compute_features(add_heading, walks), PLACE, walks)
    del result["heading_error"]
    assert result == {
        "unexplained_variance": pytest.approx(50 / 16, rel=0.05),
        "heading_variance": pytest.approx(50 / 16, rel=0.05),
        "max_heading_variance": pytest.approx(50, rel=0.05),
        "position_error": pytest.approx(0, abs=1e-4),
    }


def test_peaks_are_counted_on_the_floor_and_around_the_circle():
    maps = np.zeros((3, 9, 9))
    maps[:, 1, 1], maps[:, 7, 7] = 4, [0, 1.9, 2.1]
    assert scores.count_single_peaks(maps) == 2
    angles = np.radians(np.arange(0, 360, 5))
    curves = 4 * np.exp(8 * (np.cos([angles, angles + 2, 2 * angles]) - 1))
    assert scores.count_single_peaks(curves) == 2


def test_flat_maps_and_single_waves_are_not_fields():
    wave = np.sqrt(2) * np.cos(np.linspace(0, np.pi, 9))
    assert scores.count_single_peaks(np.array([np.full((9, 9), 0.05), np.tile(wave, (9, 1))])) == 0


def test_near_linear_mobilenet_amplifies_noise_less():
    frames = render_frames(random_walk(32, position_speed=0.4, seed=0)) / np.float32(127.5) - 1
    noise = 0.003 * np.random.default_rng(0).standard_normal(frames.shape, "float32")

    def compute_delta(network):
        features = network(np.r_[frames, frames + noise], training=True)
        clean, noisy = np.split(keras.ops.convert_to_numpy(features), 2)
        return np.mean((noisy - clean) ** 2) / clean.var(axis=0).mean()

    keras.utils.set_random_seed(0)
    network = build_mobilenet(frames.shape[1:], depth_multiplier=1)
    default_delta = compute_delta(network)
    assert compute_delta(initialize_near_linear(network)) < default_delta / 10


@pytest.mark.parametrize("motion", [PLACE, HEAD_DIRECTION], ids=["place", "head_direction"])
@pytest.mark.slow
def test_the_slowest_functions_of_the_whole_pose_become_sixteen_fields(motion):
    def expand_poses(poses):
        return np.c_[PLACE.compute_waves(poses, 30), HEAD_DIRECTION.compute_waves(poses, 30)]

    walks = make_walks(motion, 100_000, seed=7)
    trial = trials.run_estimator_trial(LinearSFA(16), walks, expand_poses)
    result = scores.score_trial(trial | {"seed": 0}, motion, walks)
    assert result["single_peaks"] == 16
    # The Δ-values of the 16th and the 17th wave differ by 6%, so up to one wave is replaced.
    assert result["unexplained_variance"] < 100 / 16
    assert result["heading_variance"] == pytest.approx(0 if motion is PLACE else 100, abs=1)


def test_an_estimator_reads_a_video_in_chunks():
    poses, requested_counts = random_walk(100_000, seed=0), []

    def expand_and_count(rows):
        requested_counts.append(len(rows))
        return np.tile(rows, 32)

    features = LinearSFA(2).fit_transform(Video(poses, expand_and_count))
    assert max(requested_counts) < len(poses) / 2
    assert_allclose(features, LinearSFA(2).fit_transform(poses), atol=1e-9)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.slow
def test_a_small_run_writes_its_figures(tmp_path, monkeypatch):
    def build_small_network(shape, depth_multiplier):
        layers = keras.layers
        hidden = [layers.AveragePooling2D(8), layers.Flatten(), layers.BatchNormalization()]
        return keras.Sequential([keras.Input(shape), *hidden, layers.Dense(64, "tanh")])

    class PooledSFA(LinearSFA):
        def fit(self, video):
            return super().fit(video[:][:, ::8, ::8])

        def transform(self, video):
            return super().transform(video[:][:, ::8, ::8])

    monkeypatch.setattr(videos, "_GRID_SIZE", 6)
    monkeypatch.setattr(videos, "_LABELLED_POSE_COUNT", 1000)
    monkeypatch.setattr(videos, "_TEST_POSITION_COUNT", 100)
    monkeypatch.setattr(architectures, "build_mobilenet", build_small_network)
    monkeypatch.setattr(experiment, "PowerSFA", lambda count, random_state: PooledSFA(count))
    monkeypatch.setattr(experiment, "HierarchicalSFA", PooledSFA)
    record = experiment.run_experiment(tmp_path, quick=True, frames=10_000, steps=150)
    errors = {name: runs[0]["position_error"] for name, runs in record["summary"]["place"].items()}
    # Predicting the centre gives 29%.
    assert errors["True pose"] < errors["MobileNet"] < 20
    assert len(list(tmp_path.glob("*.png"))) == 6


@pytest.mark.parametrize("option", ["--width=48", "--width=65", "--frames=500", "--steps=0"])
def test_sizes_out_of_range_fail_before_anything_is_written(option, tmp_path, capsys):
    assert main(["reproduce", "place_cells", option, "--out", str(tmp_path / "out")]) == 1
    assert option[2:].split("=")[0] in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
