"""Producer processes that take tickets from one queue and answer on a socket each.

No lock is shared with a producer, so none can die holding one. A task stays in `_pending` until
its report is read, so whatever happens in between, it can be issued again.
"""

import contextlib
import itertools
import os
import select
import socket
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable

from keras_sharedfeed.batches.batch import Batch, Cost
from keras_sharedfeed.batches.slots import Slots, SlotWriter, load
from keras_sharedfeed.errors import FeedError, ProducerError, warn
from keras_sharedfeed.measure.counters import ProducerTotals
from keras_sharedfeed.measure.watchdog import TICK, Watchdog
from keras_sharedfeed.producers.failure import Failure
from keras_sharedfeed.producers.jobs import RETIRE, TICKET, Outcome, ProducerStatus, Task, Ticket
from keras_sharedfeed.producers.pool import Pool, activity
from keras_sharedfeed.producers.processes import producer, wire
from keras_sharedfeed.producers.processes.process import Process
from keras_sharedfeed.producers.shared_pickle import SharedPickle
from keras_sharedfeed.system import machine

DEATHS_A_SAMPLE = 4
DEATHS_AT_START = 10
ABANDONED_SECONDS = 1.0  # a producer may go on with a cancelled task for this long


class ProcessPool(Pool):
    def __init__(
        self,
        size: int,
        slots: Slots,
        parcels: list[SharedPickle],
        counts: ProducerTotals,
        *,
        name: Callable[[int], str],
        timeout: float | None,
        can_rebuild: bool,
    ) -> None:
        self.size = size
        self.processes: dict[int, Process] = {}  # by the descriptor of their channel
        self._slots, self._parcels, self._counts = slots, parcels, counts
        self._name, self._timeout, self._can_rebuild = name, timeout, can_rebuild
        self._cwd = os.getcwd()
        self._numbers = itertools.count(1)
        self._pending: dict[int, Task] = {}
        self._unsent: deque[Task] = deque()
        self._cancelled: deque[Task] = deque()
        self._blame: Counter[tuple[int, int]] = Counter()  # deaths, by task and sample
        self._deaths_at_start = self._retiring = 0
        self._spent = 0.0, 0.0
        self._fatal: FeedError | None = None
        self._poller = select.poll()
        self._open_queue()

    def submit(self, task: Task) -> None:
        # Now, while no live ticket of a stream is out: its producer could take a later one during
        # a recall, and so build its batches out of turn.
        if self._cancelled:
            self._withdraw()
        task.number, task.slot = next(self._numbers), self._slots.take()
        self._pending[task.number] = task
        self._unsent.append(task)
        self._send()

    def cancel(self, tasks: Iterable[Task]) -> None:
        tasks = list(tasks)
        super().cancel(tasks)
        self._cancelled.extend(tasks)

    def poll(self, seconds: float = 0.0) -> None:
        if self._cancelled:
            self._withdraw()
        if len(self.processes) - self._retiring != self.size:
            self._resize()
        for fd, _ in self._poller.poll(seconds * 1000):
            self._read(self.processes[fd])
        if self._unsent:
            self._send()

    def collect(self, task: Task, loans: int) -> Outcome:
        if not task.done:
            self._wait(task)
        report: wire.Report = task.result
        slot, task.slot = task.slot, -1
        memory = self._slots.lend(slot, report.size, loans)
        cost, finished = Cost(*report.cost), report.finished
        batches = [
            Batch(tree, [load(memory, f) for f in fields], rows, nbytes, skipped, finished, cost)
            for tree, fields, rows, nbytes, skipped in report.batches
        ]
        return Outcome(batches, report.failure and report.failure.rebuild(), report.ended)

    def seconds(self) -> tuple[float, float]:
        times = [self._spent, *(process.seconds() for process in list(self.processes.values()))]
        return sum(busy for busy, _ in times), sum(alive for _, alive in times)

    def is_starting(self) -> bool:
        ready = sum(process.ready_at is not None for process in self.processes.values())
        return ready < self.size

    def private_memory(self) -> list[int]:
        return [machine.private_memory(process.pid) for process in self.processes.values()]

    def recover(self) -> None:
        self.close()
        self._poller = select.poll()
        self._open_queue()
        self._unsent = deque(self._pending.values())
        if not self._can_rebuild:
            for task in list(self._pending.values()):
                self._fail(task, "The stream's producer was stopped by an interrupt.")

    def close(self) -> None:
        self._spent = self.seconds()
        processes, self.processes, self._retiring = self.processes.values(), {}, 0
        for process in processes:
            process.kill()
        for process in processes:
            process.stop()
        self._tickets.close()
        self._their_tickets.close()

    def _open_queue(self) -> None:
        self._tickets, self._their_tickets = socket.socketpair(type=socket.SOCK_DGRAM)
        self._tickets.setblocking(False)
        self._their_tickets.setblocking(True)  # whatever socket.setdefaulttimeout says

    def _send(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self._unsent:
                task = self._unsent[0]
                if task.number in self._pending:
                    if task.indices is not None:
                        SlotWriter(self._slots, task.slot).store(task.indices)
                    listed = -1 if task.indices is None else len(task.indices)
                    self._tickets.send(Ticket(task.number, task.slot, listed, task.job).pack())
                self._unsent.popleft()

    def _recall(self) -> None:
        """Take back the tickets that no producer has yet, and put all unsent ones in order."""
        tasks = {task.number: task for task in self._unsent if task.number in self._pending}
        with contextlib.suppress(BlockingIOError):
            while data := self._their_tickets.recv(TICKET.size, socket.MSG_DONTWAIT):
                number = Ticket.unpack(data).number
                self._retiring -= number == RETIRE.number
                if number in self._pending:
                    tasks[number] = self._pending[number]
        self._unsent = deque(tasks[number] for number in sorted(tasks))

    def _withdraw(self) -> None:
        self._recall()
        for task in self._unsent:
            if task.cancelled_at is not None:
                self._finish(task, wire.Report(task.number, []))
        while self._cancelled:
            self._release(self._cancelled.popleft())
        self._send()

    def _release(self, task: Task) -> None:
        if task.done and task.slot >= 0:
            slot, task.slot = task.slot, -1
            self._slots.give_back(slot)

    def _resize(self) -> None:
        shared = [self._their_tickets.fileno(), self._slots.file.fd]
        shared += [parcel.file.fd for parcel in self._parcels]
        while len(self.processes) - self._retiring < self.size and self._fatal is None:
            process = Process(shared, self._cwd)
            self.processes[process.channel.fileno()] = process
            self._poller.register(process.channel, select.POLLIN)
        with contextlib.suppress(BlockingIOError):
            while len(self.processes) - self._retiring > self.size:
                self._tickets.send(RETIRE.pack())
                self._retiring += 1

    def _wait(self, task: Task) -> None:
        watchdog = Watchdog(self._timeout, lambda: self._explain(task))
        next_look = time.monotonic() + TICK
        while True:
            self.poll(TICK)
            if task.done:
                return
            if self._fatal is not None:
                error, self._fatal = self._fatal, None
                raise error
            if time.monotonic() >= next_look:
                next_look = time.monotonic() + TICK
                self._look_around()
                unheld = self._holder(task) is None
                watchdog.check(starting=unheld and (self.is_starting() or self._has_abandoned()))

    def _has_abandoned(self) -> bool:
        return any(task.cancelled_at is not None for task in self._pending.values())

    def _look_around(self) -> None:
        for process in list(self.processes.values()):
            task = self._pending.get(process.ticket.number)
            if process.has_exited():  # its channel stays open if a child of its own has it
                self._read(process, dead=True)
            elif task and time.monotonic() - (task.cancelled_at or 1e18) > ABANDONED_SECONDS:
                self._remove(process)
                self._finish(task, wire.Report(task.number, []))

    def _read(self, process: Process, *, dead: bool = False) -> None:
        for message in process.inbox.read():
            if message == producer.READY:
                process.ready_at, self._deaths_at_start = time.monotonic(), 0
                self.start_seconds = process.ready_at - process.started_at
            elif isinstance(message, Failure):
                self._fatal = message.rebuild()
                self._remove(process)
                return
            elif task := self._pending.get(message[0]):
                self._finish(task, wire.Report(*message))
        if dead or process.inbox.closed:
            self._handle_exit(process)

    def _finish(self, task: Task, report: wire.Report) -> None:
        task.result, task.nbytes, task.done = report, report.size, True
        self._pending.pop(task.number, None)
        if task.cancelled_at is not None:
            self._release(task)

    def _fail(self, task: Task, message: str) -> None:
        self._finish(task, wire.Report(task.number, [], failure=Failure.of(ProducerError(message))))

    def _remove(self, process: Process, grace: float = 0.0) -> str:
        self._poller.unregister(process.channel)
        del self.processes[process.channel.fileno()]
        busy, alive = process.seconds()
        self._spent = self._spent[0] + busy, self._spent[1] + alive
        return process.stop(grace)

    def _handle_exit(self, process: Process) -> None:
        ticket = process.ticket
        if ticket.number == RETIRE.number:
            self._retiring -= 1
            self._remove(process)
            return
        how = self._remove(process, grace=1.0)
        task = self._pending.get(ticket.number)
        doing = f" on {activity(process.status, task.job, self._name)}" if task else ""
        if how == "SIGKILL":
            how += ", which is also what a machine that is out of memory sends"
        if process.ready_at is None:
            self._deaths_at_start += 1
            if self._deaths_at_start >= DEATHS_AT_START:
                self._deaths_at_start = 0
                self._fatal = ProducerError(
                    f"Producers keep dying as they start ({how}). Their output above may say why; "
                    "pass workers=0 to debug in this process."
                )
        elif not self._can_rebuild:
            self._fatal = ProducerError(
                f"The stream's producer died{doing} ({how}). A stream cannot be rebuilt: start "
                "the pass again, or use an indexed source, whose producers are replaced."
            )
            return
        elif task:
            self._retry(task, process.status.cells[ProducerStatus.SAMPLE], f"{doing} ({how})")
        self._counts.restarts += 1
        if self._counts.restarts == 1:
            warn(f"A producer died{doing} ({how}) and is replaced. stats().restarts counts these.")

    def _retry(self, task: Task, sample: int, circumstances: str) -> None:
        self._blame = Counter({k: n for k, n in self._blame.items() if k[0] in self._pending})
        self._blame[task.number, sample] += 1
        deaths = self._blame[task.number, sample]
        if deaths >= DEATHS_A_SAMPLE or task.cancelled_at is not None:
            self._fail(
                task,
                f"{deaths} producers in a row died{circumstances}.\n"
                "Mend or remove it, or pass workers=0 to debug in this process.",
            )
            return
        # The first retry is an exact repeat. A second death in a bulk read is no accident.
        if sample < 0 and deaths > 1:
            task.job = task.job._replace(careful=True)
        self._unsent.append(task)
        self._recall()

    def _holder(self, task: Task) -> Process | None:
        return next((p for p in self.processes.values() if p.ticket.number == task.number), None)

    def _explain(self, task: Task) -> str:
        process = self._holder(task)
        if process is None:
            return "The producers are still starting, or busy with another use of the dataset."
        doing = activity(process.status, task.job, self._name)
        return f"Producer {process.pid} is on {doing}:\n{process.stack()}"
