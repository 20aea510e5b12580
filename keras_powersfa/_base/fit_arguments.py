"""Rejects arguments of `fit` that would be silently ignored or misread."""

from typing import Any

import numpy as np
from scipy import sparse

from keras_powersfa._data.io.dtypes import contains_timestamps


def _is_square(values: Any) -> bool:
    """Return whether `values` has the shape of an adjacency matrix."""
    shape = tuple(getattr(values, "shape", ()))
    return len(shape) == 2 and shape[0] == shape[1] > 1


def require_no_graph(y: Any, X: Any = None, times: Any = None) -> None:
    if _is_square(y) or _is_square(times) or (_is_square(X) and _is_adjacency(X)):
        raise ValueError(
            "An argument looks like a graph, but it would be read as data or times, or ignored as "
            "`y`. Call `GraphPowerSFA().fit(x, adjacency=graph)`."
        )


def _is_adjacency(square: Any) -> bool:
    matrix = sparse.csr_array(square) if sparse.issparse(square) else square
    if not isinstance(matrix, np.ndarray | sparse.csr_array) or matrix.dtype.kind not in "biuf":
        return False
    return bool(0 <= matrix.min() < matrix.max() and (matrix != matrix.T).sum() == 0)


def require_ignorable_y(X: Any, y: Any) -> None:
    """Reject a `y` that holds timestamps or a graph, since `y` is ignored."""
    if y is None:
        return
    require_no_graph(y)
    is_per_recording = isinstance(y, list | tuple) and len(y) > 0 and np.ndim(y[0]) > 0
    if contains_timestamps(y[0] if is_per_recording else y):
        raise ValueError(
            "The second argument holds times, but it is `y`, which is ignored. Pass them by "
            "name: `fit(x, times=t)`."
        )
    if getattr(X, "ndim", None) == 1:
        raise ValueError(
            "Received a one-dimensional X and a `y`, which is ignored. If these are times and "
            "values, call `fit(values, times=times)`. For transitions, call "
            "`fit(numpy.r_[s, s_next], groups=numpy.tile(numpy.arange(len(s)), 2))`. Else pass "
            "`X.reshape(-1, 1)`."
        )
