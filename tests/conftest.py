import os
from pathlib import Path

import pytest

# Busy-waiting OpenMP threads would slow parallel test processes by a factor of 100.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# For the workers: glibc otherwise returns each step's buffers to the system, and the page faults
# double the time of small training steps on a virtual machine.
os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(32 << 20))
os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(1 << 30))
os.environ.setdefault("MALLOC_TOP_PAD_", str(256 << 20))


@pytest.fixture
def float64_mode():
    """Lets JAX and torch compute in float64, which Keras does not by default."""
    import keras

    mode = keras.config.x64_mode()
    keras.config.set_x64_mode("explicit_x64")
    yield
    if keras.backend.backend() == "jax" and mode == "off":
        import jax

        jax.config.update("jax_explicit_x64_dtypes", "warn")
    keras.config.set_x64_mode(mode)


@pytest.fixture(scope="session")
def data_dir():
    """The directory of real data sets, which are not part of the repository."""
    if not os.environ.get("POWERSFA_DATA"):
        pytest.skip("set POWERSFA_DATA to a directory with the real data sets")
    return Path(os.environ["POWERSFA_DATA"])
