"""Runs jobs and times them. Every pool has one for each producer, wherever that is."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal, Protocol

from keras_sharedfeed.batches.batch import Allocate, Batch, Cost, on_heap, own
from keras_sharedfeed.errors import FeedError
from keras_sharedfeed.plan.randomness import Randomness
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers.assembler import Assembler
from keras_sharedfeed.producers.indexed import IndexedBuilder
from keras_sharedfeed.producers.jobs import Job, Outcome
from keras_sharedfeed.producers.status import ProducerStatus, Stage
from keras_sharedfeed.producers.streams import StreamBuilder
from keras_sharedfeed.sources.source import Indexed, Stream
from keras_sharedfeed.system.clock import Clock


class _Builder(Protocol):
    def build(self, job: Any, allocate: Allocate) -> Iterator[Batch]:
        """It is given jobs of its own kind only."""


def _detach(batch: Batch) -> None:
    batch.leaves = [own(leaf) for leaf in batch.leaves]


class Runner:
    def __init__(
        self,
        source: Indexed | Stream,
        settings: Settings,
        status: ProducerStatus,
        clock: Clock,
        generators: Literal["seed", "seed and restore", "leave alone"],
    ) -> None:
        """`generators` says what to do with the random generators that user code can reach."""
        self._settings, self._status, self._clock = settings, status, clock
        code, transforms = source.user_code(), (settings.transform, settings.batch_transform)
        randomness = None
        if generators != "leave alone" and any(c is not None for c in (code, *transforms)):
            # A stream's own generators run on from batch to batch.
            randomness = Randomness(code if source.traits.is_indexed else None, *transforms)
        self._restored = randomness if generators == "seed and restore" else None
        self._assembler = Assembler(settings, status, source.name, randomness)
        self._builder: _Builder = (
            IndexedBuilder(source, settings, self._assembler)
            if isinstance(source, Indexed)
            else StreamBuilder(source, settings, self._assembler)
        )

    def run(
        self, job: Job, allocate: Allocate = on_heap, keep: Callable[[Batch], None] = _detach
    ) -> Outcome:
        """`keep` gets each batch before user code can write to its arrays again."""
        with self._restored.preserved() if self._restored else contextlib.nullcontext():
            before = self._clock.read()
            outcome = self._build(job, allocate, keep)
            spent = [now - then for now, then in zip(self._clock.read(), before, strict=True)]
        if batches := outcome.batches:
            seconds = self._assembler.seconds
            spent += [seconds[Stage.SOURCE], sum(seconds[Stage.TRANSFORM :])]
            cost, finished = Cost(*[s / len(batches) for s in spent]), time.monotonic()
            for batch in batches:
                batch.cost, batch.finished = cost, finished
        return outcome

    def _build(self, job: Job, allocate: Allocate, keep: Callable[[Batch], None]) -> Outcome:
        batches: list[Batch] = []
        self._assembler.begin_job(job)
        self._status.begin(job.pass_)
        try:
            for batch in self._builder.build(job, allocate):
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
