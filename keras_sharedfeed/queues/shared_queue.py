"""SharedQueue: a named queue of batches that any number of programs fill and read."""

import contextlib
import math
import queue
import weakref
from collections.abc import Sequence
from typing import Any, Literal, Self

from keras_sharedfeed import checks
from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.batches.composite import Composite
from keras_sharedfeed.errors import BadBatch, BadType, BadValue, FeedError, HostUnreachable
from keras_sharedfeed.queues.endpoint import Endpoint, Options, QueueStats
from keras_sharedfeed.queues.failover import Failover
from keras_sharedfeed.queues.local.client import LocalEndpoint
from keras_sharedfeed.queues.local.host import Host
from keras_sharedfeed.system import launchers, machine, sockets

Address = str | Sequence[str] | None

_CONNECT_SECONDS, _GIVE_BACK_SECONDS = 30.0, 2.0
_REMOTE_MAX_BYTES = 4 * 10**9  # a client cannot ask a server how much memory it has


class _NoBatchFromHost(HostUnreachable, queue.Empty):
    """A time-out on a host that is frozen. A loop that tries again goes on when the host does."""


class _NoRoomOnHost(HostUnreachable, queue.Full):
    """The same for `put`."""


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
        options = Options(capacity, nbytes, order, kept, when_full)
        _check_options(options)
        self._join(name, address, _CONNECT_SECONDS, options)

    @classmethod
    def connect(
        cls, name: str, address: Address = None, timeout: float | None = _CONNECT_SECONDS
    ) -> Self:
        """Join a queue that another program makes. A pickled or forked queue joins anew too.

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
        """Add a batch.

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

        def attempt(endpoint: Endpoint, seconds: float) -> bool | None:
            assert endpoint.options is not None
            endpoint.options.check_size(item.nbytes)
            return endpoint.put(item, seconds) or None

        if not self._failover.first(attempt, timeout):
            if self._failover.is_silent():
                raise _NoRoomOnHost(self._failover.explain())
            raise queue.Full(f"The queue {self.name!r} stayed full for {timeout} seconds.")

    def get(self, timeout: float | None = None) -> Any:
        """Take a batch, which is valid for as long as it is referenced. Readers are served in turn.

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
        """The batches that it holds now."""
        return sum(self._failover.all_that_answer(lambda endpoint: endpoint.status().size))

    def stats(self) -> QueueStats:
        """Its counts. This works while a host is down, to say what was lost with it."""
        statuses = self._failover.each(lambda endpoint: endpoint.status())
        size, nbytes, put, taken, dropped = (sum(s[field] for s in statuses) for field in range(5))
        finished = any(status.finished for status in statuses)
        capacity, lost, hosts = self._failover.capacity(), self._failover.lost, len(statuses)
        return QueueStats(size, capacity, nbytes, put, taken, dropped, lost, finished, hosts)

    def finish(self) -> None:
        """End the stream for everyone. Readers drain what is there; `put` is refused."""
        self._failover.all_that_answer(lambda endpoint: endpoint.finish())

    def close(self) -> None:
        """Let go of this end, as exiting would. A queue that this process hosts goes with it."""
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
            from keras_sharedfeed.queues.remote.client import RemoteEndpoint

            endpoints = [RemoteEndpoint(name, one, options) for one in addresses]
        self._failover = Failover(name, endpoints, connect_seconds)
        self._close = weakref.finalize(self, _close, self._failover, host)
        # Every task of a cluster runs this line, and the ps starts its server only later.
        if not addresses or not set(addresses) <= launchers.cluster_addresses():
            self._failover.await_any(connect_seconds)
        else:
            self._failover.up()


def failover_of(shared: SharedQueue) -> Failover:
    """For the source that reads a queue, which needs more than `get` gives."""
    return shared._failover


def give_back(shared: SharedQueue, batches: Sequence[Batch]) -> None:
    """Returns batches that were taken and not used, unless the queue has gone with its host."""
    with contextlib.suppress(FeedError), contextlib.ExitStack() as stack:
        if batches and shared._failover.closed:
            shared = stack.enter_context(SharedQueue.connect(shared.name, shared._address, 0))
        for batch in reversed(batches):

            def attempt(endpoint: Endpoint, seconds: float, batch: Batch = batch) -> bool | None:
                return endpoint.put(batch, seconds, returned=True) or None

            shared._failover.first(attempt, _GIVE_BACK_SECONDS)


def _check_options(options: Options) -> None:
    checks.check_choice("order", options.order, ("fifo", "random"))
    checks.check_choice("when_full", options.when_full, ("block", "drop_oldest"))
    if options.min_after_dequeue and options.order != "random":
        raise BadValue('min_after_dequeue is for mixing. Pass order="random", or drop it.')
    if options.min_after_dequeue >= options.capacity:
        raise BadValue(
            "min_after_dequeue must be below capacity, or nothing could be read. Received: "
            f"min_after_dequeue={options.min_after_dequeue}, capacity={options.capacity}."
        )


def _close(failover: Failover, host: Host | None) -> None:
    failover.close()
    if host is not None:
        host.close()
