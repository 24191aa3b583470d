"""This is all of our code that Dask itself unpickles.

It is defined inside functions, so that it travels by value and names nothing of this package. So
the scheduler needs no copy of the package, and a worker that has none, or another, can say so.
"""

import asyncio
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol, TypeAlias

from distributed import Scheduler, SchedulerPlugin, Worker, WorkerPlugin, get_worker

if TYPE_CHECKING:
    from keras_sharedfeed.batches.batch import Array

# A worker's address and its release, if it has one. If that is the trainer's: a pickle, and data.
Answer: TypeAlias = "tuple[str, str | None, bytes, Array | None]"


class Closable(Protocol):
    """Something that a worker has made of a shipment, and must close with it."""

    def close(self) -> None: ...


class Piece(Protocol):
    """A worker plugin that holds a part of a shipment."""

    data: bytes
    opened: "dict[str, Closable]"  # This is what a worker has made of it.


def _define() -> tuple[
    Callable[..., Answer], Callable[[bytes], WorkerPlugin], Callable[[str, str], SchedulerPlugin]
]:
    def call(
        release: str, function: str, message: bytes, dask_worker: Worker | None = None
    ) -> "Answer":
        """Runs a function of `worker.py`."""
        worker, package = dask_worker or get_worker(), "keras_sharedfeed"
        try:
            own = importlib.import_module(f"{package}.distributed.dask.release").release()
        except ModuleNotFoundError as error:
            if not (error.name or "").startswith(package):
                raise
            is_absent = error.name == package
            own = None if is_absent else importlib.import_module(package).__version__
        if own != release:
            return worker.address, own, b"", None
        module = importlib.import_module(f"{package}.distributed.dask.worker")
        return worker.address, own, *getattr(module, function)(worker, message)

    class SharedFeedPiece(WorkerPlugin):  # type: ignore[misc]
        """The plugin that `Piece` describes."""

        def __init__(self, data: bytes) -> None:
            self.data = data
            self.opened: dict[str, Closable] = {}

        def teardown(self, worker: Worker) -> None:
            while self.opened:
                self.opened.popitem()[1].close()

    class SharedFeedJanitor(SchedulerPlugin):  # type: ignore[misc]
        """Removes a shipment whose client has gone without doing so, as a killed one does."""

        def __init__(self, name: str, client: str) -> None:
            self.name, self.client = name, client

        def remove_client(self, scheduler: Scheduler, client: str) -> None:
            if client == self.client:
                scheduler.loop.add_callback(self.clean, scheduler)

        async def clean(self, scheduler: Scheduler) -> None:
            names = [name for name in scheduler.worker_plugins if name.startswith(self.name)]
            removals = (scheduler.unregister_worker_plugin(None, name) for name in names)
            await asyncio.gather(*removals, return_exceptions=True)
            scheduler.plugins.pop(self.name, None)

    return call, SharedFeedPiece, SharedFeedJanitor


call, piece, janitor = _define()
