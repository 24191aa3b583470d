"""Prints the functions of Keras and TensorFlow that a plain `fit` has replaced by ours."""

import sys
import types

import keras
import numpy as np
import tensorflow  # noqa: F401

import keras_sharedfeed as sf

model = keras.Sequential([keras.layers.Dense(1)])
model.compile("sgd", "mse", run_eagerly=True)
data = sf.SharedQueueDataset((np.ones((2, 1)), np.ones(2)), 2, workers=0)
model.fit(data, callbacks=[sf.BackupAndRestore("backup")], verbose=0)


def patched(scope, prefix=""):
    for name, value in list(vars(scope).items()):
        value = value.__func__ if type(value) is staticmethod else value
        if type(value) is types.FunctionType:
            if value.__globals__.get("__name__", "").startswith(sf.__name__):
                yield prefix + name
        elif issubclass(type(value), type) and not prefix:
            yield from patched(value, f"{value.__name__}.")


theirs = [m for n, m in sys.modules.items() if n.startswith(("keras.", "tensorflow."))]
print(*sorted({name for module in theirs for name in patched(module)}))
