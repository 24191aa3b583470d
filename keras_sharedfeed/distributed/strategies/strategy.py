"""Tells what kind of `tf.distribute` strategy this is, and connects its workers."""

from typing import Any

import numpy as np

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.bridge.compat import member
from keras_sharedfeed.bridge.peers import Peers
from keras_sharedfeed.errors import FeedError
from keras_sharedfeed.plan.order import Shard

_GROUP = 0x5F00_0000  # It is far from the collective keys that TensorFlow counts up.
_instances: dict[int, int] = {}  # TensorFlow needs a key for each length of row.


def is_parameter_server(strategy: Any) -> bool:
    import tensorflow as tf

    return isinstance(strategy, tf.distribute.ParameterServerStrategy)


def place_in(strategy: Any) -> Shard:
    """This process among the workers that step together."""
    import tensorflow as tf

    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return Shard()
    count = member(strategy.extended, "_num_workers")
    return Shard(member(strategy.extended, "_id_in_cluster"), count) if count > 1 else Shard()


def strategy_peers(place: Shard) -> Peers:
    """Returns the workers of a MultiWorkerMirroredStrategy, or this process alone."""

    def gather(mine: Array) -> Array:
        import tensorflow as tf

        instance = _instances.setdefault(mine.size, _GROUP + len(_instances))
        try:
            with tf.device("CPU:0"):
                group = {"group_size": place.count, "group_key": _GROUP, "ordering_token": []}
                rows = tf.raw_ops.CollectiveGatherV2(input=mine, instance_key=instance, **group)
        except tf.errors.OpError as error:
            raise lost_worker(error) from error
        return np.asarray(rows)

    return Peers(place.index, range(place.count), gather) if place.count > 1 else Peers()


def lost_worker(error: Exception) -> FeedError:
    return FeedError(
        f"Another worker has failed or cannot be reached ({type(error).__name__}). "
        "Its output says why. Start all workers again; sf.BackupAndRestore resumes them."
    )
