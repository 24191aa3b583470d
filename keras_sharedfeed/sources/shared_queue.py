"""A SharedQueue as a source. It is read when a step asks, and no sooner.

A buffer of our own would hide the queue's fill, add to the age, and take batches that another
reader could have had. So transforms run in the trainer: the programs that put are the producers.
"""

import contextlib
import functools
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Allocate, Array, Batch
from keras_sharedfeed.delivery.pipeline import Pipeline
from keras_sharedfeed.delivery.reader import Reader
from keras_sharedfeed.errors import BadBatch, BadValue, HostUnreachable, QueueFinished
from keras_sharedfeed.measure.watchdog import Watchdog
from keras_sharedfeed.plan.order import Position
from keras_sharedfeed.plan.plan import ReadOptions
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers.builder import Builder
from keras_sharedfeed.producers.jobs import Job
from keras_sharedfeed.producers.status import ProducerStatus
from keras_sharedfeed.queues.shared_queue import SharedQueue, failover_of
from keras_sharedfeed.sources.source import Division, Location, Stream, Traits, Visit
from keras_sharedfeed.system.clock import Clock

_WAIT_SECONDS = 2.0


class QueueSource(Stream):
    def __init__(self, queue: SharedQueue) -> None:
        self.queue, remote = queue, failover_of(queue).endpoints[0].is_remote
        location = Location.REMOTE_QUEUE if remote else Location.LOCAL_QUEUE
        self.traits = Traits(Division.BY_WORKER, location, "batch")

    def check(self, settings: Settings) -> None:
        for name in ("shuffle", "shuffle_buffer", "sampler", "workers", "capacity", "max_bytes"):
            if getattr(settings, name):
                raise BadValue(
                    f"{name} cannot apply to a SharedQueue, which is read directly. Drop it: the "
                    "queue has its own order, capacity and max_bytes, and its own producers."
                )

    def items(self, visit: Visit) -> Iterator[Any]:
        with contextlib.suppress(QueueFinished):
            while True:
                yield self.queue.get()


class QueuePipeline(Pipeline[QueueSource]):
    def __init__(self, source: QueueSource, settings: Settings) -> None:
        super().__init__(source, settings, workers=0)
        # What has left the queue is kept for the next reader, since it cannot be read again.
        self.pieces: deque[Batch] = deque()
        self.peeked: deque[tuple[Batch | None, Position]] = deque()

    def length(self, route: ReadOptions, pass_: int) -> None:
        return None

    def check_picklable(self) -> None:
        """Nothing leaves this process."""

    def _reader(self, route: ReadOptions, start: Position) -> Reader:
        return QueueReader(self, route, start)


