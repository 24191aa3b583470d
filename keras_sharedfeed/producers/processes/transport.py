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
from keras_sharedfeed.measure.meter import ProducerStatus
from keras_sharedfeed.measure.stacks import Profile
from keras_sharedfeed.producers.failure import Failure
from keras_sharedfeed.producers.jobs import Effect, Job, Notice, Outcome
from keras_sharedfeed.system import sockets

READY = "ready"  # This is a producer's first message, unless that is a `Failure`.
RETIRE = -1  # A ticket with this number ends the producer that takes it.
SLOTS_A_VERSION = 1 << 26  # A `source_version` is a serial number times this, plus its slot.
_HEADER = struct.Struct("qqq")  # This holds a ticket's number, its slot, and the size of its job.
_JOB_ROOM = 512  # A job of more bytes, as with a sampler's indices, waits in its slot.
# This is where a producer's page holds the last ticket that it took.
HELD = slice(ProducerStatus.SIZE, ProducerStatus.SIZE + _HEADER.size + _JOB_ROOM)


class Ticket(NamedTuple):
    """A job, and the slot to build it in. It travels as one datagram."""

    number: int
    slot: int
    job: Job

    def pack(self, slots: Arena) -> bytes:
        job = pickle.dumps(self.job)
        header = _HEADER.pack(self.number, self.slot, len(job))
        if len(job) <= _JOB_ROOM:
            return header + job
        SlotWriter(slots, self.slot).store(np.frombuffer(job, np.uint8))
        return header

    @classmethod
    def unpack(cls, data: memoryview, slots: Arena) -> "Ticket":
        number, slot, size = _HEADER.unpack_from(data)
        job = data[_HEADER.size :] if size <= _JOB_ROOM else slots.buffer(slot, size, grow=True)
        return cls(number, slot, pickle.loads(job))

    @staticmethod
    def number_in(data: bytes | memoryview) -> int:
        return int(_HEADER.unpack_from(data)[0])


class TicketQueue:
    """The trainer's end of the queue that all producers take tickets from. It never blocks."""

    def __init__(self) -> None:
        self._mine, self.theirs = socket.socketpair(type=socket.SOCK_DGRAM)
        self._mine.setblocking(False)
        self.theirs.setblocking(True)  # It must block, whatever socket.setdefaulttimeout says.
        self.retirements = 0  # So many were sent, whose takers are not known to have gone.

    def send(self, ticket: bytes) -> bool:
        """Returns False if the queue is full."""
        try:
            self._mine.send(ticket)
        except BlockingIOError:
            return False
        return True

    def retire_one(self) -> bool:
        sent = self.send(_HEADER.pack(RETIRE, 0, 0))
        self.retirements += sent
        return sent

    def recall(self) -> list[int]:
        """Take back the tickets that no producer has yet. The result is their numbers."""
        numbers = []
        with contextlib.suppress(BlockingIOError):
            while data := self.theirs.recv(_HEADER.size, socket.MSG_DONTWAIT):
                numbers.append(Ticket.number_in(data))
        self.retirements -= numbers.count(RETIRE)
        return numbers

    def close(self) -> None:
        self._mine.close()
        self.theirs.close()


class Report(NamedTuple):
    """A finished job. It travels as a plain tuple, which pickles several times faster."""

    number: int
    # Each is a `Batch`'s tree, leaves, rows, nbytes, skipped and item_digest. The leaves lie in the
    # slot.
    batches: list[tuple[Tree, list[Field], int, int, tuple[str, ...], tuple[int, ...]]]
    size: int = 0  # So many bytes of the slot are in use.
    cost: tuple[float, ...] = ()
    finished: float = 0.0
    failure: Failure | None = None
    notices: tuple[Notice, ...] = ()
    generators: str | None = None
    missing: tuple[str, ...] = ()  # See `Runner.missing`.
    effect: int = Effect.NONE
    profile: Profile | None = None
    checkpoint: str | None = None

    def outcome(self, memory: Array) -> Outcome:
        """`memory` holds the slot's bytes."""
        built = self.finished, Cost(*self.cost)
        batches = [
            Batch(
                tree,
                [load(memory, f) for f in fields],
                rows,
                size,
                skipped,
                *built,
                item_digest=item_digest,
            )
            for tree, fields, rows, size, skipped, item_digest in self.batches
        ]
        error = self.failure and self.failure.rebuild()
        news = self.notices, self.generators, Effect(self.effect), self.profile, self.checkpoint
        return Outcome(batches, error, *news)


def send(channel: socket.socket, message: Any) -> None:
    channel.sendall(sockets.frame(pickle.dumps(message, protocol=5)))


class Inbox:
    """Reads a producer's messages. It never blocks, so one that stops midway hangs nobody."""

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
