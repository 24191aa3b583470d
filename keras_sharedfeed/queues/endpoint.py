"""Defines what the local and the remote transport both offer: one queue on one host."""

import shlex
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.errors import BadValue, megabytes
from keras_sharedfeed.system.sockets import greet

GRACE_SECONDS = 1.0  # A host may take this much longer to answer than it was asked to wait.
ASK_SECONDS = 1.5  # This is the time-out of calls that wait for neither a batch nor room.


class Options(NamedTuple):
    """The checked arguments of `SharedQueue`, which the host tells each client."""

    capacity: int
    max_bytes: int
    order: str
    min_after_dequeue: int
    when_full: str

    def check_size(self, nbytes: int) -> None:
        if nbytes > self.max_bytes:
            raise BadValue(
                f"A batch must fit in the queue's max_bytes, but takes {megabytes(nbytes)} and "
                f"max_bytes is {megabytes(self.max_bytes)}. Put smaller batches, or raise it."
            )


class Status(NamedTuple):
    """The counts of one host's queue at one moment."""

    size: int = 0
    nbytes: int = 0
    put: int = 0
    taken: int = 0
    dropped: int = 0
    finished: bool = False


@dataclass(frozen=True)
class QueueStats:
    """What `SharedQueue.stats` gives: sums over the hosts that answer, for all clients together.

    Attributes:
        size: Batches that it holds.
        capacity: Batches that it can hold.
        nbytes: Bytes that it holds.
        put: Batches that were put.
        taken: Batches that were taken.
        dropped: Batches dropped by `when_full="drop_oldest"`.
        lost: Batches lost with hosts that died, going by the size that this client last saw.
        finished: Whether `finish` has been called.
        hosts: How many answer.
    """

    size: int
    capacity: int
    nbytes: int
    put: int
    taken: int
    dropped: int
    lost: int
    finished: bool
    hosts: int


class HostLost(Exception):
    """The host is gone, or no longer has the queue that it had."""


class HostSilent(Exception):
    """The host is there, but has not answered in time. It may be frozen, and go on later."""

    def __init__(self) -> None:
        super().__init__("it does not answer")


def reach(address: str, seconds: float = GRACE_SECONDS) -> None:
    """Raises `HostLost` or `HostSilent` unless a server answers there. It needs no TensorFlow."""
    try:
        greet(address, seconds)
    except TimeoutError:
        raise HostSilent from None
    except ConnectionRefusedError:
        raise HostLost("nothing listens there") from None
    except OSError as error:
        raise HostLost(error.strerror or str(error)) from None


def delete_command(name: str, *addresses: str) -> str:
    return f"`sharedfeed queue {shlex.quote(name)} --address {','.join(addresses)} --delete`"


class Endpoint(ABC):
    """One client's end of the queue on one host. Several threads may use it at once.

    A call that runs out of `seconds` has changed nothing. Neither has one that raises `HostSilent`,
    even if the host wakes up later.
    """

    host: str  # This is how messages name the host.
    address: str | None = None  # Only a server has one.
    queue_id: str | None = None  # It changes when the queue is made anew.
    options: Options | None = None  # They are known once the endpoint is open.
    seen = Status()  # It comes from the host's latest answer.

    @abstractmethod
    def open(self) -> None:
        """Connects, or connects again after `HostLost`."""

    @abstractmethod
    def put(self, batch: Batch, seconds: float, *, returned: bool = False) -> bool:
        """Returns whether the batch was added within `seconds`.

        A `returned` batch is one that was taken and not used. Even a full or finished queue takes
        it.
        """

    @abstractmethod
    def get(self, seconds: float) -> tuple[Batch | None, Status]:
        """Returns a batch if one comes in time, and the queue's status when it was asked."""

    @abstractmethod
    def status(self) -> Status: ...

    @abstractmethod
    def oldest_age(self) -> float | None:
        """Returns the seconds since the oldest batch was put, or None if the queue is empty."""

    @abstractmethod
    def finish(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...
