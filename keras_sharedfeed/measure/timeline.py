"""Finds out when the device was idle, and what the host was doing meanwhile.

JAX, and torch on a GPU, return from a step before it has run. So the host may wait for a batch
while the device is busy, and that wait costs nothing.
"""

import contextlib
import sys
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

HAND_OVER_SECONDS = 0.0005  # Taking any batch, or calling Keras's own callbacks, may take so long.
_LONG_REMEMBERED = 500

# These are the parts of the host's work. An enum's members would be slower to look up.
STEP, FETCH, CALLBACKS, TRANSFER = _PARTS = range(4)


class Event(Protocol):
    """The end of all work that a device has been given so far. An array of JAX's is one."""

    def is_ready(self) -> bool: ...

    def block_until_ready(self) -> object: ...


class Timeline:
    """Knows when the device was idle. Without events, each step has ended when its call returns.

    Attributes:
        part: The part of its work that the host is in.
        idle: The device's idle seconds during each part but `STEP`, until the reader clears them.
        callbacks_cpu: The seconds for which the callbacks of all steps have computed.
        reads_cpu: Whether those are read, which takes system calls. If not, all their time counts.
    """

    def __init__(self) -> None:
        self.part, self.idle, self.callbacks_cpu = STEP, [0.0 for _ in _PARTS], 0.0
        self._entered, self._entered_cpu, self.reads_cpu = 0.0, 0.0, False
        # Watching takes a thread, so a part is watched only so many more times after a long one.
        self._watches = [0 for _ in _PARTS]
        self._steps: deque[Event] = deque(maxlen=2)
        # This gives the end of the latest step, if that is being watched.
        self._ended: Future[float] | None = None
        self._watcher: ThreadPoolExecutor | None = None
        self._cpu_before = 0.0  # This is the consumer thread's CPU time when the watcher set out.

    def enter(self, part: int) -> None:
        """Notes that the host leaves one part of its work for another."""
        now, left, since = time.perf_counter(), self.part, self._entered
        self.part, self._entered = part, now
        if left != STEP:
            was_busy = self._ended or (self._steps and not self.is_idle())
            self.idle[left] += self.idle_since(since) if was_busy else now - since
            if now - since > HAND_OVER_SECONDS:
                self._watches[left] = _LONG_REMEMBERED
        if left == CALLBACKS:
            cpu = self._entered_cpu
            self.callbacks_cpu += time.thread_time() - cpu if cpu else now - since
        if self._watches[part]:
            self._watches[part] -= 1
            if self._steps:
                self.watch()
        if part == CALLBACKS:
            self._entered_cpu = self.reads_cpu and time.thread_time()

    def add(self, event: Event | None) -> None:
        """A step has been dispatched."""
        self._ended = None
        if event is not None:
            self._steps.append(event)

    def watch(self) -> None:
        """Note when the latest step ends. It takes a thread, so call it only before a long wait."""
        if self._ended is None and not self.is_idle():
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

    def is_idle(self) -> bool:
        try:
            if self._steps and self._steps[-1].is_ready():
                self._steps.clear()
        except Exception:  # The step has failed, and Keras will say so.
            self._steps.clear()
        return not self._steps

    def idle_since(self, start: float) -> float:
        """Returns the seconds from `start` until now in which the device had no step."""
        now, ended = time.perf_counter(), self._ended
        if not self.is_idle():
            return 0.0
        if ended is None:
            return now - start
        if ended.done():
            return max(0.0, now - max(start, ended.result()))
        # The watcher has yet to notice. It is late by this thread's hold on the GIL, at most.
        return min(now - start, sys.getswitchinterval(), time.thread_time() - self._cpu_before)


def _time_of(event: Event) -> float:
    with contextlib.suppress(Exception):  # The step has failed, and Keras will say so.
        event.block_until_ready()
    return time.perf_counter()
