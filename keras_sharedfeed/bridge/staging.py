"""Starts a batch's copy to the device while the step before it has yet to run.

A staged batch still belongs to the queue. Its age, the wait for it and the position are all noted
when its own step takes it.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeAlias

from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.bridge.devices.device import Device, Transfer
from keras_sharedfeed.errors import BadValue, warn
from keras_sharedfeed.system import pinning
from keras_sharedfeed.system.cuda import CudaError

Prepare: TypeAlias = Callable[[Batch], Batch]

_MODES = ("on", "unpinned", "off")
_LARGE = 1 << 18  # bytes. Less is copied sooner than a thread wakes, pinned or not


def _mode() -> str:
    mode = os.environ.get("SHAREDFEED_STAGING") or "on"
    if mode not in _MODES:
        raise BadValue(f"SHAREDFEED_STAGING must be one of {_MODES}, or unset. Received: {mode!r}.")
    return mode


class Stager:
    """If staging fails in any way, batches are converted in their own steps from then on."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._is_on = _mode() != "off"
        self._staged: tuple[object, Batch, Transfer] | None = None

    def follows(self, batch: Batch) -> bool:
        """Whether it is worth looking for the batch after this one."""
        return self._is_on and self._device.stages(batch)

    def stage(self, batch: Batch | None, prepare: Prepare) -> None:
        if batch is not None and self.follows(batch):
            try:
                prepared = prepare(batch)
                self._staged = batch.leaves, prepared, self._device.send(prepared)
            except Exception:  # `receive` will try again, and so fail in the batch's own step
                self._staged = None

    def receive(self, batch: Batch, prepare: Prepare) -> Any:
        """The batch as the step function takes it."""
        # Another may have been staged, and then dropped for its age.
        staged = self._staged if self._staged and self._staged[0] is batch.leaves else None
        device, self._staged = self._device, None
        prepared = replace(staged[1], part_rows=batch.part_rows) if staged else prepare(batch)
        if not self.follows(batch):
            return device.convert(prepared)
        try:
            transfer = staged[2] if staged else device.send(prepared)
            return device.arrive(transfer(), prepared)
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
        value = device.convert(prepared)  # which raises if the batch is at fault
        self._is_on = False
        warn(
            f"Batches could not be sent to the device ahead of their steps ({failure}). Training "
            "goes on, with each copied in its own step. SHAREDFEED_STAGING=off does not try."
        )
        return value

    def clear(self) -> None:
        self._staged = None


class BlockingCopies:
    """`copy` returns when the device has all of a batch. Until then its caller holds the slot."""

    def __init__(self, gpus: Sequence[int]) -> None:
        self._pins_on = gpus[0] if gpus and _mode() == "on" else None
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
                    pinning.pin(leaf, self._pins_on)
        except CudaError as error:
            self._pins_on, self._refusal = None, str(error)
        return copy(batch)
