"""Helpers shared by the experiments on trigonometric series."""

from collections.abc import Callable
from functools import partial

import keras
import numpy as np
from keras import ops

from keras_powersfa import SeriesBatches
from keras_powersfa._backend.inference import run_inference
from keras_powersfa._data.chunking import get_inference_chunk_size, iter_index_chunks


def make_sampler_factory(x: np.ndarray, seed: int) -> Callable[..., SeriesBatches]:
    """Returns `SeriesBatches` with `x` and `seed` bound, for `TrainingConfig.train_model`."""
    return partial(SeriesBatches, x.astype("float32"), seed=seed)


def compute_unconstrained_output(model: keras.Sequential, x: np.ndarray) -> np.ndarray:
    """Returns the input of the last layer, which applies the constraint."""
    encoder = keras.Sequential(model.layers[:-1])
    chunks = iter_index_chunks(len(x), get_inference_chunk_size(x.shape[1]))
    return np.vstack([run_inference(encoder, x[i].astype("float32")) for i in chunks], dtype=float)


def compute_raw_output(model: keras.Sequential, x: np.ndarray) -> np.ndarray:
    """Returns the output with the last layer's constraint computed on all of `x` as one batch.

    This is the paper's "raw output": it includes the error of an approximate whitening.
    """
    features = ops.convert_to_tensor(compute_unconstrained_output(model, x), "float32")
    return ops.convert_to_numpy(model.layers[-1](features, training=True)).astype(np.float64)


def compute_off_diagonal_covariance(features: np.ndarray) -> float:
    """Returns the mean absolute covariance between different features."""
    covariance = np.cov(features, rowvar=False, bias=True)
    return float(np.abs(covariance[np.triu_indices_from(covariance, 1)]).mean())
