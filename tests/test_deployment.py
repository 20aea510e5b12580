"""Stored files, other backends, exports and interrupted training."""

import pickle
import pickletools
import shutil
from pathlib import Path

import keras
import numpy as np
import onnxruntime
import pytest
from oracles import compute_finite_differences, compute_whiteness_error, to_numpy
from processes import start_script, wait_for_processes
from scripts import killed_training

from keras_powersfa import GraphPowerSFA, PowerSFA, SeriesBatches, Whitening, calibrate
from keras_powersfa._backend.ops import is_matmul_rounded
from keras_powersfa.baselines import LinearSFA

# Files of released formats. Every later version must load them, so never regenerate them.
STORED_DIRECTORY = Path(__file__).parent / "stored"
EXPECTED = np.load(STORED_DIRECTORY / "expected.npz")
X = EXPECTED["x"]
EXPECTED_NETWORKS = np.load(STORED_DIRECTORY / "expected_networks.npz")


@pytest.mark.core
def test_format_1_model_loads_and_resumes_training():
    model = keras.saving.load_model(STORED_DIRECTORY / "model.keras")
    np.testing.assert_allclose(to_numpy(model(X)), EXPECTED["model"], atol=1e-4)
    assert model.loss.feature_weights == [2, 1]
    assert (model.layers[-1].n_iterations, model.layers[-1].gamma) == (8, 0.1)
    model.fit(SeriesBatches(X), verbose=0)
    assert int(model.optimizer.iterations.numpy()) == 21


@pytest.mark.core
def test_format_1_estimator_loads():
    estimator = pickle.loads((STORED_DIRECTORY / "estimator.pkl").read_bytes())
    np.testing.assert_allclose(estimator.transform(X), EXPECTED["estimator"], atol=1e-4)
    assert estimator.score(X) == pytest.approx(-estimator.delta_values_.sum(), rel=1e-3)


@pytest.mark.core
@pytest.mark.parametrize("method", ["cholesky", "zca", "power"])
def test_format_1_model_of_each_method_loads(method):
    model = keras.saving.load_model(STORED_DIRECTORY / f"model_{method}.keras")
    np.testing.assert_allclose(
        to_numpy(model(EXPECTED_NETWORKS["z"])), EXPECTED_NETWORKS[method], atol=1e-3
    )
    assert model.layers[-1].method == method


def round_trip_pickle(estimator):
    """Pickle and unpickle in the current format, and check that it contains no private name."""
    stored = pickle.dumps(estimator)
    strings = [string for _, string, _ in pickletools.genops(stored) if isinstance(string, str)]
    package_strings = [
        string for string in strings if not string.startswith(("numpy", "keras.src"))
    ]
    # NumPy's names, and those with which Keras pickles a user's `network`.
    allowed = {"_reconstruct", "_frombuffer", "_unpickle_model", "_io"}
    assert {
        string for string in package_strings if string.startswith("_") or "._" in string
    } <= allowed
    return pickle.loads(stored)


@pytest.mark.core
@pytest.mark.parametrize("name", ["estimator_trained", "estimator_own_network"])
def test_format_1_estimators_with_networks_load(name):
    estimator = pickle.loads((STORED_DIRECTORY / f"{name}.pkl").read_bytes())
    for candidate in (estimator, round_trip_pickle(estimator)):
        np.testing.assert_allclose(
            candidate.transform(EXPECTED_NETWORKS["x"]), EXPECTED_NETWORKS[name], atol=1e-3
        )
        np.testing.assert_array_equal(candidate.delta_values_, EXPECTED_NETWORKS[f"{name}_deltas"])
        assert len(candidate.history_["loss"]) == candidate.max_epochs == 6
        assert len(candidate.get_feature_names_out()) == 2


def test_newer_format_raises():
    with pytest.raises(ValueError, match="Upgrade"):
        LinearSFA().__setstate__({**LinearSFA().__getstate__(), "format": 99})


def test_format_1_baselines_load():
    for baseline, x, expected in pickle.loads((STORED_DIRECTORY / "baselines.pkl").read_bytes()):
        np.testing.assert_allclose(baseline.transform(x), expected, atol=1e-6)
        np.testing.assert_allclose(round_trip_pickle(baseline).transform(x), expected, atol=1e-6)


