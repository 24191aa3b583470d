"""Runs jobs and times them. Every pool has one for each producer, wherever that is."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import TypeAlias

from keras_sharedfeed.batches.batch import Allocate, Batch, Cost, on_heap, own
from keras_sharedfeed.errors import BadValue, FeedError
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers.assembler import Assembler
from keras_sharedfeed.producers.changes import changed_by_reading, source_roots, transform_roots
from keras_sharedfeed.producers.indexed import IndexedBuilder
from keras_sharedfeed.producers.jobs import Job, Notice, Outcome
from keras_sharedfeed.producers.snapshot import Snapshot
from keras_sharedfeed.producers.status import ProducerStatus, Stage
from keras_sharedfeed.producers.streams import StreamBuilder, producer_count
from keras_sharedfeed.sources.cache.usage import usage
from keras_sharedfeed.sources.source import AnySource, Indexed, Location
from keras_sharedfeed.system.clock import Clock

Keep: TypeAlias = Callable[[Batch], None]


class Runner:
    def __init__(self, source: AnySource, settings: Settings, status: ProducerStatus) -> None:
        self._settings, self._status, traits = settings, status, source.traits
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
        self._jobs, self._roots = 0, _checked_roots(source, settings)
        self._batches: Callable[..., Iterator[Batch]]  # it is given jobs of its own kind only
        if isinstance(source, Indexed):
            self._batches = IndexedBuilder(source, settings, assembler).build
        else:
            self._batches = StreamBuilder(source, settings, assembler, is_alone=is_alone).build

    def run(self, job: Job, allocate: Allocate = on_heap, keep: Keep | None = None) -> Outcome:
        """`keep` gets each batch before user code can write to its arrays again."""
        self._jobs += 1
        is_checked = self._roots and self._jobs.bit_count() == 1  # ever more seldom
        snapshot = self._snapshot() if is_checked else None
        with self._restored.preserved() if self._restored else contextlib.nullcontext():
            before = self._clock.read()
            outcome = self._build(job, allocate, keep)
            spent = [now - then for now, then in zip(self._clock.read(), before, strict=True)]
        if snapshot and (after := self._snapshot()):
            in_threads = self._settings.in_threads
            if paths := after.progress_since(snapshot, with_files=in_threads):
                self._assembler.notices.append(changed_by_reading(paths, in_threads=in_threads))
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

    def _snapshot(self) -> Snapshot | None:
        with contextlib.suppress(BadValue):  # which the trainer raises at the next epoch
            return Snapshot(self._roots)
        return None

    def _build(self, job: Job, allocate: Allocate, keep: Keep | None) -> Outcome:
        batches: list[Batch] = []
        self._assembler.begin_job(job)
        usage.reset()
        self._status.begin(job.pass_)
        try:
            for batch in self._batches(job, allocate):
                self._settings.check_size(batch.nbytes)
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
            if self._settings.runs_in == "caller" or os.getpid() != self._pid:
                raise
            return Outcome(batches, raised)
        finally:
            self._status.end()
        return Outcome(batches)


def _checked_roots(source: AnySource, settings: Settings) -> dict[str, object]:
    """What must keep no state, since several producers use it and nobody said that it is safe."""
    traits, count = source.traits, producer_count(source.traits, settings)
    is_copied_again = traits.has_hooks and settings.runs_in == "processes"
    if settings.executor == "threads" or (count in (0, 1) and not is_copied_again):
        return {}
    has_code = traits.is_indexed and source.user_code() is not None
    roots = (source_roots(source) if has_code else {}) | transform_roots(settings)
    return {path: root for path, root in roots.items() if root is not None}
