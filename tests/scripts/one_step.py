"""One training step and a calibration, from equal initial weights on every engine."""

import contextlib

import keras
import numpy as np

from keras_powersfa import (
    GraphBatches,
    PenalizedSlownessLoss,
    SeriesBatches,
    Slowness,
    SlownessLoss,
    Whitening,
    calibrate,
)
from keras_powersfa._backend.replicas import get_process_group

rng = np.random.default_rng(0)
X = (rng.normal(size=(600, 5)).cumsum(0) / 10 + rng.normal(size=(600, 5))).astype("float32")
KERNEL = rng.normal(size=(5, 3)) * [4, 2, 1]
PATH_GRAPH = np.eye(600, k=1) + np.eye(600, k=-1)


def build_model(options, run_eagerly=False):
    keras.utils.set_random_seed(0)  # JAX requires equal initial weights in all processes.
    dense = keras.layers.Dense(3, use_bias=False)
    model = keras.Sequential([keras.Input((5,)), dense, Whitening(**options)])
    dense.set_weights([KERNEL])
    # Plain SGD, since Adam would hide a wrongly scaled gradient.
    model.compile(
        keras.optimizers.SGD(0.5), SlownessLoss(), metrics=[Slowness()], run_eagerly=run_eagerly
    )
    return model


def train_and_calibrate(scope=contextlib.nullcontext, run_eagerly=False):
    results = {}
    for method in ("cholesky", "zca", "power"):
        with scope():
            model = build_model({"method": method}, run_eagerly)
        batches = SeriesBatches(X, 128, steps=1, seed=0)
        if method == "zca":
            batches = GraphBatches(X, PATH_GRAPH, 128, steps=1, seed=0)
        results[f"{method} loss"] = model.fit(batches, verbose=0).history["loss"]
        results[f"{method} step"] = model.get_weights()[0] - KERNEL
        results[f"{method} moving matrix"] = model.layers[-1].matrix.numpy()
        results[f"{method} deltas"] = calibrate(model, batches)
        results[f"{method} matrix"] = model.layers[-1].matrix.numpy()
    results["deltas of second calibration"] = calibrate(model, batches)
    return results | train_on_clips(scope, run_eagerly)


class ClipBatches(keras.utils.PyDataset):
    """The two shards of one global batch, or that batch in a single process."""

    def __init__(self):
        super().__init__()
        clips = X[:192].reshape(64, 3, 5).copy()
        clips[:20, 2] = 0  # Padding, in the first shard only.
        shards = np.split(clips, get_process_group().size)
        # Without a Keras distribution, each process has to select its own shard.
        is_sharded = keras.distribution.distribution() is not None
        self.shards = shards if is_sharded else [shards[get_process_group().rank]]

    def __len__(self):
        return len(self.shards)

    def __getitem__(self, index):
        return (self.shards[index],)


def train_on_clips(scope, run_eagerly):
    results = {}
    for name, loss, head in [
        ("clips", SlownessLoss(time_axis=1), [Whitening]),
        ("masked clips", SlownessLoss(time_axis=1), [keras.layers.Masking, Whitening]),
        ("penalized clips", PenalizedSlownessLoss(time_axis=1), []),
    ]:
        with scope():
            dense = keras.layers.Dense(3, use_bias=False)
            model = keras.Sequential([keras.Input((3, 5)), dense, *[build() for build in head]])
            dense.set_weights([KERNEL / 4])
            metrics = [Slowness(time_axis=1)]
            model.compile(
                keras.optimizers.SGD(0.01), loss, metrics=metrics, run_eagerly=run_eagerly
            )
        results[f"{name} loss"] = model.fit(ClipBatches(), verbose=0).history["loss"]
        results[f"{name} step"] = dense.get_weights()[0] - KERNEL / 4
        if head:
            results[f"{name} deltas"] = calibrate(model, ClipBatches(), time_axis=1)
    return results
