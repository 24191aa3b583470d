"""One thread as the producer, for a stream that cannot leave this process."""

import contextlib
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable

from keras_sharedfeed.errors import ProducerError
from keras_sharedfeed.measure.watchdog import TICK, Watchdog
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers.jobs import Job, Outcome
from keras_sharedfeed.producers.pool import Pool, ProducerInfo, Task
from keras_sharedfeed.producers.runner import Runner
from keras_sharedfeed.producers.status import ProducerStatus
from keras_sharedfeed.sources.source import AnySource


class _ThreadTask(Task):
    def __init__(self, job: Job, timeout: float | None, explain: Callable[[], str]) -> None:
        super().__init__(job)
        self._timeout, self._explain = timeout, explain
        self._finished = threading.Event()

    def finish(self, outcome: Outcome) -> None:
        self._outcome, self.ended = outcome, outcome.ended
        self.batches, self.nbytes = len(outcome.batches), sum(b.nbytes for b in outcome.batches)
        self.done = True
        self._finished.set()

    def result(self, loans: int) -> Outcome:
        watchdog = Watchdog(self._timeout, self._explain)
        while not self._finished.wait(TICK):
            watchdog.check()
        return self._outcome


class ThreadPool(Pool):
    size = 1

    def __init__(self, source: AnySource, settings: Settings) -> None:
        super().__init__(source, settings)
        self._tasks: queue.SimpleQueue[_ThreadTask | None] = queue.SimpleQueue()
        self._status, self._started = ProducerStatus(), time.monotonic()
        self._thread = threading.Thread(target=self._serve, name="sharedfeed", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> Task:
        task = _ThreadTask(job, self._settings.timeout, self._explain)
        self._tasks.put(task)
        return task

    def producers(self) -> list[ProducerInfo]:
        return [ProducerInfo(self._status.busy_seconds(), time.monotonic() - self._started)]

    def close(self) -> None:
        self._tasks.put(None)
        # A thread that is inside TensorFlow when Python exits takes the process down with it.
        with contextlib.suppress(RuntimeError):  # collected in that very thread
            self._thread.join(1.0)

    def _serve(self) -> None:
        runner = Runner(self._source, self._settings, self._status, "thread")
        while task := self._tasks.get():
            if task.cancelled_at is None:
                try:
                    task.finish(runner.run(task.job))
                except BaseException as raised:
                    task.finish(Outcome([], ProducerError(f"The stream raised {raised!r}.")))

    def _explain(self) -> str:
        frame = sys._current_frames().get(self._thread.ident or 0)
        doing = self._status.activity(self._source.name)
        return f"The reading thread is on {doing}:\n{''.join(traceback.format_stack(frame))}"
