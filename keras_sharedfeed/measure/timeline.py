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
    """Knows when the device was idle. Without events, each step has ended when its call returns."""

    def __init__(self) -> None:
        self._steps: deque[Event] = deque(maxlen=2)
        # This gives the end of the latest step, if that is being watched.
        self._ended: Future[float] | None = None
        self._watcher: ThreadPoolExecutor | None = None
        self._cpu_before = 0.0  # This is the consumer thread's CPU time when the watcher set out.

    def add(self, event: Event | None) -> None:
        """A step has been dispatched."""
        self._ended = None
        if event is not None:
            self._steps.append(event)

    def watch(self) -> None:
        """Note when the latest step ends. It takes a thread, so call it only before a long wait."""
        if self._steps and self._ended is None and not _has_passed(self._steps[-1]):
            self._watcher = self._watcher or ThreadPoolExecutor(1, "sharedfeed timeline")
            self._ended = self._watcher.submit(_time_of, self._steps[-1])
            self._cpu_before = time.thread_time()

    def hold_back(self) -> None:
        """Wait until only the latest step is left, so that the next queues up right behind it.

        Left alone, JAX would take 32 batches out of the queue, and look starved.
        """
        if len(self._steps) > 1:
            _time_of(self._steps.popleft())

    def drain(self) -> float:
        """Wait for every step. The result is how long that took."""
        began = time.perf_counter()
        ended = _time_of(self._steps[-1]) if self._steps else began
        self._steps.clear()
        self._ended = None
        return ended - began

    def idle_since(self, start: float) -> float:
        """Returns the seconds from `start` until now in which the device had no step."""
        now, ended = time.perf_counter(), self._ended
        if self._steps and not _has_passed(self._steps[-1]):
            return 0.0
        if ended is None:
            return now - start
        if ended.done():
            return max(0.0, now - max(start, ended.result()))
        # The watcher has yet to notice. It is late by this thread's hold on the GIL, at most.
        return min(now - start, sys.getswitchinterval(), time.thread_time() - self._cpu_before)


def _has_passed(event: Event) -> bool:
    with suppress(Exception):  # The step has failed, and Keras will say so.
        return event.has_passed()
    return True


def _time_of(event: Event) -> float:
    with suppress(Exception):
        event.wait()
    return time.perf_counter()
