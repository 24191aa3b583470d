"""Turns each job into a Dask task, and fetches its batches. It runs on the client's event loop.

Dask runs a task again if its worker dies. If only the producer process does, that is done here.
"""

import asyncio
import contextlib
import itertools
import os
import pickle
import time
from collections.abc import Callable, Iterator

from distributed import Future, KilledWorker

from keras_sharedfeed.batches.batch import Array, copy_to
from keras_sharedfeed.batches.slots import Recycler
from keras_sharedfeed.distributed.dask import stubs
from keras_sharedfeed.distributed.dask.cluster import GO_ON, Cluster, ClusterLost
from keras_sharedfeed.distributed.dask.environment import SEND_MODULES
from keras_sharedfeed.distributed.dask.messages import Death, Key, Reply, Request
from keras_sharedfeed.distributed.dask.release import release
from keras_sharedfeed.distributed.dask.shipment import Shipment
from keras_sharedfeed.errors import BadValue, FeedError, FileChanged, ProducerError
from keras_sharedfeed.measure.counters import ProducerTotals
from keras_sharedfeed.measure.meter import ProducerStatus
from keras_sharedfeed.producers.failure import Failure
from keras_sharedfeed.producers.jobs import IndexedJob, Outcome
from keras_sharedfeed.producers.pool import Task
from keras_sharedfeed.producers.processes.supervisor import KILLS_AT_START, blame, death_notice
from keras_sharedfeed.producers.processes.transport import Report
from keras_sharedfeed.sources.needs import SAME_FILES
from keras_sharedfeed.system.machine import Clock

# A worker that is closing drops its plugins, and may turn a few tasks away before it has left.
_REFUSALS, _REFUSAL_SECONDS = 10, 0.3


