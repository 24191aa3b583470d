"""The local socket's messages: a length, then that many bytes of a JSON object."""

import json
import struct
from typing import Any, TypeAlias

Message: TypeAlias = dict[str, Any]

VERSION = 1
LIMIT = 1 << 20  # batches are not in messages, only their outlines
_LENGTH = struct.Struct("<I")


def encode(message: Message) -> bytes:
    data = json.dumps(message, separators=(",", ":")).encode()
    return _LENGTH.pack(len(data)) + data


def pop(data: bytearray) -> Message | None:
    """Take the first message out, if it is all there. Raises `ValueError` if it is malformed."""
    if len(data) < _LENGTH.size:
        return None
    (size,) = _LENGTH.unpack_from(data)
    if size > LIMIT:
        raise ValueError(f"a message may take {LIMIT} bytes, but this one announces {size}")
    end = _LENGTH.size + size
    if len(data) < end:
        return None
    message = json.loads(data[_LENGTH.size : end].decode())
    del data[:end]
    if not isinstance(message, dict):
        raise ValueError("a message must be a JSON object")
    return message
