"""Permutation importance of the input columns."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from sklearn.utils import gen_batches

from keras_powersfa._base.transformer import SlowTransformer
from keras_powersfa._data.chunking import get_chunk_size
from keras_powersfa._data.series.recordings import Recordings
from keras_powersfa.plots import get_or_create_axes

# Each column takes a pass over the sampled rows, so the time grows with the square of the columns.
MAX_COLUMNS = 16_384
_MIN_ROWS, _MAX_ROWS, _MAX_TOTAL_VALUES = 32, 4096, 1 << 26
_PLOTTED_COLUMNS = 20
# The features have variance 1 on the training data, so less than this is rounding error.
_MIN_VARIANCE = 1e-24


class InputImportance(np.ndarray):
    """The result of `input_importance`: an array of shape (components, columns).

    Index it with a column's name for that column's fraction of each feature's importance.

    Attributes:
        columns: The names of the columns, or their numbers.

    Example:
        >>> x = hidden_sine(n_correlated=1)[0]
        >>> importance = input_importance(LinearSFA(2).fit(x), x)
        >>> importance.shape, importance.columns
        ((2, 3), [0, 1, 2])
        >>> axes = importance.plot()
    """

    columns: list[Any] | None = None

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and self.columns is not None:
            key = slice(None), {name: n for n, name in enumerate(self.columns)}[key]
        return np.asarray(self)[key]

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()]

    def __reduce__(self) -> tuple[Any, ...]:
        return np.ndarray.view, (np.asarray(self), type(self)), vars(self)

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state)

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Draws the importances of the 20 most important columns.

        Args:
            ax: Where to draw.
        """
        ax, importance = get_or_create_axes(ax), np.asarray(self)
        top_columns = np.argsort(-importance.max(axis=0), kind="stable")[:_PLOTTED_COLUMNS]
        image = ax.imshow(importance[:, top_columns].T, cmap="Blues", vmin=0, aspect="auto")
        names = self.columns or range(importance.shape[1])
        labels = [str(names[n]) for n in top_columns]
        ax.set_yticks(range(len(labels)), labels, parse_math=False)
        ax.set_xticks(range(len(importance)), [str(n + 1) for n in range(len(importance))])
        ax.set(xlabel="Feature", ylabel="Column")
        ax.figure.colorbar(image, ax=ax, label="Fraction of the feature's importance")
        return ax


def input_importance(
    estimator: Any, X: Any, *, times: Any = None, groups: Any = None
) -> InputImportance:
    """Each column's fraction of each feature's importance, independent of the columns' units.

    A column's importance is the mean squared change of the feature when that column is taken from
    another row, or from another window as a whole. Strongly correlated columns divide their
    importance, and get more where the feature is their small difference.

    Args:
        estimator: A fitted `PowerSFA`, `GraphPowerSFA` or baseline.
        X: Rows as for its `transform`, of at most 16,384 values. All are transformed once;
            then up to 4,096 are sampled, in a way that covers rare values of the features.
        times: Timestamps, if the estimator has a `window`.
        groups: A label per row, if the estimator has a `window`.

    Returns:
        Fractions of shape (components, columns), of which each row sums to 1. The pixels of an
        image are its columns.

    Example:
        >>> x = np.c_[np.random.default_rng(0).normal(size=1000), np.arange(1000)]
        >>> input_importance(LinearSFA(1).fit(x), x)[0].round(2).tolist()
        [0.0, 1.0]
    """
    if not isinstance(estimator, SlowTransformer):
        raise TypeError(
            "`estimator` must be `PowerSFA`, `GraphPowerSFA` or a baseline. Apply the earlier "
            f"steps of a pipeline to `X` first. Received a {type(estimator).__name__}."
        )
    recordings = estimator.read_inputs(X, times, groups)
    if (width := estimator.n_features_in_) > MAX_COLUMNS:
        raise ValueError(
            f"At most {MAX_COLUMNS:,} values per row are supported. Received {width:,}."
        )
    sample_size = np.clip(_MAX_TOTAL_VALUES // (width * recordings.row_size), _MIN_ROWS, _MAX_ROWS)
    row_indices, row_weights = _sample_rows(estimator, recordings, int(sample_size))
    rows = recordings.take_rows(row_indices).reshape(len(row_indices), recordings.window, width)
    permuted, pair_weights = np.roll(rows, 1, axis=0), row_weights * np.roll(row_weights, 1)

    def compute_features(values: np.ndarray) -> np.ndarray:
        return estimator.compute_features(Recordings(values.reshape(-1, *recordings.row_shape)))

    original, changes = compute_features(rows).astype(float), []
    for columns in gen_batches(width, get_chunk_size(rows.size)):
        is_permuted = (np.arange(width)[columns, None] == np.arange(width))[:, None, None]
        changed = compute_features(np.where(is_permuted, permuted, rows))
        changes.append(pair_weights @ (changed.reshape(-1, *original.shape) - original) ** 2)
    totals = np.concatenate(changes).T
    if not totals.any(axis=1).all():
        raise ValueError("A feature does not vary on the rows of `X`. Pass more of the data.")
    result = (totals / totals.sum(axis=1, keepdims=True)).view(InputImportance)
    result.columns = recordings.columns or estimator._columns or list(range(width))
    return result


def _sample_rows(
    estimator: SlowTransformer, recordings: Recordings, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return up to `count` row indices in random order, and the inverse of their probabilities.

    Half of the probability is uniform, and half is proportional to the squared features. A uniform
    sample would miss the few rows that hold the variance of a rare event.
    """
    rng, candidates = np.random.default_rng(0), _find_valid_rows(estimator, recordings)
    if len(candidates) <= count:
        return rng.permutation(candidates), np.ones(len(candidates))
    features = estimator.compute_features(recordings)[candidates].astype(float, copy=False)
    squares = np.square(features - features.mean(axis=0))
    scores = 1 + squares @ (1 / np.maximum(squares.mean(axis=0), _MIN_VARIANCE)) / squares.shape[1]
    # Stratified inverse-CDF sampling.
    cumulative = np.cumsum(scores)
    quantiles = (rng.permutation(count) + rng.random(count)) / count
    sampled = np.searchsorted(cumulative, quantiles * cumulative[-1])
    return candidates[sampled], 1 / scores[sampled]


def _find_valid_rows(estimator: SlowTransformer, recordings: Recordings) -> np.ndarray:
    """Return the rows with a complete window and no outlier, which would get all importance."""
    is_outlier = np.zeros(recordings.row_count, bool)
    is_outlier[estimator.find_outlier_rows(recordings)] = True
    windows = recordings.apply_windows(Recordings(is_outlier)).iter_chunks()
    is_invalid = np.concatenate([chunk.reshape(len(chunk), -1).any(axis=1) for chunk in windows])
    is_invalid[recordings.find_rows_without_window()] = True
    return np.flatnonzero(~is_invalid)
