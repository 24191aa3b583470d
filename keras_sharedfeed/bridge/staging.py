"""Starts a batch's copy to the device while the step before it has yet to run.

A staged batch still belongs to the queue. Its age, the wait for it and the position are all noted
when its own step takes it.
"""

import os
from collections.abc import Callable
from typing import Any

from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.bridge.devices.device import Device, Transfer
from keras_sharedfeed.errors import BadValue, warn

_MODES = ("on", "unpinned", "off")


def staging_mode() -> str:
    mode = os.environ.get("SHAREDFEED_STAGING") or "on"
    if mode not in _MODES:
        raise BadValue(f"SHAREDFEED_STAGING must be one of {_MODES}, or unset. Received: {mode!r}.")
    return mode


class Stager:
    """If staging fails in any way, batches are converted in their own steps from then on."""

    def __init__(self, device: Device, prepare: Callable[[Batch], Batch]) -> None:
        self._device, self._prepare = device, prepare
        self._is_on = staging_mode() != "off"
        self._staged: tuple[object, Transfer] | None = None

    def follows(self, batch: Batch) -> bool:
        """Whether it is worth looking for the batch after this one."""
        return self._is_on and self._device.stages(batch)

    def stage(self, batch: Batch | None) -> None:
        if batch is not None and self.follows(batch):
            try:
                self._staged = batch.leaves, self._device.send(self._prepare(batch))
            except Exception:  # `receive` will try again, and so fail in the batch's own step
                self._staged = None

    def receive(self, batch: Batch) -> Any:
        """The batch as the step function takes it."""
        staged, self._staged = self._staged, None
        device, prepared = self._device, self._prepare(batch)
        if not self.follows(batch):
            return device.convert(prepared)
        try:
            # Another may have been staged, and then dropped for its age.
            transfer = staged[1] if staged and staged[0] is batch.leaves else device.send(prepared)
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
