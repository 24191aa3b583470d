"""A pool is a group of producers. This is what a reader can ask of one, wherever it runs."""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from keras_sharedfeed.errors import FeedError
from keras_sharedfeed.measure.watchdog import TICK, Watchdog
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers.jobs import Job, Outcome
from keras_sharedfeed.sources.source import AnySource

_ABANDONED_SECONDS = 1.0  # A producer may go on with a cancelled task for this long.


class ProducerInfo(NamedTuple):
    """One producer's time so far.

    Attributes:
        busy: The seconds that it has spent building.
        alive: The seconds in which it could have been.
        start_seconds: How long it took to start, or None while it is starting.
        pid: Its process, if it has memory of its own.
    """

    busy: float
    alive: float
    start_seconds: float | None = 0.0
    pid: int | None = None


@dataclass(slots=True, eq=False)
class Task:
    """A job that has been submitted. Only its pool writes to it.

    Attributes:
        done: Whether it had finished at the pool's last `poll`. Then the next two are known.
        batches: How many it has built.
        nbytes: Their size.
        outcome: Its result, until that is collected.
        deaths: The sample on which each of its producers has died.
    """

    job: Job
    done: bool = False
    batches: int = 0
    nbytes: int = 0
    outcome: Outcome | None = None
    cancelled_at: float | None = None
    deaths: tuple[int, ...] = ()

    def is_abandoned(self) -> bool:
        return time.perf_counter() - (self.cancelled_at or math.inf) > _ABANDONED_SECONDS


class Pool(ABC):
    """A pool takes jobs in `submit`, and hands each outcome to `_finish` from any thread.

    Its other methods are for pools that have more to tell or to do.
    """

    size = 0  # This is the number of producers.
    is_reusable = False  # It says whether a stream's next reader may have this pool too.

    def __init__(self, source: AnySource, settings: Settings) -> None:
        self._source, self._settings = source, settings
        self._progress = threading.Condition()
        self._is_closed = False

    @abstractmethod
    def submit(self, job: Job) -> Task:
        """Asks for a job to be run, and does not wait."""

    def publish(self, *, source: bool, transforms: bool) -> int | None:
        """Gives the producers the user's objects as they are now. The arguments say which changed.

        The result is the `source_version` for later jobs, or None if it takes a new pool.
        """
        return None

    def collect(self, task: Task, max_lent: int) -> Outcome:
        """Waits for a task's outcome, which is given once. See `Arena.lend` for `max_lent`."""
        if not task.done:
            watchdog = Watchdog(self._settings.timeout, lambda: self._explain(task))
            while not self._wait_briefly(task):
                if self._is_closed:
                    raise FeedError("The producers were stopped.")
                self._look_after(task, watchdog)
        return self._outcome(task, max_lent)

    def resize(self, size: int) -> None:
        """Sets the number of producers. They start or stop at the next `poll`."""
        self.size = size

    def start(self) -> None:
        """This is called after the first `resize`, and before any job."""

    def cancel(self, tasks: Sequence[Task]) -> None:
        """Gives tasks up. It is safe in a finalizer."""
        for task in tasks:
            task.cancelled_at = time.perf_counter()

    def poll(self) -> None:
        """Marks the tasks that have finished as done."""

    def trim(self, tasks: int) -> None:
        """Frees the memory that so many tasks at a time do not need."""

    def producers(self) -> list[ProducerInfo]:
        return []

    def is_starting(self) -> bool:
        """Whether some producer is not ready for its first job yet."""
        return False

    def recover(self) -> None:
        """This is called after Ctrl-C, which may have struck between any two lines."""

    def close(self) -> None:
        """Stops the producers, and adds their seconds to the dataset's counts."""
        self._is_closed = True

    def _finish(self, task: Task, outcome: Outcome) -> None:
        task.batches, task.nbytes = len(outcome.batches), sum(b.nbytes for b in outcome.batches)
        with self._progress:
            task.outcome, task.done = outcome, True
            self._progress.notify_all()

    def _wait_briefly(self, task: Task) -> bool:
        """Waits for about a `TICK` at most, and returns whether the task is done."""
        with self._progress:
            return self._progress.wait_for(lambda: task.done, TICK)

    def _look_after(self, task: Task, watchdog: Watchdog) -> None:
        """This is called between two brief waits. It raises if the task will never be done."""
        watchdog.check()

    def _outcome(self, task: Task, max_lent: int) -> Outcome:
        outcome, task.outcome = task.outcome, None
        assert outcome is not None
        return outcome

    def _explain(self, task: Task) -> str:
        """Says in a sentence what an overdue task is waiting for."""
        return "A producer is still building it."
