"""Converts the stored state of every earlier format to the current one.

`docs/architecture.md` lists the formats. Layers import this module, so it must not import
scikit-learn or MDP.

Format 1 pickles of baselines also refer to `baselines._nodes`, its classes and
`SlowNode._solve_in_range` by name, so those names cannot change.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np

PICKLE_FORMAT = 4
# `Whitening` has at least six weights in every format. The second is `mean_remainder`.
_MIN_WHITENING_WEIGHT_COUNT = 6
_MEAN_REMAINDER_INDEX = 1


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


def migrate_whitening_weights(store: Any, weights: list[Any]) -> Any:
    """Return a `Whitening` layer's weight `store` with the entries that earlier formats lack.

    Format 2 appended `log_error`, for method "power" only. Format 3 appended `is_calibrated`.
    A store has no version number, but only in format 3 does its last entry have shape (1,).
    """
    values = [store[str(index)] for index in range(len(store.keys()))]
    if len(values) < _MIN_WHITENING_WEIGHT_COUNT:
        return store  # Keras reports the mismatch, unless the layer is unbuilt too.
    if values[-1].shape == (1,):
        is_calibrated = values.pop()
    else:
        # Formats 1 and 2 kept `mean_remainder` at zero unless the layer was calibrated.
        is_calibrated = np.array([np.any(values[_MEAN_REMAINDER_INDEX])], np.float32)
    if len(values) == len(weights) - 2 and weights[-2].name == "log_error":
        values.append(weights[-2].numpy())
    return {str(index): value for index, value in enumerate([*values, is_calibrated])}
