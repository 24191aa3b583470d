"""Tells computing, waiting for a core and waiting for anything else apart."""

import contextlib
import os
import sys
import time
from collections.abc import Callable

from keras_sharedfeed.system.memory import finalizer


class Clock:
    """Belongs to the thread that makes it."""

    def __init__(self, cpu: Callable[[], float]) -> None:
        self._cpu = cpu
        self._schedstat: int | None = None
        with contextlib.suppress(OSError):
            if sys.platform == "linux":
                self._schedstat = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
                finalizer(self, os.close, self._schedstat)

    def read(self) -> tuple[float, float, float]:
        """Seconds so far: on the wall, on a core, and in the queue for one."""
        queued = 0
        if self._schedstat is not None:
            with contextlib.suppress(OSError):  # its thread has ended
                queued = int(os.pread(self._schedstat, 96, 0).split()[1])
        return time.perf_counter(), self._cpu(), queued / 1e9
