"""Builds the batches of a stream, which only this producer can continue."""

import contextlib
import copy
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from keras_sharedfeed.batches.batch import Allocate, Batch
from keras_sharedfeed.batches.digest import ItemDigest
from keras_sharedfeed.measure.meter import Phase
from keras_sharedfeed.plan.order import Shard, key_of
from keras_sharedfeed.plan.randomness import NOT_RESTORED, Randomness
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers.assembler import Assembler, Entry
from keras_sharedfeed.producers.jobs import SEED_ANEW, Notice, StreamJob
from keras_sharedfeed.sources.checkpoint import Checkpoint, Saved
from keras_sharedfeed.sources.copies import Copier
from keras_sharedfeed.sources.iterables import begun
from keras_sharedfeed.sources.source import Iteration, Stream

_DIGESTED = 32  # By so many items of a batch, the workers tell whether they read the same.
_END = object()


class StreamBuilder:
    """Keeps one iteration over a stream going, and cuts the next batch from it for each job."""

    def __init__(
        self,
        source: Stream,
        settings: Settings,
        assembler: Assembler,
        held: Randomness,
        *,
        is_copy: bool,
    ) -> None:
        """`held` are the generators that run on from batch to batch.

        With `is_copy` the source is as it was at its first use, however many passes have gone by.
        """
        self.generators: str | None = None  # See `Outcome` for this and the next two.
        self.checkpoint: str | None = None
        self.notices: tuple[Notice, ...] = ()
        self._source, self._settings, self._assembler, self._own = source, settings, assembler, held
        self._iteration, self._is_new_copy = -1, is_copy
        self._items: Iterator[Any] = iter(())
        self._collated: Iterator[Batch] | None = None
        self._read = self._built = self._part = 0
        self._runs_on = True
        self._checkpoint: Checkpoint | None = None
        self._is_divided, self._skipping, self._item_digest = False, Shard(), ItemDigest()

    def build(self, job: StreamJob, allocate: Allocate) -> Iterator[Batch]:
        assembler, self.generators, self.notices = self._assembler, None, ()
        self.checkpoint = None
        if job.iteration != self._iteration:
            self._begin_iteration(job)
        assembler.begin_batch(self._built, self._part)
        if job.checkpoint:
            self._restore(job.checkpoint)
            return
        self._item_digest = ItemDigest()
        if self._collated is None:
            batch = self._collect(job, allocate)
        elif batch := assembler.call(Phase.SOURCE, -1, next, self._collated, None, fatal=True):
            self._add_to_digest(tuple(batch.leaves))
            batch = assembler.complete(batch)
        self._built += 1
        assembler.finds_new_generators()
        if batch is None:
            self.generators = self._own.save() if self._runs_on else None
            return
        if self._skipping.count > 1 and (self._collated or self._settings.whole_batches):
            batch = batch.slice(*self._skipping.bounds(batch.rows))
        batch.item_digest = tuple(self._item_digest) if self._skipping.count > 1 else ()
        yield batch
        # This comes last, since reading on may write over the arrays of that batch.
        key = job.reading.draws_seed, job.pass_, self._part, self._built
        if self._checkpoint and (
            saved := assembler.call(Phase.SOURCE, -1, self._checkpoint.save, key)
        ):
            self.checkpoint = json.dumps([saved, self._read, self._built, self._own.save()])

    def _restore(self, checkpoint: str) -> None:
        """Begins the iteration. If it stands at the checkpoint then, the job gives that back."""
        _, self._read, self._built, generators = json.loads(checkpoint)
        with contextlib.suppress(Exception):  # If it is the stream's fault, a replay will raise it.
            self._items = begun(self._items)
            if self._checkpoint and self._checkpoint.is_restored and self._own.load(generators):
                self.checkpoint = checkpoint
        self.generators = None

    def _new_checkpoint(self, job: StreamJob) -> Checkpoint | None:
        settings, reading = self._settings, job.reading
        if reading.rewind or settings.max_age or (settings.shuffle_buffer and reading.shuffle):
            return None
        size = settings.batch_size or 1
        start = Saved(*json.loads(job.checkpoint)[0]) if job.checkpoint else None
        size = settings.shard.batch_size(size) if self._is_divided else size
        return Checkpoint(size, self._assembler.randomness, start)

    def _add_to_digest(self, item: object) -> None:
        if self._skipping.count > 1:
            self._item_digest = self._item_digest.with_item(item)

    def _begin_iteration(self, job: StreamJob) -> None:
        settings, source = self._settings, self._source
        shard, producers, reading = Shard(), job.producers, job.reading
        keeps_order = reading.every_sample and source.traits.has_order
        self._is_divided = source.traits.shards_itself and not keeps_order
        # What a stream does not split itself is split here, by leaving out the others' rows.
        self._skipping = Shard() if self._is_divided else settings.shard
        if self._is_divided:
            shard = Shard(
                settings.shard.index * producers + job.producer, settings.shard.count * producers
            )
        self._part = shard.index  # So workers that read the whole stream all make the same draws.
        seed = reading.draws_seed
        key = key_of(seed, "stream", job.pass_, shard.index)
        self._iteration, self._read, self._built = job.iteration, 0, job.first
        self._runs_on = shard.count == 1
        self._assembler.forget_sizes()
        self._place_generators(job, key)
        self._checkpoint = self._new_checkpoint(job)
        iteration = Iteration(
            key_of(seed, job.pass_),
            reading.shuffle,
            shard,
            every_sample=reading.every_sample,
            pass_=job.pass_,
            epoch_steps=reading.epoch_steps or 0,
            checkpoint=self._checkpoint,
        )
        self._collated = source.batches(iteration, settings)
        is_read = self._collated is None and (self._is_divided or not job.producer)
        self._items = source.items(iteration) if is_read else iter(())
        if settings.shuffle_buffer and reading.shuffle:
            self._items = _mixed(self._items, settings.shuffle_buffer, np.random.default_rng(key))

    def _place_generators(self, job: StreamJob, key: int) -> None:
        own, is_new_copy, self._is_new_copy = self._own, self._is_new_copy, False
        if not self._runs_on or job.generators == SEED_ANEW:
            own.seed(key)  # Otherwise it would make the draws of another shard, or of training.
            return
        if job.generators or (job.generators is not None and job.pass_):
            if not own.load(job.generators):
                self.notices = (Notice("generators", NOT_RESTORED.format("stream")),)
                own.seed(key)
        elif is_new_copy and job.pass_:
            own.seed(key)  # Otherwise it would make the first pass's draws again.
        if self._skipping.count > 1:
            own.unseeded().seed(key)  # Otherwise each worker would read in another order.
        self.generators = own.save()

    def _collect(self, job: StreamJob, allocate: Allocate) -> Batch | None:
        settings, assemble, start = self._settings, self._assembler.assemble, self._read
        size = settings.batch_size or 1
        own = range(size)
        if settings.batch_size and self._is_divided:
            size = settings.shard.batch_size(size)
        elif settings.batch_size:
            own = range(*self._skipping.bounds(size))
        others: list[Entry] = []
        entries: Iterable[Entry] = self._entries(size, own, others)
        if settings.batch_size and self._skipping.count > 1:
            # Each worker transforms other rows, and those draws must not reach the stream's.
            entries = [(index, Copier(whole=True).copy(item), key) for index, item, key in entries]
            self._assembler.begin_batch(self._built, 1 + self._skipping.index)
        batch = assemble(min(size, len(own)), entries, allocate)
        read = self._read - start
        if not read or (read < size and settings.drop_remainder and not job.reading.every_sample):
            return None
        if job.needs_spec and others and not batch.leaves and not batch.skipped:
            return assemble(1, others, allocate).emptied()
        return batch

    def _entries(self, size: int, own: range, others: list[Entry]) -> Iterator[Entry]:
        """Yields this worker's rows of the next `size` items. `others` gets the last other row."""
        # A live stream's items have no place in a pass, only one in their batch.
        live = self._source.traits.is_live
        key = (self._built, self._part) if live else (self._part,)
        for row in range(size):
            index = row if live else self._read
            item = self._assembler.call(Phase.SOURCE, index, next, self._items, _END, fatal=True)
            if item is _END:
                return
            self._read += 1
            if row < _DIGESTED:
                self._add_to_digest(item)
            if row in own:
                yield index, item, key
            else:
                others[:] = [(index, item, key)]


def _mixed(items: Iterator[Any], size: int, rng: np.random.Generator) -> Iterator[Any]:
    # The items are copied, since a generator may yield one buffer again and again.
    items = map(copy.deepcopy, items)
    held = list(itertools.islice(items, size))
    for item in items:
        place = rng.integers(size)
        yield held[place]
        held[place] = item
    yield from (held[place] for place in rng.permutation(len(held)))