@pytest.mark.backends
def test_saved_models_load_on_other_backends(tmp_path):
    np.save(tmp_path / "x.npy", X)
    shutil.copy(STORED_DIRECTORY / "model.keras", tmp_path / "tensorflow.keras")
    wait_for_processes(start_script("load_and_save.py", tmp_path, "tensorflow", backend="torch"))
    wait_for_processes(
        start_script("load_and_save.py", tmp_path, "tensorflow", "torch", backend="jax")
    )
    wait_for_processes(start_script("load_and_save.py", tmp_path, "jax", backend="torch"))
    predictions = [np.load(path) for path in tmp_path.glob("* on *.npy")]
    for name in ("jax", "torch"):
        model = keras.saving.load_model(tmp_path / f"{name}.keras", compile=False)
        predictions.append(to_numpy(model(X)))
    np.testing.assert_allclose(predictions, [EXPECTED["model"]] * 6, atol=1e-4)


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="exports from TensorFlow")
@pytest.mark.slow
def test_exports_run_without_this_package(tmp_path):
    model = keras.saving.load_model(STORED_DIRECTORY / "model.keras")
    expected = model.predict(X, verbose=0)
    model.export(tmp_path / "saved", verbose=False)
    model.export(str(tmp_path / "model.onnx"), format="onnx", verbose=False)
    np.save(tmp_path / "x.npy", X)
    wait_for_processes(start_script("run_exports.py", tmp_path))
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), [expected] * 2, atol=1e-4)


@pytest.mark.core
@pytest.mark.skipif(keras.backend.backend() != "torch", reason="exports from torch")
def test_torchscript_export_has_the_input_gradient_of_finite_differences(tmp_path):
    import torch

    keras.utils.set_random_seed(0)
    hidden, readout, whitening = keras.layers.Dense(8, "tanh"), keras.layers.Dense(2), Whitening()
    model = keras.Sequential([keras.Input(X.shape[1:]), hidden, readout, whitening])
    calibrate(model, SeriesBatches(X))
    torch.jit.trace(model.eval(), torch.zeros(1, X.shape[1])).save(tmp_path / "model.pt")
    x = torch.tensor(X[:5], dtype=torch.float32, requires_grad=True)
    y = torch.jit.load(tmp_path / "model.pt")(x)
    y[:, 0].sum().backward()

    def compute_reference(x):
        units = np.tanh(x @ to_numpy(hidden.kernel) + to_numpy(hidden.bias))
        centered = units @ to_numpy(readout.kernel) - to_numpy(whitening.mean)
        return centered @ to_numpy(whitening.matrix).T

    np.testing.assert_allclose(to_numpy(y), compute_reference(X[:5]), atol=1e-4)
    expected = compute_finite_differences(lambda x: compute_reference(x)[:, 0].sum(), X[:5])
    np.testing.assert_allclose(to_numpy(x.grad), expected, atol=1e-4)


@pytest.mark.slow
def test_killed_training_resumes(tmp_path):
    backup_directory = str(tmp_path / "backup")
    wait_for_processes(
        start_script("killed_training.py", backup_directory, backend=keras.backend.backend()),
        expected_return_code=9,
    )
    resumed, epochs = killed_training.train_model(backup_directory)
    assert epochs == [2, 3]
    uninterrupted, _ = killed_training.train_model(backup_directory)
    for actual, expected in zip(
        [*resumed.weights, *resumed.optimizer.variables],
        [*uninterrupted.weights, *uninterrupted.optimizer.variables],
        strict=True,
    ):
        np.testing.assert_allclose(actual.numpy(), expected.numpy(), rtol=1e-3, atol=1e-4)
    assert compute_whiteness_error(to_numpy(resumed(killed_training.X))) < 1e-4


@pytest.mark.backends
def test_import_loads_no_optional_library():
    wait_for_processes(start_script("import_package.py", backend="jax"))


def get_network_tolerance():
    """Return the absolute tolerance for the outputs of the default networks, which reach 10.

    On a CPU they differ by up to 2e-5. TensorFloat-32 rounds the factors of convolutions by 5e-4.
    """
    return 5e-3 if is_matmul_rounded() else 1e-4


def assert_onnx_export_matches(model, tmp_path):
    x = np.random.default_rng(0).uniform(size=(20, *model.input_shape[1:])).astype("float32")
    model.export(str(tmp_path / "model.onnx"), format="onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (actual,) = session.run(None, {session.get_inputs()[0].name: x})
    np.testing.assert_allclose(actual, to_numpy(model(x)), atol=get_network_tolerance())


def assert_matches_format_2(estimator, x, expected, tolerance, name):
    """The stored outputs of the leading rows are those of padded windows, which are not used."""
    rows = np.maximum(np.arange(len(expected)), getattr(estimator, "window", 1) - 1)
    np.testing.assert_allclose(estimator.transform(x), expected[rows], atol=tolerance, err_msg=name)


@pytest.fixture(scope="module")
def format_2_cases():
    """Maps a name to `(estimator, x, expected output)`."""
    return pickle.loads((STORED_DIRECTORY / "format_2.pkl").read_bytes())


@pytest.mark.core
def test_format_2_default_networks_load(format_2_cases):
    tolerance = get_network_tolerance()
    for name, (estimator, x, expected) in format_2_cases.items():
        assert_matches_format_2(estimator, x, expected, tolerance, name)
    assert not any(format_2_cases[name][0].is_linear_ for name in ("table", "windows", "images"))


@pytest.mark.core
def test_format_2_power_model_loads():
    model = keras.saving.load_model(STORED_DIRECTORY / "format_2_power.keras", compile=False)
    x, expected = np.load(STORED_DIRECTORY / "format_2_power.npz").values()
    np.testing.assert_allclose(model.predict(x, verbose=0), expected, atol=1e-4)


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="exports from TensorFlow")
@pytest.mark.parametrize("name", ["table", "windows", "images", "graph"])
def test_each_default_network_runs_as_onnx(name, format_2_cases, tmp_path):
    estimator, _, _ = format_2_cases[name]
    assert_onnx_export_matches(estimator.model_, tmp_path)


