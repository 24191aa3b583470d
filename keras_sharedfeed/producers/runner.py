"""Runs jobs and times them. Every pool has one for each producer, wherever that is."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Literal, TypeAlias

from keras_sharedfeed.batches.batch import Allocate, Batch, Cost, on_heap, own
from keras_sharedfeed.errors import FeedError
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers.assembler import Assembler
from keras_sharedfeed.producers.indexed import IndexedBuilder
from keras_sharedfeed.producers.jobs import Job, Outcome
from keras_sharedfeed.producers.status import ProducerStatus, Stage
from keras_sharedfeed.producers.streams import StreamBuilder
from keras_sharedfeed.sources.source import AnySource, Indexed
from keras_sharedfeed.system.clock import Clock

Home: TypeAlias = Literal["process", "thread", "caller"]  # whose time and generators it uses
Keep: TypeAlias = Callable[[Batch], None]


def _detach(batch: Batch) -> None:
    batch.leaves = [own(leaf) for leaf in batch.leaves]


class Runner:
    def __init__(
        self, source: AnySource, settings: Settings, status: ProducerStatus, home: Home
    ) -> None:
        self._settings, self._status = settings, status
        self._clock = Clock(time.process_time if home == "process" else time.thread_time)
        self._assembler = assembler = Assembler(source, settings, status)
        code, transforms = source.user_code(), (settings.transform, settings.batch_transform)
        # A thread must leave the trainer's generators alone, and the caller must get them back.
        if home != "thread" and any(part is not None for part in (code, *transforms)):
            # A stream's own generators run on from batch to batch.
            root = code if source.traits.is_indexed else None
            assembler.seed_generators_of(root, *transforms)
        self._restored = assembler.randomness if home == "caller" else None
        self._batches: Callable[..., Iterator[Batch]]  # it is given jobs of its own kind only
        if isinstance(source, Indexed):
            self._batches = IndexedBuilder(source, settings, assembler).build
        else:
            self._batches = StreamBuilder(
                source, settings, assembler, is_copy=home == "process"
            ).build

    def run(self, job: Job, allocate: Allocate = on_heap, keep: Keep = _detach) -> Outcome:
        """`keep` gets each batch before user code can write to its arrays again."""
        with self._restored.preserved() if self._restored else contextlib.nullcontext():
            before = self._clock.read()
            outcome = self._build(job, allocate, keep)
            spent = [now - then for now, then in zip(self._clock.read(), before, strict=True)]
        if batches := outcome.batches:
            seconds = self._assembler.seconds
            spent += [seconds[Stage.SOURCE], sum(seconds[Stage.TRANSFORM :])]
            cost, finished = Cost(*[s / len(batches) for s in spent]), time.perf_counter()
            for batch in batches:
                batch.cost, batch.finished = cost, finished
        notices, generators = self._assembler.notices, self._assembler.generators
        return (
            Outcome(batches, outcome.error, tuple(notices), generators)
            if notices or generators
            else outcome
        )

    def _build(self, job: Job, allocate: Allocate, keep: Keep) -> Outcome:
        batches: list[Batch] = []
        self._assembler.begin_job(job)
        self._status.begin(job.pass_)
        try:
            for batch in self._batches(job, allocate):
                self._settings.check_size(batch.nbytes)
                keep(batch)
                batches.append(batch)
        except FeedError as error:
            return Outcome(batches, error)
        except Exception as raised:
            return Outcome(batches, self._assembler.failure(raised, "building a batch failed"))
        finally:
            self._status.end()
        return Outcome(batches)
