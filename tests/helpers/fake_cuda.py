"""Stand-ins for NVIDIA's driver, and for a GPU whose copies end late."""

import contextlib
import ctypes
import threading
import time
from pathlib import Path

from keras_sharedfeed.system import cuda


class FakeDriver:
    """It answers as libcuda does, and notes each misuse in `faults`."""

    def __init__(self, monkeypatch):
        self.pinned, self.registrations, self.faults = {}, 0, []
        self.status = 0  # of a registration
        self.bus_ids = ["bus 0"]  # by CUDA's numbers
        self._thread = threading.local()
        cuda._context.cache_clear()
        monkeypatch.setattr(cuda, "driver", lambda: self)

    def cuInit(self, flags):
        return 0

    def cuDeviceGet(self, device, number):
        device._obj.value = number
        return 0 if number < len(self.bus_ids) else 101

    def cuDeviceGetPCIBusId(self, text, size, device):
        text.value = self.bus_ids[device.value].encode()

    def cuDevicePrimaryCtxRetain(self, context, device):
        context._obj.value = 1

    def cuCtxPushCurrent_v2(self, context):
        self._thread.context = context.value

    def cuCtxPopCurrent_v2(self, context):
        del self._thread.context

    def cuMemHostRegister_v2(self, address, size, flags):
        if address.value in self.pinned or not hasattr(self._thread, "context"):
            self.faults.append("registered twice, or without a context")
        if not self.status:
            self.pinned[address.value] = size.value
            self.registrations += 1
        return self.status

    def cuMemHostUnregister(self, address):
        size = self.pinned.pop(address.value)
        if f"{address.value:x}-" not in Path("/proc/self/maps").read_text():
            self.faults.append("unmapped while it was pinned")
        elif not any(ctypes.string_at(address.value, size)):
            self.faults.append("freed while it was pinned")


class LateCopies:
    """A stream. Like a GPU it has only addresses, and holds no reference to what it reads."""

    def __init__(self, seconds=0.03):
        self.seconds, self.log, self.spoilt = seconds, [], 0
        self.running = []
        self.opened = set()  # the GPUs on which a thread has made a context

    def copy(self, target, source, size):
        """`target` is a torch tensor, and `source` an address."""
        before = ctypes.string_at(source, size)

        def finish():
            time.sleep(self.seconds)
            self.spoilt += ctypes.string_at(source, size) != before
            ctypes.memmove(target.data_ptr(), source, size)

        self.running.append(thread := threading.Thread(target=finish))
        thread.start()

    def synchronize(self):
        for thread in self.running.copy():
            thread.join()


def torch_gpu(monkeypatch, stream):
    """Our torch code takes the CPU for GPU 1, to which `stream` copies."""
    import torch

    from keras_sharedfeed.bridge.devices.on_torch import TorchGpu

    gpu, stock_to, thread = torch.device("cuda", 1), torch.Tensor.to, threading.local()

    @contextlib.contextmanager
    def select(device):
        thread.gpu = device.index
        yield
        del thread.gpu

    @contextlib.contextmanager
    def use_stream(_):
        """On leaving, torch sets the stream of the thread's own GPU, which at first is GPU 0."""
        yield
        stream.opened.add(getattr(thread, "gpu", 0))

    def to(tensor, *args, **kwargs):
        if not args or args[0] is not gpu:
            return stock_to(tensor, *args, **kwargs)
        copy = torch.full_like(tensor, -1)
        stream.copy(copy, tensor.data_ptr(), tensor.nbytes)
        return copy

    class Event:
        def __init__(self, blocking):
            self.record = self.synchronize = self.query = lambda *_: True

    monkeypatch.setattr(torch.Tensor, "to", to)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda _, used: stream.log.append(used))
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: stream)
    monkeypatch.setattr(torch.cuda, "stream", use_stream)
    monkeypatch.setattr(torch.cuda, "device", select)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: "compute")
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(
        "keras_sharedfeed.bridge.choose.current_device", lambda *_, **__: TorchGpu(gpu)
    )
