"""Times a consumer's steps: when the device was idle, which steps compiled, and their sums.

JAX, and torch on a GPU, return from a step before it has run. So the host may wait for a batch
while the device is busy, and that wait costs nothing. No backend says which steps compile.
"""

import bisect
import contextlib
import sys
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.measure.counters import (
    BatchRecord,
    BatchTotals,
    GpuTimes,
    ProducerTotals,
    QueueFill,
)
from keras_sharedfeed.measure.stacks import Profile

_SHAPES_REMEMBERED = 1 << 12
_FACTOR = 3  # A step with new shapes has compiled if it takes this many times the usual.
_LEAST_SECONDS = 0.01  # No compiler is quicker.
_STEPS_REMEMBERED = 1 << 14
HAND_OVER_SECONDS = 0.0005  # Taking any batch, or calling Keras's own callbacks, may take so long.
_LONG_REMEMBERED = 500
_HELD_UP, _HELD_UP_SECONDS = 0.05, 2.0  # It takes this share of about so many recent seconds.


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
        return not self._steps or _has_passed(self._steps[-1])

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


def _has_passed(event: Event) -> bool:
    with suppress(Exception):  # The step has failed, and Keras will say so.
        return event.has_passed()
    return True


def _time_of(event: Event) -> float:
    with suppress(Exception):
        event.wait()
    return time.perf_counter()


class IdleClock:
    """Measures the device's idle time during one part of the host's work, which each step has."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline, self._since = timeline, 0.0
        self._watches = 0  # Watching takes a thread, so it lasts only so long after a long time.

    def start(self) -> None:
        self._since = time.perf_counter()
        if self._watches:
            self._timeline.watch()

    def stop(self) -> float:
        is_long = time.perf_counter() - self._since > HAND_OVER_SECONDS
        self._watches = _LONG_REMEMBERED if is_long else max(0, self._watches - 1)
        return self._timeline.idle_since(self._since)


class CompileDetector:
    """Judges the steps of one step function, for as long as that keeps what it has compiled."""

    def __init__(self, *, for_each_shape: bool = False) -> None:
        """With `for_each_shape`, the step is known to compile for each shape, as XLA does."""
        self._for_each_shape = for_each_shape
        self._shapes: set[Hashable] = set()
        self._is_new = False
        self._nbytes = self._usual_nbytes = 0.0
        self._usual: float | None = None  # A step that does not compile takes so many seconds.
        self._quickest: float | None = None  # While that is unknown, the quickest step stands in.

    def note(self, shapes: Hashable, nbytes: int) -> None:
        """Notes a batch of the coming execution."""
        self._nbytes = max(1, nbytes)
        if shapes not in self._shapes and len(self._shapes) < _SHAPES_REMEMBERED:
            self._shapes.add(shapes)
            self._is_new = True

    def judge(self, seconds: float, steps: int) -> float:
        """Returns how much of an execution's time went into compiling."""
        is_new, self._is_new, each = self._is_new, False, seconds / steps
        if is_new and seconds > _LEAST_SECONDS and each > _FACTOR * self._expected():
            if len(self._shapes) > 1 and not self._for_each_shape:
                self._quickest = each  # Every shape may be new, and none of them compile.
                self._usual_nbytes = self._usual_nbytes or self._nbytes
            return seconds - steps * (self._usual or 0.0)
        if self._usual is None:
            self._usual, self._usual_nbytes = each, self._nbytes
        self._usual += (each - self._usual) / 8
        self._usual_nbytes += (self._nbytes - self._usual_nbytes) / 8
        return 0.0

    def _expected(self) -> float:
        usual = self._usual or self._quickest or 0.0
        if self._for_each_shape or not usual:
            return usual
        # A longer sequence takes longer anyway, and attention's cost grows with the square.
        return usual * max(1.0, self._nbytes / self._usual_nbytes) ** 2


