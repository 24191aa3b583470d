"""What a reader asks of a producer, and what comes back."""

import enum
from typing import NamedTuple, TypeAlias

from keras_sharedfeed.batches.batch import Array, Batch
from keras_sharedfeed.measure.stacks import Profile
from keras_sharedfeed.plan.reading import Reading

SEED_ANEW = "seed"  # It stands for a stream's `generators`, if training draws from a copy of them.


class IndexedJob(NamedTuple):
    """Consecutive batches of one pass, which any producer can build at any time.

    Attributes:
        batch: The number of the first of them.
        batches: How many they are.
        needs_spec: Whether to find out the batch's fields, if this shard's part of it is empty.
        source_version: What `Pool.publish` returned, if the user's objects have changed.
        careful: Whether to read sample by sample, since a producer has died on this job.
        indices: The samples of each batch, if a sampler has chosen them.
        is_profiled: Whether to find out which lines take the time.
    """

    reading: Reading
    pass_: int
    batch: int = 0
    batches: int = 1
    needs_spec: bool = False
    source_version: int = -1
    careful: bool = False
    indices: list[Array] | None = None
    is_profiled: bool = False


class StreamJob(NamedTuple):
    """The next batch of a stream, which only the producer that has begun it can build.

    Attributes:
        producer: Which of the stream's producers this is.
        producers: Among how many the stream is divided.
        iteration: A new number starts the stream again.
        first: The number of the iteration's first batch.
        needs_spec: Whether to find out the batch's fields, if this shard's part of it is empty.
        generators: The states to start from after a resume, or "" if none were saved.
        is_profiled: Whether to find out which lines take the time.
        checkpoint: That of an `Outcome`. The job goes back to it, and builds no batch.
    """

    reading: Reading
    pass_: int
    producer: int
    producers: int
    iteration: int
    first: int
    needs_spec: bool
    generators: str | None
    is_profiled: bool = False
    checkpoint: str | None = None


Job: TypeAlias = IndexedJob | StreamJob


class Notice(NamedTuple):
    """A warning that the trainer is to give, once for each `kind`."""

    kind: str
    text: str
    is_for_all: bool = False  # It is about something that several datasets share.


class Effect(enum.IntEnum):
    """What reading has been found to do in a producer process. See `trial`."""

    NONE = 0
    HARMLESS = 1  # It has written, started or remembered something.
    ORDER = 2  # Samples depend on which ones were read before them.


class Outcome(NamedTuple):
    """The result of a job.

    Attributes:
        batches: Those that were built. A stream's job gives none when its pass is over.
        error: Why there are no more, if there should be.
        generators: The state of a stream's own, as its iteration began or as it ended.
        profile: What was found out, if the job was profiled.
        checkpoint: Where a stream with a state of its own now stands, if that is known.
    """

    batches: list[Batch]
    error: BaseException | None = None
    notices: tuple[Notice, ...] = ()
    generators: str | None = None
    effect: Effect = Effect.NONE
    profile: Profile | None = None
    checkpoint: str | None = None
