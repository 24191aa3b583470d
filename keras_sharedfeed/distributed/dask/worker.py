"""Runs in a Dask worker: each task has one of the worker's producer processes build its job.

No code of the user's is loaded here. All state hangs on the shipments' plugins, and goes with them.
"""

import contextlib
import itertools
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TypeVar, cast

from distributed import Worker

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.batches.slots import MAX_LENT, Slots
from keras_sharedfeed.distributed.dask.messages import (
    Activity,
    Death,
    Key,
    Manifest,
    Reply,
    Request,
)
from keras_sharedfeed.distributed.dask.stubs import Closable, Piece
from keras_sharedfeed.io.cache.places import InMemory
from keras_sharedfeed.measure.counters import ProducerTotals
from keras_sharedfeed.measure.watchdog import TICK
from keras_sharedfeed.producers.failure import Failure, own_error
from keras_sharedfeed.producers.pickles.shared import SharedPickle, make_room
from keras_sharedfeed.producers.pool import Task
from keras_sharedfeed.producers.processes.supervisor import Producer, Supervisor
from keras_sharedfeed.producers.processes.transport import (
    SLOTS_A_VERSION,
    Report,
    Ticket,
    TicketQueue,
)
from keras_sharedfeed.system import machine
from keras_sharedfeed.system.memory import finalizer
from keras_sharedfeed.system.process import Descriptors

T = TypeVar("T", bound=Closable)

_opening = threading.RLock()


class _Gone(Exception):
    """A shipment has been removed."""


def build(worker: Worker, message: bytes) -> tuple[bytes, Array | None]:
    """Runs as the task. Returns a `Reply`, and the bytes that a report describes."""
    request: Request = pickle.loads(message)
    reply: Reply = None
    data = None
    try:
        host = _opened(worker, request.transforms, "host", lambda: _Host(worker, request))
        reply, data = host.build(request)
    except _Gone:
        pass
    except Exception as raised:
        reply = Failure.of(own_error(raised, "start"))
    return pickle.dumps(reply), data


def describe(worker: Worker, message: bytes) -> tuple[bytes, None]:
    """Returns an `Activity`. It runs on the worker's event loop, so it takes no lock."""
    name, key, with_stack = pickle.loads(message)
    host = cast(_Host | None, getattr(worker.plugins.get(name), "opened", {}).get("host"))
    if host is None:
        return pickle.dumps(Activity(0.0 if key in worker.active_keys else None)), None
    return pickle.dumps(host.activity(key, with_stack)), None


def _piece(worker: Worker, name: str) -> Piece:
    if (plugin := worker.plugins.get(name)) is None:
        raise _Gone
    return cast(Piece, plugin)


def _manifest(worker: Worker, name: str) -> Manifest:
    return cast(Manifest, pickle.loads(_piece(worker, name).data))


def _caches(manifest: Manifest) -> dict[int, InMemory]:
    return {key: InMemory(max_bytes) for key, max_bytes in manifest.needs.caches.items()}


def _opened(worker: Worker, name: str, role: str, make: Callable[[], T]) -> T:
    """What has been made of a shipment. The first task to ask makes it."""
    opened = _piece(worker, name).opened
    if (found := opened.get(role)) is None:
        with _opening:
            found = opened[role] = opened.get(role) or make()
        if name not in worker.plugins:  # Its teardown has come too early to see this.
            found.close()
    return cast(T, found)


class _Copy:
    """A shipment in shared memory, laid out as a `SharedPickle` is."""

    def __init__(self, worker: Worker, name: str, slots: Slots | None, slot: int) -> None:
        self.manifest = what, size, names, needs, _ = _manifest(worker, name)
        needs.check_files()
        self.slot, pieces = slot, [_piece(worker, one) for one in names]
        self.file, at = make_room(size, what, slots, slot)
        self.file.reserve(at, size, f"the shared copy of the {what}")
        for piece in pieces:
            self.file.write(at, memoryview(piece.data))
            at += len(piece.data)
        self.caches = {} if slots else _caches(self.manifest)
        for piece in pieces:
            piece.data = b""

    def close(self) -> None:
        """It does nothing: the memory goes when no task refers to it."""


