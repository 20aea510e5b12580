"""`PenalizedSlownessLoss` on small batches, against whitening, `gamma` and a tuned VICReg loss.

Usage: KERAS_BACKEND=jax python benchmarks/small_batches.py [PROBLEM ...] [--seed 0] [--tune]

Every method sees the same number of rows, in runs of 2, with Adam and a cosine decay. Each runs in
a new process, to measure its peak memory. `--tune` searches VICReg's weights on the test error.
"""

import argparse
import itertools
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import keras
import numpy as np
from keras import layers, ops
from scipy import sparse
from scipy.sparse import csgraph, linalg
from sklearn.datasets import make_swiss_roll
from sklearn.neighbors import kneighbors_graph
from timing import print_header, print_row

from keras_powersfa import (
    GraphBatches,
    PenalizedSlownessLoss,
    SeriesBatches,
    SlownessLoss,
    Whitening,
)
from keras_powersfa.datasets.known import box_walk, unexplained_variance
from keras_powersfa.paper.anvil.videos import get_cameras, make_walks
from keras_powersfa.paper.readout import compute_pose_errors, predict_poses

LARGE_BATCH_SIZE = 1024
LARGE_BATCH_LEARNING_RATE, SMALL_BATCH_LEARNING_RATE = 0.005, 0.002
VICREG_GRID = list(itertools.product([0.3, 1.0, 3.0], [0.04, 0.15, 0.5]))


class Task(NamedTuple):
    make_batches: Callable
    backbone: list
    compute_error: Callable


class Problem(NamedTuple):
    """`vicreg_weights` are those of the invariance and covariance terms; the variance's is 1."""

    load_task: Callable[[int], Task]
    batch_size: int
    output_count: int
    row_count: int
    vicreg_weights: tuple[float, float]


def build_mlp(input_count):
    return [keras.Input((input_count,)), *[layers.Dense(96, "gelu") for _ in range(3)]]


def load_box(seed):
    """The error is the unexplained variance of the 16 slowest features on another walk."""
    (x, _), (test_x, truth) = box_walk(50_000, 16, seed=seed), box_walk(50_000, 16, seed=seed + 100)
    x, test_x = (((part - x.mean(0)) / x.std(0)).astype("float32") for part in (x, test_x))
    return Task(
        partial(SeriesBatches, x),
        build_mlp(x.shape[1]),
        lambda encode: unexplained_variance(truth, encode(test_x)).mean(),
    )


def load_graph(seed):
    """The error is the unexplained variance of the Laplacian's first 12 eigenvectors.

    The nodes are sorted along the roll, as those of a grid or of labelled data would be sorted.
    """
    x, position = make_swiss_roll(5000, random_state=seed)
    x = ((x - x.mean(0)) / x.std())[np.argsort(position)].astype("float32")
    neighbors = kneighbors_graph(x, 10)
    adjacency = sparse.csr_array(neighbors.maximum(neighbors.T))
    values, vectors = linalg.eigsh(csgraph.laplacian(adjacency), 13, sigma=-1e-3)
    truth = vectors[:, np.argsort(values)[1:]]
    return Task(
        partial(GraphBatches, x, adjacency),
        build_mlp(3),
        lambda encode: unexplained_variance(truth, encode(x)).mean(),
    )


def load_anvil(seed):
    """The error is the RMSE of the position in percent, and of the angle in degrees."""
    walks, cameras = make_walks(20_000, 2000, seed), get_cameras(48)
    frames, labelled, test = (
        cameras.training(walks.training),
        cameras.training(walks.labelled),
        cameras.test(walks.test),
    )

    def compute_error(encode):
        poses = predict_poses(encode(labelled), walks.labelled, encode(test))
        errors = compute_pose_errors(poses, walks.test)
        return np.array([np.hypot(errors["x"], errors["y"]) / np.sqrt(2), errors["angle"]])

    backbone = [
        keras.Input(frames.shape[1:]),
        layers.Rescaling(1 / 128),
        layers.Conv2D(8, 4, 2, activation="elu"),
        layers.Conv2D(16, 4, 2, activation="elu"),
        layers.Conv2D(16, 4, 2, activation="elu"),
        layers.Flatten(),
        layers.Dense(96, "gelu"),
    ]
    return Task(partial(SeriesBatches, frames), backbone, compute_error)


