"""Trains with backups. As a script, it exits with code 9 during the third epoch."""

import os
import sys

import keras
import numpy as np

from keras_powersfa import Calibrate, SeriesBatches, SlownessLoss, Whitening

X = np.random.default_rng(0).normal(size=(200, 4)).cumsum(0).astype("float32")


def train_model(backup_directory, *callbacks):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2), Whitening(gamma=0.1)])
    model.compile(keras.optimizers.Adam(0.01), SlownessLoss())
    batches = SeriesBatches(X, steps=5)
    callbacks = [keras.callbacks.BackupAndRestore(backup_directory), Calibrate(batches), *callbacks]
    return model, model.fit(batches, epochs=4, callbacks=callbacks, verbose=0).epoch


class ExitAtStep12(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        if int(self.model.optimizer.iterations.numpy()) == 12:
            os._exit(9)


if __name__ == "__main__":
    train_model(sys.argv[1], ExitAtStep12())
