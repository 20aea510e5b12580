"""Checks a trained model against a sample of its data, for `calibrate` and the end of `fit`.

A network can lower the loss without finding slow features if the variance that training whitens
is not that of the data. Each check measures one source of such variance, beyond sampling noise.
"""

from typing import Any, NamedTuple

import keras
import numpy as np

from keras_powersfa._closed_form.moments import Moments
from keras_powersfa._closed_form.slowness import compute_whitening_matrix
from keras_powersfa._data.chunking import sample_indices
from keras_powersfa.batches.reading import Batch, compute_pair_weights
from keras_powersfa.calibration.probe import Activation, Probe, are_close, find_whitening_layers
from keras_powersfa.layers import Whitening

# A feature is misleading if more than this fraction of it comes from such a source.
_MAX_FRACTION = 0.5
# A direction has collapsed if the stored statistics leave it less variance than this. With `gamma`,
# linear models stay above 0.4, and collapsing networks fall below 0.02 within 300 steps.
_MIN_OUTPUT_VARIANCE = 0.1
# Minimum standard deviation of a direction, relative to the inputs' magnitude.
_GAMMA_RESOLUTION, _RESOLUTION = 1e-3, 1e-6
_SAMPLES_PER_COLUMN = 32


class _Clips(NamedTuple):
    """A layer's inputs for a sample, cropped to one length. All fields have clips on axis 0."""

    values: np.ndarray
    mask: np.ndarray
    pair_weights: np.ndarray
    batch_indices: np.ndarray


def check_model(
    probe: Probe, sample: list[Batch], *, is_final: bool = True, is_training_data: bool = False
) -> None:
    """Raise a `ValueError` that names the cause if the features of `probe.model` are misleading.

    Args:
        probe: The model, and the `time_axis` of its data.
        sample: Batches of the model's inputs.
        is_final: Whether training has ended. Until then, Algorithm 1's error may still fall.
        is_training_data: Whether training whitened these very batches.
    """
    layers = find_whitening_layers(probe.model)
    for layer in layers if is_final else []:
        layer.batch_size_check.report_batch_size(raises=False)
        require_convergence(layer)
    if not sample or (probe.time_axis is None and not any(layer.gamma for layer in layers)):
        return
    runs, outputs = zip(*(probe.run_model(batch.x) for batch in sample), strict=True)
    layers = list(runs[0])
    # The slow features are those of the last layer, unless only an earlier one is a model output.
    output_layers = [w for w in layers if any(are_close(runs[0][w].outputs, y) for y in outputs[0])]
    for layer in layers:
        activations = [run[layer] for run in runs]
        rows = np.concatenate([activation.get_valid_rows() for activation in activations])
        if len(rows) <= 2 * rows.shape[1] or not np.isfinite(rows).all():
            continue
        is_trained = has_moving_statistics(layer)
        if is_trained and layer.gamma:
            _require_variance(layer, rows, sum(len(a.inputs) for a in activations))
        if probe.time_axis is None or any(a.inputs.ndim != 3 for a in activations):
            continue
        is_feature_layer = layer is (output_layers or layers)[-1]
        clips = _join_clips(activations, [b.weights if is_feature_layer else None for b in sample])
        if is_trained and activations[0].call_count > 1:
            _require_shared_statistics(layer, clips)
        if is_feature_layer and clips.pair_weights.any():
            if is_training_data:
                _require_shuffled_batches(clips, sample)
            _require_masked_padding(clips, is_training_data)
            _require_separate_steps(probe, layer, clips, sample)


def has_moving_statistics(layer: Whitening) -> bool:
    """Return whether `layer` has been trained since it was built or calibrated."""
    return bool(layer.trainable and layer.total_weight.numpy() and not layer.is_calibrated.numpy())


def require_convergence(layer: Whitening) -> None:
    """Raise a `ValueError` if the covariance error in training ended above `layer.max_error`."""
    if layer.max_error is None or not layer.trainable:
        return
    if (error := np.exp(layer.log_error.numpy())) > layer.max_error:
        raise ValueError(
            f"Training ended with outputs that are far from white: Algorithm 1 left an error of "
            f"{error:.3g} in their covariance. Its input is too ill-conditioned, or "
            f"{layer.n_iterations} iterations are too few. Use the exact method, "
            '`Whitening("cholesky")`, which is the default. To study this failure, pass '
            "`max_error=math.inf`."
        )


