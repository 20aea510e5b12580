"""Limits the threads of the BLAS libraries that NumPy and SciPy use."""

import sys
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any

from threadpoolctl import ThreadpoolController

from keras_powersfa._backend import BACKEND


def limit_blas_threads() -> AbstractContextManager[Any]:
    """Run BLAS on one thread, for NumPy work between model calls.

    Idle BLAS threads busy-wait, and take cores from the model.
    """
    return _select_blas_libraries().limit(limits=1)


@cache
def _select_blas_libraries() -> ThreadpoolController:
    """Select every loaded BLAS (OpenBLAS, MKL, BLIS, FlexiBLAS) that torch does not depend on."""
    controller = ThreadpoolController()
    libraries = [library for library in controller.info() if library["user_api"] == "blas"]
    paths = [library["filepath"] for library in libraries if not _controls_torch_threads(library)]
    return controller.select(filepath=paths)


def _controls_torch_threads(library: dict[str, Any]) -> bool:
    """Return whether limiting `library`, an entry of `threadpool_info()`, would slow torch.

    An MKL that torch shares with NumPy, as in some conda builds, is not detected and is limited.
    """
    if BACKEND != "torch":
        return False
    # Limiting an OpenMP build of OpenBLAS sets the OpenMP thread count, which torch reads too.
    if library.get("threading_layer") == "openmp":
        return True
    package = Path(sys.modules["torch"].__path__[0]).resolve()
    directories = Path(library["filepath"]).resolve().parents
    return package in directories or package.with_name("torch.libs") in directories
