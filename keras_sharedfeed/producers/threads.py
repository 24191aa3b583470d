"""Producers as threads of the trainer. They work on the user's own objects."""

import contextlib
import contextvars
import sys
import threading
import time
import traceback
import weakref
from queue import SimpleQueue

from keras_sharedfeed.batches.batch import Allocate
from keras_sharedfeed.batches.slots import Recycler
from keras_sharedfeed.measure.counters import ProducerTotals
from keras_sharedfeed.measure.meter import Meter, ProducerStatus
from keras_sharedfeed.measure.watchdog import Watchdog
from keras_sharedfeed.plan.generators import reachable
from keras_sharedfeed.plan.randomness import leave_globals_alone
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers.contents import ChangeDetector, Contents
from keras_sharedfeed.producers.executor import Executor
from keras_sharedfeed.producers.failure import own_error
from keras_sharedfeed.producers.inherited import keras_settings, set_keras_settings
from keras_sharedfeed.producers.jobs import Job, Notice, Outcome
from keras_sharedfeed.producers.pool import Pool, ProducerInfo, Task
from keras_sharedfeed.producers.runner import Runner
from keras_sharedfeed.producers.trial import is_on_trial
from keras_sharedfeed.sources.source import AnySource, Location
from keras_sharedfeed.system.threads import frames

_JOIN_SECONDS = 1.0
_KEEPS_STATE = (
    "Reading changes the source or a transform, so batches are built in one thread, which may be "
    'slower. If that is safe in several, pass executor="threads".'
)

# The sides of a split have a thread each, and one source between them.
_turns: "weakref.WeakKeyDictionary[AnySource, threading.Lock]" = weakref.WeakKeyDictionary()


class Threads(Executor):
    """Runs producers as threads of the trainer."""

    shares_gil = True

    def new_pool(self, contents: Contents) -> Pool:
        is_single = 1 in (self.max_producers, self._settings.workers)
        is_alone = self.producer_count() == 1
        return _ThreadPool(self._source, self._settings, self._counts, is_single, is_alone)


class OneThread(Threads):
    """It is for code that cannot leave the trainer, and may not be safe in several threads."""

    max_producers = 1


class _Producer(threading.Thread):
    """One thread of a pool, and what it is working on."""

    def __init__(self, pool: "_ThreadPool") -> None:
        run = contextvars.copy_context().run  # The context holds NumPy's error handling, for one.
        super().__init__(target=run, args=[pool.serve, self], name="sharedfeed", daemon=True)
        self.status, self._since = ProducerStatus(), time.perf_counter()
        # This is the one setting that Keras keeps for each thread.
        self.keras = {name: v for name, v in keras_settings().items() if name == "dtype_policy"}
        self.runner: Runner | None = None
        self.version = 0  # The runner was made for this version of the user's objects.
        self.task: Task | None = None
        self.ended_at: float | None = None
        self.is_dismissed = False  # If so, it ends when its task does.

    def info(self) -> ProducerInfo:
        alive = (self.ended_at or time.perf_counter()) - self._since
        return ProducerInfo(self.status.busy_seconds(), alive)