class StepTimer:
    """Times one consumer's steps. A step runs from its request for a batch to the next `lap`.

    `totals` hear of a batch at once; `watchers` only when its step is over, so that a point in
    TensorBoard covers whole steps.
    """

    def __init__(self, *totals: BatchTotals, traces: bool = False) -> None:
        self.totals = totals
        self.has_queue = True  # If not, its batches have no fill, age or cost.
        self.is_always_held_up = False
        self.is_crowded = False  # If so, several loading threads are taking turns at the GIL.
        self.worker: int | None = None  # This is the consumer's number in a cluster.
        self.producers: Callable[[], ProducerTotals] = ProducerTotals
        # It is None if the GPUs are this process's.
        self.gpus: Callable[[], GpuTimes] | None = None
        self.watchers: list[BatchTotals] = []
        self.profiles: list[Profile] = []  # These get what producer processes find out.
        self.timeline = Timeline()
        self.compiling = CompileDetector() if traces else None
        # These are the seconds of the open step.
        self.callbacks = self.transfer = self.preprocessing = 0.0
        self.callbacks_cpu = 0.0  # The callbacks of all steps have computed for so long.
        self.was_timed = False  # It says whether the latest step counted as training time.
        self._is_warm = not traces  # The first step opens the device, and waits for producers.
        self._open: list[BatchRecord] = []
        self._began = 0.0
        self._deliveries: list[float] = []
        self._works: deque[float] = deque(maxlen=64)  # These are recent steps without their waits.
        self._overlap = self._delivered = 0.0  # See `launched`.
        self._lost_seconds = self._seconds = 0.0
        self._lost = 2 * _HELD_UP  # Steps count as held up until they have shown otherwise.

    @property
    def is_held_up(self) -> bool:
        """Whether input and callbacks have cost enough to be worth a profile, lately or in all."""
        overall = self._lost_seconds / (self._seconds or 1.0)
        return self.is_always_held_up or (self._is_warm and max(self._lost, overall) > _HELD_UP)

    def deliver(self, batch: Batch, fill: QueueFill, asked: float) -> BatchRecord:
        wait = self.timeline.idle_since(asked)
        now, deliveries = time.perf_counter(), self._deliveries
        steps = len(deliveries) - bisect.bisect(deliveries, batch.finished)
        deliveries.append(now)
        if len(deliveries) > 2 * _STEPS_REMEMBERED:
            del deliveries[:_STEPS_REMEMBERED]
        age = max(0.0, now - batch.finished)
        record = BatchRecord(batch.rows, wait, fill, age, steps, batch.cost, batch.nbytes)
        shapes = tuple([tuple(leaf.shape) for leaf in batch.leaves]) if self.compiling else None
        self.add(record, asked, shapes, batch.nbytes)
        return record

    def add(self, record: BatchRecord, asked: float, shapes: Hashable, nbytes: int = 0) -> None:
        if not self._open:
            self._began = asked
        self._delivered = time.perf_counter()
        self._overlap = self._delivered - asked - record.wait
        self._open.append(record)
        for totals in self.totals:
            totals.add(record)
        if self.compiling:
            self.compiling.note(shapes, nbytes)

    def launched(self) -> None:
        """The device has only now begun the step. That is wait too, if the batch came late.

        With the batch on time, the launch would have overlapped the step before.
        """
        is_late = self._open and self._open[-1].wait > HAND_OVER_SECONDS
        if is_late and not self.timeline.is_idle():
            self._add_wait(min(self._overlap, time.perf_counter() - self._delivered))

    def _count_wait_for_gil(self, seconds: float) -> None:
        """Among loading threads, what a step takes beyond the usual is a wait for their GIL."""
        self._works.append(work := seconds - sum([record.wait for record in self._open]))
        if (excess := work - sorted(self._works)[len(self._works) * 3 // 4]) > 0:
            self.callbacks = max(0.0, self.callbacks - excess)
            self._add_wait(excess)

    def _add_wait(self, seconds: float) -> None:
        self._open[-1] = self._open[-1]._replace(wait=self._open[-1].wait + seconds)
        for totals in self.totals:
            totals.wait += seconds

    @contextlib.contextmanager
    def awaiting_preprocessor(self) -> Iterator[None]:
        """Counts the device's idle time meanwhile as the fault of the model's own preprocessor."""
        began = time.perf_counter()
        self.timeline.watch()
        yield
        self.preprocessing += self.timeline.idle_since(began)

    @property
    def latest(self) -> BatchRecord | None:
        return self._open[-1] if self._open else None

    def lap(self, seconds: float | None = None) -> None:
        """`seconds` is given for a step that ran elsewhere."""
        if not self._open:
            return
        seconds = time.perf_counter() - self._began if seconds is None else seconds
        if self.is_crowded:
            self._count_wait_for_gil(seconds)
        records, self._open = self._open, []
        lost = sum([record.wait for record in records]) + self.callbacks
        compiled = self.compiling.judge(seconds - lost, len(records)) if self.compiling else 0.0
        self.was_timed, self._is_warm = self._is_warm and not compiled, True
        if self.was_timed and seconds:
            share = max(0.0, lost - 2 * HAND_OVER_SECONDS * len(records)) / seconds
            self._lost += (share - self._lost) * min(1.0, seconds / _HELD_UP_SECONDS)
            self._lost_seconds += share * seconds
            self._seconds += seconds
        for totals in self.watchers:
            for record in records:
                totals.add(record)
            totals.callbacks += self.callbacks * self.was_timed
            totals.transfer += self.transfer * self.was_timed
            totals.preprocessing += self.preprocessing * self.was_timed
        self.callbacks = self.transfer = self.preprocessing = 0.0
        self._count(records, seconds, compiled)

    def settle(self) -> None:
        """Ends the step, and counts the time that the device still needs for it."""
        self.lap()
        if seconds := self.timeline.drain():
            self._count([], seconds)

    def _count(self, records: list[BatchRecord], seconds: float, compiled: float = 0.0) -> None:
        for totals in (*self.totals, *self.watchers):
            totals.add_time(records, seconds, not self.was_timed, compiled)
