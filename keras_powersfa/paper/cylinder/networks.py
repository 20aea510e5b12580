"""The networks that embed views, and their training on the graph of neighbours."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import layers

from keras_powersfa import GraphBatches, calibrate
from keras_powersfa.datasets.views import Views
from keras_powersfa.paper import architectures
from keras_powersfa.paper.harness.training import TrainingConfig, refresh_batch_normalization

N_FEATURES = 3
_NORMALIZATION_BATCH_SIZE = 128


@dataclass(frozen=True)
class ViewTrainingConfig(TrainingConfig):
    """`TrainingConfig` with defaults for images, and the settings for training on a view graph.

    Attributes:
        max_shift: The maximum random shift of a training image, in pixels per direction.
        run_length: Images per random walk on the graph.
        n_iterations: The number of power iterations of Algorithm 1. None means exact whitening.
        n_seeds: The number of training runs, each with another seed.
    """

    batch_size: int = 64
    epoch_steps: int = 10
    max_shift: int = 0
    run_length: int = 4
    n_iterations: int | None = None
    n_seeds: int = 1


SMALL_CNN_CONFIG = ViewTrainingConfig(steps=3000, learning_rate=2e-3, max_shift=2, n_seeds=3)
QUICK_CONFIG = ViewTrainingConfig(steps=1200, learning_rate=2e-3, max_shift=2)
PAPER_CONFIGS = {
    "mobilenet": ViewTrainingConfig(steps=500, run_length=2, n_iterations=100, n_seeds=3),
    "mobilenet_v2": ViewTrainingConfig(steps=500, run_length=2, n_iterations=100),
}


def build_small_cnn(shape: tuple[int, ...]) -> keras.Model:
    """Builds four strided convolutions and a dense layer, on the image downsampled by 2."""
    convolutions = [
        layers.Conv2D(filters, size, strides=2, padding="same", activation="relu")
        for filters, size in [(16, 5), (32, 3), (64, 3), (64, 3)]
    ]
    head = [layers.Flatten(), layers.Dense(64, activation="relu")]
    return keras.Sequential([keras.Input(shape), layers.AveragePooling2D(2), *convolutions, *head])


NETWORKS: dict[str, Callable[[tuple[int, ...]], keras.Model]] = {
    "small_cnn": build_small_cnn,
    "mobilenet": architectures.build_mobilenet,
    "mobilenet_v2": partial(architectures.build_mobilenet, depth_multiplier=None),
}


def embed_views(
    network: str, config: ViewTrainingConfig, views: Views, training_rows: np.ndarray, seed: int
) -> dict[str, Any]:
    """Trains one of `NETWORKS` on `training_rows`, and returns the features of all images."""
    x, graph = standardize_images(views.images), views.neighbor_graph()
    x_train, training_graph = x[training_rows], graph[training_rows][:, training_rows]
    backbone = architectures.initialize_near_linear(NETWORKS[network](x.shape[1:]))
    method = "power" if config.n_iterations else "exact"
    whitening = architectures.build_constraint(method, config.n_iterations)
    head = [layers.Dense(N_FEATURES), whitening]
    model = keras.Sequential([keras.Input(x.shape[1:]), backbone, *head])
    rng = np.random.default_rng(seed)
    augment = partial(shift_images_randomly, max_shift=config.max_shift, rng=rng)
    options: Any = {"seed": seed, "run_length": config.run_length, "augment": augment}
    loss = config.train_model(model, partial(GraphBatches, x_train, training_graph, **options))
    batch_count = -(-len(x_train) // _NORMALIZATION_BATCH_SIZE)
    refresh_batch_normalization(backbone, np.array_split(rng.permutation(x_train), batch_count))
    deltas = calibrate(model, GraphBatches(x_train, training_graph, config.batch_size))
    return {
        "features": model.predict(x, verbose=0),
        "loss": np.array(loss),
        "delta_values": deltas.tolist(),
        "n_parameters": sum(int(np.prod(weight.shape)) for weight in model.trainable_weights),
    }


def standardize_images(images: np.ndarray) -> np.ndarray:
    """Scales each image to mean 0 and variance 1, and adds a channel axis."""
    x = images[..., None].astype(np.float32)
    x -= x.mean(axis=(1, 2), keepdims=True)
    std = x.std(axis=(1, 2), keepdims=True)
    x /= np.where(std > 0, std, 1)
    return x


def shift_images_randomly(
    images: np.ndarray, max_shift: int, rng: np.random.Generator
) -> np.ndarray:
    """Shifts each image by up to `max_shift` pixels per direction, with edge padding."""
    padded = np.pad(images, [(0, 0), *[(max_shift, max_shift)] * 2, (0, 0)], mode="edge")
    tops, lefts = rng.integers(2 * max_shift + 1, size=(len(images), 2)).T
    crops = np.lib.stride_tricks.sliding_window_view(padded, images.shape[1:], axis=(1, 2, 3))
    return crops[np.arange(len(images)), tops, lefts, 0]