def _require_variance(layer: Whitening, rows: np.ndarray, sample_count: int) -> None:
    """With `gamma`, a network can lower the loss by changing its features after each step.

    The stored statistics lag behind that, but catch up if the learning rate decays.
    """
    moments, matrix, width = Moments.from_rows(rows), layer.matrix.numpy(), rows.shape[1]
    variance = np.linalg.eigvalsh(matrix @ moments.covariance @ matrix.T)[0]
    sampling_factor = max(1 - np.sqrt(width / sample_count), 0) ** 2  # Marchenko-Pastur's bound.
    rank = len(compute_whitening_matrix(moments, _GAMMA_RESOLUTION))
    if variance < _MIN_OUTPUT_VARIANCE * sampling_factor or rank < width:
        raise ValueError(
            f"The features of layer {layer.name!r} collapsed in training with gamma={layer.gamma}: "
            "some have almost no variance of their own, so the loss is misleading. Use `gamma=0` "
            f"with batches of {8 * width} rows or more. For smaller batches, train without "
            "`Whitening` on `PenalizedSlownessLoss`."
        )


def _require_shared_statistics(layer: Whitening, clips: _Clips) -> None:
    """Training whitens each call separately, which hides a time course that all clips share."""
    values = clips.values[clips.mask.all(axis=1)]
    count, length, width = values.shape
    if count <= 2 * width:
        return
    shared = _whiten_rows(values.reshape(-1, width)).reshape(count, length, -1)
    separate = [_whiten_rows(step) for step in shared.swapaxes(0, 1)]
    if any(step.shape != shared[:, 0].shape for step in separate):
        return
    deltas, training_deltas = (
        np.linalg.eigvalsh(np.einsum("cti,ctj->ij", steps, steps) / (count * (length - 1)))
        for steps in (np.diff(shared, axis=1), np.diff(np.stack(separate, axis=1), axis=1))
    )
    if (_MAX_FRACTION * deltas > training_deltas + width / count).any():
        raise ValueError(
            f"Layer {layer.name!r} is called once per time step, as in `TimeDistributed`, so "
            "training whitened each step separately and hid the changes that all clips share: the "
            f"summed Δ is {deltas.sum():.2g}, not {training_deltas.sum():.2g}. Apply `Whitening` "
            "once, after `TimeDistributed` or after stacking the steps, and train again."
        )


