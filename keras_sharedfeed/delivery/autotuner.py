"""Measures a running dataset for its policy, and carries out what the policy decides."""

import math
import time
import weakref

from keras_sharedfeed.batches.batch import Batch, Cost
from keras_sharedfeed.measure.policy import MOST_WORKERS, Limits, Policy
from keras_sharedfeed.measure.throughput import ThroughputModel
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers.pool import Pool
from keras_sharedfeed.system import machine
from keras_sharedfeed.system.launchers import local_ranks

_WINDOW_SECONDS = 0.2
_LEAST_BATCHES = 4
_SURVEY_SECONDS = 5.0  # between two looks at the machine
_FIRST_WORKERS = 4
_NOTABLE_PAGING = 0.05
_PAGED_WINDOWS = 10  # in a row that are passed over, at most

_all: "weakref.WeakSet[Autotuner]" = weakref.WeakSet()


class Autotuner:
    def __init__(self, settings: Settings, workers: int | None) -> None:
        """`workers` is None if it is free to choose them."""
        self._settings, fixed = settings, workers is not None
        self.cores = machine.cores()
        if workers is None:
            workers = max(1, min(_FIRST_WORKERS, math.floor(self.cores), self._places()))
        self.policy = Policy(workers, fixed=fixed)
        self.largest = 0  # bytes, of any batch so far
        self.transform_seconds = 0.0  # of the latest batch
        self.span = 1  # batches in the latest task
        self._free: int | None = None
        self._surveyed = self._closed = self._cores_taken = 0.0
        self._producer_bytes = 0
        self._window: _Window | None = None
        self._settling, self._paged = True, 0
        _all.add(self)

    def weigh(self, batch: Batch) -> None:
        """Called before the next batches are asked for."""
        self.largest = max(self.largest, batch.nbytes)
        self.transform_seconds = batch.cost.transform

    def affordable(self) -> int | None:
        """How many batches fit in `max_bytes`. None until the size of one is known."""
        if not self.largest:
            return None
        if self._free is None:
            self._free = machine.free_memory() // local_ranks()
        return max(1, (self._settings.max_bytes or self._free // 4) // self.largest)

    def is_short_of_bytes(self) -> bool:
        return (self.affordable() or math.inf) < (self._settings.capacity or self.policy.depth)

    def note(self, asked: float, wait: float, cost: Cost, pools: list[Pool]) -> None:
        """A batch has been delivered."""
        now, window = asked + wait, self._window
        if window is None:
            self._window = _Window(now)
            return
        window.add(asked, now, cost)
        enough = max(_LEAST_BATCHES, 2 * self.policy.workers * self.span)
        if window.batches < enough:
            return
        # The first batches of a new producer are slow, and those in the queue tell of the past.
        starting = any(pool.is_starting() for pool in pools)
        # New slots, if taken for jitter, would call for a deeper queue, and so for new slots.
        paging = window.paging > _NOTABLE_PAGING * (now - window.began)
        self._paged = self._paged + 1 if paging else 0
        if starting or self._settling or 0 < self._paged < _PAGED_WINDOWS:
            self._window, self._settling = _Window(now), starting
        elif now - window.began >= _WINDOW_SECONDS:
            self._window = _Window(now)
            self._decide(now, window, pools)

    def _places(self) -> int:
        return self._settings.capacity or MOST_WORKERS

    def _decide(self, now: float, window: "_Window", pools: list[Pool]) -> None:
        policy, load, before = self.policy, window.load(), self.policy.workers
        if now - self._surveyed > _SURVEY_SECONDS:
            self._survey(now, pools)
        assert self._free is not None
        others = sum(t._cores_taken for t in _all if t is not self and t._closed > window.began)
        self._closed, self._cores_taken = now, load.cpu / load.period
        by_memory = self._free // 2 // max(1, self._producer_bytes)
        limits = Limits(
            max(self.cores - others, min(1.0, self.cores)),
            min(self._places(), self.affordable() or 1, by_memory),
            max(pool.start_seconds() for pool in pools),
        )
        policy.update(now, load, limits, self.span)
        if policy.workers != before:
            pools[0].size, self._settling, self._surveyed = policy.workers, True, 0.0

    def _survey(self, now: float, pools: list[Pool]) -> None:
        """What this dataset holds already counts as free to it."""
        held = [size for pool in pools for size in pool.private_memory()]
        queue = min(self.policy.depth * self.span, self.affordable() or 0) * self.largest
        self._free = machine.free_memory() // local_ranks() + sum(held) + queue
        self._producer_bytes = max(held, default=0)
        self._surveyed, self.cores = now, machine.cores()


class _Window:
    """Some consecutive batches."""

    def __init__(self, now: float) -> None:
        self.began = self._last = now
        self._cpu_before = time.process_time()
        self.batches = 0
        self._steps = self._longest_step = self._wait = self.paging = 0.0
        self._build = self._cpu = self._queued = self._slowest = 0.0

    def add(self, asked: float, now: float, cost: Cost) -> None:
        step, self._last = max(0.0, asked - self._last), now
        self.batches += 1
        self._steps += step
        self._wait += now - asked
        self._build += cost.wall
        self._cpu += cost.cpu
        self._queued += cost.queued
        self.paging += cost.paging
        if step > self._longest_step:
            self._longest_step = step
        if cost.wall > self._slowest:
            self._slowest = cost.wall

    def load(self) -> ThroughputModel:
        """The longest step is left out: it may hold tracing, validation or a checkpoint."""
        count = self.batches
        step = (self._steps - self._longest_step) / (count - 1)
        cpu = (time.process_time() - self._cpu_before) * step / max(self._steps, 1e-9)
        build = self._build / count, self._cpu / count, self._queued / count
        return ThroughputModel(step, self._wait / count, cpu, *build, self._slowest)
