"""Messages from a producer to its trainer, over a socket that only those two hold."""

import contextlib
import pickle
import socket
from typing import Any, NamedTuple

from keras_sharedfeed.batches.slots import Field
from keras_sharedfeed.batches.tree import Tree
from keras_sharedfeed.producers.failure import Failure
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
