"""Implements the commands `sharedfeed queue` and `sharedfeed queue-server`.

The first looks at a queue or deletes it. It never makes one, and takes no batch.
"""

import contextlib
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from keras_sharedfeed.errors import FeedError, megabytes
from keras_sharedfeed.queues.endpoint import Endpoint, HostLost, HostSilent, reach
from keras_sharedfeed.queues.local import LocalEndpoint
from keras_sharedfeed.system import sockets
from keras_sharedfeed.system.memory import keep_freed_buffers
from keras_sharedfeed.system.process import catch_stop_signals

_WATCH_SECONDS = 1.0  # Rates are measured over this time.
_REACH_SECONDS = 3.0


def run_command(name: str, addresses: Sequence[str], *, delete: bool) -> int:
    """Shows or deletes the queue on each server, or shows the one on this machine.

    The servers are asked at once, so that their rates cover the same second. One that fails stops
    no other. The result is the exit status.
    """
    status = 0
    with ThreadPoolExecutor(len(addresses) or 1) as pool:
        reports = {f"at {one}": pool.submit(_on_server, name, one, delete) for one in addresses}
        reports = reports or {"on this machine": pool.submit(_on_this_machine, name)}
        for where, report in reports.items():
            try:
                print(report.result())
            except (FeedError, HostLost, HostSilent) as reason:
                print(f"sharedfeed: cannot reach {name!r} {where}: {reason}", file=sys.stderr)
                status = 1
    return status


def _on_this_machine(name: str) -> str:
    with contextlib.closing(LocalEndpoint(name)) as endpoint:
        try:
            endpoint.open()
        except HostLost:
            raise HostLost(
                "no program of yours hosts a queue of that name. For a server's, pass --address"
            ) from None
        return _figures(name, endpoint)


def _on_server(name: str, address: str, delete: bool) -> str:
    reach(address, _REACH_SECONDS)  # A wrong address fails before TensorFlow is slowly imported.
    from keras_sharedfeed.queues.remote import RemoteEndpoint

    with contextlib.closing(RemoteEndpoint(name, address, None)) as endpoint:
        endpoint.open()
        if delete:
            return f"Deleted {name!r} from {endpoint.host}. Batches dropped: {endpoint.delete():,}."
        return _figures(name, endpoint)


def _figures(name: str, endpoint: Endpoint) -> str:
    """Watches the queue for a moment, and returns the text that the command prints."""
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
    """Runs a server on `interface`, or on all, until a stop signal. Returns the exit status."""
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
