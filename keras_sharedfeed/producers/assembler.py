"""Runs the user's code on a batch's samples, and collates them. Its errors name the sample."""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Allocate, Batch, on_heap
from keras_sharedfeed.batches.collate import Block, Collator, Padder, Sizes, Sorter, Stacker
from keras_sharedfeed.checks import supplied
from keras_sharedfeed.errors import (
    BadBatch,
    FileChanged,
    HostUnreachable,
    NotRepeatable,
    ProducerError,
)
from keras_sharedfeed.measure.meter import Meter, Phase
from keras_sharedfeed.plan import randomness
from keras_sharedfeed.plan.order import key_of
from keras_sharedfeed.plan.randomness import Randomness
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers.jobs import Job
from keras_sharedfeed.sources.copies import Copier, call_on_copy
from keras_sharedfeed.sources.source import FailedSample, Indexed, Source

# A sample's index, the sample if it has been read, and what else its random draws are keyed to.
Entry: TypeAlias = tuple[int, Any, tuple[int, ...]]
Code: TypeAlias = Callable[..., Any]  # This is a function of the user's, or of a source.
Key: TypeAlias = tuple[int | str, ...]

_DRAWS_AHEAD = 1024
_NEVER_SKIPPED = FileChanged, HostUnreachable, NotRepeatable
_TYPICAL = 7  # So many first samples show what the others should look like.


class _Skipped(Exception):
    """Carries the reason for leaving a sample out."""


