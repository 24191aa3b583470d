"""Runs jobs. Every producer has one `Runner`, wherever it is."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import TypeAlias

from keras_sharedfeed.batches.batch import Allocate, Batch, on_heap, own
from keras_sharedfeed.errors import FeedError
from keras_sharedfeed.measure.cache_usage import usage
from keras_sharedfeed.measure.meter import Meter
from keras_sharedfeed.measure.stacks import Mark, Profile
from keras_sharedfeed.plan.randomness import Randomness
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers.assembler import Assembler
from keras_sharedfeed.producers.indexed import IndexedBuilder
from keras_sharedfeed.producers.jobs import Job, Notice, Outcome
from keras_sharedfeed.producers.streams import StreamBuilder
from keras_sharedfeed.sources.source import AnySource, Indexed

Keep: TypeAlias = Callable[[Batch], None]


class Runner:
    """Turns jobs into outcomes, with the builder that fits the source."""

    def __init__(
        self,
        source: AnySource,
        settings: Settings,
        meter: Meter,
        *,
        has_copies: bool = False,
        is_alone: bool = True,
        may_seed: bool = True,
    ) -> None:
        """The last three arguments say how far the user's random generators are its own.

        Args:
            has_copies: Whether it has a process to itself, so that it need not put them back.
            is_alone: Whether no other producer uses them. Threads cannot each seed a generator.
            may_seed: If not, the generators of transforms run on, as those of a stream do.
        """
        self.source, self.settings, self._meter = source, settings, meter
        code, functions = source.user_code(), [*settings.functions.values()]
        is_seeded = is_alone and may_seed and (code is not None or settings.runs_user_code)
        seeded = [code if isinstance(source, Indexed) else None, *functions] if is_seeded else []
        self._assembler = assembler = Assembler(source, settings, meter, seeded)
        self._restored = None if has_copies else assembler.randomness
        self._pid = os.getpid()  # User code may fork.
        self._was_profiled = False
        self._stream: StreamBuilder | None = None
        self._build: Callable[..., Iterator[Batch]]  # It is given jobs of its own kind only.
        if isinstance(source, Indexed):
            self._build = IndexedBuilder(source, settings, assembler, meter).build
        else:
            roots = [code] if is_seeded else [code, *functions]
            held = Randomness.held_by(*roots * is_alone)
            self._stream = StreamBuilder(source, settings, assembler, held, is_copy=has_copies)
            self._build = self._stream.build

    @property
    def missing(self) -> tuple[str, ...]:
        """The files that user code did not find in the latest job."""
        return tuple(self._assembler.missing)

    def run(self, job: Job, allocate: Allocate = on_heap, keep: Keep | None = None) -> Outcome:
        """`keep` gets each batch before user code can write to its arrays again."""
        batches: list[Batch] = []
        with self._restored.preserved() if self._restored else contextlib.nullcontext():
            self._assembler.begin_job(job)
            self._meter.begin_job(job.pass_)
            try:
                outcome = self._run(job, allocate, keep, batches)
            finally:
                self._meter.end_job(batches)
            if job.is_profiled and batches and not self._was_profiled:
                self._was_profiled = True
                if self._assembler.has_drawn():
                    outcome = outcome._replace(profile=Profile({Mark.DRAWS: 1.0}))
        notices = tuple(Notice(*notice, is_for_all=True) for notice in usage.notices.items())
        if stream := self._stream:
            return outcome._replace(
                notices=stream.notices + notices,
                generators=stream.generators,
                checkpoint=stream.checkpoint,
            )
        return outcome._replace(notices=notices) if notices else outcome

    def _run(self, job: Job, allocate: Allocate, keep: Keep | None, built: list[Batch]) -> Outcome:
        try:
            for batch in self._build(job, allocate):
                self.settings.check_size(batch.nbytes)
                if keep is None:
                    batch.leaves = [own(leaf, allocate) for leaf in batch.leaves]
                else:
                    keep(batch)
                built.append(batch)
        except FeedError as error:
            return Outcome(built, error)
        except Exception as raised:
            return Outcome(built, self._assembler.failure(raised, "building a batch failed"))
        except BaseException as raised:  # SystemExit and its like are for the trainer to raise.
            if os.getpid() != self._pid:
                raise
            return Outcome(built, raised)
        return Outcome(built)
