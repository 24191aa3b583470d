"""What is measured about each batch and step, and its sums."""

import bisect
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

from keras_sharedfeed.batches.batch import Batch, Cost

_STEPS_REMEMBERED = 1 << 14
_SHAPES_REMEMBERED = 1 << 12
_TRACING_FACTOR = 3  # a step with a new shape that takes this many usual steps was traced


class Level(NamedTuple):
    """The queue, at the moment when a step asks for a batch."""

    batches: int = 0
    nbytes: int = 0
    capacity: int = 1


class Reading(NamedTuple):
    """One delivered batch."""

    rows: int
    wait: float
    level: Level
    age: float
    age_steps: int
    cost: Cost


@dataclass(slots=True, eq=False)
class Tally:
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
    build: float = 0.0
    max_build: float = 0.0
    cpu: float = 0.0
    queued: float = 0.0
    source: float = 0.0
    transform: float = 0.0
    all_seconds: float = 0.0
    timed: int = 0
    timed_samples: int = 0
    timed_wait: float = 0.0
    seconds: float = 0.0

    def add(self, reading: Reading) -> None:
        rows, wait, (ready, nbytes, capacity), age, age_steps, cost = reading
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
        self.build += cost.wall
        self.max_build = max(self.max_build, cost.wall)
        self.cpu += cost.cpu
        self.queued += cost.queued
        self.source += cost.source
        self.transform += cost.transform

    def add_time(self, readings: list[Reading], seconds: float, traced: bool) -> None:
        self.all_seconds += seconds
        if not traced:
            self.seconds += seconds
            for reading in readings:
                self.timed += 1
                self.timed_samples += reading.rows
                self.timed_wait += reading.wait

    def mean(self, total: float) -> float:
        return total / self.batches if self.batches else 0.0

    @property
    def wait_fraction(self) -> float:
        return min(1.0, self.timed_wait / self.seconds) if self.seconds else 0.0


@dataclass(slots=True)
class Ledger:
    """Everything that was left out or done twice."""

    restarts: int = 0
    skipped: int = 0
    dropped: int = 0
    repeated: int = 0

    def absorb(self, before: "Workforce", now: "Workforce") -> None:
        """Count what a remote worker has counted between two of its reports."""
        self.restarts += max(0, now.restarts - before.restarts)
        self.skipped += max(0, now.skipped - before.skipped)
        self.dropped += max(0, now.dropped - before.dropped)


class Workforce(NamedTuple):
    """The producers now, and their totals so far."""

    size: int = 0
    busy: float = 0.0
    alive: float = 0.0
    restarts: int = 0
    skipped: int = 0
    dropped: int = 0
    repeated: int = 0
    trainer_cpu: float = 0.0  # seconds
    cores: float = 1.0  # the trainer's share
    held: bool = False  # "auto" wants more producers, but they have no room or did not help
    short_of_bytes: bool = False  # `max_bytes` holds the queue down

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
    def of(cls, tally: Tally, workforce: Workforce) -> "Stats":
        return cls(
            batches=tally.batches,
            samples=tally.samples,
            queue_fill=tally.mean(tally.fill),
            queue_batches=tally.mean(tally.ready),
            queue_bytes=tally.mean(tally.ready_bytes),
            data_age_seconds=tally.mean(tally.age),
            data_age_max_seconds=tally.max_age,
            data_age_steps=tally.mean(tally.age_steps),
            dropped=workforce.dropped,
            input_wait_seconds=tally.wait,
            input_wait_fraction=tally.wait_fraction,
            samples_per_second=tally.timed_samples / tally.seconds if tally.seconds else 0.0,
            producers=workforce.size,
            busy_fraction=workforce.busy_fraction or 0.0,
            restarts=workforce.restarts,
            skipped=workforce.skipped,
            repeated=workforce.repeated,
        )


class Meter:
    """Times one consumer's steps. A step runs from its request for a batch to the next `lap`.

    `totals` hear of a batch at once; `watchers` only when its step is over, so that a point in
    TensorBoard covers whole steps.
    """

    def __init__(self, *totals: Tally, traces: bool = False) -> None:
        self.totals = list(totals)
        self.watchers: list[Tally] = []
        self._traces = traces
        self._open: list[Reading] = []
        self._began = 0.0
        self._deliveries: list[float] = []
        self._shapes: set[Any] = set()
        self._new_shape = False
        self._usual: float | None = None

    @property
    def has_delivered(self) -> bool:
        return bool(self._deliveries)

    def deliver(self, batch: Batch, level: Level, asked: float) -> Reading:
        now, deliveries = time.monotonic(), self._deliveries
        steps = len(deliveries) - bisect.bisect(deliveries, batch.finished)
        deliveries.append(now)
        if len(deliveries) > 2 * _STEPS_REMEMBERED:
            del deliveries[:_STEPS_REMEMBERED]
        age = max(0.0, now - batch.finished)
        reading = Reading(batch.rows, now - asked, level, age, steps, batch.cost)
        shapes = tuple([tuple(leaf.shape) for leaf in batch.leaves]) if self._traces else None
        self.record(reading, asked, shapes)
        return reading

    def record(self, reading: Reading, asked: float, shapes: Any) -> None:
        if not self._open:
            self._began = asked
        self._open.append(reading)
        for tally in self.totals:
            tally.add(reading)
        if self._traces and shapes not in self._shapes and len(self._shapes) < _SHAPES_REMEMBERED:
            self._shapes.add(shapes)
            self._new_shape = True

    @property
    def latest(self) -> Reading | None:
        return self._open[-1] if self._open else None

    def lap(self, seconds: float | None = None) -> None:
        """`seconds` is given for a step that ran elsewhere."""
        readings, self._open = self._open, []
        if not readings:
            return
        seconds = time.monotonic() - self._began if seconds is None else seconds
        traced = False
        if self._traces:
            work = (seconds - sum([reading.wait for reading in readings])) / len(readings)
            usual = self._usual
            traced = self._new_shape and (usual is None or work > _TRACING_FACTOR * usual)
            if not traced:
                self._usual = work if usual is None else usual + (work - usual) / 8
            elif usual is None and len(self._shapes) > 1:
                self._usual = work  # every shape may be new; judge the next by this one
            self._new_shape = False
        for tally in self.watchers:
            for reading in readings:
                tally.add(reading)
        for tally in (*self.totals, *self.watchers):
            tally.add_time(readings, seconds, traced)
