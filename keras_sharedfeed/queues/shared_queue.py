"""`SharedQueue` is a named queue of batches that any number of programs fill and read.

It has an `Endpoint` for each host, and makes its calls through `Failover`.
"""

import contextlib
import itertools
import math
import queue
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Self, TypeVar

from keras_sharedfeed import checks
from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.batches.composite import Composite
from keras_sharedfeed.errors import (
    BadBatch,
    BadType,
    BadValue,
    FeedError,
    HostUnreachable,
    QueueFinished,
    warn,
)
from keras_sharedfeed.measure.counters import QueueFill
from keras_sharedfeed.queues.endpoint import (
    GRACE_SECONDS,
    Endpoint,
    HostLost,
    HostSilent,
    Options,
    QueueStats,
    Status,
    delete_command,
)
from keras_sharedfeed.queues.local import Host, LocalEndpoint
from keras_sharedfeed.system import launchers, machine, sockets

Address = str | Sequence[str] | None

_CONNECT_SECONDS, _GIVE_BACK_SECONDS = 30.0, 2.0
_REMOTE_MAX_BYTES = 4 * 10**9  # A client cannot ask a server how much memory it has.

T = TypeVar("T")

_ALONE_SECONDS = 3600.0  # One wait on the only host lasts this long at most.
_SHARED_SECONDS = 0.05  # With several hosts, the next is asked after this long.
_RETRY_SECONDS = (0.05, 1.0)  # The pause before a lost host is tried: alone, and beside others.
_RECONNECT_SECONDS = 5.0  # A call with no time-out waits this long for a host that just died.
_SILENT_SECONDS = 60.0  # A host that does not answer for this long counts as lost.
_RETRY_COST = 0.05  # A client spends at most this share of its time on one lost host of several.


class _NoBatchFromHost(HostUnreachable, queue.Empty):
    """`get` has timed out on a frozen host. A loop that catches `queue.Empty` keeps trying."""


class _NoRoomOnHost(HostUnreachable, queue.Full):
    """`put` has timed out on a frozen host. A loop that catches `queue.Full` keeps trying."""


