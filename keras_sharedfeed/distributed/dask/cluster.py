"""The trainer's view of a Dask cluster: who is in it, and what holds a task up.

Dask is called only on the client's own event loop. The trainer's thread waits for no answer without
a limit, so a scheduler that has stopped cannot hang it.
"""

import asyncio
import concurrent.futures
import contextlib
import pickle
import threading
import time
from collections.abc import Coroutine
from typing import NamedTuple, TypeVar

from distributed import Client

from keras_sharedfeed.distributed.dask import stubs
from keras_sharedfeed.distributed.dask.messages import Activity, Key
from keras_sharedfeed.distributed.dask.release import release
from keras_sharedfeed.errors import HostUnreachable
from keras_sharedfeed.measure.counters import ProducerTotals
from keras_sharedfeed.producers.jobs import Notice

T = TypeVar("T")

_SURVEY_SECONDS = 0.5
GO_ON = (
    "To go on, make `new = dataset.replace(executor=client)` with a client that is connected, and "
    "call `new.set_state(dataset.get_state())`."
)


class ClusterLost(HostUnreachable):
    """The scheduler is gone, or has dropped what the client had sent."""


class Holder(NamedTuple):
    """The worker that a task has been given to."""

    address: str
    activity: Activity | None  # It is None if the worker does not answer.


class Cluster:
    """Surveys the workers of one client, and runs coroutines on its loop."""

    def __init__(self, client: Client, most: int | None, counts: ProducerTotals) -> None:
        """`most` is the dataset's `workers`."""
        self.client, self.address = client, getattr(client.scheduler, "address", "its address")
        # It counts them for each worker, and is None before the first survey.
        self.threads: dict[str, int] | None = None
        self.surveyed = time.perf_counter()
        self.used: set[str] = set()  # These workers have built for this dataset.
        self.notices: list[Notice] = []
        self.is_closed = False
        self.is_known = threading.Event()
        self._most, self._counts = most, counts
        self._running: set[object] = set()  # asyncio would drop them, if nothing held them.

    @property
    def size(self) -> int:
        """Producers that may work at once."""
        threads = sum((self.threads or {}).values())
        return min(threads, self._most or threads)

    def spawn(self, work: Coroutine[None, None, T]) -> "concurrent.futures.Future[T] | None":
        """Starts a coroutine, unless the client has been closed. It is safe in a finalizer."""
        if self.client.status in ("running", "connecting"):
            with contextlib.suppress(RuntimeError):  # Its loop has ended.
                future = asyncio.run_coroutine_threadsafe(work, self.client.loop.asyncio_loop)
                self._running.add(future)
                future.add_done_callback(self._running.discard)
                return future
        work.close()
        return None

    def wait_for(self, work: Coroutine[None, None, T], seconds: float) -> T | None:
        """Returns the result, or None if the work fails or is late.

        It is never cancelled, since Dask's calls are shared.
        """
        future = self.spawn(work)
        # A finalizer may run in the loop's own thread.
        if future and self.client.status == "running" and not self.client.asynchronous:
            with contextlib.suppress(Exception):
                return future.result(seconds)
        return None

    def loss(self) -> ClusterLost | None:
        """Why no more batches can come."""
        if self.client.status == "running":
            return None
        what = (
            "has lost its connection to"
            if self.client.status == "connecting"
            else "has been closed, or has lost"
        )
        return ClusterLost(f"The Dask client {what} the scheduler at {self.address}. {GO_ON}")

    async def survey(self) -> None:
        while not self.is_closed and self.client.status == "running":
            with contextlib.suppress(OSError):  # `loss` tells of it.
                threads, now = await self.client.nthreads(), time.perf_counter()
                self._counts.alive += self.size * (now - self.surveyed)
                self.threads, self.surveyed = threads, now
                self.is_known.set()
                for address in self.used - threads.keys():
                    self.used.discard(address)
                    await self._note_departure(address)
            await asyncio.sleep(_SURVEY_SECONDS)

    async def holder(self, name: str, key: Key, seconds: float, with_stack: bool) -> Holder | None:
        """`name` is the dataset's shipment of transforms."""
        held = await self.client.processing()
        address = next((one for one, keys in held.items() if key in map(_as_key, keys)), None)
        if address is None:
            return None
        arguments = release(), "describe", pickle.dumps((name, key, with_stack))
        asking = self.client.run(stubs.call, *arguments, workers=[address], on_error="ignore")
        try:
            _, _, answer, _ = (await asyncio.wait_for(asking, seconds))[address]
            return Holder(address, pickle.loads(answer))
        except (TimeoutError, KeyError, EOFError):
            return Holder(address, None)

    async def _note_departure(self, address: str) -> None:
        """Counts a worker that has died. One that was retired or closed has not."""
        events = [e for _, e in await self.client.get_events(address) if isinstance(e, dict)]
        if not any(e.get("expected") or e.get("action") == "closing-worker" for e in events):
            self._counts.restarts += 1
            text = f"The Dask worker {address} has died, and the others take over its tasks."
            self.notices.append(Notice("worker", f"{text} stats().restarts counts these."))


def _as_key(key: object) -> object:
    return tuple(key) if isinstance(key, list) else key
