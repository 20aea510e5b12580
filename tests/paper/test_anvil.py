import keras
import numpy as np
import pytest

from keras_powersfa.baselines import HierarchicalSFA
from keras_powersfa.paper.anvil.trials import (
    build_appendix_c_network,
    build_dense_network,
    run_estimator_trial,
    run_network_trial,
    run_true_pose_trial,
)
from keras_powersfa.paper.anvil.videos import get_cameras, make_walks
from keras_powersfa.paper.harness.training import TrainingConfig
from keras_powersfa.paper.readout import compute_pose_errors, predict_poses

WALKS = make_walks(1500, 300, seed=0)


def test_appendix_c_has_the_papers_shapes_and_parameters():
    model = build_appendix_c_network()
    convolutions = model.layers[:18:3]
    assert [layer.output.shape[1] for layer in convolutions] == [147, 28, 25, 11, 8, 3]
    assert [layer.count_params() for layer in convolutions] == [3232, 102432, *[16416] * 4]
    assert sum(np.prod(weight.shape) for weight in model.trainable_weights) == 174_218
    assert {layer.activation for layer in model.layers[1:18:3]} == {keras.activations.elu}
    assert all(layer.rate > 0 for layer in model.layers[2:18:3])
    assert model.output_shape == (None, 10) and model.layers[-1].method == "power"


def test_no_test_view_is_rendered_for_training():
    poses = np.c_[np.full((720, 2), 0.5), np.arange(720) / 2 + 0.1]
    training_views = {frame.tobytes() for frame in get_cameras(48).training(poses)}
    test_views = {frame.tobytes() for frame in get_cameras(48).test(poses)}
    assert len(training_views) == len(test_views) == 360
    assert not training_views & test_views


def test_background_image_fills_only_pixels_outside_the_anvil():
    on_black, on_photograph = (
        get_cameras(48, name).training(WALKS.test) for name in (None, "china.jpg")
    )
    np.testing.assert_array_equal(on_photograph[on_black > 0], on_black[on_black > 0])
    background = np.ma.array(on_photograph, mask=on_black > 0)
    assert background.std(axis=0).max() == 0 and background.std() > 30


def test_sfa_on_the_true_pose_recovers_the_pose():
    trial = run_true_pose_trial(make_walks(50_000, 2000, seed=0), 16)
    assert max(trial["x"], trial["y"]) < 2 and trial["angle"] < 5


def test_the_readout_inverts_any_mixture_of_the_ideal_features():
    mixing = np.random.default_rng(0).normal(size=(4, 4))

    def compute_ideal_features(poses):
        phasor = np.exp(1j * np.radians(poses[:, 2]))
        return (
            np.column_stack([np.cos(np.pi * poses[:, :2]), phasor.real, phasor.imag]) @ mixing + 3
        )

    predicted = predict_poses(
        compute_ideal_features(WALKS.labelled), WALKS.labelled, compute_ideal_features(WALKS.test)
    )
    np.testing.assert_allclose(predicted, WALKS.test, atol=1e-6)


def test_position_errors_are_in_percent_and_angle_errors_wrap_around():
    errors = compute_pose_errors([[0.53, 0, 358], [0.47, 0, 2]], [[0.5, 0.1, 2], [0.5, 0.1, 358]])
    assert errors == pytest.approx({"x": 3, "y": 10, "angle": 4})


def test_labelled_poses_are_in_the_training_walk_and_test_poses_are_not():
    assert len(WALKS.labelled) == 300
    assert np.isin(WALKS.labelled[:, 0], WALKS.training[:, 0]).all()
    assert not np.isin(WALKS.test[:, 0], WALKS.training[:, 0]).any()


@pytest.mark.slow
def test_unsupervised_training_recovers_the_position():
    keras.utils.set_random_seed(0)
    model = build_dense_network(5)
    untrained = run_network_trial(model, WALKS, None)
    trained = run_network_trial(
        model, WALKS, TrainingConfig(150, 128, 3e-3, clipnorm=1, epoch_steps=15)
    )
    assert max(trained["x"], trained["y"]) < 10 < min(untrained["x"], untrained["y"])
    assert trained["deltas"].sum() < untrained["deltas"].sum() / 2


def test_hierarchical_sfa_is_scored_for_each_number_of_outputs():
    trial = run_estimator_trial(HierarchicalSFA(32), WALKS, get_cameras(20), [8, 2, 32])
    assert trial["n_outputs"] == 8 and trial["predicted"].shape == WALKS.test.shape
    two_outputs, all_outputs = trial["sweep"]
    assert (two_outputs["n_outputs"], all_outputs["n_outputs"]) == (2, 32)
    assert all_outputs["angle"] < 0.75 * two_outputs["angle"]
    assert max(trial["x"], trial["y"]) < 10
