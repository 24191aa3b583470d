"""Confines a TensorFlow server to one network interface.

Such a server listens on every interface, whatever address it is given, and runs any graph that it
is sent. TensorFlow has no setting for that, so we bind its socket to an interface afterwards.
"""

import ipaddress
import socket
import sys
import threading
import time

import psutil

from keras_sharedfeed.errors import BadValue

LOOPBACK = "lo"
_POLL_SECONDS = 0.02


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def interface_of(host: str) -> str | None:
    """The interface that has this address, or None for an address that stands for all of them."""
    if is_loopback(host):
        return LOOPBACK
    if host in ("0.0.0.0", "::"):
        return None
    owners = {one.address: name for name, some in psutil.net_if_addrs().items() for one in some}
    if host not in owners:
        raise BadValue(
            f"--host must be an IP address of this machine, but is {host!r}. Pass one, or 0.0.0.0 "
            "for all of them."
        )
    return str(owners[host])


def require_confinement(interface: str, remedy: str) -> None:
    """Call this before the server is made, so that none is started that cannot be confined."""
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
