"""Converts the pickled state of every earlier format to the current one.

`docs/architecture.md` lists the formats.

Format 1 pickles of baselines also refer to `baselines._nodes`, its classes and
`SlowNode._solve_in_range` by name, so those names cannot change.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np

PICKLE_FORMAT = 4


def is_format_1(state: dict[str, Any]) -> bool:
    """Format 1 pickled the instance's `__dict__`, without a version."""
    return "format" not in state


def migrate_format_1_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """Map a format 1 `__dict__` to the attributes that `__getstate__` reads today."""
    if "model_" not in attributes:
        return attributes
    return attributes | {
        "_scaling": SimpleNamespace(
            mean=attributes["_mean"], factor=attributes["_factor"], bounds=None
        ),
        "held_out_delta_values_": None,
        "glitch_rows_": np.zeros(0, int),
        "time_step_": np.nan,
    }


def complete_state(state: dict[str, Any]) -> None:
    """Add the parameters and results that `state` lacks if it is from an earlier format."""
    if "n_neighbors" in state["parameters"]:  # `GraphPowerSFA` gave all nodes equal weight.
        state["parameters"].setdefault("normalize_degrees", False)
    results = state["fitted"]["results"] if state["fitted"] else {}
    if "timescales_" in results:
        results.setdefault("periods_", np.full(len(results["timescales_"]), np.nan))
        for name in ("mean_", "components_", "patterns_"):
            results.setdefault(name, None)


def require_known_format(state: dict[str, Any], class_name: str) -> None:
    if state["format"] > PICKLE_FORMAT:
        raise ValueError(
            f"This {class_name} was saved in format {state['format']}, and this "
            f"version reads up to format {PICKLE_FORMAT}. Upgrade keras-powersfa."
        )
