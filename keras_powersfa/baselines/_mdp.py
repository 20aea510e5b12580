"""Imports MDP 3.6, its last release, on NumPy 2 without patching NumPy, SciPy or `inspect`."""

import importlib
import importlib.util
import sys
import warnings
from types import ModuleType
from typing import Any

import numpy as np


class _NumPyWithTypeDict(ModuleType):
    """MDP's private view of NumPy, with the one removed alias that its import needs."""

    typeDict = np.sctypeDict

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)


def _patch_configuration(configuration: Any) -> None:
    """Replace MDP's import-time environment checks, which fail or have side effects."""

    def disable_optional_dependencies() -> None:
        for name in ("parallel_python", "shogun", "libsvm", "joblib", "sklearn"):
            configuration.config.ExternalDepFailed(name, "disabled by keras_powersfa")

    numx = _NumPyWithTypeDict("numpy")
    configuration.get_numx = lambda: ("numpy", numx, np.linalg, np.fft, np.random, np.version)
    # MDP counts the arguments of `eigh` to distinguish NumPy's from SciPy's.
    configuration.getargs = lambda function: (["a", "UPLO"],)
    configuration.set_configuration = disable_optional_dependencies
    configuration.get_git_revision = lambda: ""


def _import_mdp() -> Any:
    if "mdp" in sys.modules:
        return sys.modules["mdp"]
    # A failed `import mdp` leaves submodules that refer to the partly initialized package.
    for name in [name for name in sys.modules if name.startswith("mdp.")]:
        del sys.modules[name]
    spec = importlib.util.find_spec("mdp")
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError("The baselines need MDP: pip install mdp==3.6", name="mdp")
    module = sys.modules["mdp"] = importlib.util.module_from_spec(spec)
    try:
        # Python warns about invalid escape sequences when it compiles MDP's docstrings.
        with warnings.catch_warnings(action="ignore"):
            _patch_configuration(importlib.import_module("mdp.configuration"))
            spec.loader.exec_module(module)
    except BaseException:
        del sys.modules["mdp"]
        raise
    return module


mdp = _import_mdp()
