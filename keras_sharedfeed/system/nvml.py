"""How long this process's GPUs run no kernel, as NVML reports it. No figure is made up."""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import pynvml

from keras_sharedfeed.errors import warn

_SAMPLE_SECONDS = 0.1  # NVML's own window is 1/6 s to 1 s


class Unmeasurable(Exception):
    pass


class GpuWatch:
    """Integrates idle time while `resume`d. It gives one notice if it cannot, and never raises."""

    def __init__(self, notify: Callable[[str], None] = warn) -> None:
        self._notify: Callable[[str], None] | None = notify
        self._lock = threading.Lock()
        self._totals: dict[int, tuple[float, float]] = {}
        self._handles: dict[int, Any] = {}
        self._since: float | None = None
        self._problem: str | None = None
        stop = threading.Event()
        try:
            pynvml.nvmlInit()
            self._close = weakref.finalize(self, _shut_down, stop)
            self._handles = _own_gpus()
        except Exception as error:  # the bindings raise more than NVMLError
            self._problem = f"GPU idle time is not logged: {_reason(error)}."
        if self._handles:
            args = weakref.ref(self), stop
            threading.Thread(target=_keep_sampling, args=args, name="nvml", daemon=True).start()

    def resume(self) -> None:
        if self._since is None:
            self._since = time.perf_counter()

    def pause(self) -> None:
        self.sample(pause=True)

    def totals(self) -> dict[int, tuple[float, float]]:
        """By NVML's index, which is nvidia-smi's: seconds idle, and seconds watched."""
        self.sample()
        if self._problem and self._notify:
            notify, self._notify = self._notify, None
            notify(f"{self._problem} Input wait is logged all the same.")
        return dict(self._totals)

    def sample(self, *, pause: bool = False) -> None:
        with self._lock:
            if self._since is None:
                return
            now = time.perf_counter()
            elapsed, self._since = now - self._since, None if pause else now
            for index, handle in list(self._handles.items()):
                try:
                    busy = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
                except Exception as error:
                    self._problem = f"Idle time is not logged for GPU {index}: {_reason(error)}."
                    del self._handles[index]
                    continue
                idle, watched = self._totals.get(index, (0.0, 0.0))
                self._totals[index] = idle + elapsed * (1 - busy), watched + elapsed

    def close(self) -> None:
        with self._lock:
            self._handles = {}
        if hasattr(self, "_close"):
            self._close()


def _keep_sampling(reference: "weakref.ref[GpuWatch]", stop: threading.Event) -> None:
    while not stop.wait(_SAMPLE_SECONDS) and (watch := reference()):
        watch.sample()
        del watch


def _shut_down(stop: threading.Event) -> None:
    stop.set()
    with contextlib.suppress(Exception):
        pynvml.nvmlShutdown()


def _own_gpus() -> dict[int, Any]:
    """Those that list this process. In a container none does: then, those that CUDA shows it."""
    handles, count, failure = {}, pynvml.nvmlDeviceGetCount(), None
    for index in range(count):
        try:
            handles[index] = pynvml.nvmlDeviceGetHandleByIndex(index)
        except Exception as error:  # it may be someone else's
            failure = error
    own = [index for index in handles if _runs_us(handles[index])] or _visible(handles, count)
    if not (found := {index: handles[index] for index in own if index in handles}):
        raise failure or Unmeasurable("this process sees no GPU")
    return found


def _runs_us(handle: Any) -> bool:
    try:
        return os.getpid() in [p.pid for p in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)]
    except Exception:
        return False


def _visible(handles: dict[int, Any], count: int) -> list[int]:
    """NVML ignores CUDA_VISIBLE_DEVICES. As in CUDA, the list ends at its first invalid entry."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return list(handles)
    indices: list[int] = []
    by_number = False
    for entry in map(str.strip, listed.split(",")):
        if entry.startswith("MIG-"):
            raise Unmeasurable("MIG devices do not report their utilisation")
        if entry.isdecimal():
            matches, by_number = [int(entry)] * (int(entry) < count), True
        else:
            uuids = {i: pynvml.nvmlDeviceGetUUID(handle) for i, handle in handles.items()}
            matches = [i for i, uuid in uuids.items() if entry and uuid.startswith(entry)]
        if len(matches) != 1:
            break
        indices += matches
    # CUDA numbers the fastest GPU first, and NVML goes by the bus.
    in_doubt = by_number and 0 < len(indices) < count
    in_doubt &= os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
    if in_doubt and len({pynvml.nvmlDeviceGetName(handle) for handle in handles.values()}) > 1:
        raise Unmeasurable(
            "the GPUs differ, so CUDA and NVML may number them differently. "
            "Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or name them by UUID"
        )
    return indices


def _reason(error: Exception) -> str:
    if isinstance(error, Unmeasurable):
        return str(error)
    if getattr(error, "value", None) == pynvml.NVML_ERROR_NOT_SUPPORTED:
        return "it does not report its utilisation, as is the case under MIG"
    if getattr(error, "value", None) == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
        return "no NVIDIA driver (NVML) was found"
    return f'NVML says "{error}"'
