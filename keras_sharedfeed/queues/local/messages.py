"""The local socket's messages, each a JSON object."""

import json
from typing import Any, TypeAlias

from keras_sharedfeed.system import sockets

Message: TypeAlias = dict[str, Any]

VERSION = 1
LIMITED_VERSION = 2  # the same, from a host whose slots lie within a `limit` on the size of files
LIMIT = 1 << 20  # batches are not in messages, only their specs


def encode(message: Message) -> bytes:
    return sockets.frame(json.dumps(message, separators=(",", ":")).encode())


def pop(received: bytearray) -> Message | None:
    """Take the first message out, if it is all there. Raises `ValueError` if it is malformed."""
    if (data := sockets.pop(received, LIMIT)) is None:
        return None
    message = json.loads(data.decode())
    if not isinstance(message, dict):
        raise ValueError("a message must be a JSON object")
    return message