class SharedQueue:
    """A named queue of batches. Each goes to exactly one reader.

    ```python
    games = sf.SharedQueue("games", capacity=64)  # in the trainer
    model.fit(sf.SharedQueueDataset(games, max_age=5.0), steps_per_epoch=100)

    sf.SharedQueue.connect("games").put((boards, outcomes))  # in any other program
    ```

    Args:
        name: Any text.
        capacity: The most batches that it holds, on each host.
        address: None: this process hosts it in shared memory, for programs of the same user, until
            it is closed. "host:port", or a list of them: it lives on those TensorFlow servers.
        max_bytes: The most bytes that it holds. "auto": a quarter of the free memory, or 4 GB on a
            server. A larger batch is refused, as is one of 2 GB for a server.
        order: "fifo" or "random".
        min_after_dequeue: With random order, how many batches stay behind to mix with, until it is
            finished or its bytes are full.
        when_full: "block" makes `put` wait; "drop_oldest" makes room, and counts what it drops. On
            a server with random order, that drops a random batch.
    """

    def __init__(
        self,
        name: str,
        capacity: int = 64,
        *,
        address: Address = None,
        max_bytes: int | Literal["auto"] = "auto",
        order: Literal["fifo", "random"] = "fifo",
        min_after_dequeue: int = 0,
        when_full: Literal["block", "drop_oldest"] = "block",
    ) -> None:
        auto_bytes = machine.free_memory() // 4 if address is None else _REMOTE_MAX_BYTES
        capacity = checks.whole_number("capacity", capacity, 1)
        nbytes = checks.auto_number("max_bytes", max_bytes, 1) or auto_bytes
        kept = checks.whole_number("min_after_dequeue", min_after_dequeue, 0)
        checks.check_choice("order", order, ("fifo", "random"))
        checks.check_choice("when_full", when_full, ("block", "drop_oldest"))
        if kept and order != "random":
            raise BadValue('min_after_dequeue is for mixing. Pass order="random", or drop it.')
        if kept >= capacity:
            raise BadValue(
                "min_after_dequeue must be below capacity, or nothing could be read. Received: "
                f"min_after_dequeue={kept}, capacity={capacity}."
            )
        options = Options(capacity, nbytes, order, kept, when_full)
        self._join(name, address, _CONNECT_SECONDS, options)

    @classmethod
    def connect(
        cls, name: str, address: Address = None, timeout: float | None = _CONNECT_SECONDS
    ) -> Self:
        """Joins a queue that another program makes. A pickled or forked queue joins anew too.

        Args:
            name: The queue's.
            address: None for a queue on this machine, or else that of its servers.
            timeout: Seconds to wait for it to exist. None: for ever.
        """
        self = object.__new__(cls)
        connect_seconds = checks.seconds("timeout", timeout, allow_zero=True)
        self._join(name, address, math.inf if connect_seconds is None else connect_seconds, None)
        return self

    def put(self, batch: Any, timeout: float | None = None) -> None:
        """Adds a batch.

        Args:
            batch: Arrays, or tuples and dicts of them, with the structure, dtypes and ranks of the
                first batch.
            timeout: Seconds to wait for room. None: for ever.

        Raises:
            queue.Full: After `timeout`. Nothing has been added.
            QueueFinished: If the queue is finished.
        """
        timeout = checks.seconds("timeout", timeout, allow_zero=True)
        item = Batch.from_value(batch, "what was put")
        if Composite in map(type, item.leaves):
            raise BadBatch(
                "A SharedQueue holds dense arrays only. Make the batch dense, or pad it."
            )
        if not self._failover.put(item, timeout):
            if self._failover.is_silent():
                raise _NoRoomOnHost(self._failover.explain())
            raise queue.Full(f"The queue {self.name!r} stayed full for {timeout} seconds.")

    def get(self, timeout: float | None = None) -> Any:
        """Takes a batch, which is valid for as long as it is referenced. Readers take turns.

        Args:
            timeout: Seconds to wait for one. None: for ever.

        Raises:
            queue.Empty: After `timeout`. Nothing has been taken.
            QueueFinished: Once the queue is finished and drained.
        """
        batch, _ = self._failover.take(checks.seconds("timeout", timeout, allow_zero=True))
        if batch is None:
            if self._failover.is_silent():
                raise _NoBatchFromHost(self._failover.explain())
            raise queue.Empty(f"The queue {self.name!r} gave no batch for {timeout} seconds.")
        return batch.value()

    def size(self) -> int:
        """Returns the number of batches that it holds now."""
        return sum(self._failover.all_that_answer(lambda endpoint: endpoint.status().size))

    def stats(self) -> QueueStats:
        """Returns its counts. This works while a host is down, to say what was lost with it."""
        statuses = self._failover.each(lambda endpoint: endpoint.status())
        size, nbytes, put, taken, dropped = (sum(s[field] for s in statuses) for field in range(5))
        finished = any(status.finished for status in statuses)
        capacity, lost, hosts = self._failover.capacity(), self._failover.lost, len(statuses)
        return QueueStats(size, capacity, nbytes, put, taken, dropped, lost, finished, hosts)

    def finish(self) -> None:
        """Ends the stream for everyone. Readers drain what is there; `put` is refused."""
        self._failover.all_that_answer(lambda endpoint: endpoint.finish())

    def close(self) -> None:
        """Lets go of this end, as exiting would. A queue that this process hosts goes with it."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        """A copy in another process is another client."""
        return type(self).connect, (self.name, self._address, self._failover.connect_seconds)

    def _join(
        self, name: str, address: Address, connect_seconds: float, options: Options | None
    ) -> None:
        if not isinstance(name, str) or not name:
            raise (BadValue if name == "" else BadType)(
                f"name must be some text. Received: name={name!r}."
            )
        self.name, self._address = name, address
        addresses = [] if address is None else sockets.checked_addresses(address)
        if not addresses:
            machine.require_posix(
                "A SharedQueue on this machine", "Pass the address of a queue server"
            )
        host = Host(name, options) if options and not addresses else None
        endpoints: list[Endpoint] = [LocalEndpoint(name)]
        if addresses:
            from keras_sharedfeed.queues.remote import RemoteEndpoint

            endpoints = [RemoteEndpoint(name, one, options) for one in addresses]
        self._failover = Failover(name, endpoints, connect_seconds, host)
        self._close = weakref.finalize(self, self._failover.close)
        # Every task of a cluster runs this line, and the ps starts its server only later.
        if not addresses or not set(addresses) <= launchers.cluster_addresses():
            self._failover.await_any(connect_seconds)
        else:
            self._failover.up()


def failover_of(shared: SharedQueue) -> "Failover":
    """Gives the source that reads a queue more than `get` does, such as the queue's fill."""
    return shared._failover


