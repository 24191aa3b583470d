"""A dataset at run time. It is all that the bridge, the callbacks and the tools know of one."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Batch, Position
from keras_sharedfeed.batches.digest import digest
from keras_sharedfeed.batches.spec import BatchSpec
from keras_sharedfeed.delivery.cursor import Cursor
from keras_sharedfeed.delivery.indexed import IndexedPasses
from keras_sharedfeed.delivery.migration import migrated
from keras_sharedfeed.delivery.position import Batches, Progress, as_state, position_in
from keras_sharedfeed.delivery.reader import Passes, Reader
from keras_sharedfeed.delivery.stages import Measured, Preprocessed
from keras_sharedfeed.delivery.streams import StreamPasses
from keras_sharedfeed.measure.counters import BatchTotals, ProducerTotals
from keras_sharedfeed.measure.timer import StepTimer
from keras_sharedfeed.plan.order import Shard
from keras_sharedfeed.plan.reading import Reading
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers.executor import Executor
from keras_sharedfeed.producers.pools import Pools, choose_executor
from keras_sharedfeed.sources.source import AnySource, Indexed


class Seed(NamedTuple):
    """The seed of a dataset that was given none.

    Attributes:
        value: The seed, if it is known already.
        ask: Otherwise this gives Keras's at the first use. If that is None too, NumPy draws one.
        is_default: Whether the user has not chosen it, so that a state's seed may take its place.
    """

    value: int | None = None
    ask: Callable[[], int | None] = lambda: None
    is_default: bool = False


class Placement(NamedTuple):
    """What `sf.shard` has made of a dataset."""

    strategy: object | None  # This is the cluster strategy that it is sharded for.
    served: int | None  # This is its number among the datasets that were given to `sf.serve`.


class Pipeline:
    """A source with its settings, its producers and its position.

    Attributes:
        passes: What its readers share.
        progress: Where it stands.
        totals: The sums over all the batches that it has delivered.
        counts: What its producers have done, and what was left out.
        predictions: It numbers the calls of `predict`, each of which has a role of its own.
        labels: Those that were read to split the dataset of which it is a part.
        peeked: The fields of the batch that `peek` has shown.
    """

    def __init__(
        self,
        source: AnySource,
        settings: Settings,
        seed: Seed = Seed(),  # noqa: B008
        placement: Placement | None = None,
        parent: "Pipeline | None" = None,
    ) -> None:
        self._given, source = source, source.read_with(settings)
        source.check(settings)
        self.source, self.settings, self.placement = source, settings, placement
        self.progress, self.totals, self.counts = Progress(), BatchTotals(), ProducerTotals()
        self.predictions = itertools.count(2)
        self.labels: object = parent and parent.labels
        self.peeked: BatchSpec | None = None
        self._fallback = seed
        self._seed = seed.value if settings.seed is None else settings.seed
        self._has_default_seed = seed.is_default
        self._shard: Pipeline | None = None  # See `as_shard`.
        self._is_read_as_shard = False  # This is as of its latest use.
        kind = choose_executor(source, settings, parent.executor if parent else None)
        if isinstance(source, Indexed):
            self.passes: Passes = IndexedPasses(source, Pools(kind, source, settings, self.counts))
        else:
            stream = source.placed(settings, in_processes=kind.has_copies)
            stream = stream.backlog(settings, self.counts) or stream
            self.passes = StreamPasses(Pools(kind, stream, settings, self.counts))
        self.traits, self.samples = self.passes.traits, self.passes.samples
        self.check_usable = self.passes.pools.check_usable

    @property
    def seed(self) -> int:
        """The seed in force. Asking for it settles it."""
        if self._seed is None:
            self._fallback = self._fallback._replace(value=(seed := self._fallback.ask()))
            self._has_default_seed = seed is None
            self._seed = int(np.random.randint(2**31 - 1)) if seed is None else seed
        return self._seed

    @property
    def known_seed(self) -> int | None:
        """The seed, if it has been settled."""
        return self._seed

    @property
    def executor(self) -> type[Executor]:
        return type(self.passes.pools.executor)

    def resolve(self, reading: Reading) -> Reading:
        return reading._replace(seed=self.seed)

    def close(self) -> None:
        self.passes.close()
        if self._shard:
            self._shard.close()

    def derive(self, **changes: Any) -> "Pipeline":
        """Returns a pipeline on the same source, with other settings and producers of its own."""
        self.check_usable()
        is_default = bool(self._has_default_seed and self.placement) and "seed" not in changes
        seed = self._fallback._replace(is_default=is_default)
        return Pipeline(self._given, replace(self.settings, **changes), seed, self.placement, self)

    def sharded(self, shard: Shard, placement: Placement) -> "Pipeline":
        """Returns one worker's part, for `sf.shard`.

        It does not take Keras's seed, since workers are often given different ones on purpose.
        """
        self.check_usable()
        settings = replace(self.settings, shard=shard, seed=self.settings.seed or 0)
        seed = self._fallback._replace(is_default=self.settings.seed is None)
        part = Pipeline(self._given, settings, seed, placement, self)
        if self.progress.resuming:
            part.set_state(self.get_state())
        return part

    def as_shard(
        self, shard: Shard, seed: int, state: Mapping[str, Any] | None = None
    ) -> "Pipeline":
        """Returns this dataset as one of several ranks trains on it. `iter` still gives it whole.

        The two have one position and one set of figures, and close together. The shard keeps the
        seed that it was first given, or takes that of a state: Keras may have drawn it at random.
        """
        self.check_usable()
        if state is None and self.progress.resuming and not self._is_read_as_shard:
            state = self.get_state()
        known = part = self._shard
        if part is None or part.settings.shard != shard:
            is_default = self.settings.seed is None or self._has_default_seed
            seed = known.seed if known else seed if self.settings.seed is None else self.seed
            settings = replace(self.settings, shard=shard, seed=seed)
            part = Pipeline(self._given, settings, Seed(is_default=is_default), parent=self)
            part.progress, part.totals = self.progress, self.totals
            part.predictions = self.predictions
        if state is not None:
            part.set_state(state)
        self._shard, self._is_read_as_shard = part, True
        if known and known is not part:
            known.close()
        return part

    def open(
        self,
        reading: Reading,
        timer: StepTimer,
        *,
        preprocessor: Callable[[Batch], Batch] | None = None,
        at: Position | None = None,
        reader: Reader | None = None,
    ) -> Batches:
        """Puts the stages of one reading together.

        Args:
            reading: How to go through the dataset.
            timer: It hears of each batch.
            preprocessor: The model's own, if it has one.
            at: Where to begin, if someone else keeps track of the position.
            reader: It takes the place of the one that goes through the passes in order.
        """
        self._is_read_as_shard = False
        progress = self.progress if at is None else Progress(at, reading.shuffle)
        cursor = Cursor(self.passes, progress, functools.partial(self.resolve, reading), reader)
        batches: Batches = cursor
        if preprocessor:
            batches = Preprocessed(batches, preprocessor, timer)
        return Measured(batches, cursor, timer, self.passes.pools, reading.burst)

    def begin_fit(self, model: object, epoch: int, reading: Reading) -> None:
        """Goes to where that epoch begins, unless a state has been set or the model trains on."""
        if isinstance(self.source, Indexed) and self.source.hooks:
            self.source.hooks.expect_fit()
        position = Position(epoch)
        if reading.steps and epoch and self.traits.is_indexed and not self.progress.has_state:
            position = Position(*divmod(epoch * reading.steps, self.length(reading, 0) or 1))
        self.progress.begin_fit(model, position, reading.shuffle)

    def timer(self) -> StepTimer:
        """Makes a timer for a consumer in this process, whose steps may compile."""
        timer, shard = StepTimer(self.totals, traces=True), self.settings.shard
        timer.worker = shard.index if shard.count > 1 else None
        timer.producers = self.producer_totals
        return timer

    def iterate(
        self, reading: Reading, timer: StepTimer | None = None
    ) -> Generator[Batch, None, None]:
        """Yields one pass, in which each batch counts as a step."""
        timer = timer or StepTimer(self.totals)
        timer.lap()
        with contextlib.closing(self.open(reading, timer)) as batches:
            batches.begin_epoch()
            while isinstance(item := batches.take(), Batch):
                self.progress.advance(item.after, reading)
                yield item
                del item  # Otherwise an error's traceback would keep its slot.
                timer.lap()
            self.progress.advance(item.after, reading)
            batches.end_epoch()

    def examples(self, shuffle: bool, most: int) -> list[Batch]:
        """Returns the first batches without their rows, for their shapes. A queue loses none."""
        reading = Reading.for_evaluation(shuffle, most)
        if not self.traits.is_live:
            return [batch.emptied() for batch in self.iterate(reading, StepTimer())]
        with contextlib.closing(self.open(reading, StepTimer())) as batches:
            return [batch.emptied()] if (batch := batches.peek()) else []

    @property
    def example(self) -> Batch | None:
        """The first batch that was delivered, without its rows."""
        return self.passes.spec.empty

    def length(self, reading: Reading, pass_: int) -> int | None:
        """Returns the number of batches in that pass, where it is known."""
        return self.passes.length(self.resolve(reading), pass_)

    def identity(self) -> dict[str, object]:
        """Datasets that agree on this have the same batch at the same position."""
        settings, buckets = self.settings, self.settings.buckets
        tokens = [settings.max_tokens, settings.pad_to_multiple] if settings.max_tokens else []
        return {
            "length": self.samples,
            "batch_size": settings.batch_size,
            "seed": self.seed,
            "drop_remainder": settings.drop_remainder,
            "sampler": settings.sampler is not None,
            "shuffle_buffer": settings.shuffle_buffer,
            "parts": self.passes.parts,
            **({"split": settings.split} if settings.split else {}),
            **({"balance": settings.balance.digest} if settings.balance else {}),
            **({"bucket": [buckets.digest, *tokens]} if buckets else {}),
            **self.source.identity(),
        }

    @functools.cached_property
    def fingerprint(self) -> int | None:
        """A digest of its first and last sample, if they can be read without the user's code."""
        source = self.source
        if not isinstance(source, Indexed) or source.user_code() is not None:
            return None
        try:
            return digest(trees.flatten((source.sample(0), source.sample(len(source) - 1)))[1])
        except Exception:  # A pass will raise or skip it, as the dataset has been told to.
            return None

    def get_state(self) -> dict[str, Any]:
        return self._latest.state_at(self.progress.position, self.progress.shuffled)

    def state_at(
        self, position: Position, shuffled: bool, *, epoch_done: bool = False
    ) -> dict[str, Any]:
        extras = self.passes.save(position, epoch_done=epoch_done)
        return as_state(position, shuffled, self.identity()) | extras

    def set_state(self, state: Mapping[str, Any]) -> None:
        identity = self.identity()
        state = migrated(state, self.source, identity)
        if self._has_default_seed and isinstance(state, Mapping) and type(state.get("seed")) is int:
            identity["seed"] = state["seed"]
        position = position_in(state, identity)
        self._seed = state["seed"] if self._has_default_seed else self._seed
        self.passes.restore(position, state, self.seed)
        length = functools.partial(self.length, Reading(bool(state["shuffled"])))
        self.progress.restore(position, bool(state["shuffled"]), self.traits, length)
        self._is_read_as_shard = False

    def producer_totals(self) -> ProducerTotals:
        return replace(self._latest.passes.pools.totals(), source_length=self.samples or 0)

    @property
    def _latest(self) -> "Pipeline":
        return self._shard if self._shard and self._is_read_as_shard else self


@functools.singledispatch
def pipeline_of(value: object) -> Pipeline | None:
    """Returns the pipeline of a `SharedQueueDataset`, which registers itself here, or None."""
    return None
