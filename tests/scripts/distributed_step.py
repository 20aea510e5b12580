"""Trains one step and calibrates with a distribution engine, and saves the results.

Usage: distributed_step.py ENGINE OUTPUT.npz RANK PORT
"""

import os
import sys

engine, output_path, rank, port = sys.argv[1:]
if engine == "jax-devices":
    os.environ["JAX_NUM_CPU_DEVICES"] = "2"
elif engine == "jax-processes":
    import jax

    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
elif engine == "torch-processes":
    import torch.distributed

    address = f"tcp://127.0.0.1:{port}"
    torch.distributed.init_process_group("gloo", address, rank=int(rank), world_size=2)

import contextlib  # noqa: E402

import keras  # noqa: E402
import numpy as np  # noqa: E402
from one_step import X, build_model, train_and_calibrate  # noqa: E402

from keras_powersfa import SeriesBatches  # noqa: E402

scope = contextlib.nullcontext
if engine == "mirrored":
    import tensorflow as tf

    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    scope = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope
elif engine.startswith("jax"):
    keras.distribution.set_distribution(keras.distribution.DataParallel())

results = train_and_calibrate(scope)
results["local rows"] = SeriesBatches(np.arange(1000), 64, seed=0)[0][0]
if engine != "jax-devices":  # There, the loss sees the whole batch, so no pair can be split.
    try:
        with scope():
            model = build_model({})
        model.fit(SeriesBatches(X, 68), verbose=0)
    except Exception as error:
        results["error message"] = str(error)
np.savez(output_path, **results)
