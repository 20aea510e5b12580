"""The weights of `Whitening` load from every stored format."""

from pathlib import Path

import keras
import numpy as np
import pytest
from oracles import build_linear_model, make_conditioned, to_numpy

from keras_powersfa import Whitening

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
EXPECTED = {
    version: np.load(STORED_DIRECTORY / f"format_{version}_models.npz") for version in (2, 3, 4)
}
# The stored models trained for 3 epochs of 6 steps.
STORED_STEP_COUNT = 18


def assert_matches_stored_model(model, version, name):
    expected = EXPECTED[version]
    np.testing.assert_allclose(to_numpy(model(expected["x"])), expected[name], atol=1e-4)
    assert model.layers[-1].is_calibrated.numpy() == (name != "uncalibrated")
    assert int(model.optimizer.iterations.numpy()) == STORED_STEP_COUNT
    assert all(variable.numpy().any() for variable in model.optimizer.variables[:4])
    # With this momentum, a call in training mode only recomputes `matrix` from `rotation`.
    if name != "uncalibrated":
        model.layers[-1].momentum = 1 - 1e-7
        model(expected["x"], training=True)
        np.testing.assert_allclose(to_numpy(model(expected["x"])), expected[name], atol=1e-3)


@pytest.mark.core
@pytest.mark.parametrize("name", ["calibrated", "uncalibrated", "power_calibrated"])
@pytest.mark.parametrize("version", [2, 3, 4])
def test_stored_model_loads_with_its_calibration_and_optimizer_state(version, name):
    model = keras.saving.load_model(STORED_DIRECTORY / f"format_{version}_{name}.keras")
    assert_matches_stored_model(model, version, name)


@pytest.mark.core
@pytest.mark.parametrize("version", [2, 3, 4])
def test_stored_weights_file_loads_with_its_calibration_and_optimizer_state(version):
    # `BackupAndRestore` writes this file type, and loads it with these two calls.
    model = build_linear_model(4, 2)
    model.optimizer.build(model.trainable_variables)
    model.load_weights(STORED_DIRECTORY / f"format_{version}_calibrated.weights.h5")
    assert_matches_stored_model(model, version, "calibrated")


@pytest.mark.parametrize("is_calibrated", [False, True])
@pytest.mark.parametrize("gamma", [0, 0.1])
@pytest.mark.parametrize("method", ["cholesky", "zca", "power"])
@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_each_weight_layout_is_migrated(version, method, gamma, is_calibrated):
    layer, rng = Whitening(method, gamma=gamma), np.random.default_rng(0)
    layer.build((None, 3))
    layer.is_calibrated.assign(np.array([float(not is_calibrated)]))
    expected = {weight.name: rng.uniform(1, 2, weight.shape) for weight in layer.weights}
    expected["is_calibrated"] = np.array([float(is_calibrated)])
    if version < 3:
        # These formats marked an exact mean by adding the smallest normal number.
        expected["mean_remainder"] = np.full(3, np.finfo("float32").tiny * is_calibrated)
    if version == 1 and method == "power":
        expected["log_error"] = np.array(-7.0)
    missing = ["log_error", "is_calibrated", "rotation"][version - 1 :]
    values = [np.float32(value) for name, value in expected.items() if name not in missing]
    layer.load_own_variables({str(index): value for index, value in enumerate(values)})
    if version < 4:  # The stored models test the rotation of a calibrated layer.
        expected["rotation"] = layer.rotation.numpy() if is_calibrated else np.eye(3)
    for weight in layer.weights:
        np.testing.assert_array_equal(weight.numpy(), np.float32(expected[weight.name]))


@pytest.mark.parametrize("options", [{"gamma": 0.1}, {"method": "power"}], ids=str)
def test_format_2_weights_of_another_configuration_raise(options):
    """They have as many entries as the default layer has in format 3."""
    source, target = Whitening(**options), Whitening()
    for layer in (source, target):
        layer(make_conditioned(10, 3, 1))
    store = {str(index): value for index, value in enumerate(source.get_weights()[:-2])}
    with pytest.raises(ValueError, match="expected 8 variables"):
        target.load_own_variables(store)
