"""Runs jobs and times them. Every pool has one for each producer, wherever that is."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import TypeAlias

from keras_sharedfeed.batches.batch import Allocate, Batch, Cost, on_heap, own
from keras_sharedfeed.errors import FeedError
from keras_sharedfeed.measure.cache_usage import usage
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers.assembler import Assembler
from keras_sharedfeed.producers.indexed import IndexedBuilder
from keras_sharedfeed.producers.jobs import Job, Notice, Outcome
from keras_sharedfeed.producers.status import ProducerStatus, Stage
from keras_sharedfeed.producers.streams import StreamBuilder, producer_count
from keras_sharedfeed.sources.source import AnySource, Indexed, Location
from keras_sharedfeed.system.machine import Clock

Keep: TypeAlias = Callable[[Batch], None]


class Runner:
    def __init__(self, source: AnySource, settings: Settings, status: ProducerStatus) -> None:
        self._status, traits = status, source.traits
        self._clock = Clock(
            time.process_time if settings.runs_in == "processes" else time.thread_time
        )
        self._assembler = assembler = Assembler(source, settings, status)
        # Threads that share a generator cannot each seed it.
        is_alone = not settings.in_threads or producer_count(traits, settings) == 1
        code, transforms = source.user_code(), settings.functions.values()
        # Beside tf.data, a transform's generators run on as the stream's own do.
        is_seeded = is_alone and not (settings.in_threads and traits.location is Location.TRAINER)
        if is_seeded and any(part is not None for part in (code, *transforms)):
            assembler.seed_generators_of(code if traits.is_indexed else None, *transforms)
        self._restored = None if settings.runs_in == "processes" else assembler.randomness
        self._pid = os.getpid()  # user code may fork
        self.source, self.settings = source, settings
        self._batches: Callable[..., Iterator[Batch]]  # it is given jobs of its own kind only
        if isinstance(source, Indexed):
            self._batches = IndexedBuilder(source, settings, assembler).build
        else:
            self._batches = StreamBuilder(source, settings, assembler, is_alone=is_alone).build

    def run(self, job: Job, allocate: Allocate = on_heap, keep: Keep | None = None) -> Outcome:
        """`keep` gets each batch before user code can write to its arrays again."""
        with self._restored.preserved() if self._restored else contextlib.nullcontext():
            before = self._clock.read()
            outcome = self._build(job, allocate, keep)
            spent = [now - then for now, then in zip(self._clock.read(), before, strict=True)]
        if batches := outcome.batches:
            seconds = self._assembler.seconds
            spent += [seconds[Stage.SOURCE], sum(seconds[Stage.TRANSFORM :]), 0.0]
            rows = sum(batch.rows for batch in batches)
            spent += [usage.reads, usage.hits, usage.refusals, rows * self._assembler.sample_bytes]
            cost, finished = Cost(*[s / len(batches) for s in spent]), time.perf_counter()
            for batch in batches:
                batch.cost, batch.finished = cost, finished
        notices, generators = self._assembler.notices, self._assembler.generators
        notices += (Notice(*notice, is_for_all=True) for notice in usage.notices.items())
        return (
            Outcome(batches, outcome.error, tuple(notices), generators)
            if notices or generators
            else outcome
        )

    @property
    def missing(self) -> tuple[str, ...]:
        """The files that user code did not find in the latest job."""
        return tuple(self._assembler.missing)

    def _build(self, job: Job, allocate: Allocate, keep: Keep | None) -> Outcome:
        batches: list[Batch] = []
        self._assembler.begin_job(job)
        usage.reset()
        self._status.begin(job.pass_)
        try:
            for batch in self._batches(job, allocate):
                self.settings.check_size(batch.nbytes)
                if keep is None:
                    batch.leaves = [own(leaf, allocate) for leaf in batch.leaves]
                else:
                    keep(batch)
                batches.append(batch)
        except FeedError as error:
            return Outcome(batches, error)
        except Exception as raised:
            return Outcome(batches, self._assembler.failure(raised, "building a batch failed"))
        except BaseException as raised:  # such as SystemExit, which is for the trainer to raise
            if self.settings.runs_in == "caller" or os.getpid() != self._pid:
                raise
            return Outcome(batches, raised)
        finally:
            self._status.end()
        return Outcome(batches)
