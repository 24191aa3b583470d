"""A dataset at run time. It is all that the bridge, the callbacks and the tools know of one."""

import contextlib
import functools
import itertools
import time
import weakref
from collections.abc import Callable, Generator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Batch, Position
from keras_sharedfeed.batches.digest import digest
from keras_sharedfeed.delivery.assigned import AssignedReader
from keras_sharedfeed.delivery.indexed import IndexedPasses
from keras_sharedfeed.delivery.iterator import BatchIterator
from keras_sharedfeed.delivery.position import Progress, ReadOptions, as_state, position_in
from keras_sharedfeed.delivery.reader import Passes
from keras_sharedfeed.delivery.streams import StreamPasses
from keras_sharedfeed.measure.counters import BatchTotals, ProducerTotals
from keras_sharedfeed.measure.timer import StepTimer
from keras_sharedfeed.plan.order import Shard
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers import executor
from keras_sharedfeed.sources.source import AnySource, Indexed

Seed: TypeAlias = Callable[[], int | None] | None


class Placement(NamedTuple):
    """What `sf.shard` has made of a dataset."""

    strategy: object | None  # the cluster strategy that it is sharded for
    served: int | None  # its number among those given to `sf.serve`


class Pipeline:
    placement: Placement | None = None
    _shard: "Pipeline | None" = None  # see `as_shard`
    _is_read_as_shard = False  # as of its latest use
    has_default_seed = False  # The user has not chosen it, so a state's seed takes its place.

    def __init__(self, source: AnySource, settings: Settings, seed: Seed = None) -> None:
        """`seed` gives Keras's. It is asked again at the first use, or else NumPy draws one."""
        source.check(settings)
        settings.runs_in = executor.choose(source, settings)
        self.source, self.settings = source, settings
        source = source if isinstance(source, Indexed) else source.placed(settings)
        self.traits = source.traits
        self.progress, self.totals, self.counts = Progress(), BatchTotals(), ProducerTotals()
        self.predictions = itertools.count(2)  # Each call of `predict` has a role of its own.
        self._seed, self._seed_is_open = seed, settings.seed is None and settings.keras_seed is None
        if isinstance(source, Indexed):
            self._passes: Passes = IndexedPasses(source, settings, self.counts)
        else:
            self._passes = StreamPasses(source, settings, self.counts)
        self.samples, self.check_usable = self._passes.samples, self._passes.pools.check_usable

    def close(self) -> None:
        self._passes.close()
        if self._shard:
            self._shard.close()

    def derive(self, **changes: Any) -> "Pipeline":
        """One on the same source with other settings, and producers of its own."""
        self.check_usable()
        if self.has_default_seed:
            changes["keras_seed"] = None
        derived = Pipeline(self.source, replace(self.settings, **changes), self._seed)
        derived.placement = self.placement
        derived.has_default_seed = (
            bool(self.has_default_seed and self.placement) and "seed" not in changes
        )
        return derived

    def as_shard(
        self, shard: Shard, keras_seed: int, state: Mapping[str, Any] | None = None
    ) -> "Pipeline":
        """This dataset as one of several ranks trains on it, while `iter` still gives it whole.

        The two have one position and one set of figures, and close together. The shard keeps the
        seed that it was first given, or takes that of a state: Keras may have drawn it at random.
        """
        self.check_usable()
        if state is None and self.progress.resuming and not self._is_read_as_shard:
            state = self.get_state()
        known = self._shard
        if isinstance(state, Mapping) and type(state.get("seed")) is int:
            keras_seed = state["seed"]
        elif known:
            keras_seed = known.settings.key
        settings = replace(self.settings, shard=shard, keras_seed=keras_seed)
        part = known
        if part is None or (part.settings.shard, part.settings.key) != (shard, settings.key):
            part = Pipeline(self.source, settings)
            part.progress, part.totals = self.progress, self.totals
            part.predictions = self.predictions
        if state is not None:
            part.set_state(state)
        self._shard, self._is_read_as_shard = part, True
        if known and known is not part:
            known.close()
        return part

    def open(
        self, options: ReadOptions, timer: StepTimer, at: Position | None = None
    ) -> BatchIterator:
        """From the dataset's position, or `at` one that someone else keeps track of."""
        self._settle_seed()
        self._is_read_as_shard = False
        progress = self.progress if at is None else Progress(at, options.shuffle)
        return BatchIterator(self._passes, progress, options, timer)

    def begin_fit(self, model: object, epoch: int, options: ReadOptions) -> None:
        """Goes to where that epoch begins, unless a state has been set or the model trains on."""
        if isinstance(self.source, Indexed) and self.source.hooks:
            self.source.hooks.expect_fit()
        progress = self.progress
        trains_on = not epoch and progress.model is not None and progress.model() is model
        progress.model = weakref.ref(model)
        if progress.has_state or trains_on:
            return
        position = Position(epoch)
        if options.steps and epoch and self.traits.is_indexed:
            position = Position(*divmod(epoch * options.steps, self.length(options, 0) or 1))
        progress.move(position, options.shuffle)

    def open_assigned(
        self, options: ReadOptions, timer: StepTimer
    ) -> tuple[BatchIterator, AssignedReader]:
        """For an indexed source. The iterator gives the batches that the reader is assigned."""
        self._settle_seed()
        assert isinstance(self._passes, IndexedPasses)
        reader = AssignedReader(self._passes, options)
        return BatchIterator(self._passes, Progress(), options, timer, reader), reader

    def timer(self) -> StepTimer:
        """For a consumer in this process whose steps may compile, and are to be plotted."""
        timer, shard = StepTimer(self.totals, traces=True), self.settings.shard
        timer.worker = shard.index if shard.count > 1 else None
        timer.producers = self.producer_totals
        return timer

    def iterate(
        self, options: ReadOptions, timer: StepTimer | None = None
    ) -> Generator[Batch, None, None]:
        """One pass, in which each batch counts as a step."""
        timer = timer or StepTimer(self.totals)
        with contextlib.closing(self.open(options, timer)) as batches:
            while True:
                timer.lap()
                batch = batches.take()
                self.progress.advance(batches.position, options)
                if batch is None:
                    return
                yield batch
                del batch  # or an error's traceback would keep its slot

    def examples(self, shuffle: bool, most: int) -> list[Batch]:
        """The first batches without their rows, to learn shapes from. A live stream loses none."""
        options = ReadOptions.for_evaluation(shuffle, most)
        with contextlib.closing(self.open(options, StepTimer())) as batches:
            found = [batches.peek()] if self.traits.is_live else iter(batches.take, None)
            return [batch.emptied() for batch in itertools.islice(found, most) if batch]

    @property
    def example(self) -> Batch | None:
        """The first batch that was delivered, without its rows."""
        return self._passes.spec.empty

    def length(self, options: ReadOptions, pass_: int) -> int | None:
        """Batches in that pass, where that is known."""
        self._settle_seed()
        return self._passes.length(options, pass_)

    def identity(self) -> dict[str, object]:
        """Datasets that agree on this have the same batch at the same position."""
        self._settle_seed()
        settings = self.settings
        return {
            "length": self.samples,
            "batch_size": settings.batch_size,
            "seed": settings.key,
            "drop_remainder": settings.drop_remainder,
            "sampler": settings.sampler is not None,
            "shuffle_buffer": settings.shuffle_buffer,
            "parts": self._passes.parts,
            **({"split": settings.split} if settings.split else {}),
            **self.source.identity(),
        }

    @functools.cached_property
    def fingerprint(self) -> int | None:
        """Of its first and last sample. None unless they can be read without the user's code."""
        source = self.source
        if not isinstance(source, Indexed) or source.user_code() is not None:
            return None
        try:
            return digest(trees.flatten((source.sample(0), source.sample(len(source) - 1)))[1])
        except Exception:  # which a pass will raise or skip, as the dataset has been told to
            return None

    def get_state(self) -> dict[str, Any]:
        return self._latest.state_at(self.progress.position, self.progress.shuffled)

    def state_at(
        self, position: Position, shuffled: bool, *, epoch_done: bool = False
    ) -> dict[str, Any]:
        extras = self._passes.save(position, epoch_done=epoch_done)
        return as_state(position, shuffled, self.identity()) | extras

    def set_state(self, state: Mapping[str, Any]) -> None:
        identity = self.identity()
        seed = state.get("seed") if isinstance(state, Mapping) else None
        is_adopted = self.has_default_seed and type(seed) is int and seed != identity["seed"]
        position = position_in(state, identity | ({"seed": seed} if is_adopted else {}))
        if is_adopted:
            setattr(self.settings, "keras_seed" if self.settings.seed is None else "seed", seed)
            self._passes.restart()
        self._passes.restore(position, state)
        length = functools.partial(self.length, ReadOptions())
        self.progress.restore(position, bool(state["shuffled"]), self.traits, length)
        self._is_read_as_shard = False

    def producer_totals(self) -> ProducerTotals:
        if self._latest is not self:
            return self._latest.producer_totals()
        totals, autotuner = self._passes.pools.totals(), self._passes.autotuner
        totals.trainer_cpu, totals.cores = time.process_time(), autotuner.cores
        totals.held, totals.short_of_bytes = autotuner.policy.held, autotuner.is_short_of_bytes()
        totals.free_memory, totals.source_length = autotuner.free or 0, self.samples or 0
        return totals

    @property
    def _latest(self) -> "Pipeline":
        return self._shard if self._shard and self._is_read_as_shard else self

    def _settle_seed(self) -> None:
        if self._seed_is_open and self._seed:
            seed, self._seed_is_open = self._seed(), False
            self.has_default_seed = seed is None
            self.settings.keras_seed = int(np.random.randint(2**31 - 1)) if seed is None else seed


@functools.singledispatch
def pipeline_of(value: object) -> Pipeline | None:
    """That of a `SharedQueueDataset`, which registers itself here. None for anything else."""
    return None
