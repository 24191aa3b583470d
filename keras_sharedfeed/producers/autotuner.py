"""Measures a running dataset for its policy, and carries out what the policy decides."""

import functools
import math
import time
import weakref
from dataclasses import replace

from keras_sharedfeed.batches.batch import Batch, Cost
from keras_sharedfeed.measure.cache_usage import promised_memory
from keras_sharedfeed.measure.counters import ProducerTotals
from keras_sharedfeed.measure.policy import MOST_WORKERS, Limits, Policy, ThroughputModel
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers.pool import Pool, ProducerInfo
from keras_sharedfeed.system import machine
from keras_sharedfeed.system.launchers import local_ranks

_WINDOW_SECONDS = 0.2
_LEAST_BATCHES = 4
_SURVEY_SECONDS = 5.0  # So long passes between two looks at the machine.
_FIRST_WORKERS = 4
TASK_BYTES, _TASK_SECONDS = 1 << 26, 0.5  # A task of several batches takes no more.
QUICK_TASK_BYTES = 1 << 23  # Beyond that, more slots cost more than fewer wake-ups save.
_NOTABLE_PAGING = 0.05
_PAGED_WINDOWS = 10  # At most so many in a row are passed over for their paging.

_all: "weakref.WeakSet[Autotuner]" = weakref.WeakSet()


