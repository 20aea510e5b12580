"""The anvil experiment's data: training and test walks, and the cameras that render them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_sample_image

from keras_powersfa.datasets.anvil import AnvilCamera, random_walk

Poses = NDArray[np.float64]
Camera = Callable[[Poses], NDArray[Any]]

_TEST_SEED_OFFSET = 100


@dataclass(frozen=True)
class Walks:
    """The poses of one trial.

    Attributes:
        training: The walk whose images train the models. The models never receive the poses.
        labelled: The subset of `training` on which the read-out regression is fitted.
        test: An independent walk, on which the models are scored.
    """

    training: Poses
    labelled: Poses
    test: Poses


@dataclass(frozen=True)
class Cameras:
    """The functions that map poses to model inputs.

    Attributes:
        training: Used for the training and the labelled poses.
        test: Used for the test poses.
    """

    training: Camera
    test: Camera


def make_walks(n_training: int, n_scored: int, seed: int) -> Walks:
    """Samples a training walk, `n_scored` evenly spaced poses of it, and `n_scored` test poses."""
    training = random_walk(n_training, seed=seed)
    labelled = training[:: n_training // n_scored][:n_scored]
    return Walks(training, labelled, test=random_walk(n_scored, seed=_TEST_SEED_OFFSET + seed))


@cache
def get_cameras(size: int, photograph: str | None = None) -> Cameras:
    """Returns cached training and test cameras, which render disjoint sets of angles.

    Args:
        size: Pixels per side.
        photograph: One of scikit-learn's sample images, as the background; by default black.
    """
    background = None
    if photograph is not None:
        crop_size = 384 // size * size
        crop = load_sample_image(photograph).mean(axis=2)[:crop_size, 100 : 100 + crop_size]
        background = crop.reshape(size, -1, size, crop_size // size).mean(axis=(1, 3))
    return Cameras(
        training=AnvilCamera(size, background=background),
        test=AnvilCamera(size, background=background, half_degrees=True),
    )
