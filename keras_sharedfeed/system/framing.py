"""Messages on a stream socket: a length, then that many bytes. Each use has its own encoding."""

import struct

_LENGTH = struct.Struct("<I")


def frame(data: bytes) -> bytes:
    return _LENGTH.pack(len(data)) + data


def pop(received: bytearray, limit: int = 1 << 32) -> bytearray | None:
    """Take the first message out, if it is all there. One over `limit` is a `ValueError`."""
    if len(received) < _LENGTH.size:
        return None
    (size,) = _LENGTH.unpack_from(received)
    if size > limit:
        raise ValueError(f"a message may take {limit} bytes, but this one announces {size}")
    end = _LENGTH.size + size
    if len(received) < end:
        return None
    message = received[_LENGTH.size : end]
    del received[:end]
    return message
