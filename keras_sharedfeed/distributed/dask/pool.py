"""The pool whose producers are on a Dask cluster: the part that runs in the trainer's thread."""

import asyncio
import itertools
import math
import time
from collections.abc import Sequence
from typing import cast

from distributed import Client

from keras_sharedfeed.batches.batch import Batch, Cost
from keras_sharedfeed.distributed.dask.cluster import Cluster, ClusterLost, Holder
from keras_sharedfeed.distributed.dask.dispatcher import Dispatcher
from keras_sharedfeed.distributed.dask.environment import Environment
from keras_sharedfeed.distributed.dask.messages import Activity, Key
from keras_sharedfeed.distributed.dask.shipment import Shipment
from keras_sharedfeed.errors import BadValue, warn
from keras_sharedfeed.measure.counters import ProducerTotals
from keras_sharedfeed.measure.meter import ProducerStatus
from keras_sharedfeed.measure.watchdog import Watchdog
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers.autotuner import QUICK_TASK_BYTES, TASK_BYTES, Autotuner
from keras_sharedfeed.producers.contents import Contents
from keras_sharedfeed.producers.executor import Executor
from keras_sharedfeed.producers.jobs import IndexedJob, Job, Outcome
from keras_sharedfeed.producers.pool import Pool, ProducerInfo, Task
from keras_sharedfeed.sources.source import AnySource

_ANSWER_SECONDS = 3.0  # A scheduler or a worker that takes longer counts as silent.
_CLOSE_SECONDS = 10.0
_NO_WORKERS = "The Dask cluster at {} has no workers. Start some, as `cluster.scale(4)` does."
# On a Dask cluster a task costs the trainer and the scheduler some milliseconds each. So it should
# keep its producer for a while, and all tasks together should not come too often.
_TASK_SECONDS = 0.05, 0.25, 2.0  # These are the least, the usual and the most.
_TASKS_A_SECOND = 20
_MOST_TASK_SIZE = 256
_TASKS_A_PRODUCER = 3  # One is being built, one waits at the worker, and one is on its way back.


