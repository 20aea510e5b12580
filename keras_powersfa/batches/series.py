"""Batches for time series."""

from collections.abc import Callable
from typing import Any

import numpy as np

from keras_powersfa._closed_form.moments import Chunks, Moments, compute_series_moments
from keras_powersfa._data.series.checks import require_no_transitions, warn_about_delayed_columns
from keras_powersfa._data.series.dataset import Series, read_series
from keras_powersfa._data.series.pair_index import PairIndex
from keras_powersfa.batches.base import RunBatches
from keras_powersfa.batches.sources import RowReader, select_primary_input
from keras_powersfa.batches.target import make_target


class SeriesBatches(RunBatches):
    """Feeds a time series to `fit`, with the targets that `SlownessLoss` needs.

    A batch consists of many short runs from all over the data, so its covariance is that of the
    whole series. By default an epoch uses every pair of rows `lag` apart, and no pair crosses the
    end of a recording or a gap in time. Rows that belong to no pair are used neither in training
    nor in `calibrate`. Data that fits in one batch is used as one full batch.

    Args:
        x: An array with time first and rows of any shape, or a list of such recordings, each with
            two or more axes. Tables (pandas, polars, pyarrow), xarray, nested lists and tensors
            work too. Memmaps, HDF5, zarr and sparse matrices are read in place. A dict of such
            data, all with the same rows, is the named inputs of one model.
        batch_size: Rows per batch, over all devices and processes together. Use at least 8 per
            output feature, better 32.
        lag: Distance in rows between the two ends of a pair; by default `window`.
        window: Above 1, the model receives this many rows at once, oldest first, in the shape
            (batch, window, ...). No window spans a gap, and the data is not copied. Targets and
            weights are those of a window's last row.
        times: A number or datetime per row (a list of them for a list of recordings). Gaps and
            restarts then break the series. A time index serves as `times`.
        groups: A label per row (a list of them for a list of recordings). Each label is a
            recording, even if its rows are interleaved with others. The levels of a MultiIndex
            beside its time serve as `groups`.
        sample_weight: For each row, the weight of the pair that starts there. Both its ends count
            with it in the mean and covariance. Pairs are drawn in proportion, in runs of two rows.
        steps: Batches per epoch.
        seed: Seed of the batches.
        run_length: Rows per run. Longer runs give more pairs per row and a noisier covariance.
        targets: Per-row targets of an additional output, or a tuple of them for several. A batch's
            target is then `(pairs, y)`, or `(pairs, y1, y2)`.
        transform: Applied to each batch's rows before the model sees them, in `calibrate` too,
            for example to load frames by index. It must be deterministic and treat rows separately.
        augment: Applied after `transform`, and not in `calibrate`. It may be random. If it has a
            second required parameter, or `rng=None`, that receives a NumPy generator seeded by
            `seed`, the epoch and the batch; `use_multiprocessing=True` requires this. Leave it out
            of a sampler for validation.
        **kwargs: `workers`, `use_multiprocessing` and `max_queue_size`, as for any `PyDataset`.

    Raises:
        ValueError: For NaN, infinity or text in the data, for uneven times, or too few pairs.

    Example:
        >>> rows, pairs = SeriesBatches(hidden_sine()[0], batch_size=128, window=10)[0]
        >>> rows.shape
        (128, 10, 2)
    """

    pairs: PairIndex

    def __init__(
        self,
        x: Any,
        batch_size: int = 512,
        *,
        lag: int | None = None,
        window: int = 1,
        times: Any = None,
        groups: Any = None,
        sample_weight: Any = None,
        steps: int | None = None,
        seed: int | None = None,
        run_length: int = 4,
        targets: Any = None,
        transform: Callable[[Any], Any] | None = None,
        augment: Callable[..., Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if isinstance(x, Series):
            series = x
        else:
            series = read_series(select_primary_input(x), lag, times, groups, sample_weight, window)
            require_no_transitions(series)
            warn_about_delayed_columns(series)
        recordings, pairs = series.recordings, series.pairs
        self.lag = pairs.lag
        weights = None
        if pairs.weights is not None:
            weights = pairs.get_pair_weights(np.arange(pairs.row_count))
        self._cumulative_weights = None if weights is None else np.cumsum(weights)
        reader = RowReader(x, recordings, targets)
        kwargs.update(steps=steps, seed=seed, transform=transform, augment=augment)
        run_length = run_length if weights is None else 2
        super().__init__(recordings, pairs, reader, batch_size, run_length, **kwargs)

    def sample_runs(
        self, starts: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        if (cumulative := self._cumulative_weights) is None:
            chain_indices = (starts[:, None] + np.arange(self.run_length)) % self._ring_size
            return self.pairs.get_chained_rows(chain_indices)
        # Stratified inverse-CDF sampling: one pair per run, in proportion to its weight.
        quantiles = (starts + 1 - rng.random(len(starts))) / self._ring_size
        earlier = np.searchsorted(cumulative, quantiles * cumulative[-1])
        _, later = self.pairs.find_pairs_starting_at(earlier)
        return self.pairs.get_rows(np.c_[earlier, later]), np.ones((len(starts), 2))

    @property
    def _full_batch(self) -> tuple[np.ndarray, np.ndarray]:
        rows, weights = self.pairs.get_chained_rows(np.arange(self._ring_size))
        offsets = np.where(weights > 0, 1, -1)
        return rows, make_target(offsets[:, None], weights[:, None])

    def compute_moments(self, chunks: Chunks) -> Moments:
        return compute_series_moments(chunks, self.pairs)
