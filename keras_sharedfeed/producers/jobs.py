"""What a reader asks of a producer, and what comes back."""

import enum
from typing import NamedTuple, TypeAlias

from keras_sharedfeed.batches.batch import Array, Batch

SEED_ANEW = "seed"  # It stands for a stream's `generators`, if training draws from a copy of them.


class IndexedJob(NamedTuple):
    """Consecutive batches of one pass, which any producer can build at any time."""

    pass_: int
    batch: int  # the first of them
    batches: int
    shuffle: bool
    every_sample: bool
    needs_spec: bool  # if this worker's part is empty, find out what a batch looks like
    role: int = 0  # See `ReadOptions`.
    source_version: int = -1  # from `Pool.publish`, if the user's objects have changed
    careful: bool = False  # read sample by sample, since a producer died on this job
    indices: list[Array] | None = None  # a sampler's, for each batch


class StreamJob(NamedTuple):
    """The next batch of a stream, which only the producer that has begun it can build."""

    pass_: int
    lane: int  # which of the stream's producers this is
    visit: int  # a new number starts the stream again
    first: int  # the number of the visit's first batch
    shuffle: bool
    every_sample: bool
    needs_spec: bool
    epoch_steps: int  # 0: an epoch is a whole pass
    role: int = 0  # See `ReadOptions`.
    generators: str | None = None  # states to start from, after a resume. "": none were saved


Job: TypeAlias = IndexedJob | StreamJob


class Notice(NamedTuple):
    """For the trainer to warn of."""

    kind: str
    text: str
    is_for_all: bool = False  # it is about something that several datasets share


class Effect(enum.IntEnum):
    """What reading has been found to do in a producer process. See `trial`."""

    NONE = 0
    HARMLESS = 1  # It has written, started or remembered something.
    ORDER = 2  # Samples depend on which ones were read before them.


class Outcome(NamedTuple):
    """The batches that were built, and then why there are no more, if there should be."""

    batches: list[Batch]
    error: BaseException | None = None
    notices: tuple[Notice, ...] = ()
    generators: str | None = None  # a stream's own: as its visit began, or else as it ended
    effect: Effect = Effect.NONE
