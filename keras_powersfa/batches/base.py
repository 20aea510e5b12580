"""The base class of the samplers: batches made of short runs of neighbouring rows."""

import inspect
import math
import random
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import keras
import numpy as np

from keras_powersfa._backend.replicas import get_data_shard_count, get_process_group
from keras_powersfa._closed_form.moments import Chunks, Moments
from keras_powersfa._data.chunking import get_chunk_size
from keras_powersfa._data.io.tensors import convert_to_numpy
from keras_powersfa._data.series.pair_index import PairIndex
from keras_powersfa._data.series.recordings import Recordings
from keras_powersfa._data.validation import validate_integer
from keras_powersfa.batches.sources import RowReader
from keras_powersfa.batches.target import MAX_BATCH_SIZE, make_target


@lru_cache(maxsize=4)
class _SweepPlan:
    """The random choices of one sweep, which is one pass over all runs."""

    def __init__(self, seed: int, sweep_index: int, batch_count: int, run_count: int) -> None:
        rng = np.random.default_rng([seed, sweep_index])
        self.run_shifts = rng.integers(batch_count, size=run_count)  # Cyclic, within each sector.
        self.start_fraction = rng.random()  # Where on the ring the first run starts.
        self.batch_order = rng.permutation(batch_count)
        self.sector_starts = rng.permutation(run_count) * batch_count  # Each sector's first run.


def _find_generator_parameter(augment: Callable[..., Any]) -> inspect.Parameter | None:
    """Return the parameter of `augment` for a generator: a required second one, or `rng=None`."""
    try:
        parameters = list(inspect.signature(augment).parameters.values())[1:]
    except ValueError:  # Some built-in functions have no signature.
        return None
    for parameter in parameters:
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        is_required = parameter.default is parameter.empty and not is_variadic
        if is_required or (parameter.name == "rng" and parameter.default is None):
            return parameter
    return None


