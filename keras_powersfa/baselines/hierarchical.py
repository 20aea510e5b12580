"""Hierarchical SFA for images, on MDP's hinet."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from keras_powersfa._data.series.recordings import Recordings
from keras_powersfa._data.validation import validate_integer, validate_real
from keras_powersfa.baselines._base import SeriesBaseline
from keras_powersfa.baselines._mdp import mdp
from keras_powersfa.baselines._nodes import SlowNode, get_quadratic_width, require_max_width
from keras_powersfa.baselines._training import GreedyTrainer

_MAX_TOP_GRID_SIZE = 6
_FIRST_STRIDE, _LATER_STRIDE = 5, 2


class _Tiling(NamedTuple):
    """Receptive fields on a grid; each attribute is (vertical, horizontal)."""

    grid: tuple[int, ...]
    size: tuple[int, ...]
    stride: tuple[int, ...]

    @property
    def output_grid(self) -> tuple[int, ...]:
        sides = zip(*self, strict=True)
        return tuple((side - size) // stride + 1 for side, size, stride in sides)


@dataclass(eq=False, repr=False, kw_only=True)
class HierarchicalSFA(SeriesBaseline):
    """Layers of quadratic SFA on overlapping receptive fields, trained from the bottom up.

    All fields of a layer share one node: linear SFA down to `width` features, a quadratic
    expansion, linear SFA again, and clipping. A last node receives the whole remaining grid and is
    not clipped. Images have the shape (time, height, width) or (time, height, width, channels), in
    any dtype and range. They are read in chunks, and at most two layer outputs of 1 GiB are cached.

    Args:
        n_components: The number of features, at most `width * (width + 3) / 2`.
        lag: The number of frames between the two ends of a pair; by default `window`.
        window: Above 1, each feature is a function of so many frames, stacked as channels.
        fields: A (size, stride) pair for each layer below the last node. Each must tile its
            input. By default, fields that overlap by about half are chosen to fit the images, with
            stride 5 and then 2, until at most 6×6 remain.
        width: The number of features per field, before the expansion and after the node.
        clip: Hidden features are clipped at this many standard deviations, so that repeated
            squaring does not amplify outliers. `None` disables clipping.
        max_patches: A shared node with more input patches (frames times fields) is trained on
            about this many, from evenly spaced runs of frames. `None` uses all of them.

    Attributes:
        delta_values_: Each feature's mean squared step on the training data, slowest first.
        flow_: The trained `mdp.Flow`.

    Example:
        >>> HierarchicalSFA(2, width=8).fit_transform(drifting_window(2000)[0]).shape
        (2000, 2)
    """

    fields: Sequence[tuple[int, int]] | None = None
    width: int = 32
    clip: float | None = 4.0
    max_patches: int | None = 1_000_000

    def _validate_parameters(self) -> None:
        super()._validate_parameters()
        validate_integer("width", self.width)
        expanded_width = get_quadratic_width(self.width)
        require_max_width(
            expanded_width, f"The quadratic expansion of width={self.width}", "Lower `width`."
        )
        if self.n_components > expanded_width:
            raise ValueError(
                f"n_components={self.n_components} exceeds the rank of the last node's expansion, "
                f"which is at most {expanded_width} for width={self.width}. Raise `width`."
            )
        if self.clip is not None:
            validate_real("clip", self.clip, "(0, inf]")
        if self.max_patches is not None:
            validate_integer("max_patches", self.max_patches)
        for field in () if self.fields is None else self.fields:
            if not hasattr(field, "__len__") or len(field) != 2:
                raise ValueError(
                    "`fields` must list (size, stride) pairs, such as [(8, 4), (3, 2)]; "
                    f"received {self.fields!r}."
                )
            validate_integer("field size", field[0])
            validate_integer("field stride", field[1])

    def _train_layers(self, trainer: GreedyTrainer, recordings: Recordings) -> None:
        *tilings, _ = self._compute_tilings(recordings.unwindowed.row_shape)
        if recordings.window > 1:
            # Move the frames of each window to the last axis, as channels.
            indices = np.arange(recordings.row_size).reshape(recordings.window, -1).T.ravel()
            trainer.add_layer([mdp.hinet.Switchboard(len(indices), indices)])
        source_dtype: Any = recordings.dtype
        for tiling in tilings:
            nodes = self._make_quadratic_nodes(self.width, source_dtype)
            if self.clip is not None:
                nodes.append(mdp.nodes.CutoffNode(-self.clip, self.clip))
            channels = trainer.width // (tiling.grid[0] * tiling.grid[1])
            layout = [axes[::-1] for axes in tiling]  # MDP puts the horizontal axis first.
            switchboard = mdp.hinet.Rectangular2dSwitchboard(*layout, channels)
            trainer.add_layer(nodes, switchboard=switchboard, max_patches=self.max_patches)
            source_dtype = float
        trainer.add_layer(self._make_quadratic_nodes(self.n_components, source_dtype))

    def _make_quadratic_nodes(self, output_count: int, source_dtype: Any) -> list[Any]:
        expansion = mdp.nodes.QuadraticExpansionNode()
        return [SlowNode(self.width, source_dtype), expansion, SlowNode(output_count)]

    def _compute_tilings(self, shape: tuple[int, ...]) -> list[_Tiling]:
        """Return the validated tiling of every layer, including the last node's single field."""
        if len(shape) not in (2, 3):
            raise ValueError(
                "HierarchicalSFA takes images of shape (time, height, width) or (time, height, "
                f"width, channels); received rows of shape {shape}. Reshape them, or use "
                "LayerwiseSFA for tabular data."
            )
        grid = shape[:2]
        tilings: list[_Tiling] = []
        if self.fields is None:
            while max(grid) > _MAX_TOP_GRID_SIZE:
                stride = _LATER_STRIDE if tilings else _FIRST_STRIDE
                size = tuple(min(side, 2 * stride + side % stride) for side in grid)
                tilings.append(_Tiling(grid, size, (stride, stride)))
                grid = tilings[-1].output_grid
        else:
            for layer, (side, stride) in enumerate(self.fields, 1):
                _require_exact_tiling(layer, grid, side, stride)
                tilings.append(_Tiling(grid, (side, side), (stride, stride)))
                grid = tilings[-1].output_grid
        tilings.append(_Tiling(grid, grid, grid))

        channels = self.window * (shape[2] if len(shape) == 3 else 1)
        for layer, tiling in enumerate(tilings, 1):
            field_height, field_width = tiling.size
            require_max_width(
                field_height * field_width * channels,
                f"A {field_height}×{field_width} field of {channels} channels in layer {layer}",
                "Use smaller fields, or add a layer to `fields` to shrink the last node's input.",
            )
            channels = self.width
        return tilings


def _require_exact_tiling(layer: int, grid: tuple[int, ...], size: int, stride: int) -> None:
    sizes = [
        n
        for n in range(1, min(grid) + 1)
        if all(n == side or (stride <= n and (side - n) % stride == 0) for side in grid)
    ]
    if size not in sizes:
        sizes.sort(key=lambda n: abs(n - size))
        nearest_sizes = " or ".join(map(str, sorted(sizes[:2])))
        suggestion = f"size {nearest_sizes}" if nearest_sizes else "another stride"
        raise ValueError(
            f"Fields of size {size} with stride {stride} do not tile the {grid[0]}×{grid[1]} input "
            f"of layer {layer}: they must cover it without gaps and end at its edges. "
            f"Use {suggestion}, or fields=None to choose them automatically."
        )
