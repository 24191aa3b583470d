"""Puts a `Feed` in the place of Keras's epoch iterator, for our datasets and nothing else.

A data adapter would not do. The iterator cuts every epoch to the length of the first, ends passes
that were never begun, and draws batches that it throws away.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import keras
import wrapt

from keras_sharedfeed.bridge import callback_state, hub
from keras_sharedfeed.bridge.call import Call, refusal_of_split
from keras_sharedfeed.bridge.choose import feed_for
from keras_sharedfeed.bridge.cluster import writers
from keras_sharedfeed.bridge.compat import HUB, find, home, unsupported
from keras_sharedfeed.bridge.feed import Feed, feed_of, register
from keras_sharedfeed.delivery.pipeline import pipeline_of
from keras_sharedfeed.errors import BadValue


@functools.cache
def install() -> None:
    find("EpochIterator").__new__ = staticmethod(_new_iterator)
    guards = {"get_data_adapter": _guard_adapter, "train_validation_split": _guard_split}
    for name, guard in guards.items():
        setattr(home(name), name, guard(find(name)))
    callbacks = keras.callbacks.CallbackList
    callbacks.on_train_begin = _guard_writers(callbacks.on_train_begin)
    wrapt.register_post_import_hook(hub.install, HUB)


def _new_iterator(cls: type, *args: Any, **arguments: Any) -> Any:
    call = Call.seen_from(sys._getframe(1), arguments, _is_training)
    if call is not None:
        register(call, feed := feed_for(call))
        if feed is not None:
            return feed
    return object.__new__(cls)


def _is_training(value: object) -> bool:
    """Whether one of `fit`'s variables holds its iterator for training already."""
    is_ours = isinstance(value, Feed) and value.call.role == "train"
    return is_ours or isinstance(value, find("EpochIterator"))


def _guard_adapter(get_data_adapter: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(get_data_adapter)
    def guarded(x: Any, *args: Any, **kwargs: Any) -> Any:
        if pipeline_of(x):
            raise unsupported("the dataset reached a data adapter outside fit, evaluate or predict")
        if isinstance(x, tuple | list) and x and pipeline_of(x[0]):
            raise BadValue("Pass one SharedQueueDataset as it is, with all inputs in its source.")
        return get_data_adapter(x, *args, **kwargs)

    return guarded


def _guard_split(split: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(split)
    def guarded(arrays: Any, validation_split: float) -> Any:
        if isinstance(arrays, tuple) and (pipeline := pipeline_of(arrays[0])):
            raise refusal_of_split(validation_split, pipeline)
        return split(arrays, validation_split)

    return guarded


def _guard_writers(on_train_begin: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(on_train_begin)
    def guarded(callbacks: "keras.callbacks.CallbackList", logs: object = None) -> None:
        callback_state.introduce(callbacks.callbacks)
        feed = None if callbacks.model is None else feed_of(callbacks.model, training=True)
        if feed and feed.peers.count > 1:
            writers.share_out(callbacks, feed.peers)
        on_train_begin(callbacks, logs)

    return guarded
