"""Lets a copy that blocks its caller overlap a step, and pins the memory that it reads."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.bridge.devices.device import Transfer
from keras_sharedfeed.bridge.staging import staging_mode
from keras_sharedfeed.errors import warn
from keras_sharedfeed.system import cuda
from keras_sharedfeed.system.cuda import CudaError

_LARGE = 1 << 18  # bytes. Less is copied sooner than a thread wakes, pinned or not


class BlockingCopies:
    """`copy` returns when the device has all of a batch. Until then its caller holds the slot."""

    def __init__(self, gpus: Sequence[int]) -> None:
        self._pins_on = gpus[0] if gpus and staging_mode() == "on" else None
        self._helper = ThreadPoolExecutor(1, "sharedfeed copies")
        self._refusal: str | None = None

    def start(self, copy: Callable[[Batch], Any], batch: Batch) -> Transfer:
        if refusal := self._refusal:  # in the trainer's thread, where the user's line is
            self._refusal = None
            warn(
                f"Batches cannot be pinned ({refusal}). Training goes on, with slower copies to "
                "the GPU. SHAREDFEED_STAGING=unpinned does not try."
            )
        if batch.nbytes >= _LARGE:
            return self._helper.submit(self._pin_and_copy, copy, batch).result
        value = copy(batch)
        return lambda: value

    def _pin_and_copy(self, copy: Callable[[Batch], Any], batch: Batch) -> Any:
        try:
            for leaf in batch.leaves:
                if self._pins_on is not None:
                    cuda.pin(leaf, self._pins_on)
        except CudaError as error:
            self._pins_on, self._refusal = None, str(error)
        return copy(batch)
