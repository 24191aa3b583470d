"""Stands in for the driver behind pynvml, and raises its real error classes."""

import time
from dataclasses import dataclass
from types import SimpleNamespace

import pynvml
from fake_cuda import FakeDriver

WINDOW = 0.02  # seconds. A real one is at least eight times as long


@dataclass
class Gpu:
    busy: object = 30  # percent, or a function of a window's start and end on the wall clock
    bus_id: str = "bus 0"

    def percent(self, end):
        return self.busy(end - WINDOW, end) if callable(self.busy) else self.busy


class FakeNvml:
    """The backend seems to train on the GPUs in `used`, which are CUDA's numbers."""

    def __init__(self, monkeypatch):
        self.gpus, self.used, self.driver = [Gpu()], [0], FakeDriver(monkeypatch)
        self.errors = {}  # the name of a function, without "nvml" -> its code, or its exception
        self.sessions, self.clock_error = 0, 0
        functions = {
            "Init": lambda: self._count(+1),
            "Shutdown": lambda: self._count(-1),
            "DeviceGetCount": lambda: len(self.gpus),
            "DeviceGetHandleByPciBusId": lambda bus: next(g for g in self.gpus if g.bus_id == bus),
            "DeviceGetIndex": lambda gpu: self.gpus.index(gpu),
            "DeviceGetUtilizationRates": lambda gpu: SimpleNamespace(gpu=gpu.percent(time.time())),
            "DeviceGetSamples": self._samples,
        }
        for name, function in functions.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", self._failing(name, function))
        ours = "keras_sharedfeed."
        monkeypatch.setattr(f"{ours}system.nvml.LONGEST_WINDOW", WINDOW)
        monkeypatch.setattr(f"{ours}measure.gpu_idle._READ_SECONDS", WINDOW / 2)
        used = property(lambda _: self.used, lambda *_: None)
        monkeypatch.setattr(f"{ours}bridge.devices.device.Device.gpus", used)

    def _samples(self, gpu, kind, seen):
        """The driver keeps the latest hundred."""
        step = round(WINDOW * 1e6)
        latest = round((time.time() + self.clock_error) * 1e6) // step * step
        stamps = [stamp for stamp in range(latest - 99 * step, latest + 1, step) if stamp > seen]
        if not stamps:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        values = [pynvml.c_nvmlValue_t(uiVal=gpu.percent(stamp / 1e6)) for stamp in stamps]
        return pynvml.NVML_VALUE_TYPE_UNSIGNED_INT, list(map(pynvml.c_nvmlSample_t, stamps, values))

    def _count(self, change):
        self.sessions += change

    def _failing(self, name, function):
        def call(*args):
            if error := self.errors.get(name):
                raise error if isinstance(error, Exception) else pynvml.NVMLError(error)
            return function(*args)

        return call
