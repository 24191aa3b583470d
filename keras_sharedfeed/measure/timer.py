"""Cuts a consumer's time into steps, and adds them to the totals."""

import bisect
import time
from collections.abc import Callable
from typing import Any

from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.measure.counters import (
    BatchRecord,
    BatchTotals,
    GpuTimes,
    ProducerTotals,
    QueueFill,
)
from keras_sharedfeed.measure.timeline import Timeline

_STEPS_REMEMBERED = 1 << 14
_SHAPES_REMEMBERED = 1 << 12
_TRACING_FACTOR = 3  # a step with a new shape that takes this many usual steps was traced


class StepTimer:
    """Times one consumer's steps. A step runs from its request for a batch to the next `lap`.

    `totals` hear of a batch at once; `watchers` only when its step is over, so that a point in
    TensorBoard covers whole steps.
    """

    def __init__(self, *totals: BatchTotals, traces: bool = False) -> None:
        self.totals = totals
        self.worker: int | None = None  # the consumer's number in a cluster
        self.producers: Callable[[], ProducerTotals] = ProducerTotals
        self.gpus: Callable[[], GpuTimes] | None = None  # None: they are this process's
        self.watchers: list[BatchTotals] = []
        self.timeline = Timeline()
        self._traces = traces
        self._was_traced = False
        self._open: list[BatchRecord] = []
        self._began = 0.0
        self._deliveries: list[float] = []
        self._shapes: set[Any] = set()
        self._new_shape = False
        self._usual: float | None = None

    def deliver(self, batch: Batch, fill: QueueFill, asked: float) -> BatchRecord:
        wait = self.timeline.idle_since(asked)
        now, deliveries = time.perf_counter(), self._deliveries
        steps = len(deliveries) - bisect.bisect(deliveries, batch.finished)
        deliveries.append(now)
        if len(deliveries) > 2 * _STEPS_REMEMBERED:
            del deliveries[:_STEPS_REMEMBERED]
        age = max(0.0, now - batch.finished)
        record = BatchRecord(batch.rows, wait, fill, age, steps, batch.cost)
        shapes = tuple([tuple(leaf.shape) for leaf in batch.leaves]) if self._traces else None
        self.add(record, asked, shapes)
        return record

    def add(self, record: BatchRecord, asked: float, shapes: Any) -> None:
        if not self._open:
            self._began = asked
        self._open.append(record)
        for totals in self.totals:
            totals.add(record)
        if self._traces and shapes not in self._shapes and len(self._shapes) < _SHAPES_REMEMBERED:
            self._shapes.add(shapes)
            self._new_shape = True

    @property
    def latest(self) -> BatchRecord | None:
        return self._open[-1] if self._open else None

    def lap(self, seconds: float | None = None) -> None:
        """`seconds` is given for a step that ran elsewhere."""
        records, self._open = self._open, []
        if not records:
            return
        seconds = time.perf_counter() - self._began if seconds is None else seconds
        traced = False
        if self._traces:
            work = (seconds - sum([record.wait for record in records])) / len(records)
            usual = self._usual
            traced = self._new_shape and (usual is None or work > _TRACING_FACTOR * usual)
            if not traced:
                self._usual = work if usual is None else usual + (work - usual) / 8
            elif usual is None and len(self._shapes) > 1:
                self._usual = work  # every shape may be new; judge the next by this one
            self._new_shape = False
        for totals in self.watchers:
            for record in records:
                totals.add(record)
        for totals in (*self.totals, *self.watchers):
            totals.add_time(records, seconds, traced)
        self._was_traced = traced

    def settle(self) -> None:
        """End the step, and count the time that the device still needs for it."""
        self.lap()
        if seconds := self.timeline.drain():
            for totals in (*self.totals, *self.watchers):
                totals.add_time([], seconds, self._was_traced)
