"""How jobs reach producer processes, and how reports come back. Batches stay in their slots.

    trainer --Ticket--> one datagram socket --> whichever producer is free
    trainer <--Report-- a socket for each producer

No lock is shared with a producer, so none can die holding one.
"""

import contextlib
import pickle
import socket
import struct
from typing import Any, NamedTuple

import numpy as np

from keras_sharedfeed.batches.batch import Array, Batch, Cost
from keras_sharedfeed.batches.slots import Arena, Field, SlotWriter, load
from keras_sharedfeed.batches.tree import Tree
from keras_sharedfeed.producers.failure import Failure
from keras_sharedfeed.producers.jobs import Effect, IndexedJob, Job, Notice, Outcome, StreamJob
from keras_sharedfeed.producers.status import ProducerStatus
from keras_sharedfeed.system import sockets

READY = "ready"  # a producer's first message, unless that is a `Failure`
RETIRE = -1  # the number of a ticket that ends its taker
SLOTS_A_VERSION = 1 << 26  # a `source_version` is a serial number times this, plus its slot
_FIELDS = 9  # of a job, at most, besides its last
_TICKET = struct.Struct(f"{4 + _FIELDS}q")
HELD = slice(ProducerStatus.SIZE, ProducerStatus.SIZE + _TICKET.size)  # a page's last ticket


class Ticket(NamedTuple):
    """A job and the slot to build it in, as numbers. The job's last field waits in that slot."""

    number: int
    slot: int
    job: Job

    def pack(self, slots: Arena) -> bytes:
        number, slot, job = self
        *fields, last = job
        if last is not None:
            SlotWriter(slots, slot).store(data := np.frombuffer(pickle.dumps(last), np.uint8))
        head = number, slot, isinstance(job, StreamJob), 0 if last is None else len(data)
        return _TICKET.pack(*head, *fields, *[0] * (_FIELDS - len(fields)))

    @classmethod
    def unpack(cls, data: Any, slots: Arena) -> "Ticket":
        number, slot, is_stream, size, *fields = _TICKET.unpack_from(data)
        kind: Any = StreamJob if is_stream else IndexedJob
        last = pickle.loads(slots.buffer(slot, size, grow=True)) if size else None
        return cls(number, slot, kind(*fields[: len(kind._fields) - 1], last))

    @staticmethod
    def number_in(data: Any) -> int:
        return int(_TICKET.unpack_from(data)[0])


class TicketQueue:
    """The trainer's end. It never blocks."""

    def __init__(self) -> None:
        self._mine, self.theirs = socket.socketpair(type=socket.SOCK_DGRAM)
        self._mine.setblocking(False)
        self.theirs.setblocking(True)  # whatever socket.setdefaulttimeout says
        self.retirements = 0  # that were sent, and whose takers are not known to have gone

    def send(self, ticket: bytes) -> bool:
        """False if the queue is full."""
        try:
            self._mine.send(ticket)
        except BlockingIOError:
            return False
        return True

    def retire_one(self) -> bool:
        sent = self.send(_TICKET.pack(RETIRE, *[0] * (3 + _FIELDS)))
        self.retirements += sent
        return sent

    def recall(self) -> list[int]:
        """Take back the tickets that no producer has yet. The result is their numbers."""
        numbers = []
        with contextlib.suppress(BlockingIOError):
            while data := self.theirs.recv(_TICKET.size, socket.MSG_DONTWAIT):
                numbers.append(Ticket.number_in(data))
        self.retirements -= numbers.count(RETIRE)
        return numbers

    def close(self) -> None:
        self._mine.close()
        self.theirs.close()


class Report(NamedTuple):
    """A finished job. It travels as a plain tuple, which pickles several times faster."""

    number: int
    # Each is a `Batch`'s tree, leaves, rows, nbytes, skipped and marks. Its leaves lie in the slot.
    batches: list[tuple[Tree, list[Field], int, int, tuple[str, ...], tuple[int, ...]]]
    size: int = 0  # bytes of the slot in use
    cost: tuple[float, ...] = ()
    finished: float = 0.0
    failure: Failure | None = None
    notices: tuple[Notice, ...] = ()
    generators: str | None = None
    missing: tuple[str, ...] = ()  # see `Runner`
    effect: int = Effect.NONE

    def outcome(self, memory: Array) -> Outcome:
        """`memory` holds the slot's bytes."""
        built = self.finished, Cost(*self.cost)
        batches = [
            Batch(tree, [load(memory, f) for f in fields], rows, size, skipped, *built, marks=marks)
            for tree, fields, rows, size, skipped, marks in self.batches
        ]
        error = self.failure and self.failure.rebuild()
        return Outcome(batches, error, self.notices, self.generators, Effect(self.effect))


def send(channel: socket.socket, message: Any) -> None:
    channel.sendall(sockets.frame(pickle.dumps(message, protocol=5)))


class Inbox:
    """Never blocks, so a sender that stops in mid-message cannot hang the trainer."""

    def __init__(self, channel: socket.socket) -> None:
        channel.setblocking(False)
        self._channel = channel
        self._data = bytearray()
        self.closed = False

    def read(self) -> list[Any]:
        data, messages, size = self._data, [], 1 << 16
        with contextlib.suppress(BlockingIOError):
            while size == 1 << 16:
                chunk = self._channel.recv(size)
                data += chunk
                size, self.closed = len(chunk), not chunk
        while (message := sockets.pop(data)) is not None:
            messages.append(pickle.loads(message))
        return messages
