"""What a reader asks of a producer, what comes back, and the status that shows the work between."""

import enum
import struct
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

from keras_sharedfeed.batches.batch import Array, Batch


class Job(NamedTuple):
    """Consecutive batches of one pass. All fields are numbers, so that a ticket has one size."""

    pass_: int = 0
    batch: int = 0  # the first of them; for a stream, which of its producers this is
    batches: int = 1
    shuffle: bool = False
    every_sample: bool = False
    source_version: int = -1  # the slot of this pass's copy of the source; for a stream, the visit
    careful: bool = False  # read sample by sample, since a producer died on this job
    needs_fields: bool = False  # if this worker's part is empty, find out what a batch looks like


class Ticket(NamedTuple):
    """A job as it travels to whichever producer is free."""

    number: int
    slot: int
    listed: int  # how many of a sampler's indices wait in the slot; -1 if the plan has them
    job: Job

    def pack(self) -> bytes:
        return TICKET.pack(self.number, self.slot, self.listed, *self.job)

    @classmethod
    def unpack(cls, data: Any) -> "Ticket":
        number, slot, listed, *job = TICKET.unpack_from(data)
        return cls(number, slot, listed, Job(*job))


TICKET = struct.Struct(f"{3 + len(Job._fields)}q")
RETIRE = Ticket(-1, 0, 0, Job())


class Outcome(NamedTuple):
    """The batches that were built, and then why there are no more, if there should be."""

    batches: list[Batch]
    error: BaseException | None = None
    ended: bool = False  # the stream's pass is over


@dataclass(slots=True, eq=False)
class Task:
    """A job on the trainer's side."""

    job: Job
    indices: Array | None = None
    number: int = 0
    slot: int = -1
    done: bool = False
    nbytes: int = 0
    result: Any = None  # for the pool to read
    cancelled_at: float | None = None


class Stage(enum.IntEnum):
    SOURCE = 0
    TRANSFORM = 1
    BATCH_TRANSFORM = 2

    def __str__(self) -> str:
        return self.name.lower()


class ProducerStatus:
    """What one producer is doing. The trainer can read it when the producer is stuck, or dead."""

    SIZE = TICKET.size + 5 * 8
    # Indices into `cells`. A sample of -1 is the batch as a whole.
    SAMPLE, STAGE, BATCH, BUSY, SINCE = range(5)

    def __init__(self, buffer: Any = None) -> None:
        memory = memoryview(bytearray(self.SIZE) if buffer is None else buffer).cast("B")
        self.ticket = memory[: TICKET.size]
        self.cells = memory[TICKET.size : self.SIZE].cast("q")

    def begin(self) -> None:
        self.cells[self.SINCE] = time.monotonic_ns()

    def end(self) -> None:
        cells = self.cells
        since, cells[self.SINCE], cells[self.SAMPLE] = cells[self.SINCE], 0, -1
        cells[self.BUSY] += time.monotonic_ns() - since

    def busy_seconds(self) -> float:
        busy, since = self.cells[self.BUSY], self.cells[self.SINCE]
        return (busy + (time.monotonic_ns() - since if since else 0)) / 1e9
