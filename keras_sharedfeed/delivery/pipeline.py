"""A dataset at run time. It is all that the bridge, the callbacks and the tools know of one."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from keras_sharedfeed.batches.batch import Batch, Position
from keras_sharedfeed.delivery.assigned import AssignedReader
from keras_sharedfeed.delivery.indexed import IndexedPasses
from keras_sharedfeed.delivery.iterator import BatchIterator
from keras_sharedfeed.delivery.position import Progress, ReadOptions, as_state
from keras_sharedfeed.delivery.streams import StreamPasses
from keras_sharedfeed.measure.counters import BatchTotals, ProducerTotals, StepTimer
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.sources.source import Indexed, Stream


class Placement(NamedTuple):
    """What `sf.shard` has made of a dataset."""

    strategy: object | None  # the cluster strategy that it is sharded for
    served: int | None  # its number among those given to `sf.serve`


class Pipeline:
    def __init__(
        self,
        source: Indexed | Stream,
        settings: Settings,
        name: str | None = None,
        keras_seed: Callable[[], int | None] | None = None,
    ) -> None:
        """`keras_seed` is asked at the first use, if there is no seed yet."""
        source.check(settings)
        self.source, self.settings, self.name = source, settings, name
        self.traits = source.traits
        self.placement: Placement | None = None
        self.progress, self.totals, self.counts = Progress(), BatchTotals(), ProducerTotals()
        self._keras_seed = keras_seed
        self._seed_is_open = settings.seed is None and settings.keras_seed is None
        self._passes = (
            IndexedPasses(source, settings, self.counts)
            if isinstance(source, Indexed)
            else StreamPasses(source, settings, self.counts)
        )

    def derive(self, **changes: Any) -> "Pipeline":
        """One on the same source with other settings, and producers of its own."""
        self.check_usable()
        derived = Pipeline(
            self.source, replace(self.settings, **changes), self.name, self._keras_seed
        )
        derived.placement = self.placement
        return derived

    def open(
        self, options: ReadOptions, timer: StepTimer, start: Position | None = None
    ) -> BatchIterator:
        """From the dataset's position, or from `start` if someone else keeps track of that."""
        self._settle_seed()
        progress = self.progress if start is None else Progress(start, options.shuffle)
        return BatchIterator(self._passes, progress, options, timer, self._passes.reader)

    def open_assigned(
        self, options: ReadOptions, timer: StepTimer
    ) -> tuple[BatchIterator, AssignedReader]:
        """For an indexed source. The iterator gives the batches that the reader is assigned."""
        self._settle_seed()
        assert isinstance(self._passes, IndexedPasses)
        reader = AssignedReader(self._passes, options)
        return BatchIterator(self._passes, Progress(), options, timer, lambda *_: reader), reader

    def iterate(self, options: ReadOptions) -> Iterator[Batch]:
        """One pass, in which each batch counts as a step."""
        timer = StepTimer(self.totals)
        with contextlib.closing(self.open(options, timer)) as batches:
            while True:
                timer.lap()
                batch = batches.take()
                self.progress.advance(batches.position, options)
                if batch is None:
                    return
                yield batch

    def examples(self, shuffle: bool, most: int) -> list[Batch]:
        """The first batches without their rows, to learn shapes from. A live stream loses none."""
        options = ReadOptions.for_evaluation(shuffle, most)
        with contextlib.closing(self.open(options, StepTimer())) as batches:
            found = [batches.peek()] if self.traits.is_live else iter(batches.take, None)
            return [batch.emptied() for batch in itertools.islice(found, most) if batch]

    def length(self, options: ReadOptions, pass_: int) -> int | None:
        """Batches in that pass, where that is known."""
        self._settle_seed()
        return self._passes.length(options, pass_)

    def samples(self) -> int | None:
        return self._passes.samples()

    def identity(self) -> dict[str, object]:
        """Datasets that agree on this have the same batch at the same position."""
        self._settle_seed()
        settings = self.settings
        return {
            "length": self.samples(),
            "batch_size": settings.batch_size,
            "seed": settings.key,
            "drop_remainder": bool(settings.drop_remainder),
            "sampler": settings.sampler is not None,
            "shuffle_buffer": settings.shuffle_buffer,
            "parts": self._passes.parts(),
        }

    def get_state(self) -> dict[str, Any]:
        return as_state(self.progress.position, self.progress.shuffled, self.identity())

    def set_state(self, state: Mapping[str, Any]) -> None:
        length = functools.partial(self.length, ReadOptions())
        self.progress.restore(state, self.identity(), self.traits, length)

    def producer_totals(self) -> ProducerTotals:
        totals, autotuner = self._passes.pools.totals(), self._passes.autotuner
        totals.trainer_cpu, totals.cores = time.process_time(), autotuner.cores
        totals.held, totals.short_of_bytes = autotuner.policy.held, autotuner.is_short_of_bytes()
        return totals

    def check_usable(self) -> None:
        self._passes.pools.check_usable()

    def check_picklable(self) -> None:
        self._passes.pools.check_picklable()

    def close(self) -> None:
        self._passes.pools.close()

    def _settle_seed(self) -> None:
        if self._seed_is_open and self._keras_seed:
            self.settings.keras_seed, self._seed_is_open = self._keras_seed(), False


@functools.singledispatch
def pipeline_of(value: object) -> Pipeline | None:
    """That of a `SharedQueueDataset`, which registers itself here. None for anything else."""
    return None