PROBLEMS = {
    "box": Problem(load_box, 32, 32, 1_000_000, (1.0, 0.15)),
    "wide box": Problem(load_box, 16, 64, 500_000, (1.0, 0.15)),
    "graph": Problem(load_graph, 32, 24, 500_000, (1.0, 0.15)),
    "anvil": Problem(load_anvil, 32, 32, 100_000, (1.0, 0.15)),
}


def compute_vicreg_loss(target, outputs, *, invariance_weight, covariance_weight):
    """VICReg (Bardes, Ponce and LeCun), with the two ends of a pair as the two views."""
    width = outputs.shape[1]
    views = [outputs[::2], outputs[1::2]]
    loss = invariance_weight * ops.mean(ops.square(views[0] - views[1]))
    for view in views:
        centered = view - ops.mean(view, axis=0)
        covariance = ops.transpose(centered) @ centered / (view.shape[0] - 1)
        variance = ops.diagonal(covariance)
        off_diagonal = ops.sum(ops.square(covariance)) - ops.sum(ops.square(variance))
        loss += ops.mean(ops.relu(1 - ops.sqrt(variance + 1e-4))) / 2
        loss += covariance_weight * off_diagonal / width
    return loss


def run_trial(problem, method, option, seed):
    """Return the error, the processor seconds of `fit`, and the peak megabytes that it added."""
    keras.utils.set_random_seed(seed)
    task, batch_size = problem.load_task(seed), problem.batch_size
    model = encoder = keras.Sequential([*task.backbone, layers.Dense(problem.output_count)])
    loss, learning_rate = PenalizedSlownessLoss(), SMALL_BATCH_LEARNING_RATE
    if method == "whitening":
        model, loss = keras.Sequential([encoder, Whitening()]), SlownessLoss()
        batch_size, learning_rate = LARGE_BATCH_SIZE, LARGE_BATCH_LEARNING_RATE
    elif method == "gamma":
        model, loss = keras.Sequential([encoder, Whitening(gamma=option)]), SlownessLoss()
    elif method == "VICReg":
        loss = partial(
            compute_vicreg_loss, invariance_weight=option[0], covariance_weight=option[1]
        )
    steps = problem.row_count // LARGE_BATCH_SIZE * LARGE_BATCH_SIZE // batch_size
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(learning_rate, steps))
    # Many large batches per execution would inflate the peak memory.
    model.compile(optimizer, loss, steps_per_execution=max(LARGE_BATCH_SIZE // batch_size, 1))
    batches = task.make_batches(batch_size=batch_size, steps=steps, run_length=2, seed=seed)
    start_time, start_megabytes, remark = time.process_time(), read_peak_megabytes(), ""
    try:
        model.fit(batches, verbose=0)
    except ValueError as error:
        if "collapsed" not in str(error):
            raise
        remark = "raises: collapsed"
    seconds, megabytes = time.process_time() - start_time, read_peak_megabytes() - start_megabytes
    errors = np.ravel(task.compute_error(partial(encoder.predict, batch_size=500, verbose=0)))
    return batch_size, ", ".join(f"{error:.3g}" for error in errors), seconds, megabytes, remark


def read_peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", default=list(PROBLEMS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tune", action="store_true")
    options = parser.parse_args()
    print_header("problem", "method", "option", "rows", "error", "seconds", "added MB", "remark")
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for name in options.problems:
            problem = PROBLEMS[name]
            trials = [("whitening", ""), ("penalized", ""), ("gamma", 0.5)]
            weights = VICREG_GRID if options.tune else [problem.vicreg_weights]
            for method, option in trials + [("VICReg", pair) for pair in weights]:
                result = pool.submit(run_trial, problem, method, option, options.seed).result()
                print_row(name, method, option, *result)


if __name__ == "__main__":
    main()
