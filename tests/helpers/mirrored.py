"""What the scripts that train under TensorFlow's mirrored strategies share."""

import tensorflow as tf
from models import classifier

import keras_sharedfeed as sf


def use_two_devices():
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


def use_two_replicas():
    """Left alone, MultiWorkerMirroredStrategy takes one CPU device of each worker."""
    from tensorflow.python.distribute.collective_all_reduce_strategy import (
        CollectiveAllReduceExtended,
    )

    use_two_devices()
    CollectiveAllReduceExtended._initialize_local_devices = lambda self, resolver, worker: (
        (f"{worker}/device:CPU:0", f"{worker}/device:CPU:1"),
        "CPU",
    )


class Worker:
    """Joins the cluster of the resolver, or of TF_CONFIG, and makes models and datasets for it."""

    def __init__(self, resolver=None):
        resolver = resolver or tf.distribute.cluster_resolver.TFConfigClusterResolver()
        self.index = resolver.task_id
        self.strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver)

    def model_of(self, *extra, distribute=True):
        with self.strategy.scope():
            model = classifier(*(make() for make in extra))
        return sf.distribute(model) if distribute else model

    def part(self, source, size=20, **options):
        return sf.shard(sf.SharedQueueDataset(source, size, **options), self.strategy)
