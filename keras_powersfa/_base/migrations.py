"""Converts the pickled state of every earlier format to the current one.

`docs/architecture.md` lists the formats.

Format 1 pickles of baselines also refer to `baselines._nodes`, its classes and
`SlowNode._solve_in_range` by name, so those names cannot change.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np

PICKLE_FORMAT = 4


def migrate_state(state: dict[str, Any], estimator_class: Any) -> dict[str, Any]:
    """Return the pickled `state` of an instance of `estimator_class` in the current format."""
    if "format" not in state:  # Format 1 pickled the instance's `__dict__`, without a version.
        instance = estimator_class()
        instance.__dict__.update(_migrate_format_1_attributes(state))
        state = instance.__getstate__()
    if state["format"] > PICKLE_FORMAT:
        raise ValueError(
            f"This {estimator_class.__name__} was saved in format {state['format']}, and this "
            f"version reads up to format {PICKLE_FORMAT}. Upgrade keras-powersfa."
        )
    if "n_neighbors" in state["parameters"]:  # `GraphPowerSFA` gave all nodes equal weight.
        state["parameters"].setdefault("normalize_degrees", False)
    results = state["fitted"]["results"] if state["fitted"] else {}
    if "timescales_" in results:
        results.setdefault("periods_", np.full(len(results["timescales_"]), np.nan))
        for name in ("mean_", "components_", "patterns_"):
            results.setdefault(name, None)
    return state


def _migrate_format_1_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """Map a format 1 `__dict__` to the attributes that `__getstate__` reads today."""
    if "model_" not in attributes:
        return attributes
    scaling = SimpleNamespace(mean=attributes["_mean"], factor=attributes["_factor"], bounds=None)
    return attributes | {
        "_scaling": scaling,
        "held_out_delta_values_": None,
        "glitch_rows_": np.zeros(0, int),
        "time_step_": np.nan,
    }
