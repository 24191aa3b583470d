"""TensorFlow returns before a step has ended, as on a GPU. Python takes long to launch each."""

import sys
import time

import keras
import pytest
import tensorflow as tf
from fake_nvml import FakeNvml
from support import regression

import keras_sharedfeed as sf


class Model(keras.Sequential):
    def train_step(self, data):
        loss = super().train_step(data)["loss"]
        return {"loss": tf.numpy_function(lambda v: time.sleep(0.02) or v, [loss], tf.float32)}

    def make_train_function(self, force=False):
        super().make_train_function(force)
        stock = self.train_function
        self.train_function = lambda batches: time.sleep(0.015) or stock(batches)


tf.config.experimental.set_synchronous_execution(False)
FakeNvml(pytest.MonkeyPatch())
(model := Model([keras.Input((4,)), keras.layers.Dense(1)])).compile("sgd", "mse")
data, monitor = regression(50 * 32), sf.FeedMonitor("logs", verbose=0)
if sys.argv[1] == "wrapped":
    data = [sf.SharedQueueDataset(data, 32, executor="threads")]
else:
    data = [*data, 32]
# Both epochs read one pass, since the end of a `tf.data` iterator is at times a long wait.
model.fit(*data, epochs=2, steps_per_epoch=25, verbose=0, callbacks=[monitor])
print(monitor.diagnosis)
