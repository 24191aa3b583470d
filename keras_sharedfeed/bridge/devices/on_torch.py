"""Runs steps on a CUDA device under torch, which returns before a step has ended."""

from collections.abc import Callable
from typing import NamedTuple

import keras
import torch

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.bridge.devices.device import Device, Transfer
from keras_sharedfeed.bridge.staging import BlockingCopies
from keras_sharedfeed.bridge.tensors import torch_leaf
from keras_sharedfeed.measure.timeline import Event


class _CudaEvent(NamedTuple):
    """One of torch's events, as an `Event`."""

    is_ready: Callable[[], bool]
    block_until_ready: Callable[[], object]


class TorchGpu(Device):
    """One GPU. Copies to it have a stream of their own, so they do not wait behind the steps."""

    def __init__(self, device: "torch.device") -> None:
        super().__init__()
        self._device, self.gpus = device, [device.index]
        self._copies, self._stream = BlockingCopies(self.gpus), torch.cuda.Stream(device)

    def send(self, batch: Batch) -> Transfer:
        return self._copies.start(self._copy, batch)

    def arrive(self, copied: list["torch.Tensor"], batch: Batch) -> object:
        for leaf in filter(torch.is_tensor, copied):
            # Without this, a later copy could get the memory while the step still reads it.
            leaf.record_stream(torch.cuda.current_stream(self._device))
        return trees.unflatten(batch.tree, copied)

    def record_event(self, outputs: object = None) -> Event:
        event = torch.cuda.Event(blocking=True)  # Any other kind keeps a core busy while it waits.
        event.record(torch.cuda.current_stream(self._device))
        return _CudaEvent(event.query, event.synchronize)

    def _copy(self, batch: Batch) -> list[object]:
        with keras.device("cpu"):
            leaves = [torch_leaf(leaf) for leaf in batch.leaves]
        try:
            # A new thread starts on GPU 0, and leaving the stream would open a context there.
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                return [
                    leaf.to(self._device, non_blocking=True) if torch.is_tensor(leaf) else leaf
                    for leaf in leaves
                ]
        finally:
            self._stream.synchronize()
