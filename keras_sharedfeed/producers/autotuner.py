"""Measures a running dataset for its policy, and carries out what the policy decides."""

import functools
import math
import time
import weakref

from keras_sharedfeed.batches.batch import Batch, Cost
from keras_sharedfeed.measure.policy import MOST_WORKERS, Limits, Policy
from keras_sharedfeed.measure.throughput import ThroughputModel
from keras_sharedfeed.producers.pools import Pools
from keras_sharedfeed.sources.cache.cached import promised_memory
from keras_sharedfeed.system import machine
from keras_sharedfeed.system.launchers import local_ranks

_WINDOW_SECONDS = 0.2
_LEAST_BATCHES = 4
_SURVEY_SECONDS = 5.0  # between two looks at the machine
_FIRST_WORKERS = 4
_TASK_BYTES, _TASK_SECONDS = 1 << 26, 0.5  # at most, for a task of several batches
_QUICK_TASK_BYTES = 1 << 23  # beyond that, more slots cost more than fewer wake-ups save
# On a Dask cluster a task costs the trainer and the scheduler some milliseconds each. So it should
# keep its producer for a while, and all tasks together should not come too often.
_DASK_TASK_SECONDS = 0.05, 0.25, 2.0  # the least, the usual and the most
_DASK_TASKS_A_SECOND = 20
_DASK_MOST_SPAN = 256
_DASK_TASKS_A_PRODUCER = 3  # one being built, one waiting at the worker and one on its way back
_NOTABLE_PAGING = 0.05
_PAGED_WINDOWS = 10  # in a row that are passed over, at most

_all: "weakref.WeakSet[Autotuner]" = weakref.WeakSet()


