"""A SharedQueue as a source. It is read when a step asks, and no sooner.

A buffer of our own would hide the queue's fill, add to the age, and take batches that another
reader could have had. So transforms run in the trainer: the programs that put are the producers.
"""

import contextlib
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.errors import BadBatch, BadValue, HostUnreachable, QueueFinished
from keras_sharedfeed.measure.counters import ProducerTotals, QueueFill
from keras_sharedfeed.measure.watchdog import Watchdog
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.queues.shared_queue import SharedQueue, failover_of, give_back
from keras_sharedfeed.sources.source import Backlog, Division, Iteration, Location, Stream, Traits

_WAIT_SECONDS = 2.0


class QueueSource(Stream):
    """Stands for the queue until a dataset makes its own `QueueBacklog` of it."""

    def __init__(self, queue: SharedQueue) -> None:
        self.queue, remote = queue, failover_of(queue).endpoints[0].address
        location = Location.REMOTE_QUEUE if remote else Location.LOCAL_QUEUE
        self.traits = Traits(Division.BY_WORKER, location, "batch")

    def check(self, settings: Settings) -> None:
        for name in (
            "shuffle",
            "shuffle_buffer",
            "sampler",
            "workers",
            "executor",
            "capacity",
            "max_bytes",
        ):
            if getattr(settings, name):
                raise BadValue(
                    f"{name} cannot apply to a SharedQueue, which is read directly. Drop it: the "
                    "queue has its own order, capacity and max_bytes, and its own producers."
                )

    def items(self, iteration: Iteration) -> Iterator[Any]:
        with contextlib.suppress(QueueFinished):
            while True:
                yield self.queue.get()

    def backlog(self, settings: Settings, counts: ProducerTotals) -> Backlog:
        return QueueBacklog(self, settings, counts)


class QueueBacklog(Backlog):
    """Cuts the queue's batches to `batch_size`. What is left over waits for the next reader."""

    def __init__(self, source: QueueSource, settings: Settings, counts: ProducerTotals) -> None:
        self._queue, self.traits = source.queue, source.traits
        self._settings, self._counts = settings, counts
        self._pieces: deque[Batch] = deque()
        self._aside: list[Batch] = []  # These make up the next batch.
        # These made up the batch before, which may not be delivered yet.
        self._latest: list[Batch] = []
        self._rows = settings.batch_size and settings.shard.batch_size(settings.batch_size)

    def name(self, index: int) -> str:
        return f"row {index} of a batch from the queue"

    def user_code(self) -> None:
        return None

    def wait(self, every_sample: bool) -> float:
        self._top_up(self._settings.age_limit(every_sample))
        pieces, wanted, aside = self._pieces, self._rows or 0, []
        if pieces and not self._rows:
            aside.append(pieces.popleft())
        while pieces and wanted:
            piece = pieces.popleft()
            if any(leaf.shape[:1] != (piece.rows,) for leaf in piece.leaves):
                raise BadBatch(
                    "To re-batch, every field must have one row for each sample. Drop batch_size."
                )
            if piece.rows > wanted:
                pieces.appendleft(piece.slice(wanted, piece.rows))
                piece = piece.slice(0, wanted)
            aside.append(piece)
            wanted -= piece.rows
        self._aside = [] if wanted and self._settings.drop_remainder and not every_sample else aside
        self._latest = [*self._aside]
        return min((piece.finished for piece in aside), default=0.0)

    def items(self, iteration: Iteration) -> Iterator[Any]:
        while self._aside:
            piece = self._aside.pop(0)
            if self._rows:
                rows = zip(*piece.leaves, strict=True)
                yield from (trees.unflatten(piece.tree, row) for row in rows)
            else:
                yield piece.value()

    def batches(self, iteration: Iteration, settings: Settings) -> Iterator[Batch] | None:
        return None if settings.works_on_samples else iter(self._joined, None)

    def is_spent(self) -> bool:
        return not self._pieces and (stats := self._queue.stats()).finished and not stats.size

    def close(self, *, peeked: bool) -> None:
        unused = [*(self._latest if peeked else ()), *self._pieces]
        self._latest, self._pieces = [], deque()
        give_back(self._queue, unused)

    def _joined(self) -> Batch | None:
        pieces, self._aside = self._aside, []
        if len(pieces) < 2:
            return next(iter(pieces), None)
        columns = list(zip(*(piece.leaves for piece in pieces), strict=True))
        for number, column in enumerate(columns):
            if len(shapes := {leaf.shape[1:] for leaf in column}) > 1:
                raise BadBatch(
                    f"Samples must agree in shape, but {trees.field_name(pieces[0].tree, number)} "
                    f"is {' and '.join(map(str, sorted(shapes)))} in the queue. Pass a pad_value "
                    "for it, or resize it in a transform."
                )
        return Batch.of(pieces[0].tree, [*map(np.concatenate, columns)])

    def _top_up(self, max_age: float | None) -> None:
        """Until there are rows enough for a batch, or the queue is finished."""
        settings, pieces, asked = self._settings, self._pieces, False
        dropped = self._counts.dropped
        watchdog = Watchdog(settings.timeout, lambda: self._explain(self._counts.dropped - dropped))
        with contextlib.suppress(QueueFinished):
            while True:
                for stale in [piece for piece in pieces if piece.is_older_than(max_age)]:
                    pieces.remove(stale)
                    self._counts.dropped += 1
                if sum(piece.rows for piece in pieces) >= (self._rows or 1):
                    return
                batch, fill = self._take(watchdog)
                self.fill, asked = self.fill if asked else fill, True
                if batch is not None and batch.rows:
                    pieces.append(batch)

    def _explain(self, dropped: int) -> str:
        if (failover := failover_of(self._queue)).is_silent():
            return failover.explain()
        if dropped:
            return (
                f"{dropped} batches came, but were dropped for being older than max_age="
                f"{self._settings.max_age:g} seconds. Raise max_age, or put batches sooner."
            )
        return f"Nothing is put into the queue {self._queue.name!r}."

    def _take(self, watchdog: Watchdog) -> tuple[Batch | None, QueueFill]:
        failover, timeout = failover_of(self._queue), self._settings.timeout
        unreachable_since = None
        while True:
            watchdog.check()
            try:
                return failover.take(min(_WAIT_SECONDS, timeout or _WAIT_SECONDS))
            except HostUnreachable:
                unreachable_since = unreachable_since or time.perf_counter() - _WAIT_SECONDS
                if time.perf_counter() - unreachable_since >= (timeout or failover.connect_seconds):
                    raise
