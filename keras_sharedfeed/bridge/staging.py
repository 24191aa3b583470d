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
from keras_sharedfeed.system import cuda
from keras_sharedfeed.system.cuda import CudaError

Prepare: TypeAlias = Callable[[Batch], Batch]

_MODES = ("on", "unpinned", "off")
_LARGE = 1 << 18  # A batch of fewer bytes is copied before a thread would wake.


def _mode() -> str:
    mode = os.environ.get("SHAREDFEED_STAGING") or "on"
    if mode not in _MODES:
        raise BadValue(f"SHAREDFEED_STAGING must be one of {_MODES}, or unset. Received: {mode!r}.")
    return mode


class Stager:
    """Sends the next batch to the device, and hands it over when its step comes.

    If staging fails in any way, each batch is converted in its own step from then on.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._is_on = _mode() != "off"
        self._staged: tuple[object, Batch, Transfer] | None = None

    def follows(self, batch: Batch) -> bool:
        """Tells whether it is worth looking for the batch after this one, to stage it."""
        return self._is_on and self._device.stages(batch)

    def stage(self, batch: Batch | None, prepare: Prepare) -> None:
        """Begins to send the batch that is expected next, if there is one."""
        if batch is not None and self.follows(batch):
            try:
                prepared = prepare(batch)
                self._staged = batch.leaves, prepared, self._device.send(prepared)
            except Exception:  # `receive` tries again, and so fails in the batch's own step.
                self._staged = None

    def receive(self, batch: Batch, prepare: Prepare) -> Any:
        """Returns the batch as the step function takes it, whether or not it was staged."""
        # Another batch may have been staged, and then dropped for its age.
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
        value = device.convert(prepared)  # This raises if the batch itself is at fault.
        self._is_on = False
        warn(
            f"Batches could not be sent to the device ahead of their steps ({failure}). Training "
            "goes on, with each copied in its own step. SHAREDFEED_STAGING=off does not try."
        )
        return value

    def close(self) -> None:
        """Drops the staged batch, so that its slot can be used again."""
        self._staged = None


class BlockingCopies:
    """Runs copies that block their caller in a thread, and pins the memory that they read."""

    def __init__(self, gpus: Sequence[int]) -> None:
        self._pins_on = gpus[0] if gpus and _mode() == "on" else None
        self._helper = ThreadPoolExecutor(1, "sharedfeed copies")
        self._refusal: str | None = None

    def start(self, copy: Callable[[Batch], Any], batch: Batch) -> Transfer:
        """Begins `copy`, which must hold the batch until the device has all of it."""
        if refusal := self._refusal:  # Only this thread's warning can name the user's line.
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
