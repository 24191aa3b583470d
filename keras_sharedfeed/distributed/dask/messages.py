"""What the trainer and a Dask worker tell each other. The scheduler sees only bytes."""

from typing import NamedTuple, TypeAlias

from keras_sharedfeed.distributed.dask.environment import Environment
from keras_sharedfeed.producers.failure import Failure
from keras_sharedfeed.producers.jobs import IndexedJob
from keras_sharedfeed.producers.processes.transport import Report
from keras_sharedfeed.sources.needs import Needs

Key: TypeAlias = tuple[str, int]  # It names a Dask task.


class Manifest(NamedTuple):
    """Describes a shipment."""

    what: str
    size: int
    pieces: list[str]  # These are the names of their plugins, in order.
    needs: Needs
    environment: Environment | None


class Request(NamedTuple):
    """A job, and the names of the shipments that it needs."""

    key: Key
    job: IndexedJob
    transforms: str
    # This is the source as at its first use, unless each reader publishes its own.
    source: str | None
    published: str | None  # This holds the job's `source_version`.


class Death(NamedTuple):
    """How a producer on a worker has ended."""

    how: str
    status: bytes | None  # This is its `ProducerStatus`, if it had taken the job.


# A `Failure` is one to start a producer. None: the worker has not, or no longer, got the dataset.
Reply: TypeAlias = Report | Death | Failure | None


class Activity(NamedTuple):
    """What a worker says of a task that is overdue.

    Attributes:
        ready_for: The seconds since a busy producer of the dataset was last starting.
        status: The `ProducerStatus` of the task's producer, if it has begun.
    """

    ready_for: float | None = None
    status: bytes | None = None
    stack: str = ""