class Autotuner:
    """Chooses one dataset's number of producers, the size of their tasks and the queue's depth."""

    def __init__(
        self, settings: Settings, pools: list[Pool], workers: int | None, *, shares_gil: bool
    ) -> None:
        """`pools` always holds those that run. `workers` is None if it is free to choose them."""
        self._settings, self._pools, self._shares_gil = settings, pools, shares_gil
        self._places, fixed = settings.capacity or MOST_WORKERS, workers is not None
        if workers is None:
            workers = max(1, min(_FIRST_WORKERS, math.floor(self.cores), self._places))
        self.policy = Policy(workers, fixed=fixed)
        self._task_size = 1  # The latest task was planned with so many batches.
        self._largest = 0  # These are the bytes of the largest batch so far.
        self._transform_seconds = 0.0  # The latest batch's transform took this long.
        self.free: int | None = None  # These are bytes: see `_survey_memory`.
        self.decided = 0.0  # This is the time of its last decision.
        self.cores_taken = 0.0  # Its producers were using so many cores then.
        self._surveyed = 0.0
        self._producer_bytes = 0
        self._window: _Window | None = None
        self._settling, self._paged = True, 0
        _all.add(self)

    @functools.cached_property
    def cores(self) -> float:
        return machine.cores()

    def weigh(self, batch: Batch) -> None:
        """Learns the size of a batch, before the next ones are asked for."""
        self._largest = max(self._largest, batch.nbytes)
        self._transform_seconds = batch.cost.transform

    def plan_task(
        self, most: int, cheapest: int, size: int, taken: int, burst: int
    ) -> tuple[int, int]:
        """Returns the batches for an indexed source's next task, and its reader's capacity.

        Args:
            most: The most batches that a task can have, which are those of its pass.
            cheapest: The batches that the source reads at once.
            size: The number of producers.
            taken: The batches that other readers have asked for.
            burst: The batches that the consumer takes at once.
        """
        task_size = min(most, self._wanted_task_size(cheapest, most))
        capacity = self.capacity(task_size, taken, burst=burst, at_first=size)
        self._task_size = max(1, min(task_size, capacity // (size + 1)))
        return self._task_size, capacity

    def _wanted_task_size(self, cheapest: int, length: int) -> int:
        if not self._largest or self._settings.sampler is not None:
            return 1
        by_time = int(_TASK_SECONDS / max(self._transform_seconds, 1e-9))
        quick = min(self.policy.task_size, QUICK_TASK_BYTES // self._largest)
        wanted = cheapest if cheapest > 1 else quick
        return max(1, min(wanted, TASK_BYTES // self._largest, by_time))

    def capacity(self, task_size: int = 1, taken: int = 0, *, burst: int, at_first: int) -> int:
        """Returns the batches that a reader may have ready or coming, if others have `taken`."""
        wanted = self._settings.capacity or self.policy.depth * task_size + burst - 1
        affordable = self._affordable()
        if affordable is None:
            return min(wanted, at_first) if self._settings.max_bytes is None else 1
        return max(1, min(wanted, affordable - taken))

    def describe(self, totals: ProducerTotals) -> ProducerTotals:
        """Returns the totals with what it knows of the machine, and of the room to grow."""
        wanted = self._settings.capacity or self.policy.depth
        return replace(
            totals,
            trainer_cpu=time.process_time(),
            cores=self.cores,
            free_memory=self.free or 0,
            held=self.policy.held,
            short_of_bytes=(self._affordable() or math.inf) < wanted,
        )

    def note(self, wait: float, cost: Cost, burst: int) -> None:
        """A batch has been delivered, and the device had waited so long for it."""
        pools = self._pools
        if not (pools and pools[0].size):
            return
        now, window = time.perf_counter(), self._window
        if window is None:
            self._window = _Window(now)
            return
        window.add(now - wait, now, cost)
        enough = max(_LEAST_BATCHES, 2 * self.policy.workers * self._task_size, 4 * burst)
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
        """Returns how many batches fit in `max_bytes`, or None until the size of one is known."""
        if not self._largest:
            return None
        free = self._survey_memory(queued=0) if self.free is None else self.free
        return max(1, (self._settings.max_bytes or free // 4) // self._largest)

    def _survey_memory(self, queued: int) -> int:
        """This trainer's share of what caches will leave free, and what the dataset holds."""
        held = [machine.private_memory(p.pid) for p in self._producers() if p.pid]
        share = max(0, machine.free_memory() // local_ranks() - promised_memory())
        self.free = share + sum(held) + queued * self._largest
        self._producer_bytes = max(held, default=0)
        return self.free

    def _decide(self, now: float, window: "_Window") -> None:
        policy, load, before = self.policy, window.load(self._shares_gil), self.policy.workers
        if now - self._surveyed > _SURVEY_SECONDS:
            self._survey_memory(queued=min(policy.depth * self._task_size, self._affordable() or 0))
            self._surveyed, self.cores = now, machine.cores()
        assert self.free is not None
        others = sum(t.cores_taken for t in _all if t is not self and t.decided > window.began)
        self.decided, self.cores_taken = now, load.cpu / load.period
        by_memory = self.free // 2 // max(1, self._producer_bytes)
        limits = Limits(
            max(self.cores - others, min(1.0, self.cores)),
            min(self._places, self._affordable() or 1, by_memory),
            max((p.start_seconds or 0.0 for p in self._producers()), default=0.0),
        )
        policy.update(now, load, limits, self._task_size)
        if policy.workers != before:
            self._pools[0].resize(policy.workers)
            self._settling, self._surveyed = True, 0.0

    def _producers(self) -> list[ProducerInfo]:
        return [producer for pool in self._pools for producer in pool.producers()]


class _Window:
    """The sums over some consecutive batches, from which one decision is made."""

    def __init__(self, now: float) -> None:
        self.began = self._last = now
        self._cpu_before = time.process_time()
        self.batches = 0
        self.cost = Cost()
        self._steps = self._longest_step = self._wait = self._slowest = 0.0

    def add(self, asked: float, now: float, cost: Cost) -> None:
        step, self._last = max(0.0, asked - self._last), now
        self.batches += 1
        self.cost = self.cost.plus(cost)
        self._steps += step
        self._wait += now - asked
        self._longest_step = max(self._longest_step, step)
        self._slowest = max(self._slowest, cost.wall)

    def load(self, shares_gil: bool) -> ThroughputModel:
        """The longest step is left out: it may hold tracing, validation or a checkpoint."""
        count = self.batches
        step = (self._steps - self._longest_step) / (count - 1)
        own_cpu = max(0.0, time.process_time() - self._cpu_before - self.cost.cpu * shares_gil)
        cpu = own_cpu * step / max(self._steps, 1e-9)
        built = (seconds / count for seconds in (self.cost.wall, self.cost.cpu, self.cost.queued))
        return ThroughputModel._make([step, self._wait / count, cpu, *built, self._slowest])
