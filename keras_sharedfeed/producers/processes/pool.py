"""Dispatches jobs to producer processes, and issues again those whose producer dies.

A task stays in `_pending` until its report is read, so whatever happens in between, it is not lost.
"""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from keras_sharedfeed.batches.slots import MAX_LENT, Slots
from keras_sharedfeed.errors import ProducerError, warn
from keras_sharedfeed.measure.counters import ProducerTotals
from keras_sharedfeed.measure.watchdog import TICK, Watchdog
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers import trial
from keras_sharedfeed.producers.contents import Contents
from keras_sharedfeed.producers.executor import Executor
from keras_sharedfeed.producers.failure import Failure
from keras_sharedfeed.producers.inherited import Inherited
from keras_sharedfeed.producers.jobs import IndexedJob, Job, Outcome
from keras_sharedfeed.producers.pickles.pickler import Dump, dump
from keras_sharedfeed.producers.pickles.shared import SharedPickle, lists_in, share_source
from keras_sharedfeed.producers.pool import Pool, ProducerInfo, Task
from keras_sharedfeed.producers.processes.supervisor import (
    News,
    Producer,
    Supervisor,
    blame,
    death_notice,
)
from keras_sharedfeed.producers.processes.transport import (
    SLOTS_A_VERSION,
    Report,
    Ticket,
    TicketQueue,
)
from keras_sharedfeed.sources.shared_list import LONG
from keras_sharedfeed.sources.source import AnySource
from keras_sharedfeed.system.process import Descriptors


class Processes(Executor):
    """Runs producers as processes on this machine, which hand their batches over in slots."""

    has_copies = True
    _shared: "_SharedMemory | None" = None
    _is_untried = True  # None of its batches has been compared with the trainer's yet.

    def new_pool(self, contents: Contents) -> Pool:
        self._shared = self._shared or _SharedMemory(self._source, self._settings, contents)
        return _ProcessPool(self._shared, self._counts)

    def objection(self, job: Job, outcome: Outcome) -> str | None:
        is_due, self._is_untried = self._is_untried, False
        source, settings = self._source, self._settings
        if not (is_due and isinstance(job, IndexedJob) and trial.is_on_trial(source, settings)):
            return None
        return trial.compare_with_trainer(source, settings, job, outcome, self._in_new_producer)

    def renew(self) -> None:
        self._shared = None

    def close(self) -> None:
        if self._shared is not None:
            self._shared.close()

    def _in_new_producer(self, job: IndexedJob) -> Outcome:
        assert self._shared is not None
        with contextlib.closing(_ProcessPool(self._shared, ProducerTotals())) as pool:
            pool.resize(1)
            pool.start()
            return pool.collect(pool.submit(job), 0)


def try_pickling(value: object, what: str) -> Dump:
    """Pickles a value without its long lists of strings, which would only cost time."""
    texts = (one for one in lists_in(value) if len(one) >= LONG and set(map(type, one)) == {str})
    return dump(value, what, {id(one): "" for one in texts})


@dataclass(slots=True, eq=False)
class _SlotTask(Task):
    """A task with its ticket's number, its slot (-1 once that is given up) and its report."""

    number: int = 0
    slot: int = -1
    report: Report | None = None


class _SharedMemory:
    """What all producer processes of one dataset map. A source with hooks is published instead."""

    def __init__(self, source: AnySource, settings: Settings, contents: Contents) -> None:
        self.source, self.settings = source, settings
        fixed = [] if source.traits.has_hooks else [share_source(source, contents)]
        self.slots = Slots()
        start = Inherited.capture(), self.slots.limit
        transforms = SharedPickle(settings.for_producers(), "transform")
        self._pickles = [SharedPickle(start, "settings"), transforms, *fixed]
        self._caches = [file for pickle in self._pickles for file in pickle.inherited]
        later = [] if fixed else [try_pickling(source, "source")]
        self._caches += [file for one in later for file in one.files]
        needs_keras = any(one.needs_keras for some in (later, self._pickles) for one in some)
        self.with_keras = start[0].variables() if needs_keras else None
        passed = [self.slots.file.fd, *(pickle.file.fd for pickle in self._pickles)]
        self.fds = Descriptors(passed, [file.fd for file in self._caches])

    def write(self) -> None:
        for pickle in self._pickles:
            pickle.write()

    def close(self) -> None:
        self.slots.close()
        self._pickles, self._caches = [], []  # They stay if another dataset holds them.