class _Host:
    """One dataset's producers on this worker. It is safe for threads."""

    def __init__(self, worker: Worker, first: Request) -> None:
        machine.require_posix("A Dask worker", "Run the workers on Linux")
        self._worker, self._lock = worker, threading.RLock()
        self._slots, self._withdrawn = Slots(), deque[int]()
        self._numbers = itertools.count(1)
        self._idle: list[_Child] = []
        self._busy: dict[Key, _Child] = {}
        self._is_closed = False
        names = filter(None, [first.transforms, first.source])
        self._fixed = [self._copy(name) for name in names]
        environment = self._fixed[0].manifest.environment
        assert environment is not None
        caches = _caches(_manifest(worker, first.published)) if first.published else {}
        for copy in self._fixed:
            caches |= copy.caches
        start = environment._replace(caches=caches), self._slots.limit
        self._start = SharedPickle(start, "settings")
        self._start.write()
        files = [self._slots.file, self._start.file, *(copy.file for copy in self._fixed)]
        fds = Descriptors([one.fd for one in files], [one.fd for one in self._start.inherited])
        self._place = fds, environment.cwd

    def build(self, request: Request) -> tuple[Reply, Array | None]:
        job, published = request.job, request.published and self._published(request.published)
        if published:
            job = job._replace(source_version=job.source_version * SLOTS_A_VERSION + published.slot)
        with self._lock:
            if self._is_closed:
                raise _Gone
            while self._withdrawn:
                self._slots.discard(self._withdrawn.popleft())
            self._slots.trim(keep=MAX_LENT)
            task, slot = Task(job), self._slots.take()
            ticket = Ticket(next(self._numbers), slot, job).pack(self._slots)
            child = self._idle.pop() if self._idle else _Child(*self._place)
            self._busy[request.key] = child
        reply: Reply = None
        try:
            if child.producer is None:  # A new one opens the files anew.
                for copy in self._fixed:
                    copy.manifest.needs.check_files()
            reply = child.run(ticket, lambda: self._is_unwanted(request.key, task))
        finally:
            data = self._finish(request.key, slot, reply)
        return (None, None) if self._is_closed else (reply, data)

    def activity(self, key: Key, with_stack: bool) -> Activity:
        busy, now = self._busy.copy(), time.perf_counter()
        since = [child.producer and child.producer.ready_at for child in busy.values()]
        ready_for = min((now - (ready_at or now) for ready_at in since), default=None)
        producer = busy[key].producer if key in busy else None
        if producer is None or producer.ready_at is None:
            return Activity(ready_for)
        with contextlib.suppress(OSError):  # It has just ended.
            stack = producer.stack() if with_stack else ""
            return Activity(ready_for, producer.status.cells.tobytes(), stack)
        return Activity(ready_for)

    def close(self) -> None:
        """A task that is running sees its producer die, and clears up after it."""
        with self._lock:
            self._is_closed = True
            for child in self._busy.values():
                child.kill()
            while self._idle:
                self._idle.pop().close()
            if not self._busy:
                self._slots.close()

    def _finish(self, key: Key, slot: int, reply: Reply) -> Array | None:
        with self._lock:
            child = self._busy.pop(key)
            if isinstance(reply, Report) and not self._is_closed:
                self._idle.append(child)
                return self._slots.lend(slot, reply.size)  # It is lent until Dask drops the result.
            child.close()
            self._slots.give_back(slot)
            if self._is_closed:
                self.close()
        return None

    def _is_unwanted(self, key: Key, task: Task) -> bool:
        """Dask cannot stop a running task, but notes that nobody waits for it any more."""
        if getattr(self._worker.state.tasks.get(key), "state", "cancelled") != "cancelled":
            task.cancelled_at = None
        elif task.cancelled_at is None:
            task.cancelled_at = time.perf_counter()
        return self._is_closed or task.is_abandoned()

    def _copy(self, name: str) -> _Copy:
        return _opened(self._worker, name, "copy", lambda: _Copy(self._worker, name, None, 0))

    def _published(self, name: str) -> _Copy:
        def make() -> _Copy:
            with self._lock:
                slot = self._slots.take(fresh=True)
            copy = _Copy(self._worker, name, self._slots, slot)
            finalizer(copy, self._withdrawn.append, slot)
            return copy

        return _opened(self._worker, name, "copy", make)


class _Child:
    """A producer with a queue of its own, for one task at a time. After a failure it is closed."""

    def __init__(self, fds: Descriptors, cwd: str) -> None:
        self._tickets = TicketQueue()
        self._supervisor = Supervisor(self._tickets, fds, ProducerTotals(), cwd)

    @property
    def producer(self) -> Producer | None:
        return next(iter(self._supervisor.producers.copy().values()), None)

    def run(self, ticket: bytes, is_unwanted: Callable[[], bool]) -> Reply:
        supervisor = self._supervisor
        self._tickets.send(ticket)
        supervisor.resize(1)
        while not is_unwanted():
            news = supervisor.listen(TICK)
            reports, deaths = news if any(news) else supervisor.reap()
            if reports:
                return reports[0]
            if supervisor.failure is not None:
                return Failure.of(supervisor.failure)
            for producer, how in deaths:
                had_it = producer.number == Ticket.number_in(ticket)
                return Death(how, producer.status.cells.tobytes() if had_it else None)
        return None

    def kill(self) -> None:
        if producer := self.producer:
            producer.kill()

    def close(self) -> None:
        self._supervisor.close()
        self._tickets.close()
