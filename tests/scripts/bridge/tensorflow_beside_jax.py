"""Checks that a remote queue does not start TensorFlow, and that an export hides a mock GPU.

The argument is the address of a queue server.
"""

import sys

import numpy as np
import tensorflow as tf
from tensorflow.python.eager.context import PhysicalDevice, context

import keras_sharedfeed as sf

queue = sf.SharedQueue("numbers", address=sys.argv[1])
queue.put(np.ones((2, 3)))
assert queue.get().sum() == 6
assert not context()._initialized
assert tf.compat.v1.control_flow_v2_enabled()

tf.config.list_physical_devices()
gpu = PhysicalDevice("/physical_device:GPU:0", "GPU")
context()._physical_devices.append(gpu)
context()._visible_device_list.append(gpu)
context()._physical_device_to_index[gpu] = 0
assert tf.config.get_visible_devices("GPU")
assert len(list(sf.SharedQueueDataset(np.ones((4, 3)), 2, workers=0).as_tf_dataset())) == 2
assert not tf.config.get_visible_devices("GPU")
