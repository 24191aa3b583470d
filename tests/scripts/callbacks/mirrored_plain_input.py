import time

import keras
import numpy as np
import tensorflow as tf
from models import linear
from support import regression

import keras_sharedfeed as sf

(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def slow(x, y):
    with tf.control_dependencies([tf.numpy_function(lambda: time.sleep(0.04) or 0, [], tf.int64)]):
        return tf.identity(x), y


def train(is_own, *callbacks):
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = linear()
    if is_own:
        model.make_train_function()
        stock = model.train_function
        model.train_function = tf.function(lambda iterator: stock([next(iterator)]))
    # There is one pass, since on a busy machine the start of a second would outweigh its batches.
    data = tf.data.Dataset.from_tensor_slices(regression(96)).batch(4).map(slow)
    history = model.fit(data, callbacks=[*callbacks], verbose=0).history
    return np.concatenate([*map(np.ravel, model.get_weights())]), history


for is_own in (False, True):
    monitor = sf.FeedMonitor("logs", verbose=0)
    (weights, history), (expected, _) = train(is_own, monitor), train(is_own)
    is_same = np.array_equal(weights, expected)
    print(is_own, is_same, "input_wait" in history, monitor.diagnosis.bottleneck)
