"""The addresses of TensorFlow servers."""

import json
import os
import socket
from typing import Any

from keras_sharedfeed.errors import BadValue


def checked_addresses(given: Any) -> list[str]:
    """One "host:port" or a list of them, as a list with no repeats."""
    addresses = list(given) if isinstance(given, list | tuple) else [given]
    plain = [str(address).removeprefix("grpc://") for address in addresses]
    parts = [address.rpartition(":") for address in plain]
    if not parts or not all(
        host and "/" not in host and port.isdecimal() and 0 < int(port) < 65536
        for host, _, port in parts
    ):
        raise BadValue(
            f'address must be "host:port", or a list of them. Received: address={given!r}.'
        )
    return list(dict.fromkeys(plain))


def cluster_addresses() -> set[str]:
    """Those of the tasks in TF_CONFIG."""
    jobs = json.loads(os.environ.get("TF_CONFIG") or "{}").get("cluster", {})
    return {
        a for tasks in jobs.values() for a in (tasks.values() if isinstance(tasks, dict) else tasks)
    }


def listens(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=3).close()
    except OSError:
        return False
    return True
