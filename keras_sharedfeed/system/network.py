"""The addresses of TensorFlow servers."""

import contextlib
import socket
from typing import Any

from keras_sharedfeed.errors import BadValue

_LOOPBACK = ("127.0.0.1", 0)


def checked_addresses(given: Any) -> list[str]:
    """One "host:port" or a list of them, as a list with no repeats."""
    addresses = list(given) if isinstance(given, list | tuple) else [given]
    plain = [str(address).removeprefix("grpc://") for address in addresses]
    parts = [address.rpartition(":") for address in plain]
    valid = (
        h and "/" not in h and port.isdecimal() and 0 < int(port) < 65536 for h, _, port in parts
    )
    if not parts or not all(valid):
        raise BadValue(
            f'address must be "host:port", or a list of them. Received: address={given!r}.'
        )
    return list(dict.fromkeys(plain))


def listens(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=3).close()
    except OSError:
        return False
    return True


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(_LOOPBACK)) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]