def give_back(shared: SharedQueue, batches: Sequence[Batch]) -> None:
    """Returns batches that were taken and not used, unless the queue has gone with its host."""
    with contextlib.suppress(FeedError), contextlib.ExitStack() as stack:
        if batches and shared._failover.closed:
            shared = stack.enter_context(SharedQueue.connect(shared.name, shared._address, 0))
        for batch in reversed(batches):
            shared._failover.put(batch, _GIVE_BACK_SECONDS, returned=True)


class _Outage(NamedTuple):
    """Why a host cannot be used, and when it was last tried."""

    reason: str
    tried: float = -math.inf  # The latest attempt to connect ended then.
    cost: float = 0.0  # That attempt took so many seconds.


class Failover:
    """Spreads calls over a queue's hosts, carries on without those that die, and takes them back.

    A host is *down* if it cannot be connected to, and *silent* if its latest call got no answer.
    One that stays silent for a minute counts as down.
    """

    def __init__(
        self, name: str, endpoints: list[Endpoint], connect_seconds: float, host: Host | None
    ) -> None:
        """`host` is this process's own, if it hosts the queue. It is closed with the endpoints."""
        self._own_host = host
        self.name, self.endpoints, self.connect_seconds = name, endpoints, connect_seconds
        self.lost = 0  # This counts the batches that were on hosts when they died.
        self.closed = False
        self._down = dict.fromkeys(endpoints, _Outage("not connected yet"))
        self._silent: dict[Endpoint, float] = {}  # It has the time at which each fell silent.
        # For each lost host, this has its queue's id and the batches that were added to `lost`.
        self._written_off: dict[Endpoint, tuple[str | None, int]] = {}
        self._turns = itertools.count()
        self._lock = threading.Lock()

    def up(self) -> list[Endpoint]:
        """Returns the hosts that are not down, after trying again those whose pause is over."""
        if self.closed:
            raise FeedError(f"This end of the queue {self.name!r} is closed. Connect again.")
        if self._down:
            with self._lock:
                has_others = len(self._down) < len(self.endpoints)
                for endpoint, (_, tried, cost) in list(self._down.items()):
                    pause = max(_RETRY_SECONDS[has_others], has_others * cost / _RETRY_COST)
                    if time.perf_counter() - tried >= pause:
                        self._reopen(endpoint)
        return [endpoint for endpoint in self.endpoints if endpoint not in self._down]

    def await_any(self, seconds: float) -> list[Endpoint]:
        """Returns the hosts that are up as soon as there is one, or raises `HostUnreachable`."""
        deadline = time.perf_counter() + seconds
        while not (up := self.up()):
            if time.perf_counter() >= deadline:
                raise self._unreachable()
            time.sleep(_RETRY_SECONDS[0])
        return up

    def first(self, call: Callable[[Endpoint, float], T | None], timeout: float | None) -> T | None:
        """Returns the first result that any host gives in time. Hosts take turns at going first."""
        deadline = time.perf_counter() + (math.inf if timeout is None else timeout)
        connect_seconds, may_wait = self.connect_seconds, len(self.endpoints) == 1
        while True:
            up = self.await_any(
                connect_seconds if timeout is None else deadline - time.perf_counter()
            )
            turn, finished = next(self._turns) % len(up), 0
            for endpoint in up[turn:] + up[:turn]:
                longest = _ALONE_SECONDS if len(self.endpoints) == 1 else _SHARED_SECONDS
                is_avoided = len(up) > 1 and endpoint in self._silent and not self.is_silent()
                seconds = min(deadline - time.perf_counter(), longest * may_wait * (not is_avoided))
                try:
                    for result in self._answer(call, endpoint, max(0.0, seconds)):
                        if result is not None:
                            return result
                except QueueFinished:
                    finished += 1
            if finished == len(up):
                raise QueueFinished(self._finished_message())
            if self._down.keys() & up:
                connect_seconds = min(connect_seconds, _RECONNECT_SECONDS)
            if finished:  # Hosts that were down during `finish` are told now.
                self.each(lambda endpoint: None if endpoint.seen.finished else endpoint.finish())
            if time.perf_counter() >= deadline and self.await_any(0):
                return None
            if finished + len(self._silent) >= len(up):  # None of those calls has waited.
                time.sleep(_RETRY_SECONDS[0])
            may_wait = True

    def each(self, call: Callable[[Endpoint], T]) -> list[T]:
        """Returns the result of the call on each host that answers."""
        return [result for endpoint in self.up() for result in self._answer(call, endpoint)]

    def all_that_answer(self, call: Callable[[Endpoint], T]) -> list[T]:
        """Works like `each`, but waits a little for one host, and raises if none answers."""
        deadline = time.perf_counter() + min(self.connect_seconds, _RECONNECT_SECONDS)
        while not (results := self.each(call)):
            if self.is_silent() and time.perf_counter() >= deadline - GRACE_SECONDS:
                raise self._unreachable()
            self.await_any(deadline - time.perf_counter())
            time.sleep(_RETRY_SECONDS[0])
        return results

    def is_silent(self) -> bool:
        """Returns whether no host has answered its latest call."""
        return all(e in self._silent or e in self._down for e in self.endpoints)

    def explain(self) -> str:
        """Says why hosts cannot be used."""
        reasons = {endpoint: outage.reason for endpoint, outage in self._down.copy().items()}
        reasons |= dict.fromkeys(self._silent.copy(), str(HostSilent()))
        listed = "; ".join(f"{endpoint.host}: {why}" for endpoint, why in reasons.items())
        return f"The queue {self.name!r} cannot be reached ({listed})."

    def capacity(self) -> int:
        options = next((e.options for e in self.endpoints if e.options), None)
        return options.capacity * max(1, len(self.endpoints) - len(self._down)) if options else 0

    def put(self, batch: Batch, timeout: float | None, *, returned: bool = False) -> bool:
        """Returns whether any host has taken the batch in time."""

        def attempt(endpoint: Endpoint, seconds: float) -> bool | None:
            assert endpoint.options is not None
            endpoint.options.check_size(batch.nbytes)
            return endpoint.put(batch, seconds, returned=returned) or None

        return bool(self.first(attempt, timeout))

    def take(self, timeout: float | None) -> tuple[Batch | None, QueueFill]:
        """Returns a batch if one comes in time, and how full the queue was when first asked."""
        found: dict[Endpoint, Status] = {}

        def attempt(endpoint: Endpoint, seconds: float) -> Batch | None:
            batch, status = endpoint.get(seconds)
            found.setdefault(endpoint, status)
            return batch

        batch = self.first(attempt, timeout)
        levels = [found.get(endpoint, endpoint.seen)[:2] for endpoint in self.endpoints]
        size, nbytes = map(sum, zip(*levels, strict=True))
        return batch, QueueFill(size, nbytes, self.capacity())

    def close(self) -> None:
        self.closed = True
        for endpoint in self.endpoints:
            endpoint.close()
        if self._own_host:
            self._own_host.close()

    def _unreachable(self) -> HostUnreachable:
        return HostUnreachable(f"{self.explain()} Start its host, and calls will connect to it.")

    def _finished_message(self) -> str:
        message = f"The queue {self.name!r} is finished: it takes and gives no more batches."
        if addresses := [e.address for e in self.endpoints if e.address and e.seen.size]:
            command = delete_command(self.name, *addresses)
            return f"{message} If an earlier run has left it so, remove it with {command}."
        return message

    def _answer(self, call: Callable[..., T], endpoint: Endpoint, *seconds: float) -> list[T]:
        """Returns the call's result in a list, which is empty if the host is lost or silent."""
        asked = time.perf_counter()
        try:
            result = call(endpoint, *seconds)
        except HostLost as reason:
            self._lose(endpoint, reason)
        except HostSilent as reason:
            if (since := self._silent.setdefault(endpoint, asked)) == asked:
                warn(f"Queue {self.name!r} gets no answer from {endpoint.host}. Is it frozen?")
            elif asked - since > _SILENT_SECONDS:
                self._lose(endpoint, reason)
        except FeedError:
            self._silent.pop(endpoint, None)
            raise
        else:
            self._silent.pop(endpoint, None)
            return [result]
        return []

    def _reopen(self, endpoint: Endpoint) -> None:
        began = time.perf_counter()
        try:
            endpoint.open()
        except (HostLost, HostSilent) as reason:
            now = time.perf_counter()
            self._down[endpoint] = _Outage(str(reason), now, now - began)
        else:
            del self._down[endpoint]
            queue_id, batches = self._written_off.pop(endpoint, (None, 0))
            if queue_id == endpoint.queue_id:  # The host was only cut off, and has its batches.
                self.lost -= batches

    def _lose(self, endpoint: Endpoint, reason: Exception) -> None:
        with self._lock:
            if endpoint in self._down or self.closed:
                return
            size = endpoint.seen.size
            self.lost += size
            self._written_off[endpoint] = endpoint.queue_id, size
            self._silent.pop(endpoint, None)
            self._down[endpoint] = _Outage(str(reason))
        warn(f"Queue {self.name!r} has lost {endpoint.host} ({reason}), and about {size} batches.")
