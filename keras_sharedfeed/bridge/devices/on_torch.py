"""torch on a CUDA device."""

import torch

from keras_sharedfeed.bridge.devices.device import Device
from keras_sharedfeed.measure.timeline import Event


class TorchGpu(Device):
    def __init__(self, device: "torch.device") -> None:
        super().__init__()
        self._device = device

    def record_event(self, outputs: object = None) -> Event:
        event = torch.cuda.Event(blocking=True)  # or waiting for it would take a core
        event.record(torch.cuda.current_stream(self._device))
        return Event(event.query, event.synchronize)
