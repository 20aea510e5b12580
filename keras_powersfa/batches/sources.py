"""Reads the model inputs and additional targets for the rows that a sampler has drawn."""

from typing import Any

import numpy as np
from keras import tree

from keras_powersfa._data.io.arrays import is_named_inputs
from keras_powersfa._data.io.lists import is_list_of_recordings
from keras_powersfa._data.series.recordings import Recordings
from keras_powersfa._data.time.index_parsing import get_row_index, is_multi_index


def select_primary_input(x: Any) -> Any:
    """Return the input that defines the order of the rows.

    In a dict it is the first with an index, else the first list of recordings, else the first.
    """
    if not is_named_inputs(x):
        return x
    if not x:
        raise ValueError("The dict of inputs is empty.")
    indexes = {name: _get_index_arrays(values) for name, values in x.items()}
    indexed_names = [name for name in x if any(array is not None for array in indexes[name])]
    for name in indexed_names[1:]:
        current, first = indexes[name], indexes[indexed_names[0]]
        if len(current) != len(first) or not all(map(np.array_equal, current, first)):
            raise ValueError(
                f"The inputs {indexed_names[0]!r} and {name!r} have different indexes. Align them "
                "first, for example with `DataFrame.align`."
            )
    list_names = [name for name, values in x.items() if is_list_of_recordings(values)]
    return x[(indexed_names + list_names + list(x))[0]]


def _get_index_arrays(values: Any) -> list[Any]:
    """Return the timestamps or index levels of each recording; `None` where absent."""
    recordings = values if isinstance(values, list) else [values]
    arrays: list[Any] = []
    for recording in recordings:
        if is_multi_index(index := get_row_index(recording, "an input")):
            arrays += map(index.get_level_values, range(index.nlevels))
        else:
            arrays.append(index)
    return arrays


class RowReader:
    """The model's inputs and the targets of its additional outputs, aligned by row."""

    def __init__(self, x: Any, primary: Recordings, targets: Any) -> None:
        self._inputs: Recordings | dict[str, Recordings] = primary
        if is_named_inputs(x):
            primary_input = select_primary_input(x)
            self._inputs = {
                name: primary
                if values is primary_input
                else primary.apply_windows(primary.align_values(values, f"input {name!r}"))
                for name, values in x.items()
            }
        if is_named_inputs(targets):
            raise TypeError(
                "`targets` takes an array, or a tuple with one for each additional output."
            )
        targets = () if targets is None else targets if isinstance(targets, tuple) else (targets,)
        self._targets = [primary.align_values(values, "`targets`") for values in targets]

    def read_inputs(self, row_indices: np.ndarray) -> Any:
        """Return copies of the rows, because a `transform` may modify them in place."""
        return tree.map_structure(lambda part: part.take_rows(row_indices, copy=True), self._inputs)

    def read_targets(self, row_indices: np.ndarray) -> list[np.ndarray]:
        return [
            part.take_rows(row_indices).reshape(len(row_indices), *part.input_row_shape)
            for part in self._targets
        ]
