"""Stages wrap a cursor, or each other, behind the methods of `Batches`. Each adds one thing.

`Pipeline.open` puts them together. A cluster adds `Lockstep` around them all.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from keras_sharedfeed.batches.batch import Batch, Position
from keras_sharedfeed.batches.spec import BatchSpec
from keras_sharedfeed.delivery.cursor import Cursor
from keras_sharedfeed.delivery.position import Batches, Item
from keras_sharedfeed.measure.timer import StepTimer
from keras_sharedfeed.producers.pools import Pools


class Stage:
    """It hands every call on. A new stage overrides the methods that it has a part in."""

    def __init__(self, inner: Batches) -> None:
        self._inner = inner

    def begin_epoch(self) -> Position:
        return self._inner.begin_epoch()

    def take(self) -> Item:
        return self._inner.take()

    def peek(self) -> Batch | None:
        return self._inner.peek()

    def upcoming(self) -> Batch | None:
        return self._inner.upcoming()

    def pass_is_over(self) -> bool:
        return self._inner.pass_is_over()

    def end_epoch(self) -> None:
        self._inner.end_epoch()

    def is_spent(self) -> bool:
        return self._inner.is_spent()

    def close(self) -> None:
        self._inner.close()


class Measured(Stage):
    """Tells the timer and the autotuner of each batch: its wait, its age and the queue's fill."""

    def __init__(
        self, inner: Batches, cursor: Cursor, timer: StepTimer, pools: Pools, burst: int
    ) -> None:
        super().__init__(inner)
        self._cursor, self._timer, self._pools, self._burst = cursor, timer, pools, burst

    def take(self) -> Item:
        asked, timer = time.perf_counter(), self._timer
        preprocessed, pools = timer.preprocessing, self._pools
        pools.is_profiled = bool(timer.profiles) and timer.is_held_up
        if not self._cursor.poll():
            timer.timeline.watch()
        if isinstance(item := self._inner.take(), Batch):
            wait = timer.deliver(item, self._cursor.fill, asked).wait
            for_producers = max(0.0, wait - (timer.preprocessing - preprocessed))
            pools.autotuner.note(for_producers, item.cost, self._burst)
        if pools.profile:
            for profile in timer.profiles:
                profile.add(pools.profile)
            pools.profile.clear()
        return item


class Preprocessed(Stage):
    """Runs a model's own preprocessing on each batch, in a thread and one batch ahead.

    It stays in the trainer because it is part of the model, and may hold its variables.
    """

    def __init__(
        self, inner: Batches, function: Callable[[Batch], Batch], timer: StepTimer
    ) -> None:
        super().__init__(inner)
        self._function, self._timer = function, timer
        self._helper = ThreadPoolExecutor(1, "sharedfeed preprocessing")
        self._latest: tuple[Batch, Future[Batch]] | None = None

    def take(self) -> Item:
        if not isinstance(item := self._inner.take(), Batch):
            return item
        with self._timer.awaiting_preprocessor():
            started, self._latest = self._start(item), None
            return started.result()

    def peek(self) -> Batch | None:
        batch = self._inner.peek()
        return batch and self._start(batch).result()

    def upcoming(self) -> Batch | None:
        started = (batch := self._inner.upcoming()) and self._start(batch)
        return started.result() if started and started.done() and not started.exception() else None

    def _start(self, batch: Batch) -> Future[Batch]:
        """Starts on a batch once, however often it is asked for the same one in a row."""
        if self._latest is None or self._latest[0] is not batch:
            self._latest = batch, self._helper.submit(self._run, batch)
        return self._latest[1]

    def _run(self, batch: Batch) -> Batch:
        if batch.rows:
            made = self._function(batch)
        else:  # A shard's part of a short batch may be empty.
            made = self._function(BatchSpec.of(batch).zeros(1)).emptied()
        return replace(batch, tree=made.tree, leaves=made.leaves, nbytes=made.nbytes)
