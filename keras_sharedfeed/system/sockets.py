"""Frames messages, reaches servers, names local queues, and confines TensorFlow's servers.

A TensorFlow server listens on every interface, whatever address it is given, and runs any graph
that it is sent. TensorFlow has no setting for that, so `confine` binds its socket to one interface
afterwards.
"""

import contextlib
import hashlib
import ipaddress
import os
import socket
import stat
import struct
import sys
import threading
import time
from pathlib import Path

from keras_sharedfeed.errors import BadValue, FeedError

_LENGTH = struct.Struct("<I")
# A client of HTTP/2, and so of gRPC, first sends this preface and an empty frame of settings.
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
_ANY_PORT = ("127.0.0.1", 0)

LOOPBACK = "lo"
_POLL_SECONDS = 0.02


def frame(data: bytes) -> bytes:
    """Returns a message for a stream socket: its length, then its bytes."""
    return _LENGTH.pack(len(data)) + data


def pop(received: bytearray, limit: int = 1 << 32) -> bytearray | None:
    """Takes the first message out, if it is all there. One over `limit` is a `ValueError`."""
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


def checked_addresses(given: object) -> list[str]:
    """Turns one "host:port", or a list of them, into a list with no repeats."""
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
        if connection.recv(1 << 10)[3:4] != b"\x04":  # A gRPC server answers with its settings.
            raise ConnectionError("it is no TensorFlow server")


def _connect(address: str, seconds: float) -> socket.socket:
    host, _, port = address.rpartition(":")
    return socket.create_connection((host.strip("[]"), int(port)), timeout=seconds)


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(_ANY_PORT)) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


def socket_path(name: str) -> Path:
    """Returns the path of a local queue's socket. The name is hashed, so it may be any text.

    It is not under TMPDIR, which two programs need not share.
    """
    folder = Path(f"/tmp/keras_sharedfeed-{os.geteuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    info = folder.lstat()
    if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.geteuid() or info.st_mode & 0o077:
        raise FeedError(
            f"{folder} must be a folder that only you can enter, but is not. Remove it."
        )
    return folder / hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:32]


class NameLock:
    """A lock on a local queue's name. The kernel releases it when the host dies in any way."""

    def __init__(self, name: str) -> None:
        import filelock  # It is imported late, since only a host needs it.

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


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def interface_of(host: str) -> str | None:
    """Returns the interface that has this address, or None if it stands for all of them."""
    if is_loopback(host):
        return LOOPBACK
    if host in ("0.0.0.0", "::"):
        return None
    import psutil  # It is imported late, since producers load this module.

    owners = {one.address: name for name, some in psutil.net_if_addrs().items() for one in some}
    if host not in owners:
        raise BadValue(
            f"--host must be an IP address of this machine, but is {host!r}. Pass one, or 0.0.0.0 "
            "for all of them."
        )
    return str(owners[host])


def require_confinement(interface: str, remedy: str) -> None:
    """Raises if this system cannot confine a server. Call it before the server is made."""
    try:
        with socket.socket() as trial:
            _bind(trial, interface)
    except OSError as error:
        raise BadValue(
            "TensorFlow's servers listen on every interface and run any graph that they are sent, "
            f"and this system cannot confine them to {interface} ({error}). To accept that behind "
            f"a firewall, {remedy}."
        ) from None


def confine(port: int, interface: str) -> bool:
    """Confines what listens on this port in this process. The result is False if nothing does."""
    import psutil

    connections = psutil.Process().net_connections("tcp")
    found = [one for one in connections if one.status == "LISTEN" and one.laddr.port == port]
    for one in found:
        with socket.fromfd(one.fd, one.family, one.type) as listener:
            if not listener.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16):
                _bind(listener, interface)
    return bool(found)


def confine_when_started(port: int, interface: str) -> None:
    """Confines a server that a strategy or the user's script is going to start."""

    def watch() -> None:
        while not confine(port, interface):
            time.sleep(_POLL_SECONDS)

    threading.Thread(target=watch, name="sharedfeed confinement", daemon=True).start()


def _bind(listener: socket.socket, interface: str) -> None:
    if sys.platform != "linux":
        raise OSError("that needs Linux")
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, interface.encode())