class QueueReader(Reader):
    def __init__(self, pipeline: QueuePipeline, route: ReadOptions, start: Position) -> None:
        super().__init__(pipeline, route, start)
        self._queue, self._pieces, self._peeked = (
            pipeline.source.queue,
            pipeline.pieces,
            pipeline.peeked,
        )
        self._builder = _Rebatcher(pipeline.settings, ProducerStatus())
        self._clock = Clock(time.thread_time)
        self._asked = False
        size = pipeline.settings.batch_size
        self._rows = size and max(1, len(range(*pipeline.settings.shard.bounds(size))))

    def is_spent(self) -> bool:
        if self._pieces or any(batch for batch, _ in self._peeked):
            return False
        stats = self._queue.stats()
        return stats.finished and not stats.size

    def examples(self, most: int) -> list[Batch]:
        return [batch.emptied()] if (batch := self.peek()) else []

    def _release(self) -> None:
        pass

    def _look(self) -> None:
        self._asked = False  # the level comes with the queue's next answer

    def _next(self) -> Batch | None:
        pass_, count = self._cursor
        pieces = self._gather() if count != self.route.limit else []
        if not pieces:
            self._cursor = Position(0 if self.route.rewind else pass_ + 1)
            return None
        self._cursor = Position(pass_, count + 1)
        self._builder.pieces = pieces
        with self._builder.keeping_random_state():
            job = Job(pass_, count, every_sample=self.route.every_sample)
            batches, error, _ = self._builder.run(job, None, self._clock)
        if error is not None:
            raise error
        batches[0].finished = min(piece.finished for piece in pieces)
        return batches[0]

    def _gather(self) -> list[Batch]:
        """One of the queue's batches, or as many rows of them as `batch_size` asks for."""
        settings, pieces, wanted = self._pipeline.settings, self._pieces, self._rows or 1
        watchdog = Watchdog(
            settings.timeout, lambda: f"Nothing is put into the queue {self._queue.name!r}."
        )
        with contextlib.suppress(QueueFinished):
            while True:
                for stale in [piece for piece in pieces if self._is_stale(piece)]:
                    pieces.remove(stale)
                    self._pipeline.counts.dropped += 1
                if sum(piece.rows for piece in pieces) >= wanted:
                    break
                pieces.append(self._fetch(watchdog))
        if not self._rows:
            return [pieces.popleft()] if pieces else []
        taken: list[Batch] = []
        while pieces and wanted:
            piece = pieces.popleft()
            if piece.rows > wanted:
                pieces.appendleft(piece.slice(wanted, piece.rows))
                piece = piece.slice(0, wanted)
            taken.append(piece)
            wanted -= piece.rows
        return [] if wanted and settings.drop_remainder and not self.route.every_sample else taken

    def _fetch(self, watchdog: Watchdog) -> Batch:
        timeout, unreachable_since = self._pipeline.settings.timeout, None
        while True:
            watchdog.check()
            try:
                batch, level = failover_of(self._queue).take(
                    min(_WAIT_SECONDS, timeout or _WAIT_SECONDS)
                )
            except HostUnreachable:
                unreachable_since = unreachable_since or time.monotonic() - _WAIT_SECONDS
                if time.monotonic() - unreachable_since >= (
                    timeout or failover_of(self._queue).patience
                ):
                    raise
                continue
            unreachable_since = None
            if not self._asked:
                self._asked, self._level = True, level
            if batch is not None and batch.rows:
                return batch


class _Rebatcher(Builder):
    def __init__(self, settings: Settings, status: ProducerStatus) -> None:
        super().__init__(settings, status)
        if not (settings.transform or settings.batch_transform):
            self.randomness = None
        self.pieces: list[Batch] = []

    def name(self, index: int) -> str:
        return f"row {index} of a batch from the queue"

    def _batches(self, job: Job, listed: Array | None, allocate: Allocate) -> Iterator[Batch]:
        settings, pieces, self.pieces = self.settings, self.pieces, []
        self._begin_batch(job.batch, settings.shard.index)
        columns = list(zip(*(piece.leaves for piece in pieces), strict=True))
        if settings.batch_size and any(
            leaf.shape[:1] != (p.rows,) for p in pieces for leaf in p.leaves
        ):
            raise BadBatch(
                "To re-batch, every field must have one row for each sample. Drop batch_size."
            )
        alike = all(len({leaf.shape[1:] for leaf in column}) == 1 for column in columns)
        if settings.transform is None and settings.pad_value is None and alike:
            leaves = [
                column[0] if len(column) == 1 else np.concatenate(column) for column in columns
            ]
            yield self._complete(Batch.of(pieces[0].tree, leaves))
            return
        items = [pieces[0].value()]
        if settings.batch_size:
            rows = (row for piece in pieces for row in zip(*piece.leaves, strict=True))
            items = [trees.unflatten(pieces[0].tree, row) for row in rows]
        key = job.batch, settings.shard.index
        loads = (
            (n, functools.partial(self._transformed, n, item, *key)) for n, item in enumerate(items)
        )
        yield self._assemble(len(items), loads, allocate)
