"""Small Keras models for the tests."""

import time

import keras
import numpy as np


def linear(width=4, optimizer="sgd", **options):
    initial = keras.initializers.Constant(0.1)
    model = keras.Sequential(
        [keras.Input((width,)), keras.layers.Dense(1, kernel_initializer=initial)]
    )
    model.compile(optimizer, "mse", **options)
    return model


def echo(**options):
    """Predicts its input."""
    model = keras.Sequential([keras.layers.Identity()])
    model.compile(loss="mse", **options)
    return model


def recorder(**options):
    """Notes, inside train_step, the ids of `support.regression` samples: a list for each epoch."""
    import tensorflow as tf

    epochs = []

    def note(column):
        epochs[-1].append(np.rint(column * 100).astype(int).tolist())

    class Recorder(keras.Sequential):
        def train_step(self, data):
            tf.numpy_function(note, [data[0][:, 0]], [])
            return super().train_step(data)

    model = Recorder([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", **options)
    new_epoch = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: epochs.append([]))
    return model, new_epoch, epochs


class SlowStep(keras.callbacks.Callback):
    """Makes each step last `seconds` in all, without using the CPU."""

    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def on_train_batch_begin(self, batch, logs=None):
        self.until = time.monotonic() + self.seconds

    def on_train_batch_end(self, batch, logs=None):
        time.sleep(max(0, self.until - time.monotonic()))


def assert_same_weights(model, other, tolerance=1e-6):
    for ours, theirs in zip(model.get_weights(), other.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=tolerance)
