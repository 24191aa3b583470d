"""What is measured about each batch and step, and its sums."""

import math
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, TypeAlias

from keras_sharedfeed.batches.batch import Cost

# For each GPU, these are the seconds that it was idle, and those that it was watched.
GpuTimes: TypeAlias = dict[int, tuple[float, float]]


class QueueFill(NamedTuple):
    """How full the queue is, at the moment when a step asks for a batch."""

    batches: int = 0
    nbytes: int = 0
    capacity: int = 1


class BatchRecord(NamedTuple):
    """What was measured about one delivered batch."""

    rows: int
    wait: float  # This is how long the device had no step to run.
    fill: QueueFill
    age: float
    age_steps: int
    cost: Cost
    nbytes: int = 0

    @classmethod
    def from_json(cls, values: list[Any]) -> "BatchRecord":
        return cls(*values)._replace(fill=QueueFill(*values[2]), cost=Cost(*values[5]))


@dataclass(slots=True, eq=False)
class BatchTotals:
    """Sums over batches, and (from `timed` on) over the steps that count as training time.

    Attributes:
        quickest: The seconds of the quickest such step, without its wait.
        callbacks: The seconds in which the device had no step while callbacks ran.
        transfer: The seconds in which it had none while its batch was being copied to it.
        preprocessing: The part of `timed_wait` that the model's own preprocessor caused.
    """

    batches: int = 0
    samples: int = 0
    nbytes: int = 0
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
    compiles: int = 0
    compile_seconds: float = 0.0
    timed: int = 0
    timed_samples: int = 0
    timed_wait: float = 0.0
    seconds: float = 0.0
    quickest: float = math.inf
    callbacks: float = 0.0
    transfer: float = 0.0
    preprocessing: float = 0.0

    def add(self, record: BatchRecord) -> None:
        rows, wait, (ready, ready_bytes, capacity), age, age_steps, cost, nbytes = record
        if not self.batches:
            self.first_wait = wait
        self.batches += 1
        self.samples += rows
        self.nbytes += nbytes
        self.wait += wait
        self.empty += not ready
        if not capacity:  # The input has no queue.
            return
        self.fill += min(1.0, ready / capacity)
        self.ready += ready
        self.ready_bytes += ready_bytes
        self.capacity = capacity
        self.age += age
        self.max_age = max(self.max_age, age)
        self.age_steps += age_steps
        self.cost = self.cost.plus(cost)
        self.max_build = max(self.max_build, cost.wall)

    def add_time(
        self, records: list[BatchRecord], seconds: float, traced: bool, compiled: float = 0.0
    ) -> None:
        self.all_seconds += seconds
        self.compiles += compiled > 0
        self.compile_seconds += compiled
        if not traced:
            self.seconds += seconds
            wait = 0.0
            for record in records:
                self.timed += 1
                self.timed_samples += record.rows
                wait += record.wait
            self.timed_wait += wait
            if records:
                self.quickest = min(self.quickest, (seconds - wait) / len(records))

    def merge(self, later: "BatchTotals") -> None:
        """Adds the totals of the steps that came after these."""
        if not self.batches:
            self.first_wait = later.first_wait
        for name in _SUMS:
            setattr(self, name, getattr(self, name) + getattr(later, name))
        self.capacity, self.cost = later.capacity or self.capacity, self.cost.plus(later.cost)
        self.max_age = max(self.max_age, later.max_age)
        self.max_build = max(self.max_build, later.max_build)
        self.quickest = min(self.quickest, later.quickest)

    def mean(self, total: float) -> float:
        return total / self.batches if self.batches else 0.0

    @property
    def cache_hit_fraction(self) -> float | None:
        return self.cost.cache_hits / self.cost.cache_reads if self.cost.cache_reads else None

    @property
    def working_seconds(self) -> float:
        """The time of all steps, without their waits and their compiling."""
        return self.all_seconds - self.wait - self.compile_seconds

    @property
    def wait_fraction(self) -> float:
        return min(1.0, self.timed_wait / self.seconds) if self.seconds else 0.0


_NO_SUMS = "first_wait", "capacity", "cost", "max_age", "max_build", "quickest"
_SUMS = [field.name for field in fields(BatchTotals) if field.name not in _NO_SUMS]


@dataclass(slots=True)
class ProducerTotals:
    """What the producers have done so far, what was left out or done twice, and their room now.

    Attributes:
        busy: The seconds that they have spent building.
        alive: The seconds in which they could have been.
        trainer_cpu: The seconds of CPU that the trainer's process has used.
        cores: The trainer's share of the cores.
        free_memory: Its share of the free memory, when that was last looked at.
        source_length: The number of samples, if the source is indexed.
        held: Whether "auto" wants more producers, which have no room or did not help.
        short_of_bytes: Whether `max_bytes` holds the queue down.
        receiving: The seconds in which batches were on their way from other machines.
        receiving_cpu: The part of those in which the receiving thread ran or waited for a core.
        received: The bytes of those batches.
    """

    busy: float = 0.0
    alive: float = 0.0
    trainer_cpu: float = 0.0
    restarts: int = 0
    skipped: int = 0
    dropped: int = 0
    repeated: int = 0
    size: int = 0
    cores: float = 1.0
    free_memory: int = 0
    source_length: int = 0
    held: bool = False
    short_of_bytes: bool = False
    receiving: float = 0.0
    receiving_cpu: float = 0.0
    received: int = 0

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
    """What `SharedQueueDataset.stats` gives: the plotted figures, over the dataset's whole life.

    Attributes:
        batches: Batches delivered.
        samples: Samples in them.
        queue_fill: The share of the queue's capacity that was ready when a step asked, on average.
        queue_batches: Batches that were ready then, on average.
        queue_bytes: Their bytes, on average.
        data_age_seconds: The mean time from a batch's completion to its step.
        data_age_max_seconds: The longest such time.
        data_age_steps: The mean number of other steps that began in that time.
        dropped: Batches dropped by `max_age`.
        input_wait_seconds: The time for which steps have waited for batches, in all.
        input_wait_fraction: That wait as a share of training time, which leaves out compiling.
        samples_per_second: Samples for each second of training time.
        producers: How many run now.
        busy_fraction: The share of their time that they spent building.
        restarts: Producers that died and were replaced.
        skipped: Samples left out by `on_error="skip"`.
        repeated: Steps that were run again, since a parameter-server worker died in them.
        cache_hit_fraction: The share of samples that a `cache` had ready; 0 if there is none.
    """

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
    cache_hit_fraction: float = 0.0


def stats_of(totals: BatchTotals, producers: ProducerTotals) -> Stats:
    return Stats(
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
        cache_hit_fraction=totals.cache_hit_fraction or 0.0,
    )
