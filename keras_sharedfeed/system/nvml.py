"""Reads from NVML how busy a GPU has been, and when."""

import contextlib
import time
import weakref
from typing import NamedTuple

import pynvml

from keras_sharedfeed.system.cuda import CudaError

LONGEST_WINDOW = 1.0  # A reading covers at most so many seconds. On some GPUs it covers 1/6.
_STALE_SECONDS = 3.0  # After this long without a timestamped sample, we poll.


class Sample(NamedTuple):
    """One reading of the time from `start` to `end`, on the clock of `time.perf_counter`."""

    start: float
    end: float
    busy: float  # This is the share of the time in which a kernel ran.
    seconds: float  # This is its weight, which is less than its length if readings overlap.


class Nvml:
    """Keeps NVIDIA's management library open. Its bindings may raise any exception."""

    def __init__(self) -> None:
        pynvml.nvmlInit()
        self.close = weakref.finalize(self, _shut_down)

    def count(self) -> int:
        return int(pynvml.nvmlDeviceGetCount())

    def gpu(self, bus_id: str) -> "Gpu":
        return Gpu(pynvml.nvmlDeviceGetHandleByPciBusId(bus_id))


class Gpu:
    """Reads one GPU's utilisation: from timestamped samples if it has them, or else by polling."""

    def __init__(self, handle: object) -> None:
        self.index: int = pynvml.nvmlDeviceGetIndex(handle)  # nvidia-smi shows this number.
        self._handle = handle
        self._stamp = 0  # It is the latest sample's time, in microseconds since 1970.
        self._read_until = self._sampled_at = time.perf_counter()

    def read(self) -> list[Sample]:
        """Returns the readings that are new since the last call."""
        with contextlib.suppress(pynvml.NVMLError):  # Polling may work where samples do not.
            samples = self._timestamped()
            if time.perf_counter() - self._sampled_at < _STALE_SECONDS:
                return samples
        now = time.perf_counter()
        busy = pynvml.nvmlDeviceGetUtilizationRates(self._handle).gpu / 100
        seconds, self._read_until = min(LONGEST_WINDOW, now - self._read_until), now
        return [Sample(now - LONGEST_WINDOW, now, busy, seconds)]

    def _timestamped(self) -> list[Sample]:
        try:
            kind = pynvml.NVML_GPU_UTILIZATION_SAMPLES
            _, found = pynvml.nvmlDeviceGetSamples(self._handle, kind, self._stamp)
        except pynvml.NVMLError_NotFound:  # There is no new sample.
            return []
        samples, wall, now = [], time.time(), time.perf_counter()
        for stamp, percent in sorted((one.timeStamp, one.sampleValue.uiVal) for one in found):
            end = now - (wall - stamp / 1e6)
            start = end - min(LONGEST_WINDOW, (stamp - self._stamp) / 1e6)
            if stamp > self._stamp and self._read_until < end < now + LONGEST_WINDOW:
                samples.append(Sample(start, end, percent / 100, end - start))
                self._read_until = self._sampled_at = end
            self._stamp = stamp
        return samples


def is_lasting(error: Exception) -> bool:
    """Returns whether it is useless to try again after this error."""
    lasting = pynvml.NVMLError_NotSupported, pynvml.NVMLError_GpuIsLost
    return isinstance(error, (*lasting, pynvml.NVMLError_NoPermission))


def reason(error: Exception) -> str:
    """Describes an error for a message to the user."""
    if isinstance(error, pynvml.NVMLError_NotSupported):
        return "it does not report its utilisation, as is the case under MIG"
    if isinstance(error, pynvml.NVMLError_LibraryNotFound):
        return "no NVIDIA driver (NVML) was found"
    return str(error) if isinstance(error, CudaError) else f'NVML says "{error}"'


def _shut_down() -> None:
    with contextlib.suppress(Exception):
        pynvml.nvmlShutdown()
