"""Puts a `Feed` in the place of Keras's epoch iterator, for our datasets and nothing else.

A data adapter would not be enough. Keras's iterator cuts every epoch to the length of the first,
ends passes that were never begun, and draws batches that it throws away.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from keras_sharedfeed.bridge import callback_state, hub
from keras_sharedfeed.bridge.call import Call, refusal_of_split
from keras_sharedfeed.bridge.choose import feed_for
from keras_sharedfeed.bridge.compat import HUB, find, patch, unsupported
from keras_sharedfeed.bridge.feed import Feed
from keras_sharedfeed.bridge.plain import PlainSteps
from keras_sharedfeed.bridge.steps import register
from keras_sharedfeed.delivery.pipeline import pipeline_of
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.system.imports import when_imported


@functools.cache
def install() -> None:
    """Patches Keras, once in a process. `compat.PATCHES` gives the reason for each patch."""
    find("EpochIterator").__new__ = staticmethod(_new_iterator)
    patch("get_data_adapter", _get_data_adapter)
    patch("train_validation_split", _split)
    when_imported(HUB, hub.install)


def _new_iterator(cls: type, *args: Any, **arguments: Any) -> Any:
    """Returns a `Feed` if the input is ours, or else a new iterator of Keras's."""
    caller = sys._getframe(1)
    if (call := Call.seen_from(caller, arguments, _is_training)) is None:
        return object.__new__(cls)
    iterator = feed_for(call) or object.__new__(cls)
    register(iterator if isinstance(iterator, Feed) else PlainSteps(call, iterator))
    if call.role == "train":
        callback_state.introduce(caller.f_locals.get("callbacks"))
    return iterator


def _is_training(value: object) -> bool:
    """Tells whether this local variable of `fit` is its iterator for training."""
    is_ours = isinstance(value, Feed) and value.call.role == "train"
    return is_ours or isinstance(value, find("EpochIterator"))


def _get_data_adapter(
    stock: Callable[..., object], x: object, *args: object, **kwargs: object
) -> object:
    if pipeline_of(x):
        raise unsupported("the dataset reached a data adapter outside fit, evaluate or predict")
    if isinstance(x, tuple | list) and x and pipeline_of(x[0]):
        raise BadValue("Pass one SharedQueueDataset as it is, with all inputs in its source.")
    return stock(x, *args, **kwargs)


def _split(stock: Callable[..., object], arrays: object, validation_split: float) -> object:
    if isinstance(arrays, tuple) and (pipeline := pipeline_of(arrays[0])):
        raise refusal_of_split(validation_split, pipeline)
    return stock(arrays, validation_split)
