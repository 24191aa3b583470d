"""Stands in for the driver behind pynvml, and raises its real error classes."""

from dataclasses import dataclass
from types import SimpleNamespace

import pynvml


@dataclass
class Gpu:
    busy: int = 30
    uuid: str = "GPU-0"
    name: str = "A100"
    pids: tuple = ()


class FakeNvml:
    def __init__(self, monkeypatch):
        self.gpus = [Gpu()]
        self.errors = {}  # the name of a function, without "nvml" -> its code, or its exception
        self.sessions = 0
        functions = {
            "Init": lambda: self._count(+1),
            "Shutdown": lambda: self._count(-1),
            "DeviceGetCount": lambda: len(self.gpus),
            "DeviceGetHandleByIndex": lambda index: self.gpus[index],
            "DeviceGetUUID": lambda gpu: gpu.uuid,
            "DeviceGetName": lambda gpu: gpu.name,
            "DeviceGetUtilizationRates": lambda gpu: SimpleNamespace(gpu=gpu.busy),
            "DeviceGetComputeRunningProcesses": lambda g: [SimpleNamespace(pid=p) for p in g.pids],
        }
        for name, function in functions.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", self._failing(name, function))

    def _count(self, change):
        self.sessions += change

    def _failing(self, name, function):
        def call(*args):
            if error := self.errors.get(name):
                raise error if isinstance(error, Exception) else pynvml.NVMLError(error)
            return function(*args)

        return call
