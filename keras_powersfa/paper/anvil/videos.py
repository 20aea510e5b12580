"""The anvil experiment's data: training and test walks, and the cameras that render them."""

from functools import cache, partial
from typing import NamedTuple

from sklearn.datasets import load_sample_image

from keras_powersfa.datasets.anvil import AnvilCamera, random_walk
from keras_powersfa.paper.readout import TEST_SEED_OFFSET, Camera, Walks


class Cameras(NamedTuple):
    """The functions that map poses to model inputs. `training` also renders the labelled poses."""

    training: Camera
    test: Camera


def make_walks(n_training: int, n_scored: int, seed: int) -> Walks:
    """Samples a training walk, `n_scored` evenly spaced poses of it, and `n_scored` test poses."""
    training = random_walk(n_training, seed=seed)
    labelled = training[:: n_training // n_scored][:n_scored]
    return Walks(training, labelled, test=random_walk(n_scored, seed=TEST_SEED_OFFSET + seed))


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
    make_camera = partial(AnvilCamera, size, background=background)
    return Cameras(training=make_camera(), test=make_camera(half_degrees=True))
