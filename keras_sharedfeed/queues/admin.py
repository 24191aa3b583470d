"""`sharedfeed queue`: looks at a queue, or removes it. It never makes one, and takes no batch."""

import contextlib
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from keras_sharedfeed.errors import FeedError, megabytes
from keras_sharedfeed.queues.endpoint import Endpoint, HostLost, HostSilent
from keras_sharedfeed.queues.local.client import LocalEndpoint
from keras_sharedfeed.queues.remote.server import reach

if TYPE_CHECKING:
    from keras_sharedfeed.queues.remote.client import RemoteEndpoint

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
    from keras_sharedfeed.queues.remote.client import RemoteEndpoint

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
