"""A script that knows nothing of the package."""

import atexit
import sys
import time

import keras
import numpy as np


def batches():
    while True:
        time.sleep(0.06)
        yield np.ones((2, 4)), np.ones(2)


def train():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    saver = keras.callbacks.ModelCheckpoint("each.keras", save_freq=8)
    callbacks = [saver, keras.callbacks.BackupAndRestore("backup", save_freq=8)]
    atexit.register(model.save, "exit.keras")
    try:
        history = model.fit(batches(), None, None, 2, 0, callbacks, steps_per_epoch=10).history
        print("logged", *history)
    finally:
        model.save_weights("last.weights.h5")


if __name__ == "__main__":
    print("given", *sys.argv[1:])
    train()
    sys.exit(3)
