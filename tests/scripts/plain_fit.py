"""Trains on arrays in one process, with our callbacks, and prints the folders that were loaded."""

import sys

import keras
import numpy as np

import keras_sharedfeed as sf

model = keras.Sequential([keras.layers.Dense(1)])
model.compile("sgd", "mse", run_eagerly=True)
data = sf.SharedQueueDataset((np.ones((4, 1)), np.ones(4)), 2)
model.fit(data, callbacks=[sf.FeedMonitor(), sf.BackupAndRestore("backup")], verbose=0)
print(*{name.split(".")[1] for name in sys.modules if name.startswith("keras_sharedfeed.")})
