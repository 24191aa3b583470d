"""Makes a dataset, and only then chooses JAX and imports Keras."""

import os

from support import regression

import keras_sharedfeed as sf

data = sf.SharedQueueDataset(regression(), 8, workers=0)
os.environ["KERAS_BACKEND"] = "jax"
import keras
from models import linear

print(keras.backend.backend(), linear().predict(data, verbose=0).shape)
