"""What is measured about each batch and step, and its sums."""

import bisect
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from keras_sharedfeed.batches.batch import Batch, Cost

GpuTimes: TypeAlias = dict[int, tuple[float, float]]  # by GPU: seconds idle, and seconds watched

_STEPS_REMEMBERED = 1 << 14
_SHAPES_REMEMBERED = 1 << 12
_TRACING_FACTOR = 3  # a step with a new shape that takes this many usual steps was traced


class QueueFill(NamedTuple):
    """How full the queue is, at the moment when a step asks for a batch."""

    batches: int = 0
    nbytes: int = 0
    capacity: int = 1


class BatchRecord(NamedTuple):
    """One delivered batch."""

    rows: int
    wait: float
    fill: QueueFill
    age: float
    age_steps: int
    cost: Cost

    @classmethod
    def from_json(cls, fields: list[Any]) -> "BatchRecord":
        return cls(*fields)._replace(fill=QueueFill(*fields[2]), cost=Cost(*fields[-1]))


@dataclass(slots=True, eq=False)
class BatchTotals:
    """Sums over batches, and (from `timed` on) over the steps that count as training time."""

    batches: int = 0
    samples: int = 0
    wait: float = 0.0
    first_wait: float = 0.0
    fill: float = 0.0
    ready: int = 0
    ready_bytes: int = 0
    capacity: int = 0
    empty: int = 0
    age: float = 0.0
    max_age: float = 0.0
    age_steps: int = 0
    cost: Cost = Cost()  # noqa: RUF009 (immutable)
    max_build: float = 0.0
    all_seconds: float = 0.0
    timed: int = 0
    timed_samples: int = 0
    timed_wait: float = 0.0
    seconds: float = 0.0

    def add(self, record: BatchRecord) -> None:
        rows, wait, (ready, nbytes, capacity), age, age_steps, cost = record
        if not self.batches:
            self.first_wait = wait
        self.batches += 1
        self.samples += rows
        self.wait += wait
        self.fill += min(1.0, ready / capacity)
        self.ready += ready
        self.ready_bytes += nbytes
        self.capacity = capacity
        self.empty += not ready
        self.age += age
        self.max_age = max(self.max_age, age)
        self.age_steps += age_steps
        self.cost = self.cost.plus(cost)
        self.max_build = max(self.max_build, cost.wall)

    def add_time(self, records: list[BatchRecord], seconds: float, traced: bool) -> None:
        self.all_seconds += seconds
        if not traced:
            self.seconds += seconds
            for record in records:
                self.timed += 1
                self.timed_samples += record.rows
                self.timed_wait += record.wait

    def mean(self, total: float) -> float:
        return total / self.batches if self.batches else 0.0

    @property
    def wait_fraction(self) -> float:
        return min(1.0, self.timed_wait / self.seconds) if self.seconds else 0.0


@dataclass(slots=True)
class ProducerTotals:
    """What the producers have done so far, what was left out or done twice, and their room now."""

    busy: float = 0.0  # seconds spent building
    alive: float = 0.0  # seconds in which they could have been
    trainer_cpu: float = 0.0  # seconds
    restarts: int = 0
    skipped: int = 0
    dropped: int = 0
    repeated: int = 0
    size: int = 0
    cores: float = 1.0  # the trainer's share
    held: bool = False  # "auto" wants more producers, but they have no room or did not help
    short_of_bytes: bool = False  # `max_bytes` holds the queue down

    def add_seconds(self, busy: float, alive: float) -> None:
        self.busy += busy
        self.alive += alive

    def add_growth(self, before: "ProducerTotals", now: "ProducerTotals", *names: str) -> None:
        """Add what these totals grew by. Those of a worker that restarted have fallen."""
        for name in names:
            growth = getattr(now, name) - getattr(before, name)
            setattr(self, name, getattr(self, name) + max(0, growth))

    @property
    def busy_fraction(self) -> float | None:
        return min(1.0, max(0.0, self.busy / self.alive)) if self.alive > 0 else None


@dataclass(frozen=True)
class Stats:
    """The TensorBoard figures over a dataset's whole life. Queue and age figures are means."""

    batches: int
    samples: int
    queue_fill: float
    queue_batches: float
    queue_bytes: float
    data_age_seconds: float
    data_age_max_seconds: float
    data_age_steps: float
    dropped: int
    input_wait_seconds: float
    input_wait_fraction: float
    samples_per_second: float
    producers: int
    busy_fraction: float
    restarts: int
    skipped: int
    repeated: int

    @classmethod
    def of(cls, totals: BatchTotals, producers: ProducerTotals) -> "Stats":
        return cls(
            batches=totals.batches,
            samples=totals.samples,
            queue_fill=totals.mean(totals.fill),
            queue_batches=totals.mean(totals.ready),
            queue_bytes=totals.mean(totals.ready_bytes),
            data_age_seconds=totals.mean(totals.age),
            data_age_max_seconds=totals.max_age,
            data_age_steps=totals.mean(totals.age_steps),
            dropped=producers.dropped,
            input_wait_seconds=totals.wait,
            input_wait_fraction=totals.wait_fraction,
            samples_per_second=totals.timed_samples / totals.seconds if totals.seconds else 0.0,
            producers=producers.size,
            busy_fraction=producers.busy_fraction or 0.0,
            restarts=producers.restarts,
            skipped=producers.skipped,
            repeated=producers.repeated,
        )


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
        self._traces = traces
        self._open: list[BatchRecord] = []
        self._began = 0.0
        self._deliveries: list[float] = []
        self._shapes: set[Any] = set()
        self._new_shape = False
        self._usual: float | None = None

    def deliver(self, batch: Batch, fill: QueueFill, asked: float) -> BatchRecord:
        now, deliveries = time.perf_counter(), self._deliveries
        steps = len(deliveries) - bisect.bisect(deliveries, batch.finished)
        deliveries.append(now)
        if len(deliveries) > 2 * _STEPS_REMEMBERED:
            del deliveries[:_STEPS_REMEMBERED]
        age = max(0.0, now - batch.finished)
        record = BatchRecord(batch.rows, now - asked, fill, age, steps, batch.cost)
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
