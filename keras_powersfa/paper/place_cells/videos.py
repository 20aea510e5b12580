"""The place-cell experiment's data: the two kinds of walk, the poses to score, and lazy videos."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from keras_powersfa.datasets import arena
from keras_powersfa.paper.readout import TEST_SEED_OFFSET, Camera, Poses, Walks

HEADINGS = np.arange(0, 360, 20)
_GRID_SIZE = 24
_LABELLED_POSE_COUNT, _TEST_POSITION_COUNT = 10_000, 1_000


@dataclass(frozen=True)
class Motion:
    """The speeds of a walk, and the exact slowest features that follow from them."""

    position_speed: float
    heading_speed: float
    compute_waves: Callable[..., np.ndarray]


PLACE = Motion(arena.SLOW_SPEED, arena.FAST_SPEED, arena.compute_position_waves)
HEAD_DIRECTION = Motion(arena.FAST_SPEED, arena.SLOW_SPEED, arena.compute_heading_waves)


def make_walks(motion: Motion, frame_count: int, seed: int) -> Walks:
    """Samples a training walk and a test walk of `frame_count` poses each.

    Each test pose is rotated by all `HEADINGS`, which gives the shape (positions, headings, 3).
    """
    speeds = {"position_speed": motion.position_speed, "heading_speed": motion.heading_speed}
    training = arena.random_walk(frame_count, seed=seed, **speeds)
    test = arena.random_walk(frame_count, seed=TEST_SEED_OFFSET + seed, **speeds)
    cell_centers = (np.arange(_GRID_SIZE) + 0.5) / _GRID_SIZE
    return Walks(
        training,
        labelled=_subsample_poses(training, _LABELLED_POSE_COUNT),
        test=_rotate_poses(_subsample_poses(test, _TEST_POSITION_COUNT)),
        grid=_rotate_poses(np.dstack(np.meshgrid(cell_centers, cell_centers, 0))),
    )


def _subsample_poses(poses: Poses, count: int) -> Poses:
    return poses[np.linspace(0, len(poses), count, endpoint=False, dtype=int)]


def _rotate_poses(poses: Poses) -> Poses:
    return (poses[..., None, :] + np.outer(HEADINGS, [0, 0, 1])) % 360


class Video:
    """An array of frames that renders only the rows that are read, and stores only the poses.

    The estimators recognise it as a chunked array, like one of zarr, and never load it whole.
    """

    def __init__(self, poses: Poses, transform: Camera) -> None:
        self._poses, self._transform = poses, transform
        frame = transform(poses[:1])
        self.shape, self.dtype = (len(poses), *frame.shape[1:]), frame.dtype
        self.chunks = frame.shape

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        return self._transform(self._poses[rows])
