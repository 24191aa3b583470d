"""What the trainer and a Dask worker tell each other. The scheduler sees only bytes."""

from typing import NamedTuple, TypeAlias

from keras_sharedfeed.producers.dask.environment import Environment
from keras_sharedfeed.producers.failure import Failure
from keras_sharedfeed.producers.jobs import IndexedJob
from keras_sharedfeed.producers.processes.transport import Report
from keras_sharedfeed.sources.needs import Needs

Key: TypeAlias = tuple[str, int]  # a Dask task's


class Manifest(NamedTuple):
    """Describes a shipment."""

    what: str
    size: int
    pieces: list[str]  # the names of their plugins, in order
    needs: Needs
    environment: Environment | None


class Request(NamedTuple):
    """A job, and the names of the shipments that it needs."""

    key: Key
    job: IndexedJob
    transforms: str
    source: str | None  # as it was at first use, unless each reader publishes its own
    published: str | None  # the job's `source_version`


class Death(NamedTuple):
    how: str
    status: bytes | None  # a `ProducerStatus`, if it had taken the job


# A `Failure` is one to start a producer. None: the worker has not, or no longer, got the dataset.
Reply: TypeAlias = Report | Death | Failure | None


class Activity(NamedTuple):
    """What a worker says of a task that is overdue."""

    ready_for: float | None = None  # seconds since a busy producer of the dataset was last starting
    status: bytes | None = None  # of the task's producer, if it has begun
    stack: str = ""
