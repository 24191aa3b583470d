"""Picks the feed for a call. This is the one place where the core turns to `distributed`."""

import sys
import weakref
from collections.abc import Sequence

import keras

from keras_sharedfeed.bridge.call import Call
from keras_sharedfeed.bridge.devices.detect import current_device
from keras_sharedfeed.bridge.feed import Feed
from keras_sharedfeed.bridge.local import LocalFeed
from keras_sharedfeed.bridge.peers import Peers
from keras_sharedfeed.delivery.pipeline import pipeline_of
from keras_sharedfeed.sources.source import check_same_classes

# These models have been given to `sf.distribute`.
distributed: "weakref.WeakSet[keras.Model]" = weakref.WeakSet()
_trained_on: "weakref.WeakKeyDictionary[keras.Model, Sequence[str]]" = weakref.WeakKeyDictionary()


def feed_for(call: Call) -> Feed | None:
    """Returns None to leave the call to Keras."""
    pipeline = pipeline_of(call.arguments.get("x"))
    if pipeline is None and call.model not in distributed:
        return None
    if pipeline:
        call.refuse_what_cannot_apply()
        if call.role == "train":
            _trained_on[call.model] = pipeline.source.classes()
        if held := pipeline if call.role == "evaluate" else pipeline_of(call.validation_data):
            known = _trained_on.get(call.model, ())
            check_same_classes(known, held.source.classes(), "the training data")
    if pipeline is None or pipeline.placement or _may_have_peers(call):
        from keras_sharedfeed.distributed.choose import distributed_feed

        if feed := distributed_feed(pipeline, call, is_prepared=call.model in distributed):
            return feed
    if pipeline is None:
        return None
    device = current_device(call.strategy, may_loop=call.may_loop, is_jitted=call.is_jitted)
    return LocalFeed(pipeline, call, Peers(), device)


def _may_have_peers(call: Call) -> bool:
    """Whether a runtime for several devices or processes is in use."""
    if call.strategy is not None:
        on_servers = sys.modules["tensorflow"].distribute.ParameterServerStrategy
        if call.strategy.num_replicas_in_sync > 1 or isinstance(call.strategy, on_servers):
            return True
    group = sys.modules.get("torch.distributed")
    has_group = group is not None and group.is_available() and group.is_initialized()
    return has_group or keras.distribution.distribution() is not None
