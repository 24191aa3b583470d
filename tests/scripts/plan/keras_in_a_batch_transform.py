"""Runs Keras layers and operations in a producer, and prints the results and the restarts."""

import keras
import numpy as np

import keras_sharedfeed as sf

space = keras.utils.FeatureSpace({"x": "float_normalized"})
space.adapt(sf.SharedQueueDataset({"x": np.arange(4.0)}, 2, workers=0).as_tf_dataset())
both = lambda batch: (space(batch), keras.ops.square(batch["x"]))
data = sf.SharedQueueDataset({"x": np.arange(4.0)}, 4, batch_transform=both, workers=1)
((scaled, squares),) = data
print(np.round(scaled.ravel() ** 2, 1), squares, data.stats().restarts)
