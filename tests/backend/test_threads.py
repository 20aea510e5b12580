import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import threadpoolctl

from keras_powersfa._backend import threads

# The environment is named "torch" too, which must not count as torch's package directory.
ENVIRONMENT = "/envs/torch/lib"
PACKAGES = f"{ENVIRONMENT}/python3.11/site-packages"
NUMPY_OPENBLAS = f"{PACKAGES}/numpy.libs/libscipy_openblas64_.so"
CONDA_OPENBLAS = f"{ENVIRONMENT}/libopenblasp-r0.3.28.so"
OPENMP_OPENBLAS = f"{ENVIRONMENT}/libopenblaso-r0.3.28.so"
MKL = f"{ENVIRONMENT}/libmkl_rt.so.2"
TORCH_OPENBLAS = [f"{PACKAGES}/torch/lib/libopenblas.so.0", f"{PACKAGES}/torch.libs/libopenblas.so"]
LIBRARIES = [
    *(
        {"user_api": "blas", "filepath": path, "threading_layer": "pthreads"}
        for path in [NUMPY_OPENBLAS, CONDA_OPENBLAS, *TORCH_OPENBLAS]
    ),
    {"user_api": "blas", "filepath": OPENMP_OPENBLAS, "threading_layer": "openmp"},
    {"user_api": "blas", "filepath": MKL, "threading_layer": "intel"},
    {"user_api": "openmp", "filepath": f"{PACKAGES}/torch/lib/libgomp.so.1"},
]


@pytest.fixture(autouse=True)
def clear_library_cache():
    threads._select_blas_libraries.cache_clear()
    yield
    threads._select_blas_libraries.cache_clear()


@pytest.mark.parametrize(
    ("backend", "expected"),
    [
        ("torch", {NUMPY_OPENBLAS, CONDA_OPENBLAS, MKL}),
        ("tensorflow", {NUMPY_OPENBLAS, CONDA_OPENBLAS, MKL, OPENMP_OPENBLAS, *TORCH_OPENBLAS}),
    ],
)
def test_every_blas_is_limited_unless_the_backend_uses_it(backend, expected, monkeypatch):
    controller = mock.create_autospec(threadpoolctl.ThreadpoolController, instance=True)
    controller.info.return_value = LIBRARIES
    monkeypatch.setattr(threads, "ThreadpoolController", lambda: controller)
    monkeypatch.setattr(threads, "BACKEND", backend)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(__path__=[f"{PACKAGES}/torch"]))
    threads.limit_blas_threads()
    assert set(controller.select.call_args.kwargs["filepath"]) == expected
    controller.select.return_value.limit.assert_called_once_with(limits=1)


def test_limit_applies_to_the_installed_blas_and_is_restored():
    blas = threadpoolctl.ThreadpoolController().select(user_api="blas")
    if not len(blas):
        pytest.skip("threadpoolctl does not support the installed BLAS")
    with blas.limit(limits=2):
        with threads.limit_blas_threads():
            assert {library["num_threads"] for library in blas.info()} == {1}
        assert {library["num_threads"] for library in blas.info()} == {2}
