"""A model whose training would differ if its variables were updated shard by shard."""

import keras
import numpy as np

WORDS = np.arange(0, 77, 3, dtype="int32"), np.linspace(0, 1, 52, dtype="float32").reshape(26, 2)


def embedder():
    """Its variables have 77 or 7 rows, apart from the last bias."""
    keras.utils.set_random_seed(0)
    dense = keras.layers.Dense(2, kernel_constraint=keras.constraints.MaxNorm(0.5))
    layers = keras.layers.Embedding(77, 7), keras.layers.BatchNormalization(), dense
    model = keras.Sequential([keras.Input((), dtype="int32"), *layers])
    model.compile(keras.optimizers.Adam(0.1, epsilon=1e-3, clipnorm=0.01, weight_decay=0.1), "mse")
    return model