class _ThreadPool(Pool):
    """Threads that take tasks from one queue."""

    def __init__(
        self,
        source: AnySource,
        settings: Settings,
        counts: ProducerTotals,
        is_single: bool,
        is_alone: bool,
    ) -> None:
        """`is_single` forbids a second thread. `is_alone` says that the source has one producer."""
        super().__init__(source, settings)
        self._counts, self._memory = counts, Recycler()
        self._tasks: SimpleQueue[Task | None] = SimpleQueue()  # None ends the thread that takes it.
        self._producers: list[_Producer] = []
        self._staffed = self._version = 0
        self._is_single, self._is_alone = is_single, is_alone
        # The first job runs alone if it may build a layer, or show that threads would collide.
        self._is_default = is_on_trial(source, settings)
        self._is_first_job = not is_single and (self._is_default or _has_unbuilt(settings))
        self._is_tf_data = source.traits.location is Location.TRAINER
        self._turn: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        if is_single and not self._is_tf_data:
            self._turn = _turns.setdefault(source, threading.Lock())

    def submit(self, job: Job) -> Task:
        self._tasks.put(task := Task(job))
        self.poll()
        return task

    def poll(self) -> None:
        self.size = 1 if self._is_single else self.size
        size = 1 if self._is_first_job else self.size
        if self._staffed == size or self._is_closed:
            return
        for producer in [one for one in self._producers if one.ended_at]:
            self._dismiss(producer)
        for _ in range(size, self._staffed):
            self._tasks.put(None)
        for _ in range(self._staffed, size):
            self._producers.append(producer := _Producer(self))
            producer.start()
        self._staffed = size

    def publish(self, *, source: bool, transforms: bool) -> int:
        self._version += 1
        return self._version

    def producers(self) -> list[ProducerInfo]:
        return [one.info() for one in list(self._producers)]

    def close(self) -> None:
        super().close()
        producers = list(self._producers)
        for producer in producers:
            self._dismiss(producer)
        self._tasks.put(None)
        # A thread that is inside TensorFlow when Python exits takes the process down with it.
        deadline = time.perf_counter() + _JOIN_SECONDS
        for producer in producers:
            with contextlib.suppress(RuntimeError):  # A finalizer may run in that very thread.
                producer.join(max(0.0, deadline - time.perf_counter()))
        self._tasks = SimpleQueue()
        self._memory.close()

    def serve(self, producer: _Producer) -> None:
        """This is the loop that each thread runs."""
        leave_globals_alone()
        tasks = self._tasks
        while not producer.is_dismissed and (task := tasks.get()):
            producer.task = task
            with self._turn:
                if task.cancelled_at is None and not self._is_closed:
                    self._finish(task, self._run(producer, task.job))
            producer.task = task = None  # An idle thread must hold no batch.
        producer.runner = None  # This closes a generator in the thread that ran it.
        if self._is_closed:
            tasks.put(None)  # This ends the next thread.
        producer.ended_at = time.perf_counter()

    def _run(self, producer: _Producer, job: Job) -> Outcome:
        try:
            if producer.runner is None or producer.version != self._version:
                set_keras_settings(producer.keras)
                producer.version = self._version
                producer.runner = Runner(
                    self._source,
                    self._settings,
                    Meter(producer.status),
                    is_alone=self._is_alone,
                    may_seed=not self._is_tf_data,
                )
            run = self._run_first if self._is_first_job else Runner.run
            return run(producer.runner, job, self._memory.allocate)
        except Exception as raised:  # Otherwise the trainer would wait for ever.
            return Outcome([], own_error(raised, "build a batch"))

    def _run_first(self, runner: Runner, job: Job, allocate: Allocate) -> Outcome:
        watch = ChangeDetector((self._source, self._settings.functions), large=False)
        outcome = runner.run(job, allocate)
        if self._is_default and watch.has_changed(large=False):
            self._is_single = True
            outcome = outcome._replace(notices=(*outcome.notices, Notice("state", _KEEPS_STATE)))
        self._is_first_job = False
        return outcome

    def _look_after(self, task: Task, watchdog: Watchdog) -> None:
        self._replace_abandoned()
        holders = [one.task for one in self._producers]
        cancelled = any(held and held.cancelled_at for held in holders)
        watchdog.check(starting=cancelled and task not in holders and not self._is_single)

    def _replace_abandoned(self) -> None:
        """A thread cannot be stopped, so one that stays on a cancelled task is left to it."""
        for producer in [] if self._is_single else list(self._producers):
            if (task := producer.task) and task.is_abandoned():
                self._dismiss(producer)
                self._staffed -= 1
        self.poll()

    def _dismiss(self, producer: _Producer) -> None:
        self._producers.remove(producer)
        self._counts.add_seconds(*producer.info()[:2])
        producer.is_dismissed = True

    def _explain(self, task: Task) -> str:
        holders = [one for one in self._producers if one.task is task] or self._producers[:1]
        if not holders or not holders[0].status.is_busy:
            return "The reading thread waits for another, which is still using the source."
        frame = frames().get(holders[0].ident or 0)
        doing = holders[0].status.activity(self._source.name)
        return f"The reading thread is on {doing}:\n{''.join(traceback.format_stack(frame))}"


def _has_unbuilt(settings: Settings) -> bool:
    """Whether a transform holds a Keras layer that will build itself in its first call."""
    layer = getattr(sys.modules.get("keras"), "Layer", ())
    held = reachable(settings.functions.values())
    return any(issubclass(type(one), layer) and not one.built for one in held)
