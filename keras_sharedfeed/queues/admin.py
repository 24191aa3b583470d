"""Implements the commands `sharedfeed queue` and `sharedfeed queue-server`.

The first looks at a queue or deletes it. It never makes one, and takes no batch.
"""

import contextlib
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from keras_sharedfeed.errors import FeedError, megabytes
from keras_sharedfeed.queues.endpoint import Endpoint, HostLost, HostSilent, reach
from keras_sharedfeed.queues.local import LocalEndpoint
from keras_sharedfeed.system import sockets
from keras_sharedfeed.system.memory import keep_freed_buffers
from keras_sharedfeed.system.process import catch_stop_signals

if TYPE_CHECKING:
    from keras_sharedfeed.queues.remote import RemoteEndpoint

_WATCH_SECONDS = 1.0  # over which rates are measured
_REACH_SECONDS = 3.0


def show(name: str, addresses: Sequence[str]) -> int:
    """With no address it is a queue on this machine. The result is the exit status."""

    def on(address: str | None) -> str:
        with contextlib.closing(_remote(name, address) if address else _local(name)) as endpoint:
            return _figures(name, endpoint)

    return _on_each(name, addresses or [None], on)


def delete(name: str, addresses: Sequence[str]) -> int:
    def on(address: str | None) -> str:
        assert address is not None
        with contextlib.closing(_remote(name, address)) as endpoint:
            return f"Deleted {name!r} from {endpoint.host}. Batches dropped: {endpoint.delete():,}."

    return _on_each(name, addresses, on)


def _on_each(name: str, addresses: Sequence[str | None], do: Callable[[str | None], str]) -> int:
    """All at once, so that their rates are of the same second. One that fails stops no other."""
    status = 0
    with ThreadPoolExecutor(len(addresses)) as pool:
        for address, future in [(address, pool.submit(do, address)) for address in addresses]:
            try:
                print(future.result())
            except (FeedError, HostLost, HostSilent) as reason:
                where = f"at {address}" if address else "on this machine"
                print(f"sharedfeed: cannot reach {name!r} {where}: {reason}", file=sys.stderr)
                status = 1
    return status


def _local(name: str) -> LocalEndpoint:
    endpoint = LocalEndpoint(name)
    try:
        endpoint.open()
    except HostLost:
        reason = "no program of yours hosts a queue of that name. For a server's, pass --address"
        raise HostLost(reason) from None
    return endpoint


def _remote(name: str, address: str) -> "RemoteEndpoint":
    reach(address, _REACH_SECONDS)  # before the seconds that TensorFlow takes to load
    from keras_sharedfeed.queues.remote import RemoteEndpoint

    endpoint = RemoteEndpoint(name, address, None)
    endpoint.open()
    return endpoint


def _figures(name: str, endpoint: Endpoint) -> str:
    before, began = endpoint.status(), time.perf_counter()
    time.sleep(_WATCH_SECONDS)
    age = endpoint.oldest_age()
    now, seconds, options = endpoint.seen, time.perf_counter() - began, endpoint.options
    assert options is not None
    rows = {
        "fill": f"{now.size:,} of {options.capacity:,} batches ({now.size / options.capacity:.0%})",
        "bytes": f"{megabytes(now.nbytes)} of {megabytes(options.max_bytes)}",
    }
    for count in ("put", "taken", "dropped"):
        total = getattr(now, count)
        rate = (total - getattr(before, count)) / seconds
        rows[count] = f"{total:,} in all; {rate:,.1f} a second over the last {seconds:.1f} s"
    rows["age"] = "none: it is empty" if age is None else f"{age:,.2f} s, of the oldest batch"
    where = endpoint.host if endpoint.address else "this machine"
    state = "finished" if now.finished else "open"
    title = (
        f"Queue {name!r} on {where}: {state}, {options.order} order, when_full={options.when_full}"
    )
    return "\n".join([title, *(f"  {label:8} {text}" for label, text in rows.items())])


def serve_queues(port: int, interface: str | None) -> int:
    """Listens on `interface`, or on all, until SIGINT or SIGTERM. The result is the exit status."""
    signals = catch_stop_signals()
    import tensorflow as tf

    if interface != sockets.LOOPBACK:
        print(
            f"Warning: port {port} is open to the network, with no authentication, and runs any "
            "TensorFlow graph that it is sent. Keep it behind a firewall.",
            file=sys.stderr,
        )
    keep_freed_buffers()
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
    try:
        server = tf.distribute.Server({"queue": [f"localhost:{port}"]}, config=config, start=False)
    except tf.errors.OpError:
        print(f"sharedfeed: cannot listen on port {port}. Is it in use?", file=sys.stderr)
        return 1
    if interface:
        sockets.confine(port, interface)
    server.start()
    print(f"Serving queues on port {port}.", flush=True)
    while not signals:
        time.sleep(0.1)
    del server
    return 0
