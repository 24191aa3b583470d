"""Builds the batches of a stream, which only this producer can continue."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from keras_sharedfeed.batches.batch import Allocate, Array, Batch
from keras_sharedfeed.plan.order import Shard, key_of
from keras_sharedfeed.plan.randomness import Randomness
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers.builder import Builder
from keras_sharedfeed.producers.jobs import Job
from keras_sharedfeed.producers.status import ProducerStatus, Stage
from keras_sharedfeed.sources.source import Division, Location, Stream, Visit

# Not the number of cores: every worker of a cluster must cut a stream into as many shards.
AUTO_LANES = 2
_END: Any = object()


def lane_count(source: Stream, settings: Settings) -> int:
    """How many producers read the stream, each a shard of its own."""
    if (
        source.traits.division is not Division.BY_PRODUCER
        or source.traits.location is Location.TRAINER
    ):
        return 1
    return AUTO_LANES if settings.workers is None else max(1, settings.workers)


class StreamBuilder(Builder):
    def __init__(self, source: Stream, settings: Settings, status: ProducerStatus) -> None:
        super().__init__(settings, status)
        self._source = source
        self._source_version = -1
        self._items: Iterator[Any] = iter(())
        self._finished: Iterator[Batch] | None = None
        self._read = self._built = self._lane = 0
        # What a stream does not split itself is split here, by leaving out the others' rows.
        self._skipping = Shard() if source.traits.shards_itself else settings.shard
        if source.traits.location is Location.TRAINER and settings.workers != 0:
            self.randomness = None  # a thread must leave the trainer's generators alone

    def name(self, index: int) -> str:
        return f"item {index} of the stream"

    def _batches(self, job: Job, listed: Array | None, allocate: Allocate) -> Iterator[Batch]:
        if job.source_version != self._source_version:
            self._visit(job)
        self._begin_batch(self._built, self._lane)
        self._built += 1
        if self._finished is not None:
            batch = self._call(Stage.SOURCE, -1, next, self._finished, None, fatal=True)
        else:
            batch = self._collect(job, allocate)
        if batch is None:
            return
        if self._skipping.count > 1 and (self._finished or self.settings.whole_batches):
            skipped, batch = batch.skipped, batch.slice(*self._skipping.bounds(batch.rows))
            batch.skipped = skipped
        yield batch

    def _visit(self, job: Job) -> None:
        settings, source = self.settings, self._source
        shard, lanes = Shard(), lane_count(source, settings)
        self._lane = settings.shard.index * lanes + job.batch
        if source.traits.shards_itself:
            shard = Shard(self._lane, settings.shard.count * lanes)
        key = key_of(settings.key, "stream", job.pass_, shard.index)
        self._source_version, self._read, self._built = job.source_version, 0, 0
        if shard.count > 1:
            Randomness(source).seed(key)  # or every shard would make the same draws
        visit = Visit(
            key_of(settings.key, job.pass_), bool(job.shuffle), shard, bool(job.every_sample)
        )
        self._finished = source.batches(visit, settings)
        self._items = source.items(visit) if self._finished is None else iter(())
        if settings.shuffle_buffer and job.shuffle:
            self._items = _mixed(self._items, settings.shuffle_buffer, np.random.default_rng(key))

    def _collect(self, job: Job, allocate: Allocate) -> Batch | None:
        settings, start = self.settings, self._read
        size = settings.batch_size or 1
        own = range(size)
        if settings.batch_size and self._source.traits.shards_itself:
            size = max(1, len(range(*settings.shard.bounds(size))))
        elif settings.batch_size:
            own = range(*self._skipping.bounds(size))
        others: list[tuple[int, Callable[[], Any]]] = []
        batch = self._assemble(min(size, len(own)), self._loads(size, own, others), allocate)
        read = self._read - start
        if not read or (read < size and settings.drop_remainder and not job.every_sample):
            return None
        if job.needs_fields and others and not batch.leaves and not batch.skipped:
            return self._assemble(1, iter(others), allocate).slice(0, 0)
        return batch

    def _loads(
        self, size: int, own: range, others: list[tuple[int, Callable[[], Any]]]
    ) -> Iterator[tuple[int, Callable[[], Any]]]:
        for row in range(size):
            index = self._read
            item = self._call(Stage.SOURCE, index, next, self._items, _END, fatal=True)
            if item is _END:
                return
            self._read += 1
            load = index, functools.partial(self._transformed, index, item, self._lane)
            if row in own:
                yield load
            else:
                others[:] = [load]


def _mixed(items: Iterator[Any], size: int, rng: np.random.Generator) -> Iterator[Any]:
    # Copied, since a generator may yield one buffer again and again.
    items = map(copy.deepcopy, items)
    held = list(itertools.islice(items, size))
    for item in items:
        place = rng.integers(size)
        yield held[place]
        held[place] = item
    yield from (held[place] for place in rng.permutation(len(held)))
