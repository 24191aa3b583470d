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

from keras_sharedfeed.batches.slots import Arena, Field, SlotWriter
from keras_sharedfeed.batches.tree import Tree
from keras_sharedfeed.producers.failure import Failure
from keras_sharedfeed.producers.jobs import IndexedJob, Job, StreamJob
from keras_sharedfeed.producers.status import ProducerStatus
from keras_sharedfeed.system import sockets

READY = "ready"  # a producer's first message, unless that is a `Failure`
RETIRE = -1  # the number of a ticket that ends its taker
_STREAM = -1  # in place of the number of indices
_TICKET = struct.Struct("11q")
HELD = slice(ProducerStatus.SIZE, ProducerStatus.SIZE + _TICKET.size)  # a page's last ticket


class Ticket(NamedTuple):
    """A job and the slot to build it in, as numbers. A sampler's indices wait in that slot."""

    number: int
    slot: int
    job: Job

    def pack(self, slots: Arena) -> bytes:
        number, slot, job = self
        if isinstance(job, StreamJob):
            return _TICKET.pack(number, slot, _STREAM, *job, 0)
        if job.indices is not None:
            SlotWriter(slots, slot).store(job.indices)
        return _TICKET.pack(number, slot, 0 if job.indices is None else len(job.indices), *job[:-1])

    @classmethod
    def unpack(cls, data: Any, slots: Arena) -> "Ticket":
        number, slot, listed, *fields = _TICKET.unpack_from(data)
        if listed == _STREAM:
            return cls(number, slot, StreamJob(*fields[:-1]))
        indices = None
        if listed:
            buffer = slots.buffer(slot, 8 * listed, grow=True)
            indices = np.frombuffer(buffer, np.int64, listed).copy()
        return cls(number, slot, IndexedJob._make([*fields, indices]))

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
        sent = self.send(_TICKET.pack(RETIRE, *[0] * 10))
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
    # Each is a `Batch`'s tree, leaves, rows, nbytes and skipped, its leaves lying in the slot.
    batches: list[tuple[Tree, list[Field], int, int, tuple[str, ...]]]
    size: int = 0  # bytes of the slot in use
    cost: tuple[float, ...] = ()
    finished: float = 0.0
    failure: Failure | None = None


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
