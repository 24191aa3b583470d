"""What a reader asks of a producer, what comes back, and the status that shows the work between."""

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
