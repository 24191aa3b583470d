"""One thread as the producer, for a stream that cannot leave this process."""

import contextlib
import sys
import threading
import time
import traceback
from queue import SimpleQueue

from keras_sharedfeed.errors import ProducerError
from keras_sharedfeed.measure.watchdog import TICK, Watchdog
from keras_sharedfeed.plan.randomness import leave_globals_alone
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers.jobs import Job, Outcome
from keras_sharedfeed.producers.pool import Pool, ProducerInfo, Task
from keras_sharedfeed.producers.runner import Runner
from keras_sharedfeed.producers.status import ProducerStatus
from keras_sharedfeed.sources.source import AnySource


class ThreadPool(Pool):
    size = 1

    def __init__(self, source: AnySource, settings: Settings) -> None:
        super().__init__(source, settings)
        self._tasks: SimpleQueue[Task | None] = SimpleQueue()
        self._progress = threading.Condition()
        self._status, self._started = ProducerStatus(), time.perf_counter()
        self._thread = threading.Thread(target=self._serve, name="sharedfeed", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> Task:
        self._tasks.put(task := Task(job))
        return task

    def collect(self, task: Task, loans: int) -> Outcome:
        watchdog = Watchdog(self._settings.timeout, self._explain)
        with self._progress:
            while not self._progress.wait_for(lambda: task.done, TICK):
                watchdog.check()
        return Outcome(*task.result)

    def producers(self) -> list[ProducerInfo]:
        return [ProducerInfo(self._status.busy_seconds(), time.perf_counter() - self._started)]

    def close(self) -> None:
        self._tasks.put(None)
        # A thread that is inside TensorFlow when Python exits takes the process down with it.
        with contextlib.suppress(RuntimeError):  # collected in that very thread
            self._thread.join(1.0)

    def _serve(self) -> None:
        leave_globals_alone()
        runner = Runner(self._source, self._settings, self._status, "thread")
        while task := self._tasks.get():
            if task.cancelled_at is None:
                try:
                    outcome = runner.run(task.job)
                except BaseException as raised:
                    outcome = Outcome([], ProducerError(f"The stream raised {raised!r}."))
                batches, error, *_ = outcome
                task.batches, task.nbytes = len(batches), sum(batch.nbytes for batch in batches)
                with self._progress:
                    task.result, task.ended = outcome, not (batches or error)
                    task.done = True
                    self._progress.notify_all()

    def _explain(self) -> str:
        frame = sys._current_frames().get(self._thread.ident or 0)
        doing = self._status.activity(self._source.name)
        return f"The reading thread is on {doing}:\n{''.join(traceback.format_stack(frame))}"
