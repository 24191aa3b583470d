"""Builds the batches of an indexed source. Any producer can build any of them, any time."""

import contextlib
from collections.abc import Iterator
from itertools import repeat

import numpy as np

from keras_sharedfeed.batches.batch import Allocate, Array, Batch
from keras_sharedfeed.batches.digest import ItemDigest
from keras_sharedfeed.errors import FeedError
from keras_sharedfeed.measure.meter import Meter, Phase
from keras_sharedfeed.plan.plan import Plan, order_key
from keras_sharedfeed.plan.reading import Reading
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers.assembler import Assembler
from keras_sharedfeed.producers.jobs import IndexedJob
from keras_sharedfeed.sources.source import Indexed

_SIZED = 14  # So many first samples show which axes vary, with the middle one and the last.


class IndexedBuilder:
    """Works out each batch's indices from the job, and has the assembler read them."""

    def __init__(
        self, source: Indexed, settings: Settings, assembler: Assembler, meter: Meter
    ) -> None:
        self._source, self._settings, self._assembler = source, settings, assembler
        self._meter = meter
        self._passes: dict[tuple[Reading, int], tuple[Plan, Indexed]] = {}
        has_code = settings.transform is not None or settings.collate is not None
        self._may_gather = not (has_code or settings.whole_batches)
        self._has_repeats = (settings.rows or source.rows()).has_repeats
        self._sized_for: int | None = None  # The assembler has learned its sizes with this seed.

    def build(self, job: IndexedJob, allocate: Allocate) -> Iterator[Batch]:
        assembler, shard = self._assembler, self._settings.shard
        numbers = range(job.batch, job.batch + job.batches)
        plan, source = self._pass(job)
        wholes = job.indices or [*map(plan.whole, numbers)]
        parts = [whole[slice(*shard.bounds(len(whole)))] for whole in wholes]
        if self._settings.pad_to_multiple > 1 and self._sized_for != job.reading.seed:
            self._learn_sizes(job.reading.seed)
        # This comes first, since reading an item may write over the arrays of the one before.
        is_compared = not job.batch and shard.count > 1 and self._settings.whole_batches
        item_digest = self._item_digest(int(wholes[0][0])) if is_compared else ()
        assembler.begin_batch(job.batch, shard.index)
        assembler.call(Phase.SOURCE, -1, source.preload, np.concatenate(parts), fatal=True)
        for number, whole, part in zip(numbers, wholes, parts, strict=True):
            if number != job.batch:
                assembler.begin_batch(number, shard.index)
            first_row, _ = shard.bounds(len(whole))
            batch = self._batch(job, part, first_row, allocate)
            if assembler.finds_new_generators():  # Their first draws were not seeded.
                assembler.begin_batch(number, shard.index)
                batch = self._batch(job, part, first_row, allocate)
            if job.needs_spec and number == job.batch and not batch.leaves:
                rows = range(len(whole))
                samples = (self._batch(job, whole[row : row + 1], row, allocate) for row in rows)
                model = next((sample for sample in samples if sample.leaves), batch).slice(0, 0)
                model.skipped, batch = batch.skipped, model
            batch.item_digest = () if number else item_digest
            yield batch

    def _item_digest(self, index: int) -> tuple[int, ...]:
        """Digests an item that every worker reads, unless it differs from reading to reading."""
        found = set()
        for _ in range(2 * (self._source.user_code() is not None)):
            self._assembler.begin_batch(0, 0)
            with contextlib.suppress(Exception):  # The worker that owns the item deals with that.
                found.add(ItemDigest().with_item(self._source.sample(index)))
        return tuple(found.pop()) if len(found) == 1 else ()

    def _learn_sizes(self, seed: int) -> None:
        self._sized_for, rows = seed, self._settings.rows or self._source.rows()
        places = np.unique([*range(min(_SIZED, len(rows))), len(rows) // 2, len(rows) - 1])
        self._assembler.learn_sizes(rows.resolve(places).tolist(), self._source.sample, seed)

    def _pass(self, job: IndexedJob) -> tuple[Plan, Indexed]:
        """Returns the plan of the job's pass, and the source as it is in that pass."""
        key, source, settings = (job.reading, job.pass_), self._source, self._settings
        if key not in self._passes:
            self._passes = dict(list(self._passes.items())[-1:])
            plan = Plan(settings.rows or source.rows(), settings, *key)
            # Samples that were picked by their indices must stay the same samples.
            is_picked = settings.rows is not None or settings.sampler is not None
            seed = None if is_picked else order_key(*key)
            self._passes[key] = plan, source if seed is None else source.in_pass(seed)
        return self._passes[key]

    def _batch(self, job: IndexedJob, indices: Array, first_row: int, allocate: Allocate) -> Batch:
        """Builds one batch by the quickest way that the source offers."""
        if not len(indices):
            return Batch()
        (_, source), assembler = self._pass(job), self._assembler
        batch = samples = failure = None
        try:
            if self._may_gather and not job.careful:
                destination = assembler.destination(allocate)
                if self._settings.pad_value is None:
                    batch = self._meter.call(Phase.SOURCE, -1, source.gather, indices, destination)
                else:
                    block = self._meter.call(Phase.SOURCE, -1, source.block, indices)
                    batch = assembler.padded(block, destination)
            if batch is None and not job.careful:
                samples = self._meter.call(Phase.SOURCE, -1, source.samples, indices)
        except FeedError:
            raise
        except Exception as raised:
            failure = raised  # Reading one by one will find the sample at fault.
        if batch is not None:
            return assembler.complete(batch)
        # A sampler or a subset may repeat an index, and each repeat deserves draws of its own.
        may_repeat = job.indices is not None or self._has_repeats
        rows = range(first_row, first_row + len(indices))
        keys = zip(repeat(assembler.batch), rows) if may_repeat else repeat(())
        entries = [*zip(indices.tolist(), samples or repeat(None), keys, strict=False)]
        assembler.prepare_draws(entries)
        batch = assembler.assemble(len(rows), entries, allocate, None if samples else source.sample)
        if failure is not None and not batch.skipped:
            raise assembler.failure(failure, f"source failed on samples {indices.tolist()}")
        return batch
