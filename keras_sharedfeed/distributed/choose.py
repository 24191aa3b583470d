"""Picks the feed for a model's strategy or distribution, and names any call that is missing."""

from dataclasses import replace

import keras
import numpy as np

from keras_sharedfeed.bridge.call import Call
from keras_sharedfeed.bridge.feed import Feed
from keras_sharedfeed.checks import whole_number
from keras_sharedfeed.delivery.pipeline import Pipeline
from keras_sharedfeed.distributed.lockstep import LockstepFeed
from keras_sharedfeed.distributed.ranks.feed import rank_feed
from keras_sharedfeed.distributed.strategies.strategy import (
    is_parameter_server,
    place_in,
    strategy_peers,
)
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.plan.order import Shard
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.sources.columns import Columns, is_table


def distributed_feed(pipeline: Pipeline | None, call: Call, *, is_prepared: bool) -> Feed | None:
    """Returns None if the model runs on one device after all.

    Args:
        pipeline: The call's input, or None if that is not one of our datasets.
        call: The call of `fit`, `evaluate` or `predict`.
        is_prepared: Whether its model has been given to `sf.distribute`.
    """
    strategy = call.strategy
    remote = strategy is not None and is_parameter_server(strategy)
    place = Shard() if strategy is None else place_in(strategy)
    if pipeline is None:
        return _feed_arrays(call, place) if remote or place.count > 1 else None
    if feed := rank_feed(pipeline, call):
        return feed
    if remote or place.count > 1:
        _check_calls(pipeline, call, is_prepared)
    elif pipeline.placement and pipeline.placement.strategy is not None and call.role == "train":
        raise BadValue(
            "The dataset is sharded for a strategy, but the model is not under it, so each worker "
            "would train a model of its own. Build and compile it inside `with strategy.scope():`."
        )
    if remote:
        from keras_sharedfeed.distributed.strategies.parameter_server import ParameterServerFeed

        return ParameterServerFeed(pipeline, call)
    has_replicas = strategy is not None and strategy.num_replicas_in_sync > 1
    return _mirrored(pipeline, call, place) if has_replicas else None


def _mirrored(pipeline: Pipeline, call: Call, place: Shard) -> Feed:
    from keras_sharedfeed.distributed.strategies import mirrored

    return LockstepFeed(pipeline, call, strategy_peers(place), mirrored.Replicas(call, place))


def _check_calls(pipeline: Pipeline, call: Call, is_prepared: bool) -> None:
    strategy = call.strategy
    kind = "ParameterServer" if is_parameter_server(strategy) else "MultiWorkerMirrored"
    missing = [] if is_prepared else ["sf.distribute(model)"]
    if is_parameter_server(strategy):
        sharded = pipeline.placement is not None and pipeline.placement.strategy is strategy
    else:
        sharded = pipeline.settings.shard == place_in(strategy)
    if not sharded:
        missing.append("dataset = sf.shard(dataset, strategy)")
    if missing:
        raise BadValue(f"Under {kind}Strategy, first call `{'` and `'.join(missing)}`.")


def _feed_arrays(call: Call, place: Shard) -> Feed:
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
    size = whole_number("batch_size", arguments.get("batch_size") or 32, 1)
    settings = Settings(size, workers=0, seed=0, shard=place)
    kept = {name: arguments.get(name) for name in ("steps_per_epoch", "steps_per_execution")}
    pipeline = Pipeline(Columns(keras.tree.lists_to_tuples(source)), settings)
    return _mirrored(pipeline, replace(call, arguments=kept), place)
