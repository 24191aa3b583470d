"""Dispatches jobs to producer processes, and issues again those whose producer dies.

A task stays in `_pending` until its report is read, so whatever happens in between, it is not lost.
"""

import itertools
import time
from collections import deque
from collections.abc import Sequence

from keras_sharedfeed.batches.slots import LOANS, Slots
from keras_sharedfeed.errors import ProducerError, warn
from keras_sharedfeed.measure.counters import ProducerTotals
from keras_sharedfeed.measure.watchdog import TICK, Watchdog
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers.contents import Contents
from keras_sharedfeed.producers.executor import try_pickling
from keras_sharedfeed.producers.failure import Failure
from keras_sharedfeed.producers.inherited import Inherited
from keras_sharedfeed.producers.jobs import Job, Outcome
from keras_sharedfeed.producers.pickles.shared import SharedPickle, share_source
from keras_sharedfeed.producers.pool import Pool, ProducerInfo, Task
from keras_sharedfeed.producers.processes import deaths
from keras_sharedfeed.producers.processes.supervisor import News, Producer, Supervisor
from keras_sharedfeed.producers.processes.transport import (
    SLOTS_A_VERSION,
    Report,
    Ticket,
    TicketQueue,
)
from keras_sharedfeed.producers.status import ProducerStatus
from keras_sharedfeed.sources.source import AnySource
from keras_sharedfeed.system.process import Descriptors


class SharedMemory:
    """What all producer processes of one dataset map. A source with hooks is published instead."""

    def __init__(self, source: AnySource, settings: Settings, contents: Contents) -> None:
        self.source, self.settings = source, settings
        fixed = [] if source.traits.has_hooks else [share_source(source, contents)]
        self.slots = Slots()
        start = Inherited.capture(), self.slots.limit
        transforms = SharedPickle(settings.for_producers(), "transform")
        self._pickles = [SharedPickle(start, "settings"), transforms, *fixed]
        self._caches = [file for pickle in self._pickles for file in pickle.inherited]
        self._caches += [] if fixed else try_pickling(source, "source").files
        passed = [self.slots.file.fd, *(pickle.file.fd for pickle in self._pickles)]
        self.fds = Descriptors(passed, [file.fd for file in self._caches])

    def write(self) -> None:
        for pickle in self._pickles:
            pickle.write()

    def close(self) -> None:
        self.slots.close()
        self._pickles, self._caches = [], []  # they stay if another dataset holds them


class ProcessPool(Pool):
    is_reusable = True

    def __init__(self, shared: SharedMemory, counts: ProducerTotals) -> None:
        super().__init__(shared.source, shared.settings)
        self._cancelled: deque[Task] = deque()
        self._shared, self._slots, self._counts = shared, shared.slots, counts
        self._numbers = itertools.count(1)
        self._pending: dict[int, Task] = {}
        self._unsent: deque[Task] = deque()
        self._versions: set[int] = set()  # These are published, and hold a slot each.
        self._has_first_source = not shared.source.traits.has_hooks
        self._open()

    def start(self) -> None:
        """Producers load their modules while a large source is being copied."""
        self._supervisor.resize(self.size)
        self._shared.write()

    def submit(self, job: Job) -> Task:
        task = Task(job, number=next(self._numbers), slot=self._slots.take())
        self._pending[task.number] = task
        self._unsent.append(task)
        self._dispatch()
        return task

    def cancel(self, tasks: Sequence[Task]) -> None:
        super().cancel(tasks)
        self._cancelled.extend(tasks)

    def poll(self, seconds: float = 0.0) -> None:
        self._dispatch()
        self._supervisor.resize(self.size)
        self._hear(self._supervisor.listen(seconds))

    def collect(self, task: Task, loans: int) -> Outcome:
        if not task.done:
            self._wait(task)
        report: Report = task.result
        slot, task.slot = task.slot, -1
        return report.outcome(self._slots.lend(slot, report.size, loans))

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
        self._slots.trim(keep=tasks + LOANS)

    def producers(self) -> list[ProducerInfo]:
        return [producer.info() for producer in self._producers()]

    def recover(self) -> None:
        self._stop()
        self._open()
        self._unsent = deque(self._pending.values())
        if not self._source.traits.is_indexed:
            for task in list(self._pending.values()):
                self._fail(task, "The stream's producer was stopped by an interrupt.")

    def close(self) -> None:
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
        self._supervisor = Supervisor(self._tickets, self._shared.fds, self._counts)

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
                    self._finish(task, Report(task.number, []))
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

    def _wait(self, task: Task) -> None:
        watchdog = Watchdog(self._settings.timeout, lambda: self._explain(task))
        supervisor, next_look = self._supervisor, time.perf_counter() + TICK
        while True:
            self.poll(TICK)
            if task.done:
                return
            if supervisor.failure is not None:
                error, supervisor.failure = supervisor.failure, None
                raise error
            if time.perf_counter() >= next_look:
                next_look = time.perf_counter() + TICK
                self._hear(supervisor.reap())
                busy = self._stop_abandoned() or self.is_starting()
                watchdog.check(starting=busy and supervisor.holder(task.number) is None)

    def _stop_abandoned(self) -> bool:
        """Stop the producers that stay on cancelled tasks. The result is whether any are left."""
        for producer in self._producers():
            task = self._pending.get(producer.number)
            if task and task.is_abandoned():
                lost = self._supervisor.abandon(producer) & self._pending.keys()
                self._unsent.extend(self._pending[number] for number in lost)
                self._cancelled.append(task)  # so that `_dispatch` sorts them out
                self._dispatch()
        return any(task.cancelled_at is not None for task in self._pending.values())

    def _hear(self, news: News) -> None:
        for report in news.reports:
            if task := self._pending.get(report.number):
                self._finish(task, report)
        replaced = [self._handle_death(*death) for death in news.deaths]
        for circumstances in filter(None, replaced):  # last, since a warning may be an error
            self._counts.restarts += 1
            if self._counts.restarts == 1:
                warn(deaths.replaced(circumstances).text)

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
            self._retry(task, producer.status.cells[ProducerStatus.SAMPLE], circumstances)
        return circumstances

    def _retry(self, task: Task, sample: int, circumstances: str) -> None:
        if message := deaths.blame(task, sample, circumstances):
            self._fail(task, message)
            return
        self._unsent.append(task)
        self._recall()
        self._dispatch()

    def _finish(self, task: Task, report: Report) -> None:
        task.result, task.batches, task.nbytes = report, len(report.batches), report.size
        task.ended, task.done = not (report.batches or report.failure), True
        self._pending.pop(task.number, None)
        if task.cancelled_at is not None:
            self._release(task)

    def _fail(self, task: Task, message: str) -> None:
        self._finish(task, Report(task.number, [], failure=Failure.of(ProducerError(message))))

    def _release(self, task: Task) -> None:
        if task.done and task.slot >= 0:
            slot, task.slot = task.slot, -1
            self._slots.give_back(slot)

    def _explain(self, task: Task) -> str:
        producer = self._supervisor.holder(task.number)
        if producer is None:
            return "The producers are still starting, or busy with another use of the dataset."
        doing = producer.status.activity(self._source.name)
        return f"Producer {producer.pid} is on {doing}:\n{producer.stack()}"
