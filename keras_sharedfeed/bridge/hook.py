"""Puts a `Feed` in the place of Keras's epoch iterator, for our datasets and nothing else.

A data adapter would not do. The iterator cuts every epoch to the length of the first, ends passes
that were never begun, and draws batches that it throws away.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from keras_sharedfeed.bridge.call import Call, refusal
from keras_sharedfeed.bridge.choose import feed_for
from keras_sharedfeed.bridge.compat import find, unsupported
from keras_sharedfeed.bridge.feed import register
from keras_sharedfeed.delivery.pipeline import pipeline_of
from keras_sharedfeed.errors import BadValue


def install() -> int | None:
    """Returns the seed of `keras.utils.set_random_seed`."""
    _patch()
    seed: int | None = find("keras.src.utils.rng_utils", "get_random_seed")()
    return seed


@functools.cache
def _patch() -> None:
    iterator = find("keras.src.trainers.epoch_iterator", "EpochIterator")
    iterator.__new__ = staticmethod(_new_iterator)
    adapters = find("keras.src.trainers", "data_adapters")
    adapters.get_data_adapter = _guard_adapter(adapters.get_data_adapter)
    slicing = find("keras.src.trainers.data_adapters", "array_slicing")
    slicing.train_validation_split = _guard_split(slicing.train_validation_split)


def _new_iterator(cls: type, *args: Any, **arguments: Any) -> Any:
    call = Call.seen_from(sys._getframe(1), arguments)
    feed = None if call is None else feed_for(call)
    if call is not None:
        register(call, feed)
    return object.__new__(cls) if feed is None else feed


def _guard_adapter(get_data_adapter: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(get_data_adapter)
    def guarded(x: Any, *args: Any, **kwargs: Any) -> Any:
        if pipeline_of(x):
            raise unsupported(
                "the dataset reached a data adapter, and not by fit, evaluate or predict"
            )
        if isinstance(x, tuple | list) and x and pipeline_of(x[0]):
            raise BadValue("Pass one SharedQueueDataset as it is, with all inputs in its source.")
        return get_data_adapter(x, *args, **kwargs)

    return guarded


def _guard_split(split: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(split)
    def guarded(arrays: Any, validation_split: float) -> Any:
        if isinstance(arrays, tuple) and pipeline_of(arrays[0]):
            raise refusal("validation_split", validation_split)
        return split(arrays, validation_split)

    return guarded