class Assembler:
    """Makes batches of samples for one producer, with the draws that their places call for."""

    def __init__(
        self, source: Source, settings: Settings, meter: Meter, seeded: Sequence[object]
    ) -> None:
        """The global generators, and those that `seeded` holds, are seeded for each batch."""
        self.randomness = Randomness.of(*seeded) if seeded else None
        self.batch = 0  # This is the number of the batch that is being built.
        self.missing: list[str] = []  # These are the files that the job's code has not found.
        self._source, self._settings, self._meter, self._seeded = source, settings, meter, seeded
        self._name = source.name
        self._latest = Batch()  # This is a stream's last batch, without its rows.
        self._sizes: Sizes = {}  # These are of some fixed samples, or of the stream so far.
        self._modules = 0  # So many were loaded at the last search for generators.
        self._seed, self._pass, self._may_skip = 0, 0, False
        self._batch_key: Key = ()
        self._rngs: dict[Key, np.random.Generator] = {}  # These are for the batch's samples.
        self._takes = {id(code): supplied(code) for code in settings.functions.values()}

    def finds_new_generators(self) -> bool:
        """Code may make a generator at its first call, or import a module that has one."""
        if self.randomness is None or self._modules == len(sys.modules):
            return False
        self._modules = len(sys.modules)
        return self.randomness.add_new(Randomness.of(*self._seeded))

    def begin_job(self, job: Job) -> None:
        self._seed, self._pass = job.reading.draws_seed, job.pass_
        self._may_skip, self.missing = not job.reading.every_sample, []

    def begin_batch(self, number: int, part: int) -> None:
        self._meter.begin_batch(number)
        self.batch, self._batch_key = number, ("batch", self._pass, number, part)
        if self.randomness:
            self.randomness.seed(key_of(self._seed, "global", *self._batch_key))

    def has_drawn(self) -> bool:
        """Tells whether the latest batch has drawn from a generator that was seeded for it."""
        generators = self.randomness or Randomness([])
        now = generators.save()
        with generators.seeded(key_of(self._seed, "global", *self._batch_key)):
            return generators.save() != now

    def assemble(
        self, rows: int, entries: Iterable[Entry], allocate: Allocate, read: Code | None = None
    ) -> Batch:
        """Makes one batch of up to `rows` entries. `read` gives samples that are not read yet."""
        skipped: list[str] = []
        samples = self._samples(entries, read, skipped)
        if self._settings.whole_batches:
            batch = self._whole_batch(samples)
        elif self._settings.collate is not None:
            batch = self._collated_by(self._settings.collate, samples)
        else:
            batch = self._collated(samples, self._collator(rows, self.destination(allocate)))
        batch.skipped = (*skipped, *batch.skipped)
        return batch if self._settings.whole_batches else self.complete(batch)

    def padded(self, block: Block | None, allocate: Allocate) -> Batch | None:
        """Makes the batch that the block's samples would, if they fit together."""
        padder = self._plain_collator(0, allocate)
        return padder.whole(block) if block and isinstance(padder, Padder) else None

    def forget_sizes(self) -> None:
        self._sizes = {}

    def learn_sizes(self, indices: list[int], read: Code, seed: int) -> None:
        """Finds the axes that vary from sample to sample, in which alone batches are rounded up."""
        self.forget_sizes()
        padder = self._plain_collator(len(indices), on_heap, learns=True)
        before = self._pass, self._seed
        self._pass, self._seed = 0, seed
        with (self.randomness or Randomness([])).seeded(0):
            for index in indices:
                with contextlib.suppress(ProducerError):  # The sample's own batch will raise it.
                    for sample in self._samples([(index, None, ())], read, []):
                        padder.add(*sample)
            with contextlib.suppress(BadBatch):
                padder.finish()
        self._pass, self._seed = before

    def prepare_draws(self, entries: Sequence[Entry]) -> None:
        """Generators are much quicker to make in one go."""
        if "rng" in self._takes[id(self._settings.transform)]:
            first = entries[:_DRAWS_AHEAD]
            keys: list[Key] = [("sample", self._pass, index, *key) for index, _, key in first]
            self._rngs = dict(zip(keys, self._new_rngs(keys), strict=True))

    def destination(self, allocate: Allocate) -> Allocate:
        """Samples go straight to the slot, unless a batch transform makes the final arrays."""
        return allocate if self._settings.batch_transform is None else on_heap

    def complete(self, batch: Batch) -> Batch:
        """Runs the batch transform, if there is one, on a batch that has been collated."""
        transform = self._settings.batch_transform
        if transform is None or not batch.leaves:
            return batch
        return self._batch_transformed(transform, batch.value(), batch.rows, batch.skipped)

    def call(
        self, phase: Phase, index: int, code: Code, *args: Any, fatal: bool = False, note: str = ""
    ) -> Any:
        """Runs user code through the meter, and puts the sample's name on any error."""
        try:
            return self._meter.call(phase, index, code, *args)
        except Exception as raised:
            if isinstance(raised, FileNotFoundError) and type(raised.filename) is str:
                self.missing.append(raised.filename)
            is_lost = phase is Phase.SOURCE and isinstance(raised, _NEVER_SKIPPED)
            can_skip = self._may_skip and not (fatal or is_lost)
            what = f"{phase} failed on {self._meter.status.subject(self._name)}{note}"
            error = self.failure(raised, what, can_skip=can_skip)
            if can_skip and self._settings.on_error == "skip":
                raise _Skipped(error.args[0].partition("\n")[0]) from None
            raise error from raised

    def failure(self, raised: Exception, what: str, *, can_skip: bool = False) -> ProducerError:
        remedies = ['on_error="skip" to leave such samples out'] if can_skip else []
        if self._settings.workers != 0:
            remedies.append("workers=0 to debug in this process")
        reason = str(raised).strip().partition("\n")[0][:500]
        message = f"{what} in pass {self._pass + 1}: {type(raised).__name__}: {reason}"
        error = ProducerError(message + (f"\nPass {', or '.join(remedies)}." if remedies else ""))
        error.__cause__ = raised
        return error

    def _samples(
        self, entries: Iterable[Entry], read: Code | None, skipped: list[str]
    ) -> Iterator[tuple[int, Any]]:
        """Yields each sample that is not skipped, read and transformed, with its index."""
        transform = self._settings.transform
        # What a transform that only reads returns may be the source's, until a collator copies it.
        is_copied_next = not (self._settings.whole_batches or self._settings.collate)
        is_safe = is_copied_next and getattr(type(transform), "sharedfeed_only_reads", False)
        must_copy = not (is_safe or (read and self._source.traits.gives_copies))
        for index, sample, key in entries:
            try:
                if read is not None:
                    sample = self.call(Phase.SOURCE, index, read, index)
                elif type(sample) is FailedSample:
                    self.call(Phase.SOURCE, index, sample.throw, note=f", which is {sample.name},")
                self._meter.weigh(sample)
                if transform is not None:
                    given = transform, sample, ("sample", self._pass, index, *key), must_copy
                    sample = self.call(Phase.TRANSFORM, index, self._apply, *given)
            except _Skipped as reason:
                skipped.append(str(reason))
            else:
                yield index, sample

    def _whole_batch(self, items: Iterable[tuple[int, Any]]) -> Batch:
        """Makes a batch of the one item, if it was not skipped."""
        batch, transform = Batch(), self._settings.batch_transform
        for index, item in items:
            if transform is not None:
                return self._batch_transformed(transform, item, 1, ())
            batch = Batch.from_value(item, self._name(index))
        return batch

    def _collated(self, samples: Iterable[tuple[int, Any]], collator: Collator | Sorter) -> Batch:
        for index, sample in samples:
            collator.add(index, sample)
        batch = collator.finish()
        if type(collator) is Sorter and batch.rows and not isinstance(self._source, Indexed):
            self._latest = batch.emptied()
        return batch

    def _collated_by(self, collate: Code, samples: Iterable[tuple[int, Any]]) -> Batch:
        # It may work in place, and a stream may hand out one buffer again and again.
        copier = Copier(whole=True) if self._settings.transform is None else None
        if not (listed := [copier.copy(sample) if copier else sample for _, sample in samples]):
            return Batch()
        rows, key = len(listed), ("collate", *self._batch_key)
        try:
            value = self.call(Phase.COLLATE, -1, self._apply, collate, listed, key, False)
        except _Skipped as reason:
            return Batch(skipped=(str(reason),) * rows)
        origin = "the result of collate"
        batch = Batch() if value is None else Batch.from_value(trees.with_lists(value), origin)
        if not batch.rows:
            raise BadBatch(
                f"collate must return the batch, but returned {value!r:.80} for {rows} samples. "
                "End it with `return`, and give each field its rows."
            )
        return batch

    def _collator(self, rows: int, allocate: Allocate) -> Collator | Sorter:
        if not (self._may_skip and self._settings.on_error == "skip"):
            return self._plain_collator(rows, allocate)
        make = functools.partial(self._plain_collator, rows)
        return Sorter(make, allocate, self._name, self._usual)

    def _plain_collator(self, rows: int, allocate: Allocate, learns: bool = False) -> Collator:
        settings = self._settings
        if settings.pad_value is None:
            return Stacker(rows, allocate, self._name)
        # An indexed batch must be the same whichever batches this producer has built before it.
        is_fixed = isinstance(self._source, Indexed) and not learns
        sizes = copy.deepcopy(self._sizes) if is_fixed else self._sizes
        return Padder(allocate, self._name, settings.pad_value, settings.pad_to_multiple, sizes)

    def _usual(self) -> Batch:
        """Returns a batch that misfits are judged by. It is the same whichever producer asks."""
        if not isinstance(source := self._source, Indexed):
            return self._latest
        rows = self._settings.rows or source.rows()
        indices = rows.resolve(np.arange(min(_TYPICAL, len(rows)))).tolist()
        entries = ((index, None, ()) for index in indices)
        make = functools.partial(self._plain_collator, len(indices))
        sorter = Sorter(make, on_heap, self._name, Batch)
        with (self.randomness or Randomness([])).seeded(0), contextlib.suppress(BadBatch):
            return self._collated(self._samples(entries, source.sample, []), sorter)
        return Batch()

    def _apply(self, transform: Code, value: Any, key: Key, is_the_sources: bool) -> Any:
        """Calls user code with what it asks for, on a copy if the source may hold `value`."""
        if is_the_sources:
            return call_on_copy(lambda own: self._apply(transform, own, key, False), value)
        takes = self._takes[id(transform)]
        arguments: dict[str, object] = {"rng": self._rng(key)} if "rng" in takes else {}
        if "epoch" in takes:
            arguments["epoch"] = self._pass
        return transform(value, **arguments)

    def _batch_transformed(
        self, transform: Code, value: Any, samples: int, skipped: tuple[str, ...]
    ) -> Batch:
        is_the_sources = self._settings.whole_batches and self._settings.transform is None
        arguments = transform, value, self._batch_key, is_the_sources
        try:
            value = self.call(Phase.BATCH_TRANSFORM, -1, self._apply, *arguments)
        except _Skipped as reason:
            return Batch(skipped=skipped + (str(reason),) * samples)
        batch = Batch.from_value(value, "the result of batch_transform")
        batch.skipped = skipped
        return batch

    def _rng(self, key: Key) -> np.random.Generator:
        return self._rngs.pop(key, None) or self._new_rngs([key])[0]

    def _new_rngs(self, keys: list[Key]) -> list[np.random.Generator]:
        return randomness.rngs_for([key_of(self._seed, *key) for key in keys])