@pytest.mark.core
def test_format_2_estimators_of_each_input_type_load():
    stored = pickle.loads((STORED_DIRECTORY / "format_2_estimators.pkl").read_bytes())
    for name, (estimator, x, expected) in stored.items():
        assert_matches_format_2(estimator, x, expected, 1e-3, name)
        if isinstance(estimator, GraphPowerSFA):
            assert estimator.normalize_degrees is False
        elif isinstance(estimator, PowerSFA):
            assert np.isnan(estimator.periods_).all()
    assert len(stored) == 7


@pytest.mark.core
@pytest.mark.parametrize("name", ["ensemble_with_state", "fourier"])
def test_format_3_estimators_load_and_export(name, tmp_path):
    stored = pickle.loads((STORED_DIRECTORY / "format_3_estimators.pkl").read_bytes())
    estimator, x, expected = stored[name]
    # The readout amplifies float32 rounding, which differs between machines, by up to 1,000.
    np.testing.assert_allclose(estimator.transform(x), expected, atol=1e-3)
    if keras.backend.backend() == "tensorflow":
        assert_onnx_export_matches(estimator.model_, tmp_path)


@pytest.mark.core
@pytest.mark.filterwarnings("ignore:Found .* outlier")
@pytest.mark.parametrize("name", ["format_3_released_estimators", "format_4_estimators"])
def test_released_estimators_of_each_type_load_and_can_be_saved_again(name):
    stored = pickle.loads((STORED_DIRECTORY / f"{name}.pkl").read_bytes())
    for key, (estimator, x, expected) in stored.items():
        for candidate in (estimator, round_trip_pickle(estimator)):
            np.testing.assert_allclose(candidate.transform(x), expected, atol=1e-3, err_msg=key)
    linear, _, features = stored["linear"]
    if "format_3" in name:
        with pytest.raises(ValueError, match="saved without `patterns_`"):
            linear.inverse_transform(features)
    else:
        assert linear.inverse_transform(features).shape == stored["linear"][1].shape


@pytest.mark.core
def test_a_released_format_3_model_for_clips_loads_with_its_loss():
    model = keras.saving.load_model(STORED_DIRECTORY / "format_3_released_clips.keras")
    x, expected = np.load(STORED_DIRECTORY / "format_3_released_clips.npz").values()
    np.testing.assert_allclose(to_numpy(model(x)), expected, atol=1e-4)
    assert model.loss.get_config()["time_axis"] == 1


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="exports from TensorFlow")
@pytest.mark.parametrize("name", ["table", "linear"])
def test_a_format_4_export_replaces_codes_and_ignores_nan_columns(name, tmp_path):
    stored = pickle.loads((STORED_DIRECTORY / "format_4_estimators.pkl").read_bytes())
    estimator, x, expected = stored[name]
    assert np.isnan(x).any() and (x == -9999).any()
    estimator.model_.export(str(tmp_path / "model.onnx"), format="onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (actual,) = session.run(None, {session.get_inputs()[0].name: x.astype("float32")})
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.core
def test_a_format_3_estimator_and_its_export_keep_their_bounds(tmp_path):
    stored = (STORED_DIRECTORY / "format_3_bounded_estimator.pkl").read_bytes()
    estimator, x, expected = pickle.loads(stored)
    with pytest.warns(UserWarning, match="3 outlier row"):
        np.testing.assert_allclose(estimator.transform(x), expected, atol=1e-4)
    np.testing.assert_allclose(to_numpy(estimator.model_(x)), expected, atol=1e-4)
    if keras.backend.backend() == "tensorflow":
        estimator.model_.export(str(tmp_path / "model.onnx"), format="onnx", verbose=False)
        session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
        (actual,) = session.run(None, {session.get_inputs()[0].name: x.astype("float32")})
        np.testing.assert_allclose(actual, expected, atol=1e-4)
