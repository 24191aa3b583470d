"""Turns a job into batches. The same code runs in a producer, in a thread and with workers=0."""

import contextlib
import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from keras_sharedfeed.batches.batch import Allocate, Array, Batch, Cost, on_heap
from keras_sharedfeed.batches.collate import Padder, Stacker
from keras_sharedfeed.checks import parameters
from keras_sharedfeed.errors import FeedError, ProducerError
from keras_sharedfeed.plan.order import key_of
from keras_sharedfeed.plan.randomness import Randomness
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers.jobs import Job, Outcome
from keras_sharedfeed.producers.status import ProducerStatus, Stage
from keras_sharedfeed.system.clock import Clock

_STAGE, _SAMPLE = ProducerStatus.STAGE, ProducerStatus.SAMPLE


class Skipped(Exception):
    """Carries the reason for leaving a sample out."""


class Builder(ABC):
    """Applies the transforms and collates. Subclasses say where the samples come from."""

    def __init__(self, settings: Settings, status: ProducerStatus, *reachable: Any) -> None:
        self.settings = settings
        self.status = status
        self.randomness: Randomness | None = Randomness(
            *reachable, settings.transform, settings.batch_transform
        )
        self._cells = status.cells
        self._job = Job()
        self._batch_key: tuple[int | str, ...] = ()
        self._seconds = [0.0] * len(Stage)
        self._transform_takes_rng = "rng" in parameters(settings.transform)
        self._batch_transform_takes_rng = "rng" in parameters(settings.batch_transform)

    @abstractmethod
    def name(self, index: int) -> str:
        """A sample, as messages name it."""

    @abstractmethod
    def _batches(self, job: Job, listed: Array | None, allocate: Allocate) -> Iterator[Batch]: ...

    def run(
        self,
        job: Job,
        listed: Array | None,
        clock: Clock,
        allocate: Allocate = on_heap,
        keep: Callable[[Batch], None] | None = None,
    ) -> Outcome:
        """`keep` gets each batch before user code can write to its arrays again."""
        self._job, self._seconds = job, [0.0] * len(Stage)
        batches: list[Batch] = []
        error = None
        before = clock.read()
        self.status.begin(job.pass_)
        try:
            for batch in self._batches(job, listed, allocate):
                self.settings.check_size(batch.nbytes)
                if keep:
                    keep(batch)
                batches.append(batch)
        except FeedError as raised:
            error = raised
        except Exception as raised:
            error = self._failure(raised, "building a batch failed", can_skip=False)
        finally:
            self.status.end()
        if batches:
            spent = [now - then for now, then in zip(clock.read(), before, strict=True)]
            spent += [self._seconds[Stage.SOURCE], sum(self._seconds[Stage.TRANSFORM :])]
            cost, finished = Cost(*[s / len(batches) for s in spent]), time.monotonic()
            for batch in batches:
                batch.cost, batch.finished = cost, finished
        return Outcome(batches, error, ended=not batches and error is None)

    def _begin_batch(self, number: int, *key: int) -> None:
        self._cells[ProducerStatus.BATCH], self._cells[ProducerStatus.SAMPLE] = number, -1
        self._batch_key = ("batch", self._job.pass_, number, *key)
        if self.randomness:
            self.randomness.seed(key_of(self.settings.key, "global", *self._batch_key))

    def _call(
        self,
        stage: Stage,
        index: int,
        function: Callable[..., Any],
        *args: Any,
        fatal: bool = False,
    ) -> Any:
        """Run user code: timed, shown on the status, and with the sample's name on any error."""
        self._cells[_STAGE], self._cells[_SAMPLE] = stage, index
        start = time.perf_counter()
        try:
            return function(*args)
        except Exception as raised:
            subject = (
                self.name(index) if index >= 0 else f"batch {self._cells[ProducerStatus.BATCH]}"
            )
            can_skip = not fatal and not self._job.every_sample
            error = self._failure(raised, f"{stage} failed on {subject}", can_skip)
            if can_skip and self.settings.on_error == "skip":
                raise Skipped(error.args[0].partition("\n")[0]) from None
            raise error from raised
        finally:
            self._seconds[stage] += time.perf_counter() - start

    def _failure(self, raised: Exception, what: str, can_skip: bool) -> ProducerError:
        remedies = ['on_error="skip" to leave such samples out'] if can_skip else []
        if self.settings.workers != 0:
            remedies.append("workers=0 to debug in this process")
        reason = str(raised).strip().partition("\n")[0][:500]
        message = f"{what} in pass {self._job.pass_ + 1}: {type(raised).__name__}: {reason}"
        error = ProducerError(message + (f"\nPass {', or '.join(remedies)}." if remedies else ""))
        error.__cause__ = raised
        return error

    def _transformed(self, index: int, sample: Any, *key: int) -> Any:
        transform = self.settings.transform
        if transform is None:
            return sample
        if self._transform_takes_rng:
            rng = self._rng("sample", self._job.pass_, index, *key)
            transform = functools.partial(transform, rng=rng)
        return self._call(Stage.TRANSFORM, index, transform, sample)

    def _rng(self, *key: int | str) -> np.random.Generator:
        return np.random.Generator(np.random.PCG64(key_of(self.settings.key, *key)))

    def _destination(self, allocate: Allocate) -> Allocate:
        """Samples go straight to the slot, unless a batch transform makes the final arrays."""
        return allocate if self.settings.batch_transform is None else on_heap

    def _assemble(
        self, rows: int, loads: Iterator[tuple[int, Callable[[], Any]]], allocate: Allocate
    ) -> Batch:
        """One batch from up to `rows` pairs of an index and the call that gives its sample."""
        settings, skipped = self.settings, []
        collator = self._collator(rows, self._destination(allocate))
        batch, whole_batches = Batch(), settings.whole_batches
        for index, load in loads:
            try:
                sample = load()
            except Skipped as reason:
                skipped.append(str(reason))
                continue
            if not whole_batches:
                collator.add(index, sample)
            elif settings.batch_transform is None:
                batch = Batch.from_value(sample, self.name(index))
            else:
                return self._finish(sample, 1, ())
        if not whole_batches:
            batch = collator.finish()
        batch.skipped = tuple(skipped)
        return self._complete(batch)

    def _collator(self, rows: int, allocate: Allocate) -> Stacker | Padder:
        settings = self.settings
        if settings.pad_value is None:
            return Stacker(rows, allocate, self.name)
        return Padder(allocate, self.name, settings.pad_value, settings.pad_to_multiple)

    def _complete(self, batch: Batch) -> Batch:
        if self.settings.batch_transform is None or not batch.leaves:
            return batch
        return self._finish(batch.value(), batch.rows, batch.skipped)

    def _finish(self, value: Any, samples: int, skipped: tuple[str, ...]) -> Batch:
        transform = self.settings.batch_transform
        assert transform is not None
        if self._batch_transform_takes_rng:
            transform = functools.partial(transform, rng=self._rng(*self._batch_key))
        try:
            value = self._call(Stage.BATCH_TRANSFORM, -1, transform, value)
        except Skipped as reason:
            return Batch(skipped=skipped + (str(reason),) * samples)
        batch = Batch.from_value(value, "the result of batch_transform")
        batch.skipped = skipped
        return batch

    def keeping_random_state(self) -> contextlib.AbstractContextManager[None]:
        return self.randomness.preserved() if self.randomness else contextlib.nullcontext()
