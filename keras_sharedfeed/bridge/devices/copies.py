"""Lets a copy that blocks its caller overlap a step."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.bridge.devices.device import Transfer

_WORTH_A_THREAD = 1 << 18  # bytes. Less is copied sooner than a thread wakes


class BlockingCopies:
    """`copy` returns when the device has all of a batch. Until then its caller holds the slot."""

    def __init__(self) -> None:
        self._helper = ThreadPoolExecutor(1, "sharedfeed copies")

    def start(self, copy: Callable[[Batch], Any], batch: Batch) -> Transfer:
        if batch.nbytes >= _WORTH_A_THREAD:
            return self._helper.submit(copy, batch).result
        value = copy(batch)
        return lambda: value
