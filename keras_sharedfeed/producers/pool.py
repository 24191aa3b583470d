"""Who builds the batches: the interface, and the two pools that stay in this process."""

import contextlib
import queue
import sys
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

from keras_sharedfeed.batches.batch import Batch, own
from keras_sharedfeed.errors import ProducerError
from keras_sharedfeed.measure.watchdog import TICK, Watchdog
from keras_sharedfeed.producers.builder import Builder
from keras_sharedfeed.producers.jobs import Outcome, Task
from keras_sharedfeed.system.clock import Clock


class Pool(ABC):
    size = 0  # producers

    @abstractmethod
    def submit(self, task: Task) -> None: ...

    @abstractmethod
    def collect(self, task: Task, loans: int) -> Outcome:
        """Wait for the task. At most `loans` slots are out at once; other batches are copies."""

    def poll(self) -> None:  # noqa: B027 (optional)
        """Mark the tasks that have finished as done."""

    def cancel(self, tasks: Iterable[Task]) -> None:
        """Safe in a finalizer."""
        for task in tasks:
            task.cancelled_at = time.monotonic()

    def seconds(self) -> tuple[float, float]:
        """How long its producers have been building, and how long they have been able to."""
        return 0.0, 0.0

    def start_seconds(self) -> float:
        """How long the latest producer took to start."""
        return 0.0

    def is_starting(self) -> bool:
        return False

    def private_memory(self) -> list[int]:
        """The bytes of each producer."""
        return []

    def recover(self) -> None:  # noqa: B027 (optional)
        """Called after Ctrl-C, which may have struck between any two lines."""

    def close(self) -> None:  # noqa: B027 (optional)
        """Stop the producers."""


class InlinePool(Pool):
    """workers=0: each batch is built by the caller, when it is asked for."""

    def __init__(self, make_builder: Callable[[], Builder], *, new_each_pass: bool) -> None:
        self._make_builder, self._new_each_pass = make_builder, new_each_pass
        self._builder: Builder | None = None
        self._source_version = -1
        self._clock = Clock(time.thread_time)

    def submit(self, task: Task) -> None:
        pass

    def collect(self, task: Task, loans: int) -> Outcome:
        if self._builder is None or (
            self._new_each_pass and task.job.source_version != self._source_version
        ):
            self._builder, self._source_version = self._make_builder(), task.job.source_version
        with self._builder.keeping_random_state():
            return self._builder.run(task.job, task.indices, self._clock, keep=_detach)


class ThreadPool(Pool):
    """One thread, for a stream that cannot leave this process."""

    size = 1

    def __init__(self, builder: Builder, timeout: float | None) -> None:
        self._builder, self._timeout = builder, timeout
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._progress = threading.Condition()
        self._started = time.monotonic()
        self._thread = threading.Thread(target=self._serve, name="sharedfeed", daemon=True)
        self._thread.start()

    def submit(self, task: Task) -> None:
        self._tasks.put(task)

    def collect(self, task: Task, loans: int) -> Outcome:
        watchdog = Watchdog(self._timeout, lambda: self._explain(task))
        while not task.done:
            with self._progress:
                self._progress.wait_for(lambda: task.done, TICK)
            if not task.done:
                watchdog.check()
        outcome: Outcome = task.result
        return outcome

    def seconds(self) -> tuple[float, float]:
        return self._builder.status.busy_seconds(), time.monotonic() - self._started

    def close(self) -> None:
        self._tasks.put(None)
        # A thread that is inside TensorFlow when Python exits takes the process down with it.
        with contextlib.suppress(RuntimeError):  # collected in that very thread
            self._thread.join(1.0)

    def _serve(self) -> None:
        clock = Clock(time.thread_time)
        while task := self._tasks.get():
            if task.cancelled_at is None:
                try:
                    task.result = self._builder.run(task.job, None, clock, keep=_detach)
                except BaseException as raised:
                    task.result = Outcome([], ProducerError(f"The stream raised {raised!r}."))
                task.nbytes = sum(batch.nbytes for batch in task.result.batches)
                with self._progress:
                    task.done = True
                    self._progress.notify_all()

    def _explain(self, task: Task) -> str:
        frame = sys._current_frames().get(self._thread.ident or 0)
        doing = self._builder.status.activity(self._builder.name)
        return f"The reading thread is on {doing}:\n{''.join(traceback.format_stack(frame))}"


def _detach(batch: Batch) -> None:
    batch.leaves = [own(leaf) for leaf in batch.leaves]
