"""Sockets: the one framing of messages, servers' addresses, and the paths of local queues."""

import contextlib
import hashlib
import os
import socket
import stat
import struct
from pathlib import Path
from typing import Any

from keras_sharedfeed.errors import BadValue, FeedError

_LENGTH = struct.Struct("<I")
# What a client of HTTP/2, and so of gRPC, says first: the preface, and a frame of no settings.
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
_LOOPBACK = ("127.0.0.1", 0)


def frame(data: bytes) -> bytes:
    """A message for a stream socket: its length, then its bytes."""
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


def checked_addresses(given: Any) -> list[str]:
    """One "host:port" or a list of them, as a list with no repeats."""
    addresses = list(given) if isinstance(given, list | tuple) else [given]
    plain = [str(address).removeprefix("grpc://") for address in addresses]
    parts = [address.rpartition(":") for address in plain]
    valid = (h and "/" not in h and p.isdecimal() and 0 < int(p) < 65536 for h, _, p in parts)
    if not parts or not all(valid):
        raise BadValue(
            f'address must be "host:port", or a list of them. Received: address={given!r}.'
        )
    return list(dict.fromkeys(plain))


def listens(address: str) -> bool:
    try:
        _connect(address, 3).close()
    except OSError:
        return False
    return True


def greet(address: str, seconds: float) -> None:
    """Raises `TimeoutError` if a gRPC server is silent, or another `OSError` if none is there.

    A connection proves less: the kernel accepts those for a process that is frozen.
    """
    with _connect(address, seconds) as connection:
        connection.sendall(_HTTP2_GREETING)
        if connection.recv(1 << 10)[3:4] != b"\x04":  # the type of a frame of settings
            raise ConnectionError("it is no TensorFlow server")


def _connect(address: str, seconds: float) -> socket.socket:
    host, _, port = address.rpartition(":")
    return socket.create_connection((host.strip("[]"), int(port)), timeout=seconds)


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(_LOOPBACK)) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


def socket_path(name: str) -> Path:
    """Not under TMPDIR, which two programs need not share. The name never becomes a path."""
    folder = Path(f"/tmp/keras_sharedfeed-{os.geteuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    info = folder.lstat()
    if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.geteuid() or info.st_mode & 0o077:
        raise FeedError(
            f"{folder} must be a folder that only you can enter, but is not. Remove it."
        )
    return folder / hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:32]


class Claim:
    """A lock on a name. The kernel lets go of it when its host dies, however that happens."""

    def __init__(self, name: str) -> None:
        import filelock  # here, since only a host needs it

        self.path = socket_path(name)
        self._lock = filelock.FileLock(self.path.with_suffix(".lock"), thread_local=False)
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise BadValue(
                f"A running program already hosts a queue named {name!r}. Join it with "
                "SharedQueue.connect, or choose another name."
            ) from None
        self.path.unlink(missing_ok=True)

    def release(self) -> None:
        self.path.unlink(missing_ok=True)
        Path(self._lock.lock_file).unlink(missing_ok=True)
        self._lock.release()
