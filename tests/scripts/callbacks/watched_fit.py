"""Prints whether a watched `fit` has imported TensorFlow."""

import sys

import keras
import numpy as np

import keras_sharedfeed as sf

model = keras.Sequential([keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(np.ones((8, 2)), np.ones(8), callbacks=[sf.FeedMonitor("logs", verbose=0)], verbose=0)
print("tensorflow" in sys.modules)