class _ClusterAutotuner(Autotuner):
    """The cluster decides how many producers there are. This sizes the tasks and the queue."""

    _build_seconds = 0.0  # The latest batch took this long.

    def weigh(self, batch: Batch) -> None:
        super().weigh(batch)
        self._build_seconds = batch.cost.wall

    def _wanted_task_size(self, cheapest: int, length: int) -> int:
        if not self._largest:
            return 1
        size, build = self._size(), max(self._build_seconds, 1e-9)
        least, usual, most = _TASK_SECONDS
        most = min(most, (self._settings.timeout or math.inf) / 4)
        # A short pass is spread over all the producers.
        seconds = min(max(usual, size / _TASKS_A_SECOND), max(least, length * build / size))
        quick = min(math.ceil(seconds / build), QUICK_TASK_BYTES // self._largest, _MOST_TASK_SIZE)
        return max(1, min(max(cheapest, quick), TASK_BYTES // self._largest, int(most / build)))

    def capacity(self, task_size: int = 1, taken: int = 0, *, burst: int, at_first: int) -> int:
        self.policy.depth = _TASKS_A_PRODUCER * self._size() + 1
        return super().capacity(task_size, taken, burst=burst, at_first=at_first)

    def note(self, wait: float, cost: Cost, burst: int) -> None:
        pass

    def _size(self) -> int:
        return max(1, sum(pool.size for pool in self._pools))


class Dask(Executor):
    """Runs producers as processes on the workers of the Dask client that is `executor`."""

    has_copies = is_remote = True
    autotuner = _ClusterAutotuner

    def __init__(self, source: AnySource, settings: Settings, counts: ProducerTotals) -> None:
        super().__init__(source, settings, counts)
        if not source.traits.is_indexed:
            raise BadValue(
                "A Dask client as executor needs an indexed source, of which any worker can build "
                "any batch, but this one is a stream. Drop executor, pass what the stream reads "
                "from, or store its items with sf.write_shards."
            )
        if cast(Client, settings.executor).asynchronous:
            raise BadValue(
                "executor must be a client with an event loop of its own, since training would "
                "block that of an asynchronous one. Make one without asynchronous=True."
            )

    def new_pool(self, contents: Contents) -> Pool:
        return _DaskPool(self._source, self._settings, self._counts, contents)


class _DaskPool(Pool):
    """Submits a Dask task for each job, and explains those that are late."""

    def __init__(
        self, source: AnySource, settings: Settings, counts: ProducerTotals, contents: Contents
    ) -> None:
        super().__init__(source, settings)
        self._client = client = cast(Client, settings.executor)
        self._cluster = cluster = Cluster(client, settings.workers, counts)
        if loss := cluster.loss():
            raise loss
        self._counts = counts
        environment, has_hooks = Environment.capture(), source.traits.has_hooks
        self._transforms = Shipment(client, settings.for_producers(), "transform", environment)
        first = None if has_hooks else Shipment.of_source(client, source, contents, self)
        self._fixed = [*filter(None, [self._transforms, first])]
        self._published: dict[int, Shipment] = {}
        self._versions = itertools.count()
        self._dispatcher = Dispatcher(
            cluster, self._transforms, first, source.name, settings.workers, counts
        )
        self._has_warned = False
        # This is an overdue task, and the batch that it was last on.
        self._reached: tuple[Task, int] | None = None

    def start(self) -> None:
        """The first tasks should be enough for all the workers, so they are counted first."""
        self._cluster.spawn(self._cluster.survey())
        self._cluster.is_known.wait(_ANSWER_SECONDS)
        self.poll()

    def submit(self, job: Job) -> Task:
        assert isinstance(job, IndexedJob)
        published = self._published[job.source_version] if job.source_version >= 0 else None
        self._cluster.spawn(self._run(task := Task(job), published))
        return task

    def cancel(self, tasks: Sequence[Task]) -> None:
        super().cancel(tasks)
        self._cluster.spawn(self._dispatcher.withdraw([*tasks]))

    def poll(self) -> None:
        self.size = self._cluster.size

    def collect(self, task: Task, max_lent: int) -> Outcome:
        try:
            outcome = super().collect(task, max_lent)
            if isinstance(outcome.error, ClusterLost):
                raise outcome.error
        except ClusterLost:
            for shipment in self._fixed:
                # The scheduler drops them, so no new dataset may use them.
                shipment.is_gone = True
            raise
        notices = self._cluster.notices
        news = (notices.pop(0) for _ in range(len(notices)))
        return outcome._replace(notices=(*outcome.notices, *news))

    def publish(self, *, source: bool, transforms: bool) -> int | None:
        """A worker keeps an older copy for as long as a task is running on it."""
        if transforms:  # Their shipment is what a worker knows this pool by.
            return None
        for old, shipment in [*self._published.items()]:
            shipment.leave(self)
            self._cluster.spawn(self._remove(old, shipment))
        version = next(self._versions)
        self._published[version] = Shipment(self._client, (None, self._source), "source")
        return version

    def producers(self) -> list[ProducerInfo]:
        """Describes all producers as one, with the seconds that the next survey will count."""
        cluster = self._cluster
        return [ProducerInfo(0.0, cluster.size * (time.perf_counter() - cluster.surveyed))]

    def close(self) -> None:
        super().close()
        self._cluster.is_closed = True
        shipments = [*self._fixed, *self._published.copy().values()]
        for shipment in shipments:
            shipment.leave(self)
        began = time.perf_counter()
        self._cluster.wait_for(self._clear(shipments), _CLOSE_SECONDS)
        self._dispatcher.memory.close()
        self._fixed, self._published = [], {}
        if time.perf_counter() - began >= _CLOSE_SECONDS:
            warn(
                f"The Dask cluster has not confirmed within {_CLOSE_SECONDS:.0f} s that it has "
                "dropped the dataset. A worker or the scheduler is slow, and will do so later."
            )

    async def _run(self, task: Task, published: Shipment | None) -> None:
        self._finish(task, await self._dispatcher.build(task, published))

    async def _remove(self, version: int, shipment: Shipment) -> None:
        await shipment.remove_if_gone()
        self._published.pop(version, None)

    async def _clear(self, shipments: list[Shipment]) -> None:
        await self._dispatcher.withdraw([*self._dispatcher.futures])
        await asyncio.gather(*(shipment.remove_if_gone() for shipment in shipments))
        await self._dispatcher.drain()

    def _look_after(self, task: Task, watchdog: Watchdog) -> None:
        cluster = self._cluster
        if loss := cluster.loss():
            raise loss
        # Later, it is most often a worker that restarts. The watchdog tells if it is not.
        if cluster.threads == {} and not (self._has_warned or self._counts.received):
            self._has_warned = True
            warn(f"Waiting for a batch. {_NO_WORKERS.format(cluster.address)}")
        watchdog.check(excuse=lambda: self._is_getting_on(task) or task.done)

    def _is_getting_on(self, task: Task) -> bool:
        """Whether it is late only through a start, or through having several batches."""
        if self._is_silent() or not self._cluster.threads:
            return False
        if self._unsent(task):
            return True
        holder = self._holder(task, with_stack=False)
        ready_for, status, _ = (holder and holder.activity) or Activity()
        if ready_for is None:  # The very first task may need a moment to reach a producer.
            return any(time.perf_counter() < one.sent_at + _ANSWER_SECONDS for one in self._fixed)
        assert isinstance(task.job, IndexedJob)
        batch = ProducerStatus.of(status).batch if status else task.job.batch
        before, self._reached = self._reached, (task, batch)
        has_moved = batch != task.job.batch and self._reached != before
        return has_moved or ready_for < (self._settings.timeout or 0)

    def _explain(self, task: Task) -> str:
        cluster = self._cluster
        if self._is_silent():
            silent = time.perf_counter() - cluster.surveyed
            return f"The Dask scheduler at {cluster.address} has not answered for {silent:.0f} s."
        if not cluster.threads:
            return _NO_WORKERS.format(cluster.address)
        if unsent := self._unsent(task):
            return f"The {unsent} is still on its way to the Dask workers, or one does not answer."
        if task not in self._dispatcher.futures:
            return "The batch is on its way from a Dask worker, or waits for its turn."
        if (holder := self._holder(task, with_stack=True)) is None:
            return "The task waits for a Dask worker. All are busy, or paused for lack of memory."
        worker = f"The Dask worker {holder.address}"
        if holder.activity is None:
            return (
                f"{worker} has the task, and does not answer. Dask gives up on it after "
                "distributed.scheduler.worker-ttl."
            )
        if (status := holder.activity.status) is None:
            return f"{worker} is starting a producer, or is busy with other tasks."
        doing = ProducerStatus.of(status).activity(self._source.name)
        return f"{worker} is on {doing}:\n{holder.activity.stack}"

    def _is_silent(self) -> bool:
        return time.perf_counter() - self._cluster.surveyed > _ANSWER_SECONDS

    def _unsent(self, task: Task) -> str | None:
        assert isinstance(task.job, IndexedJob)
        needed = filter(None, [*self._fixed, self._published.get(task.job.source_version)])
        return next((shipment.what for shipment in needed if shipment.sent_at == math.inf), None)

    def _holder(self, task: Task, *, with_stack: bool) -> Holder | None:
        if (future := self._dispatcher.futures.get(task)) is None:
            return None
        key, name = cast(Key, future.key), self._transforms.name
        asking = self._cluster.holder(name, key, _ANSWER_SECONDS, with_stack)
        return self._cluster.wait_for(asking, 2 * _ANSWER_SECONDS)
