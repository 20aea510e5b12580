"""Several devices and processes give the result of one device."""

import numpy as np
import pytest
from processes import find_free_port, start_script, wait_for_processes
from scripts.one_step import train_and_calibrate


@pytest.fixture(scope="module")
def single_device_results():
    return train_and_calibrate(run_eagerly=True)  # Faster than tracing a single step.


@pytest.mark.parametrize(
    "engine",
    [
        pytest.param("mirrored", marks=pytest.mark.slow),
        pytest.param("jax-devices", marks=pytest.mark.backends),
        pytest.param("jax-processes", marks=pytest.mark.backends),
        pytest.param("torch-processes", marks=pytest.mark.backends),
    ],
)
def test_step_and_calibration_match_one_device(engine, single_device_results, tmp_path):
    backend = "tensorflow" if engine == "mirrored" else engine.split("-")[0]
    paths = [tmp_path / f"{rank}.npz" for rank in range(2 if "processes" in engine else 1)]
    port = find_free_port()
    wait_for_processes(
        *[
            start_script("distributed_step.py", engine, path, rank, port, backend=backend)
            for rank, path in enumerate(paths)
        ]
    )
    results = [np.load(path) for path in paths]
    for result in results:
        for name, expected in single_device_results.items():
            tolerance = 1e-3 * np.abs(expected).max()
            np.testing.assert_allclose(result[name], expected, atol=tolerance, err_msg=name)
        if engine != "jax-devices":
            assert "`batch_size`" in str(result["error message"])
            assert "multiple of" in str(result["error message"])
    if len(results) == 2:
        assert [len(result["local rows"]) for result in results] == [32, 32]
        assert not np.array_equal(results[0]["local rows"], results[1]["local rows"])