class Autotuner:
    def __init__(self, pools: Pools, workers: int | None) -> None:
        """`workers` is None if it is free to choose them."""
        self._settings, self._pools, fixed = pools.settings, pools, workers is not None
        self._places = pools.settings.capacity or MOST_WORKERS
        if workers is None:
            workers = max(1, min(_FIRST_WORKERS, math.floor(self.cores), self._places))
        self.policy = Policy(workers, fixed=fixed)
        self.span = 1  # batches in the latest task
        self.burst = 1  # batches that the consumer takes at once
        self._largest = 0  # bytes, of any batch so far
        self._transform_seconds = 0.0  # of the latest batch
        self.free: int | None = None  # bytes: see `_survey_memory`
        self.decided = self.cores_taken = 0.0  # when it last did, and its producers' use by then
        self._surveyed = 0.0
        self._producer_bytes = 0
        self._window: _Window | None = None
        self._settling, self._paged = True, 0
        _all.add(self)

    @functools.cached_property
    def cores(self) -> float:
        return machine.cores()

    def weigh(self, batch: Batch) -> None:
        """Called before the next batches are asked for."""
        self._largest = max(self._largest, batch.nbytes)
        self._transform_seconds = batch.cost.transform

    def wanted_span(self, cheapest: int, length: int) -> int:
        """Batches for one task, if the source reads `cheapest` at once and a pass has `length`."""
        if not self._largest or self._settings.sampler is not None:
            return 1
        by_time = int(_TASK_SECONDS / max(self._transform_seconds, 1e-9))
        quick = min(self.policy.span, _QUICK_TASK_BYTES // self._largest)
        wanted = cheapest if cheapest > 1 else quick
        return max(1, min(wanted, _TASK_BYTES // self._largest, by_time))

    def capacity(self, span: int = 1, taken: int = 0, *, at_first: int) -> int:
        """Batches that one reader may have ready or being built, if others have `taken` some."""
        wanted = self._settings.capacity or self.policy.depth * span + self.burst - 1
        affordable = self._affordable()
        if affordable is None:
            return min(wanted, at_first) if self._settings.max_bytes is None else 1
        return max(1, min(wanted, affordable - taken))

    def is_short_of_bytes(self) -> bool:
        return (self._affordable() or math.inf) < (self._settings.capacity or self.policy.depth)

    def note(self, wait: float, cost: Cost) -> None:
        """A batch has been delivered, and the device had waited so long for it."""
        pools = self._pools.running
        if not (pools and pools[0].size):
            return
        now, window = time.perf_counter(), self._window
        if window is None:
            self._window = _Window(now)
            return
        window.add(now - wait, now, cost)
        enough = max(_LEAST_BATCHES, 2 * self.policy.workers * self.span, 4 * self.burst)
        if window.batches < enough:
            return
        # The first batches of a new producer are slow, and those in the queue tell of the past.
        is_due = now - window.began >= _WINDOW_SECONDS
        starting = (is_due or self._settling) and any(pool.is_starting() for pool in pools)
        # New slots, if taken for jitter, would call for a deeper queue, and so for new slots.
        paging = window.cost.paging > _NOTABLE_PAGING * (now - window.began)
        self._paged = self._paged + 1 if paging else 0
        if starting or self._settling or 0 < self._paged < _PAGED_WINDOWS:
            self._window, self._settling = _Window(now), starting
        elif is_due:
            self._window = _Window(now)
            self._decide(now, window)

    def _affordable(self) -> int | None:
        """How many batches fit in `max_bytes`. None until the size of one is known."""
        if not self._largest:
            return None
        free = self._survey_memory(queued=0) if self.free is None else self.free
        return max(1, (self._settings.max_bytes or free // 4) // self._largest)

    def _survey_memory(self, queued: int) -> int:
        """This trainer's share of what caches will leave free, and what the dataset holds."""
        held = [machine.private_memory(p.pid) for p in self._pools.producers() if p.pid]
        share = max(0, machine.free_memory() // local_ranks() - promised_memory())
        self.free = share + sum(held) + queued * self._largest
        self._producer_bytes = max(held, default=0)
        return self.free

    def _decide(self, now: float, window: "_Window") -> None:
        policy, load, before = (
            self.policy,
            window.load(self._settings.in_threads),
            self.policy.workers,
        )
        if now - self._surveyed > _SURVEY_SECONDS:
            self._survey_memory(queued=min(policy.depth * self.span, self._affordable() or 0))
            self._surveyed, self.cores = now, machine.cores()
        assert self.free is not None
        others = sum(t.cores_taken for t in _all if t is not self and t.decided > window.began)
        self.decided, self.cores_taken = now, load.cpu / load.period
        by_memory = self.free // 2 // max(1, self._producer_bytes)
        limits = Limits(
            max(self.cores - others, min(1.0, self.cores)),
            min(self._places, self._affordable() or 1, by_memory),
            max((p.start_seconds or 0.0 for p in self._pools.producers()), default=0.0),
        )
        policy.update(now, load, limits, self.span)
        if policy.workers != before:
            self._pools.running[0].size, self._settling, self._surveyed = policy.workers, True, 0.0


class ClusterAutotuner(Autotuner):
    """The cluster decides how many producers there are. This sizes the tasks and the queue."""

    _build_seconds = 0.0  # of a batch, lately

    def weigh(self, batch: Batch) -> None:
        super().weigh(batch)
        self._build_seconds = batch.cost.wall

    def wanted_span(self, cheapest: int, length: int) -> int:
        if not self._largest:
            return 1
        size, build = self._size(), max(self._build_seconds, 1e-9)
        least, usual, most = _DASK_TASK_SECONDS
        most = min(most, (self._settings.timeout or math.inf) / 4)
        # A short pass is spread over all the producers.
        seconds = min(max(usual, size / _DASK_TASKS_A_SECOND), max(least, length * build / size))
        quick = min(math.ceil(seconds / build), _QUICK_TASK_BYTES // self._largest, _DASK_MOST_SPAN)
        return max(1, min(max(cheapest, quick), _TASK_BYTES // self._largest, int(most / build)))

    def capacity(self, span: int = 1, taken: int = 0, *, at_first: int) -> int:
        self.policy.depth = _DASK_TASKS_A_PRODUCER * self._size() + 1
        return super().capacity(span, taken, at_first=at_first)

    def note(self, wait: float, cost: Cost) -> None:
        pass

    def _size(self) -> int:
        return max(1, sum(pool.size for pool in self._pools.running))


class _Window:
    """Some consecutive batches."""

    def __init__(self, now: float) -> None:
        self.began = self._last = now
        self._cpu_before = time.process_time()
        self.batches = 0
        self.cost = Cost()  # their sum
        self._steps = self._longest_step = self._wait = self._slowest = 0.0

    def add(self, asked: float, now: float, cost: Cost) -> None:
        step, self._last = max(0.0, asked - self._last), now
        self.batches += 1
        self.cost = self.cost.plus(cost)
        self._steps += step
        self._wait += now - asked
        self._longest_step = max(self._longest_step, step)
        self._slowest = max(self._slowest, cost.wall)

    def load(self, in_threads: bool) -> ThroughputModel:
        """The longest step is left out: it may hold tracing, validation or a checkpoint."""
        count = self.batches
        step = (self._steps - self._longest_step) / (count - 1)
        own_cpu = max(0.0, time.process_time() - self._cpu_before - self.cost.cpu * in_threads)
        cpu = own_cpu * step / max(self._steps, 1e-9)
        build = [seconds / count for seconds in self.cost[:3]]  # wall, cpu and queued
        return ThroughputModel._make([step, self._wait / count, cpu, *build, self._slowest])
