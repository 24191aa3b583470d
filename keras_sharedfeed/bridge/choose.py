"""Picks the feed for a model's strategy, and names any call that the user has left out."""

import weakref
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from keras_sharedfeed.bridge.call import Call
from keras_sharedfeed.bridge.cluster.peers import is_parameter_server, place_in
from keras_sharedfeed.bridge.feed import Feed
from keras_sharedfeed.dataset import SharedQueueDataset
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.sources.columns import is_table

distributed: "weakref.WeakSet[Any]" = weakref.WeakSet()  # the models given to `distribute`


def feed_for(call: Call) -> Feed | None:
    """None leaves the call to Keras."""
    dataset = call.arguments.get("x")
    ours = isinstance(dataset, SharedQueueDataset)
    if not ours and call.model not in distributed:
        return None
    strategy = call.arguments.get("distribute_strategy")
    remote = strategy is not None and is_parameter_server(strategy)
    in_cluster = remote or (strategy is not None and place_in(strategy).count > 1)
    if not isinstance(dataset, SharedQueueDataset):
        return _feed_arrays(call, strategy) if in_cluster else None
    call.refuse_what_cannot_apply()
    if in_cluster:
        _check_calls(call.model, dataset, strategy)
    elif dataset._strategy is not None and call.role == "train":
        raise BadValue(
            "The dataset is sharded for a strategy, but the model is not under it, so each worker "
            "would train a model of its own. Build and compile it inside `with strategy.scope():`."
        )
    if remote:
        from keras_sharedfeed.bridge.cluster.asynchronous import AsyncFeed

        return AsyncFeed(dataset, call)
    if strategy is not None and strategy.num_replicas_in_sync > 1:
        return _lockstep(dataset, call)
    return Feed(dataset, call)


def _lockstep(dataset: SharedQueueDataset, call: Call) -> Feed:
    from keras_sharedfeed.bridge.cluster.lockstep import LockstepFeed

    return LockstepFeed(dataset, call)


def _check_calls(model: Any, dataset: SharedQueueDataset, strategy: Any) -> None:
    kind = (
        type(strategy)
        .__name__.replace("CollectiveAllReduce", "MultiWorkerMirrored")
        .removesuffix("V2")
    )
    missing = [] if model in distributed else ["sf.distribute(model)"]
    if is_parameter_server(strategy):
        sharded = dataset._strategy is strategy
    else:
        sharded = dataset._pipeline.settings.shard == place_in(strategy)
    if not sharded:
        missing.append("dataset = sf.shard(dataset, strategy)")
    if missing:
        raise BadValue(f"Under {kind}, first call `{'` and `'.join(missing)}`.")


def _feed_arrays(call: Call, strategy: Any) -> Feed:
    """Plain arrays may be evaluated and predicted: by all workers, or by the chief alone."""
    arguments = call.arguments
    fields = [arguments.get(name) for name in ("x", "y", "sample_weight")]
    while len(fields) > 1 and fields[-1] is None:
        fields.pop()
    arrays = all(v is None or is_table(v) for v in keras.tree.flatten(fields))
    if call.role == "train" or not arrays:
        raise BadValue(
            f"In a cluster this input ({type(fields[0]).__name__}) must be split among workers. "
            "Pass `sf.shard(sf.SharedQueueDataset(your_input, ...), strategy)`."
        )
    source = keras.tree.map_structure(lambda v: v if v is None else np.asarray(v), fields)
    whole = SharedQueueDataset(
        keras.tree.lists_to_tuples(source), arguments.get("batch_size") or 32, workers=0, seed=0
    )
    kept = {name: arguments.get(name) for name in ("steps_per_epoch", "steps_per_execution")}
    return _lockstep(whole._derive(shard=place_in(strategy)), replace(call, arguments=kept))
