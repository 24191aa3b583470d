"""A dataset at run time: its position, its producers, and the readers that go through it."""

import os
import threading
import time
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Generic, TypeVar

from keras_sharedfeed.batches.slots import Slots
from keras_sharedfeed.batches.spec import BatchSpec
from keras_sharedfeed.delivery.autotuner import Autotuner
from keras_sharedfeed.delivery.reader import Reader
from keras_sharedfeed.errors import FeedError, warn
from keras_sharedfeed.measure.counters import BatchTotals, ProducerTotals
from keras_sharedfeed.plan.order import Position
from keras_sharedfeed.plan.plan import ReadOptions
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers import shared_pickle
from keras_sharedfeed.producers.pool import Pool
from keras_sharedfeed.producers.shared_pickle import SharedPickle
from keras_sharedfeed.sources.source import Location, Source

S = TypeVar("S", bound=Source)


class Pipeline(ABC, Generic[S]):
    def __init__(self, source: S, settings: Settings, workers: int | None) -> None:
        """`workers` is None if their number may follow the need."""
        source.check(settings)
        self.source, self.settings = source, settings
        self.position = Position()
        self.shuffled = False  # whether the pass at `position` is
        self.resuming = False  # the position was restored, so go on from the middle of its pass
        self.restores = 0
        self.totals, self.counts, self.spec = BatchTotals(), ProducerTotals(), BatchSpec()
        self.lock = threading.RLock()
        self.pools: list[Pool] = []
        self.closed = False
        self.autotuner = Autotuner(settings, workers)
        self._slots: Slots | None = None
        self._pid = os.getpid()

    @abstractmethod
    def length(self, route: ReadOptions, pass_: int) -> int | None:
        """Batches in that pass, where that is known."""

    @abstractmethod
    def _reader(self, route: ReadOptions, start: Position) -> Reader: ...

    def samples(self) -> int | None:
        """The source's length, where it has one that stays."""
        return None

    def parts(self) -> int:
        """Into how many parts a pass is cut, where that changes what its batches hold."""
        return 1

    def start(self, route: ReadOptions) -> Position:
        """Where a reader that opened now would begin."""
        position = self.position
        if route.rewind:
            return Position()
        return position if self.resuming or not position.batch else Position(position.pass_ + 1)

    def open(self, route: ReadOptions) -> Reader:
        self.check_usable()
        start = self.start(route)
        if start.batch and route.shuffle != self.shuffled:
            warn(
                f"This pass was saved with shuffle={self.shuffled} and goes on with shuffle="
                f"{route.shuffle}, so it will repeat some samples and miss others. Give the "
                "dataset an explicit `shuffle`."
            )
        with self.lock:
            return self._reader(route, start)

    def move(self, position: Position, shuffled: bool) -> None:
        self.position, self.shuffled, self.resuming = position, shuffled, False

    def restore(self, position: Position, shuffled: bool) -> None:
        self.position, self.shuffled, self.resuming = position, shuffled, True
        self.restores += 1

    def check_usable(self) -> None:
        if self.closed:
            raise FeedError("This dataset is closed. Make a new one, or close it later.")
        if self._pid != os.getpid():
            if self.pools:
                raise FeedError(
                    "A dataset that is running cannot be used after a fork. Make it in the child."
                )
            self._pid = os.getpid()

    def check_picklable(self) -> None:
        if self.settings.workers != 0 and self.source.traits.location is Location.ANYWHERE:
            shared_pickle.dump(self.source, "source")
            shared_pickle.dump(self.settings.for_producers(), "transform")

    def pack_settings(self) -> SharedPickle:
        return SharedPickle(self.settings.for_producers(), "transform")

    @property
    def slots(self) -> Slots:
        if self._slots is None:
            self._slots = Slots()
        return self._slots

    def producer_totals(self) -> ProducerTotals:
        pools, counts, autotuner = list(self.pools), self.counts, self.autotuner
        times = [(counts.busy, counts.alive), *(pool.seconds() for pool in pools)]
        return replace(
            counts,
            busy=sum(busy for busy, _ in times),
            alive=sum(alive for _, alive in times),
            trainer_cpu=time.process_time(),
            size=sum(pool.size for pool in pools),
            cores=autotuner.cores,
            held=autotuner.policy.held,
            short_of_bytes=autotuner.is_short_of_bytes(),
        )

    def retire(self, pool: Pool) -> None:
        if pool in self.pools and self._pid == os.getpid():
            self.pools.remove(pool)
            pool.close()
            busy, alive = pool.seconds()
            self.counts.busy += busy
            self.counts.alive += alive

    def close(self) -> None:
        if self.closed or self._pid != os.getpid():
            return
        self.closed = True
        # A reader that waits in another thread sees `closed` when its producers are gone.
        for pool in list(self.pools):
            self.retire(pool)
        if self._slots is not None:
            self._slots.close()