class Dispatcher:
    """Sees each of a pool's jobs through the cluster, and issues it again if its producer dies."""

    def __init__(
        self,
        cluster: Cluster,
        transforms: Shipment,
        source: Shipment | None,
        name: Callable[[int], str],
        most: int | None,
        counts: ProducerTotals,
    ) -> None:
        """`name` names a sample. `most` tasks may be on the cluster at once."""
        self.futures: dict[Task, Future[stubs.Answer]] = {}  # These are still being built.
        self.memory = Recycler()
        self._cluster, self._transforms, self._source = cluster, transforms, source
        self._name, self._counts = name, counts
        self._turn = asyncio.Semaphore(most) if most else contextlib.nullcontext()
        self._numbers = itertools.count()
        self._fetches = 0
        self._clock: Clock | None = None
        self._counted = 0.0, 0.0, 0.0  # This is the clock's reading at the last count.

    async def build(self, task: Task, published: Shipment | None) -> Outcome:
        try:
            for shipment in filter(None, [self._transforms, self._source, published]):
                await shipment.send()
            return await self._build(task, published)
        except FeedError as error:
            return Outcome([], error)
        except Exception as raised:
            return Outcome([], self._cluster.loss() or _of_dask(raised, task))

    async def withdraw(self, tasks: list[Task]) -> None:
        for task in tasks:
            if future := self.futures.pop(task, None):
                future.release()

    async def drain(self) -> None:
        """Wait for the results that are on their way, which the cluster holds until then."""
        while self._fetches:
            await asyncio.sleep(0.01)

    async def _build(self, task: Task, published: Shipment | None) -> Outcome:
        refusals = idle_deaths = 0
        for attempt in itertools.count():
            async with self._turn:
                if task.cancelled_at is not None or self._cluster.is_closed:
                    break
                future = await self._run(task, published, is_late=attempt > 0)
            if future is None:
                continue
            finished = time.perf_counter()
            address, reply, memory = await self._fetch(future)
            if isinstance(reply, Report):
                return self._outcome(address, reply._replace(finished=finished), memory)
            if isinstance(reply, Failure):
                return Outcome([], _on_worker(reply.rebuild(), address))
            if isinstance(reply, Death):
                idle_deaths += reply.status is None
                self._handle_death(task, address, reply, idle_deaths)
            elif (refusals := refusals + 1) < _REFUSALS:
                await asyncio.sleep(_REFUSAL_SECONDS)
            else:
                raise ClusterLost(
                    f"The Dask worker {address} no longer has this dataset: the client has lost "
                    f"its connection for a while, or the dataset's plugins were removed. {GO_ON}"
                )
        return Outcome([])

    async def _run(
        self, task: Task, published: Shipment | None, *, is_late: bool
    ) -> "Future[stubs.Answer] | None":
        """Returns a future that is done, or None if it was cancelled, as by `client.restart()`."""
        if loss := self._cluster.loss():
            raise loss
        assert isinstance(task.job, IndexedJob)
        key: Key = self._transforms.name, next(self._numbers)
        names = (one.name if one else None for one in (self._source, published))
        request = pickle.dumps(Request(key, task.job, self._transforms.name, *names))
        # Batches are used in the order in which they were asked for, so they are built in it.
        order = {"fifo_timeout": "0 ms", "priority": int(is_late)}
        future = self.futures[task] = self._cluster.client.submit(
            stubs.call, release(), "build", request, key=key, **order
        )
        await future.exception()
        is_wanted = self.futures.pop(task, None) is not None
        if is_wanted and not future.cancelled():
            return future
        future.release()
        return None

    async def _fetch(self, future: "Future[stubs.Answer]") -> tuple[str, Reply, Array | None]:
        try:
            with self._receiving():
                address, theirs, reply, data = await future
                # Dask's buffer is not aligned, and may be read-only or a worker's own slot.
                memory = None if data is None else copy_to(self.memory.allocate, data)
        finally:
            future.release()
        if theirs != release():
            has = f"version {theirs}" if theirs else "none"
            raise BadValue(
                f"Dask workers need the trainer's keras_sharedfeed, version {release()}, but "
                f"{address} has {has}. Install that one there, and start the workers again."
            )
        return address, pickle.loads(reply), memory

    @contextlib.contextmanager
    def _receiving(self) -> Iterator[None]:
        """Counts the time in which any result is on its way, and what this thread does in it."""
        self._count_receiving(1)
        try:
            yield
        finally:
            self._count_receiving(-1)

    def _count_receiving(self, change: int) -> None:
        self._clock = self._clock or Clock(time.thread_time)
        before, self._counted = self._counted, self._clock.read()
        wall, cpu, queued = (now - then for now, then in zip(self._counted, before, strict=True))
        if self._fetches:
            self._counts.receiving += wall
            self._counts.receiving_cpu += cpu + queued
        self._fetches += change

    def _outcome(self, address: str, report: Report, memory: Array | None) -> Outcome:
        assert memory is not None
        if path := next(filter(os.path.exists, report.missing), None):
            raise FileChanged(
                f"{os.path.abspath(path)} is here, but the Dask worker {address} does not find it. "
                f"{SAME_FILES}"
            )
        outcome = report.outcome(memory)
        self._cluster.used.add(address)
        self._counts.busy += sum(batch.cost.wall for batch in outcome.batches)
        self._counts.received += report.size
        return outcome._replace(error=outcome.error and _on_worker(outcome.error, address))

    def _handle_death(self, task: Task, address: str, death: Death, idle_deaths: int) -> None:
        """Raises, unless the task is to be issued again."""
        circumstances, message = f" on the Dask worker {address} ({death.how})", None
        if death.status is not None:
            status = ProducerStatus.of(death.status)
            circumstances = f" on {status.activity(self._name)},{circumstances}"
            message = blame(task, status.sample, circumstances)
        elif idle_deaths >= KILLS_AT_START:
            message = f"Producers die as they start{circumstances}. Its log may say why."
        self._counts.restarts += 1
        self._cluster.notices.append(death_notice(circumstances))
        if message:
            raise ProducerError(message)


def _on_worker(error: BaseException, address: str) -> BaseException:
    if isinstance(error, ProducerError) and isinstance(error.__cause__, ModuleNotFoundError):
        error.args = (f"{error.args[0].splitlines()[0]}\n{SEND_MODULES}",)
    error.add_note(f"That was on the Dask worker {address}.")
    return error


def _of_dask(raised: Exception, task: Task) -> ProducerError:
    job = task.job
    assert isinstance(job, IndexedJob)
    more = f" to {job.batch + job.batches - 1}" * (job.batches > 1)
    batches = f"batch {job.batch}{more} in pass {job.pass_ + 1}"
    if isinstance(raised, KilledWorker):
        message = (
            f"{raised.allowed_failures + 1} Dask workers in a row died while they held {batches}. "
            "Their logs may say why. If they ran out of memory, give them more or lower "
            "batch_size. If they were pre-empted, raise distributed.scheduler.allowed-failures."
        )
    else:
        message = f"Dask could not build {batches}: {type(raised).__name__}: {raised}"
    error = ProducerError(message)
    error.__cause__ = raised
    return error
