"""Builds the batches of an indexed source. Any producer can build any of them, any time."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from keras_sharedfeed.batches.batch import Allocate, Array, Batch
from keras_sharedfeed.errors import FeedError
from keras_sharedfeed.plan.plan import Plan, ReadOptions
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers.builder import Builder
from keras_sharedfeed.producers.jobs import Job
from keras_sharedfeed.producers.status import ProducerStatus, Stage
from keras_sharedfeed.sources.source import Indexed


class IndexedBuilder(Builder):
    def __init__(self, source: Indexed, settings: Settings, status: ProducerStatus) -> None:
        super().__init__(settings, status, source.user_code())
        if source.user_code() is None and not (settings.transform or settings.batch_transform):
            self.randomness = None
        self._source = source
        self._plans: dict[tuple[int, bool, bool], Plan] = {}
        self._may_gather = (
            settings.transform is None and settings.pad_value is None and not settings.whole_batches
        )

    def name(self, index: int) -> str:
        return self._source.name(index)

    def _batches(self, job: Job, listed: Array | None, allocate: Allocate) -> Iterator[Batch]:
        numbers = range(job.batch, job.batch + job.batches)
        wholes = [self._plan(job).whole(n) for n in numbers] if listed is None else [listed]
        shard = self.settings.shard
        parts = [whole[slice(*shard.bounds(len(whole)))] for whole in wholes]
        self._begin_batch(job.batch, shard.index)
        self._call(Stage.SOURCE, -1, self._source.preload, np.concatenate(parts), fatal=True)
        for number, whole, part in zip(numbers, wholes, parts, strict=True):
            if number != job.batch:
                self._begin_batch(number, shard.index)
            batch = self._build(part, shard.bounds(len(whole))[0], allocate)
            if job.needs_fields and number == job.batch and not batch.leaves:
                samples = (self._build(whole[i : i + 1], i, allocate) for i in range(len(whole)))
                model = next((sample for sample in samples if sample.leaves), batch).slice(0, 0)
                model.skipped, batch = batch.skipped, model
            yield batch

    def _plan(self, job: Job) -> Plan:
        key = job.pass_, job.shuffle, job.every_sample
        if key not in self._plans:
            route = ReadOptions(bool(job.shuffle), bool(job.every_sample))
            rows = self.settings.rows or self._source.rows()
            self._plans = dict(list(self._plans.items())[-2:])
            self._plans[key] = Plan(rows, self.settings, job.pass_, route)
        return self._plans[key]

    def _build(self, indices: Array, first_row: int, allocate: Allocate) -> Batch:
        if not len(indices):
            return Batch()
        samples = failure = None
        start = time.perf_counter()
        self._cells[ProducerStatus.STAGE] = Stage.SOURCE
        try:
            if self._may_gather and not self._job.careful:
                batch = self._source.gather(indices, self._destination(allocate))
            else:
                batch = None
            if batch is None and not self._job.careful:
                samples = self._source.samples(indices)
        except FeedError:
            raise
        except Exception as raised:
            batch, failure = None, raised  # reading one by one will find the sample at fault
        self._seconds[Stage.SOURCE] += time.perf_counter() - start
        if batch is not None:
            return self._complete(batch)
        batch = self._assemble(len(indices), self._loads(indices, first_row, samples), allocate)
        if failure is not None and not batch.skipped:
            raise self._failure(failure, f"source failed on samples {indices.tolist()}", False)
        return batch

    def _loads(
        self, indices: Array, first_row: int, samples: Any
    ) -> Iterator[tuple[int, Callable[[], Any]]]:
        if samples is None and self.settings.transform is None:
            call, read, stage = self._call, self._source.sample, Stage.SOURCE
            return ((i, functools.partial(call, stage, i, read, i)) for i in indices.tolist())
        return (
            (index, functools.partial(self._load, index, row, first_row, samples))
            for row, index in enumerate(indices.tolist())
        )

    def _load(self, index: int, row: int, first_row: int, samples: Any) -> Any:
        if samples is None:
            sample = self._call(Stage.SOURCE, index, self._source.sample, index)
        else:
            sample = samples[row]
        if self.settings.sampler is None:
            return self._transformed(index, sample)
        # A sampler may repeat an index, and each repeat deserves draws of its own.
        return self._transformed(index, sample, self._job.batch, first_row + row)
