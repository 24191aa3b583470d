"""When a device that works behind the host ended its steps.

JAX, and torch on a GPU, return from a step before it has run. So the host may wait for a batch
while the device is busy, and that wait costs nothing.
"""

import sys
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple


class Event(NamedTuple):
    """The end of all work that a device has been given so far."""

    has_passed: Callable[[], bool]
    wait: Callable[[], object]


class Timeline:
    """Without events it describes a device whose steps end before their calls return."""

    def __init__(self) -> None:
        self._steps: deque[tuple[Event, Future[float]]] = deque(maxlen=2)
        self._watcher: ThreadPoolExecutor | None = None

    def add(self, event: Event | None) -> None:
        """A step has been dispatched."""
        if event is None or _has_passed(event):
            self._steps.clear()
            return
        self._watcher = self._watcher or ThreadPoolExecutor(1, "sharedfeed timeline")
        self._steps.append((event, self._watcher.submit(_time_of, event)))

    def hold_back(self) -> None:
        """Wait until only the latest step is left, so that the next queues up right behind it.

        Left alone, JAX would take 32 batches out of the queue, and look starved.
        """
        if len(self._steps) > 1:
            self._steps.popleft()[1].result()

    def drain(self) -> float:
        """Wait for every step. The result is how long that took."""
        began, ended = time.perf_counter(), self._steps[-1][1].result() if self._steps else 0.0
        self._steps.clear()
        return max(0.0, ended - began)

    def idle_since(self, start: float) -> float:
        """Seconds from `start` until now in which the device had no step."""
        now = time.perf_counter()
        if not self._steps:
            return now - start
        event, ended = self._steps[-1]
        if ended.done():
            return max(0.0, now - max(start, ended.result()))
        # If the watcher has yet to notice, the GIL has held it up, for no longer than this.
        return min(now - start, sys.getswitchinterval()) if _has_passed(event) else 0.0


def _has_passed(event: Event) -> bool:
    with suppress(Exception):  # the step has failed, and Keras will say so
        return event.has_passed()
    return True


def _time_of(event: Event) -> float:
    with suppress(Exception):
        event.wait()
    return time.perf_counter()