class _ProcessPool(Pool):
    """Processes that take tickets from one queue."""

    is_reusable = True

    def __init__(self, shared: _SharedMemory, counts: ProducerTotals) -> None:
        super().__init__(shared.source, shared.settings)
        self._cancelled: deque[_SlotTask] = deque()
        self._shared, self._slots, self._counts = shared, shared.slots, counts
        self._numbers = itertools.count(1)
        self._pending: dict[int, _SlotTask] = {}
        self._unsent: deque[_SlotTask] = deque()
        self._versions: set[int] = set()  # These are published, and hold a slot each.
        self._has_first_source = not shared.source.traits.has_hooks
        self._next_look = 0.0  # See `_look_after`.
        self._open()

    def start(self) -> None:
        """Producers load their modules while a large source is being copied."""
        self._supervisor.resize(self.size)
        self._shared.write()

    def submit(self, job: Job) -> Task:
        task = _SlotTask(job, number=next(self._numbers), slot=self._slots.take())
        self._pending[task.number] = task
        self._unsent.append(task)
        self._dispatch()
        return task

    def cancel(self, tasks: Sequence[Task]) -> None:
        super().cancel(tasks)
        self._cancelled.extend(cast("Sequence[_SlotTask]", tasks))

    def poll(self, seconds: float = 0.0) -> None:
        self._dispatch()
        self._supervisor.resize(self.size)
        self._hear(self._supervisor.listen(seconds))

    def publish(self, *, source: bool, transforms: bool) -> int | None:
        jobs = (task.job for task in self._pending.values())
        for version in self._versions - {job.source_version for job in jobs}:  # type: ignore[union-attr]
            self._versions.remove(version)
            self._slots.discard(version % SLOTS_A_VERSION)
        self._has_first_source &= not source
        value = self._settings.for_producers(), None if self._has_first_source else self._source
        slot = self._slots.take(fresh=True)
        self._versions.add(version := next(self._numbers) * SLOTS_A_VERSION + slot)
        pickle = SharedPickle(value, "source" if source else "transform", self._slots, slot)
        if not {file.fd for file in pickle.inherited} <= {*self._shared.fds.others}:
            return None  # It holds a new cache, which only a new process can inherit.
        pickle.write()
        return version

    def trim(self, tasks: int) -> None:
        self._slots.trim(keep=tasks + MAX_LENT)

    def producers(self) -> list[ProducerInfo]:
        return [producer.info() for producer in self._producers()]

    def is_starting(self) -> bool:
        return sum(one.ready_at is not None for one in self._producers()) < self.size

    def recover(self) -> None:
        self._stop()
        self._open()
        self._unsent = deque(self._pending.values())
        if not self._source.traits.is_indexed:
            for task in list(self._pending.values()):
                self._fail(task, "The stream's producer was stopped by an interrupt.")

    def close(self) -> None:
        super().close()
        self._stop()
        # The slots are the dataset's, and outlast this pool.
        for task in {*self._pending.values(), *self._cancelled}:
            task.done = True
            self._release(task)
        self._slots.trim(keep=0)
        for version in self._versions:
            self._slots.discard(version % SLOTS_A_VERSION)

    def _stop(self) -> None:
        self._supervisor.close()
        self._tickets.close()

    def _open(self) -> None:
        self._tickets = TicketQueue()
        fds, with_keras = self._shared.fds, self._shared.with_keras
        self._supervisor = Supervisor(self._tickets, fds, self._counts, with_keras=with_keras)

    def _producers(self) -> list[Producer]:
        return list(self._supervisor.producers.values())

    def _dispatch(self) -> None:
        """No ticket goes out before the cancelled ones are back.

        A stream cancels all of its tickets or none, so a live one is never recalled. Its producer
        could take a later one meanwhile, and so build its batches out of turn.
        """
        if self._cancelled:
            self._recall()
            for task in self._unsent:
                if task.cancelled_at is not None:
                    self._note_report(task, Report(task.number, []))
            while self._cancelled:
                self._release(self._cancelled.popleft())
        while self._unsent:
            task = self._unsent[0]
            ticket = Ticket(task.number, task.slot, task.job)
            if task.number in self._pending and not self._tickets.send(ticket.pack(self._slots)):
                return
            self._unsent.popleft()

    def _recall(self) -> None:
        """Take back the tickets that no producer has yet, and put all unsent ones in order."""
        numbers = {*self._tickets.recall(), *(task.number for task in self._unsent)}
        self._unsent = deque(self._pending[n] for n in sorted(numbers) if n in self._pending)

    def _wait_briefly(self, task: Task) -> bool:
        self.poll(TICK)
        return task.done

    def _look_after(self, task: Task, watchdog: Watchdog) -> None:
        supervisor = self._supervisor
        supervisor.raise_failure()
        # Every report of another task ends a brief wait, and the rest is too dear for each.
        if (now := time.perf_counter()) >= self._next_look:
            self._next_look = now + TICK
            self._hear(supervisor.reap())
            is_busy = self._stop_abandoned() or self.is_starting()
            is_held = supervisor.holder(cast(_SlotTask, task).number) is not None
            watchdog.check(starting=is_busy and not is_held)

    def _outcome(self, task: Task, max_lent: int) -> Outcome:
        assert isinstance(task, _SlotTask) and task.report is not None
        slot, task.slot = task.slot, -1
        return task.report.outcome(self._slots.lend(slot, task.report.size, max_lent))

    def _stop_abandoned(self) -> bool:
        """Stop the producers that stay on cancelled tasks. The result is whether any are left."""
        for producer in self._producers():
            task = self._pending.get(producer.number)
            if task and task.is_abandoned():
                lost = self._supervisor.abandon(producer) & self._pending.keys()
                self._unsent.extend(self._pending[number] for number in lost)
                self._cancelled.append(task)  # This makes `_dispatch` sort them out.
                self._dispatch()
        return any(task.cancelled_at is not None for task in self._pending.values())

    def _hear(self, news: News) -> None:
        for report in news.reports:
            if task := self._pending.get(report.number):
                self._note_report(task, report)
        replaced = [self._handle_death(*death) for death in news.deaths]
        for circumstances in filter(None, replaced):  # This comes last, as a warning may raise.
            self._counts.restarts += 1
            if self._counts.restarts == 1:
                warn(death_notice(circumstances).text)

    def _handle_death(self, producer: Producer, how: str) -> str | None:
        """The result is its circumstances, if the producer can be replaced."""
        task = self._pending.get(producer.number)
        doing = f" on {producer.status.activity(self._source.name)}" if task else ""
        circumstances = f"{doing} ({how})"
        if producer.ready_at is not None and not self._source.traits.is_indexed:
            self._supervisor.failure = ProducerError(
                f"The stream's producer died{circumstances}. A stream cannot be rebuilt: start "
                "the pass again, or use an indexed source, whose producers are replaced."
            )
            return None
        if task:
            self._retry(task, producer.status.sample, circumstances)
        return circumstances

    def _retry(self, task: _SlotTask, sample: int, circumstances: str) -> None:
        if message := blame(task, sample, circumstances):
            self._fail(task, message)
            return
        self._unsent.append(task)
        self._recall()
        self._dispatch()

    def _note_report(self, task: _SlotTask, report: Report) -> None:
        task.report, task.batches, task.nbytes = report, len(report.batches), report.size
        task.done = True
        self._pending.pop(task.number, None)
        if task.cancelled_at is not None:
            self._release(task)

    def _fail(self, task: _SlotTask, message: str) -> None:
        self._note_report(task, Report(task.number, [], failure=Failure.of(ProducerError(message))))

    def _release(self, task: _SlotTask) -> None:
        if task.done and task.slot >= 0:
            slot, task.slot = task.slot, -1
            self._slots.give_back(slot)

    def _explain(self, task: Task) -> str:
        producer = self._supervisor.holder(cast(_SlotTask, task).number)
        if producer is None:
            return "The producers are still starting, or busy with another use of the dataset."
        doing = producer.status.activity(self._source.name)
        return f"Producer {producer.pid} is on {doing}:\n{producer.stack()}"