def _require_shuffled_batches(clips: _Clips, sample: list[Batch]) -> None:
    """Whitening a batch removes its mean, and with it any source that is slower than the batch."""
    # The features may have lost that source already, so test the model's inputs too.
    inputs = [keras.tree.flatten(batch.x)[0] for batch in sample]
    inputs = [(x[:, 0] if x.ndim > 2 else x).reshape(len(x), -1) for x in inputs]
    width = min(x.shape[1] for x in inputs)
    features = clips.values[np.arange(len(clips.mask)), clips.mask.argmax(axis=1)]
    tests = [(np.concatenate([x[:, :width] for x in inputs]), clips.batch_indices)]
    if len(features) > len(sample):
        tests.append((features, clips.batch_indices))
    else:  # Each batch is one clip, so its steps are all that it whitens.
        tests.append((clips.values[clips.mask], np.nonzero(clips.mask)[0]))
    for rows, groups in tests:
        columns = sample_indices(rows.shape[1], 1 + len(rows) // _SAMPLES_PER_COLUMN)
        if _is_explained_by_groups(rows[:, columns], groups, len(rows)):
            raise ValueError(
                "The training clips are not shuffled, or a batch holds only one: they vary more "
                "between batches than within them, so whitening each batch removed the slowest "
                "features. Train on batches of many clips from all over the data, for example "
                "with `shuffle=True` in `timeseries_dataset_from_array`."
            )


def _require_masked_padding(clips: _Clips, is_training_data: bool) -> None:
    """Rows in no weighted pair can hold a feature's variance at no cost in the loss."""
    has_weight = np.pad(clips.pair_weights > 0, [(0, 0), (1, 1)])
    # In `calibrate`, a whole clip of weight 0 is a selection of the data, and not padding.
    mask = clips.mask & (is_training_data | has_weight.any(axis=1, keepdims=True))
    is_paired = (has_weight[:, :-1] | has_weight[:, 1:])[mask].astype(int)
    if _is_explained_by_groups(clips.values[mask], is_paired, mask.any(axis=1).sum()):
        raise ValueError(
            "A feature only tells the steps with a `sample_weight` of 0 from the others, because "
            "those steps still count in the whitening. Mark padding with a mask instead, from "
            "`keras.layers.Masking()` or as `Whitening()(x, mask=mask)`, and train again."
        )


def _require_separate_steps(
    probe: Probe, layer: Whitening, clips: _Clips, sample: list[Batch]
) -> None:
    """If consecutive outputs read the same inputs, they are correlated even for white noise."""
    rng = np.random.default_rng(0)
    noise = [probe.capture_activation(layer, _shuffle_steps(x, rng)) for x, _ in sample]
    noise_clips = _join_clips(noise, [batch.weights for batch in sample])
    rows, noise_rows = _center_batches(clips), _center_batches(noise_clips)
    moments = Moments.from_rows(rows[clips.mask])
    matrix = compute_whitening_matrix(moments, _RESOLUTION)
    steps = np.diff(rows, axis=1)[clips.pair_weights > 0] @ matrix.T
    features = noise_rows @ matrix.T @ np.linalg.eigh(steps.T @ steps)[1]
    is_pair = noise_clips.pair_weights > 0
    if not is_pair.any():
        return
    earlier, later = features[:, :-1][is_pair], features[:, 1:][is_pair]
    # Relative to the variance on the data too, since averaging a slow signal is legitimate.
    variance = np.maximum(np.mean(earlier**2 + later**2, axis=0) / 2, 1)
    correlation = np.max(np.mean(earlier * later, axis=0) / variance, initial=0)
    if correlation > _MAX_FRACTION + 3 / np.sqrt(len(earlier)):
        raise ValueError(
            "The model carries its outputs from one time step to the next, as a recurrent, "
            "attention or convolutional layer over time can. So its features are slow whatever "
            f"the data: on noise, consecutive outputs have a correlation of {correlation:.2f}. "
            "Compute each output from a separate window: train an encoder with "
            "`return_sequences=False` on `SeriesBatches(x, window=...)`."
        )


def _shuffle_steps(x: Any, rng: np.random.Generator) -> Any:
    """Shuffle each time step among the clips. Smaller inputs, such as a context, are fixed."""
    largest = max((part.ndim, part.size) for part in keras.tree.flatten(x))

    def shuffle_input(part: np.ndarray) -> np.ndarray:
        if (part.ndim, part.size) != largest:
            return part[:1].repeat(len(part), axis=0)
        # The values of one step stay together, since a feature may need them to cancel.
        indices = np.indices(part.shape[:2])
        return part[rng.permuted(indices[0], axis=0), *indices[1:]]

    return keras.tree.map_structure(shuffle_input, x)


def _join_clips(activations: list[Activation], sample_weights: list[Any]) -> _Clips:
    length, parts = min(a.inputs.shape[1] for a in activations), []
    for index, (activation, weights) in enumerate(zip(activations, sample_weights, strict=True)):
        values = activation.inputs.astype(np.float64)
        mask = np.ones(values.shape[:2], bool) if activation.mask is None else activation.mask
        weights = compute_pair_weights(weights, mask)[:, : length - 1]
        values = np.where(mask[..., None], values, 0)[:, :length]
        parts.append((values, mask[:, :length], weights, np.full(len(mask), index)))
    return _Clips(*map(np.concatenate, zip(*parts, strict=True)))


def _center_batches(clips: _Clips) -> np.ndarray:
    """Subtract each batch's mean at each time step, which shuffling within a batch preserves."""
    starts = np.flatnonzero(np.diff(clips.batch_indices, prepend=-1))
    counts = np.add.reduceat(clips.mask.astype(int), starts).clip(1)[..., None]
    return clips.values - (np.add.reduceat(clips.values, starts) / counts)[clips.batch_indices]


def _is_explained_by_groups(rows: np.ndarray, groups: np.ndarray, sample_count: int) -> bool:
    """Return whether the means of `groups` hold most of the variance of a direction of `rows`."""
    if not np.isfinite(rows).all():
        return False
    white, counts = _whiten_rows(rows), np.bincount(groups)
    sums = np.zeros((len(counts), white.shape[1]))
    np.add.at(sums, groups, white)
    fractions = np.linalg.eigvalsh(sums.T / counts.clip(1) @ sums / len(rows))
    chance_fraction = (np.sqrt(len(counts)) + np.sqrt(white.shape[1])) ** 2 / sample_count
    return fractions.max(initial=0) > _MAX_FRACTION + chance_fraction


def _whiten_rows(rows: np.ndarray) -> np.ndarray:
    moments = Moments.from_rows(rows)
    return (rows - moments.mean) @ compute_whitening_matrix(moments, _RESOLUTION).T
