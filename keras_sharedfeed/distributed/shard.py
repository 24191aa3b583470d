"""Gives each worker its part of a dataset."""

import sys
import weakref
from typing import Any

from keras_sharedfeed.checks import whole_number
from keras_sharedfeed.dataset import SharedQueueDataset, wrap
from keras_sharedfeed.delivery.pipeline import Pipeline, Placement, pipeline_of
from keras_sharedfeed.distributed.same_order import refuse_unseeded_shuffle
from keras_sharedfeed.errors import BadType, BadValue, warn
from keras_sharedfeed.plan.order import Shard
from keras_sharedfeed.sources.source import Division
from keras_sharedfeed.system import launchers

# What was given to `serve`, and its number there.
served: "weakref.WeakKeyDictionary[object, int]" = weakref.WeakKeyDictionary()


def shard(
    dataset: Any, strategy: Any = None, *, index: int | None = None, count: int | None = None
) -> SharedQueueDataset:
    """Returns this worker's part of each batch.

    ```python
    train = sf.shard(sf.SharedQueueDataset(source, batch_size=256), strategy)
    ```

    `batch_size` is the global batch. The parts are disjoint and complete, and take the same number
    of steps. Under ParameterServerStrategy they are not fixed: each step is one whole batch, on
    whichever worker is free.

    Args:
        dataset: A `SharedQueueDataset`, or a batched `tf.data.Dataset`.
        strategy: A `tf.distribute.Strategy`, or a distribution of `keras.distribution`. Under the
            latter, `fit`, `evaluate` and `predict` split a dataset without this call too.
        index: With no strategy, which part this is, from 0.
        count: With no strategy, how many parts there are. With none of the three, the rank comes
            from the distribution that is set, or else from Horovod, MPI, Slurm or torchrun.
    """
    whole, pipeline = as_dataset(dataset)
    if pipeline.placement is not None:
        raise BadValue("This dataset is a shard already. Call sf.shard once, on the whole.")
    place, remote = _place(strategy, index, count)
    if remote:
        _check_servable(dataset, pipeline)
    if remote or (strategy is None and place.count > 1):
        refuse_unseeded_shuffle(pipeline.source)
    is_cluster = (remote or place.count > 1) and not _is_distribution(strategy)
    part = pipeline.sharded(place, Placement(strategy if is_cluster else None, served.get(dataset)))
    if (remote or place.count > 1) and part.traits.division is Division.NONE:
        warn(
            "Every worker reads this whole stream and skips the others' parts, so it must give "
            "the same items in the same order everywhere. A generator function with a `shard` "
            "parameter reads only its own."
        )
    return wrap(part, type(whole))


def as_dataset(value: Any) -> tuple[SharedQueueDataset, Pipeline]:
    if "tensorflow" in sys.modules and isinstance(value, sys.modules["tensorflow"].data.Dataset):
        value = SharedQueueDataset(value)
    if pipeline := pipeline_of(value):
        return value, pipeline
    raise BadType(
        f"sf.shard takes a SharedQueueDataset or a tf.data.Dataset. Received: "
        f"{type(value).__name__}. Wrap it: sf.SharedQueueDataset(source, batch_size)."
    )


def _place(strategy: Any, index: int | None, count: int | None) -> tuple[Shard, bool]:
    """Returns the part that this process reads, and whether remote workers read instead."""
    if strategy is not None:
        from keras_sharedfeed.distributed.strategies.strategy import is_parameter_server, place_in

        if not (hasattr(strategy, "num_replicas_in_sync") or _is_distribution(strategy)):
            raise BadType(
                "strategy must be a tf.distribute.Strategy, or one of keras.distribution's. "
                f"Received: {strategy!r:.80}. Pass index= and count= by name."
            )
        if index is not None or count is not None:
            raise BadValue("A strategy knows its workers. Pass it, or index and count, not both.")
        if _is_distribution(strategy):
            return _place_in_mesh(strategy) or Shard(), False
        return place_in(strategy), is_parameter_server(strategy)
    if index is None and count is None:
        active = (
            sys.modules["keras"].distribution.distribution() if "keras" in sys.modules else None
        )
        if active is not None and (place := _place_in_mesh(active)):
            return place, False
        if (rank := launchers.rank()) is None and active is not None:
            return Shard(), False
        if rank is None:
            raise BadValue(
                "sf.shard found no rank from Horovod, MPI, Slurm or torchrun. Pass the strategy, "
                "or index and count (index=0, count=1 to run alone)."
            )
        return Shard(*rank), False
    place = Shard(whole_number("index", index, 0), whole_number("count", count, 1))
    if place.index >= place.count:
        raise BadValue(f"index must be below count. Received: index={index}, count={count}.")
    return place, False


def _is_distribution(strategy: object) -> bool:
    return hasattr(strategy, "device_mesh")


def _place_in_mesh(distribution: object) -> Shard | None:
    from keras_sharedfeed.distributed.ranks.mesh import ranks_of

    return ranks.shard if (ranks := ranks_of(distribution)) else None


def _check_servable(dataset: object, pipeline: Pipeline) -> None:
    if dataset not in served:
        raise BadValue(
            "Under ParameterServerStrategy the workers need this dataset too. Pass it to "
            "`sf.serve(...)` with all the others, before the strategy is made."
        )
    if pipeline.traits.has_hooks:
        raise BadValue(
            "A PyDataset with epoch hooks cannot be used under ParameterServerStrategy, where each "
            "worker would change a copy of its own. Drop the hooks: `fit` shuffles the batches."
        )
