"""What both transports offer: one queue on one host."""

import shlex
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.errors import BadValue, megabytes
from keras_sharedfeed.system.sockets import greet

GRACE_SECONDS = 1.0  # that a host may take to answer, beyond the wait that was asked for
ASK_SECONDS = 1.5  # the wait of a call that has no time-out, and needs no batch or room


class Options(NamedTuple):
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
    """Raises unless a server answers there. This needs no TensorFlow."""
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
    """Safe for threads. A call that runs out of `seconds` has changed nothing.

    That holds for one that raises `HostSilent` too, also when the host goes on.
    """

    host: str  # as messages name it
    address: str | None = None  # of a server
    queue_id: str | None = None  # the queue's id, which changes when it is made anew
    options: Options | None = None  # known once it is open
    seen = Status()  # as of the last answer

    @abstractmethod
    def open(self) -> None:
        """Connect, or connect again after `HostLost`."""

    @abstractmethod
    def put(self, batch: Batch, seconds: float, *, returned: bool = False) -> bool:
        """A `returned` batch was taken and not used. Even a full or finished queue takes it."""

    @abstractmethod
    def get(self, seconds: float) -> tuple[Batch | None, Status]:
        """With how the queue stood when it was asked."""

    @abstractmethod
    def status(self) -> Status: ...

    @abstractmethod
    def oldest_age(self) -> float | None:
        """Seconds since the oldest batch was put. None if there is none, or that is not known."""

    @abstractmethod
    def finish(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...
