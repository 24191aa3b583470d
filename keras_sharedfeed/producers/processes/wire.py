"""Messages from a producer to its trainer, over a socket that only those two hold."""

import contextlib
import pickle
import socket
import traceback
from typing import Any, NamedTuple

import cloudpickle

from keras_sharedfeed.batches.slots import Field
from keras_sharedfeed.batches.tree import Tree
from keras_sharedfeed.errors import FeedError
from keras_sharedfeed.system import framing


def send(channel: socket.socket, message: Any) -> None:
    channel.sendall(framing.frame(pickle.dumps(message, protocol=5)))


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
        while (message := framing.pop(data)) is not None:
            messages.append(pickle.loads(message))
        return messages


class Failure(NamedTuple):
    """An error in a form that always survives the trip, even if its cause does not pickle."""

    kind: type[FeedError]
    message: str
    cause: bytes = b""
    summary: str = ""
    traceback: str = ""

    @classmethod
    def of(cls, error: FeedError) -> "Failure":
        cause = error.__cause__
        if cause is None:
            return cls(type(error), str(error))
        try:
            whole = cloudpickle.dumps(cause)
            pickled = cloudpickle.dumps((type(cause), cause.args, vars(cause), whole))
        except Exception:
            pickled = b""
        trace = "".join(traceback.format_exception(cause))
        return cls(type(error), str(error), pickled, f"{type(cause).__name__}: {cause}", trace)

    def rebuild(self) -> FeedError:
        error = self.kind(self.message)
        if self.traceback:
            cause = self._cause()
            cause.add_note(f"\nIn the producer:\n{self.traceback.rstrip()}")
            error.__cause__ = cause
        return error

    def _cause(self) -> BaseException:
        try:
            kind, args, attributes, whole = pickle.loads(self.cause)
        except Exception:
            return RuntimeError(self.summary)
        try:
            cause: BaseException = pickle.loads(whole)
        except Exception:  # its constructor takes other arguments than it passes on
            cause = kind.__new__(kind)
            vars(cause).update(attributes)
        cause.args = args
        return cause


class Report(NamedTuple):
    """A finished job. It travels as a plain tuple, which pickles several times faster."""

    number: int
    # Each is a `Batch`'s tree, leaves, rows, nbytes and skipped, its leaves lying in the slot.
    batches: list[tuple[Tree, list[Field], int, int, tuple[str, ...]]]
    size: int = 0  # bytes of the slot in use
    cost: tuple[float, ...] = ()
    finished: float = 0.0
    failure: Failure | None = None
    ended: bool = False
