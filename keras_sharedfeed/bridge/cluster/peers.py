"""What kind of tf.distribute strategy this is, and how the workers of a synchronous one talk."""

import itertools
from typing import Any

import numpy as np

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.bridge.compat import member
from keras_sharedfeed.errors import FeedError
from keras_sharedfeed.plan.order import Shard

_GROUP = 0x5F00_0000  # far from the collective keys that TensorFlow counts up
_VOTE = _GROUP
_instances = itertools.count(_VOTE + 1)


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


def lost_worker(error: Exception) -> FeedError:
    return FeedError(
        f"Another worker has failed or cannot be reached ({type(error).__name__}). "
        "Its output says why. Start all workers again; sf.BackupAndRestore resumes them."
    )


class Peers:
    """The workers that step together. All must make the same calls in the same order."""

    def __init__(self, place: Shard) -> None:
        self.place = place
        self.stop_requested = self.stop_agreed = False
        self.waits: list[float] = []  # by worker, if there are several: this epoch's input wait

    def should_stop(self) -> bool:
        """Whether `stop_requested` is in force for this step, on every worker alike."""
        return self.stop_agreed if self.place.count > 1 else self.stop_requested

    def vote(self, *numbers: float) -> Array:
        """A row of numbers from each worker. Its length must never change."""
        return self._gather(np.array([numbers], np.float64), _VOTE)

    def exchange(self, message: bytes) -> list[bytes]:
        """Every worker's message, in their order."""
        sizes = self._gather(np.array([len(message)]), next(_instances))
        padded = message.ljust((sizes.max() // 8 + 1) * 8, b"\0")
        rows = self._gather(np.frombuffer(padded, np.int64)[None], next(_instances))
        return [row.tobytes()[:size] for row, size in zip(rows, sizes, strict=True)]

    def _gather(self, mine: Array, instance: int) -> Array:
        if self.place.count == 1:
            return mine
        import tensorflow as tf

        try:
            with tf.device("CPU:0"):
                group = {"group_size": self.place.count, "group_key": _GROUP, "ordering_token": []}
                rows = tf.raw_ops.CollectiveGatherV2(input=mine, instance_key=instance, **group)
        except tf.errors.OpError as error:
            raise lost_worker(error) from error
        return np.asarray(rows)