class RunBatches(keras.utils.PyDataset):
    """Batches of equal size, each a pure function of seed, epoch and index.

    A run is a sequence of `run_length` neighbouring rows. The row indices form a ring, which is
    tiled with runs from a random offset and split into one sector per run of a batch. Each batch
    takes one run from every sector. So every row is equally likely, every batch spans all the
    data, and one sweep uses each run once, without an index array as long as the data.
    """

    def __init__(
        self,
        recordings: Recordings,
        pairs: PairIndex | None,
        reader: RowReader,
        batch_size: int,
        run_length: int,
        *,
        steps: int | None,
        seed: int | None,
        transform: Callable[[Any], Any] | None,
        augment: Callable[..., Any] | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.recordings, self.pairs = recordings, pairs
        self._ring_size = ring_size = (pairs or recordings).row_count
        self.transform, self.augment, self._reader = transform, augment, reader
        max_size = MAX_BATCH_SIZE if ring_size > MAX_BATCH_SIZE else math.inf
        self.batch_size = validate_integer("batch_size", batch_size, 2, max_size)
        self.run_length = min(validate_integer("run_length", run_length, 2), self.batch_size)
        # Use Python's `random`, which `keras.utils.set_random_seed` is documented to seed.
        self.seed = random.getrandbits(32) if seed is None else validate_integer("seed", seed, 0)
        self.epoch = 0
        self._require_seeded_augment()
        processes = get_process_group()
        self._rank, self._process_count = processes.rank, processes.size
        self._data_shard_count = get_data_shard_count()
        multiple = self._process_count * self.run_length
        if self._process_count > 1 and self.batch_size % multiple:
            raise ValueError(
                f"{self._process_count} processes can share a batch without splitting a pair "
                f"only if `batch_size` is a multiple of {multiple}. Received: {batch_size=}"
            )
        is_uniform = pairs is None or pairs.weights is None
        self._is_full_batch = is_uniform and processes.size == 1 and ring_size <= self.batch_size
        self._runs_per_batch = self.batch_size // self.run_length
        # Runs share their end rows, so that they tile the pairs.
        pairs_per_batch = self._runs_per_batch * (self.run_length - 1)
        self._steps_per_sweep = 1 if self._is_full_batch else -(-ring_size // pairs_per_batch)
        self.steps = self._steps_per_sweep if steps is None else validate_integer("steps", steps)

    def sample_runs(
        self, starts: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the row indices of the runs that begin at the ring indices `starts`, and weights.

        Both have shape (runs, run_length). A weight belongs to the pair of its row and the next.
        The mean weighted squared difference over these pairs must estimate Equation 2.
        """
        raise NotImplementedError

    @property
    def _full_batch(self) -> tuple[np.ndarray, np.ndarray]:
        """All row indices, and the target for which the loss is exactly Equation 2."""
        raise NotImplementedError

    def compute_moments(self, chunks: Chunks) -> Moments:
        """Return the moments, over all pairs, of `chunks`: values for the rows of `iter_chunks`."""
        raise NotImplementedError

    def __len__(self) -> int:
        # When Keras shards the batch indices across processes, each must get `steps` of them.
        return self.steps * self._data_shard_count

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        if not 0 <= index < self.steps * self._data_shard_count:
            raise IndexError(f"There are {len(self)} batches. Received index {index}.")
        step = self.epoch * self.steps + index // self._data_shard_count
        rows, target = self._full_batch if self._is_full_batch else self._sample_batch(step)
        x, extra_targets = self.read_inputs(rows), self._reader.read_targets(rows)
        if self.augment is not None:
            x = self._apply_augment(self.augment, x, step)
        return x, ((target, *extra_targets) if extra_targets else target)

    def _apply_augment(self, augment: Callable[..., Any], x: Any, step: int) -> Any:
        if (parameter := _find_generator_parameter(augment)) is None:
            return augment(x)
        rng = np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(self._rank, step)))
        if parameter.kind is parameter.POSITIONAL_ONLY:
            return augment(x, rng)
        return augment(x, **{parameter.name: rng})

    def _require_seeded_augment(self) -> None:
        augment = self.augment if self.use_multiprocessing else None
        if augment is not None and _find_generator_parameter(augment) is None:
            raise ValueError(
                "With `use_multiprocessing=True`, every worker in every epoch would draw the same "
                "random numbers from its copy of a generator. Write `augment(batch, rng)`, and "
                "draw from `rng`, a NumPy generator that is seeded for each batch."
            )

    def read_inputs(self, rows: np.ndarray) -> Any:
        """Return the model's input for the row indices `rows`."""
        values = self._reader.read_inputs(rows)
        return values if self.transform is None else self.transform(values)

    def read_arrays(self, rows: np.ndarray) -> Any:
        """Return `read_inputs` as NumPy arrays, since `transform` may return tensors."""
        inputs = self.read_inputs(rows)
        return keras.tree.map_structure(lambda part: np.asarray(convert_to_numpy(part)), inputs)

    def draw_rows(self, count: int) -> np.ndarray:
        """Return up to `count` row indices, the same in each call; in a series, of paired rows."""
        return self.recordings.sample_row_indices(self.pairs, count)

    def get_chunk_size(self) -> int:
        """Return the number of rows in a chunk of `iter_chunks`."""
        inputs = keras.tree.flatten(self.read_inputs(self.draw_rows(1)))
        size = get_chunk_size(sum(math.prod(x.shape) for x in inputs), self.batch_size)
        return min(size, self._ring_size)

    def iter_chunks(self) -> Iterator[tuple[np.ndarray, Any]]:
        """Yield `(row indices, model input)` for all rows; in a series, for the paired rows."""
        for rows in self.recordings.iter_row_indices(self.pairs, self.get_chunk_size()):
            yield rows, self.read_arrays(rows)

    def on_epoch_begin(self) -> None:
        self._require_seeded_augment()  # `use_multiprocessing` can be set after construction.

    def on_epoch_end(self) -> None:
        self.epoch += 1

    def _sample_batch(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the row indices and the target of the current process's part of batch `step`."""
        sweep_index, batch_index = divmod(step, self._steps_per_sweep)
        plan = _SweepPlan(self.seed, sweep_index, self._steps_per_sweep, self._runs_per_batch)
        rng = np.random.default_rng([self.seed, sweep_index, batch_index + 1])
        sector_offsets = (plan.batch_order[batch_index] + plan.run_shifts) % self._steps_per_sweep
        starts = (plan.sector_starts + sector_offsets) * (self.run_length - 1)
        if self.batch_size % self.run_length:  # A partial run fills the batch.
            starts = np.append(starts, rng.integers(self._ring_size))
        starts = (starts + int(plan.start_fraction * self._ring_size)) % self._ring_size
        rows, weights = self.sample_runs(starts, rng)

        # The last row of a run starts no pair: it gets offset -1 and weight 0.
        offsets = np.ones(self.batch_size, np.float32)
        offsets[self.run_length - 1 :: self.run_length] = offsets[-1] = -1
        starts_pair = offsets > 0
        weights = weights.ravel()[: self.batch_size] * starts_pair
        weights = weights * (self.batch_size / starts_pair.sum())

        shard_size = self.batch_size // self._process_count
        shard = slice(self._rank * shard_size, (self._rank + 1) * shard_size)
        target = make_target(offsets[shard, None], weights[shard, None], shard.start)
        return rows.ravel()[shard], target
