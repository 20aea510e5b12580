"""Converts the stored weights of a `Whitening` layer from earlier formats."""

from typing import Any

import numpy as np

# The layer has at least six weights in every format. The second is `mean_remainder`.
_MIN_WEIGHT_COUNT = 6
_MEAN_REMAINDER_INDEX = 1


def migrate_whitening_weights(store: Any, weights: list[Any]) -> Any:
    """Return `store` itself if it is current, else a copy with the entries that it lacks.

    Format 2 appended `log_error` (power methods only), format 3 `is_calibrated`, and format 4
    `rotation`. A store has no version number, but `is_calibrated` has shape (1,).
    """
    values = [store[str(index)] for index in range(len(store.keys()))]
    # With too few entries, Keras reports the mismatch, unless the layer is unbuilt too.
    if len(values) < _MIN_WEIGHT_COUNT or values[-2].shape == (1,):
        return store
    if values[-1].shape == (1,):
        is_calibrated = values.pop()
    else:
        # Formats 1 and 2 kept `mean_remainder` at zero unless the layer was calibrated.
        is_calibrated = np.array([np.any(values[_MEAN_REMAINDER_INDEX])], np.float32)
    if len(values) == len(weights) - 3 and weights[-3].name == "log_error":
        values.append(weights[-3].numpy())
    values += [is_calibrated, np.eye(values[0].shape[0], dtype=np.float32)]
    return {str(index): value for index, value in enumerate(values)}
