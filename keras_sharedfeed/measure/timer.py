"""Cuts a consumer's time into steps, and adds them to the totals."""

import bisect
import contextlib
import time
from collections.abc import Callable, Hashable, Iterator

from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.measure.compiling import CompileDetector
from keras_sharedfeed.measure.counters import (
    BatchRecord,
    BatchTotals,
    GpuTimes,
    ProducerTotals,
    QueueFill,
)
from keras_sharedfeed.measure.timeline import Timeline

_STEPS_REMEMBERED = 1 << 14


class StepTimer:
    """Times one consumer's steps. A step runs from its request for a batch to the next `lap`.

    `totals` hear of a batch at once; `watchers` only when its step is over, so that a point in
    TensorBoard covers whole steps.
    """

    def __init__(self, *totals: BatchTotals, traces: bool = False) -> None:
        self.totals = totals
        self.worker: int | None = None  # This is the consumer's number in a cluster.
        self.producers: Callable[[], ProducerTotals] = ProducerTotals
        # It is None if the GPUs are this process's.
        self.gpus: Callable[[], GpuTimes] | None = None
        self.watchers: list[BatchTotals] = []
        self.timeline = Timeline()
        self.compiling = CompileDetector() if traces else None
        # These are the seconds of the open step.
        self.callbacks = self.transfer = self.preprocessing = 0.0
        self.was_timed = False  # It says whether the latest step counted as training time.
        self._is_warm = not traces  # The first step opens the device, and waits for producers.
        self._open: list[BatchRecord] = []
        self._began = 0.0
        self._deliveries: list[float] = []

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
        self._open.append(record)
        for totals in self.totals:
            totals.add(record)
        if self.compiling:
            self.compiling.note(shapes, nbytes)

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
        records, self._open = self._open, []
        if not records:
            return
        seconds = time.perf_counter() - self._began if seconds is None else seconds
        work = seconds - sum([record.wait for record in records])
        compiled = self.compiling.judge(work, len(records)) if self.compiling else 0.0
        self.was_timed, self._is_warm = self._is_warm and not compiled, True
        for totals in self.watchers:
            for record in records:
                totals.add(record)
            totals.callbacks += self.callbacks * self.was_timed
            totals.transfer += self.transfer * self.was_timed
            totals.preprocessing += self.preprocessing * self.was_timed
        self.callbacks = self.transfer = self.preprocessing = 0.0
        self._count(records, seconds, compiled)

    def settle(self) -> None:
        """End the step, and count the time that the device still needs for it."""
        self.lap()
        if seconds := self.timeline.drain():
            self._count([], seconds)

    def _count(self, records: list[BatchRecord], seconds: float, compiled: float = 0.0) -> None:
        for totals in (*self.totals, *self.watchers):
            totals.add_time(records, seconds, not self.was_timed, compiled)
