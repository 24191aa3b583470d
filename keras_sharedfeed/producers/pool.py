"""What a reader can ask of the producers, wherever they run."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers.jobs import Job, Outcome
from keras_sharedfeed.sources.source import AnySource

_ABANDONED_SECONDS = 1.0  # a producer may go on with a cancelled task for this long


class ProducerInfo(NamedTuple):
    busy: float  # seconds spent building
    alive: float  # seconds in which it could have been
    start_seconds: float | None = 0.0  # None while it is starting
    pid: int | None = None  # if it has memory of its own


@dataclass(slots=True, eq=False)
class Task:
    """A job that has been submitted. The last four fields are its pool's own."""

    job: Job
    done: bool = False  # as of the pool's last `poll`. Then the next three are known
    batches: int = 0
    nbytes: int = 0
    ended: bool = False  # the stream's pass is over
    cancelled_at: float | None = None
    number: int = 0
    slot: int = -1
    result: Any = None
    deaths: tuple[int, ...] = ()  # the sample on which each of its producers died

    def is_abandoned(self) -> bool:
        return time.perf_counter() - (self.cancelled_at or math.inf) > _ABANDONED_SECONDS


class Pool(ABC):
    """It needs `collect`. The rest is for pools that have something to tell or to do."""

    size = 0  # producers. The autotuner sets it
    is_reusable = False  # whether a stream's next reader should get this pool, and not a new one

    def __init__(self, source: AnySource, settings: Settings) -> None:
        self._source, self._settings = source, settings

    @abstractmethod
    def collect(self, task: Task, loans: int) -> Outcome:
        """Wait for a task, once. Beyond `loans` slots at a time, its batches are copies."""

    def start(self) -> None:
        """Called once `size` is set, before any job."""

    def submit(self, job: Job) -> Task:
        return Task(job)

    def cancel(self, tasks: Sequence[Task]) -> None:
        """Safe in a finalizer."""
        for task in tasks:
            task.cancelled_at = time.perf_counter()

    def poll(self) -> None:
        """Mark the tasks that have finished as done."""

    def publish(self, *, source: bool, transforms: bool) -> int | None:
        """Give the producers the user's objects as they are now, if the arguments say they changed.

        The result is the `source_version` for later jobs, or None if it takes a new pool.
        """
        raise NotImplementedError

    def trim(self, tasks: int) -> None:
        """Free the memory that so many tasks at a time do not need."""

    def producers(self) -> list[ProducerInfo]:
        return []

    def is_starting(self) -> bool:
        return sum(producer.start_seconds is not None for producer in self.producers()) < self.size

    def recover(self) -> None:
        """Called after Ctrl-C, which may have struck between any two lines."""

    def close(self) -> None:
        """Stop the producers, and add their seconds to the dataset's counts."""
