"""One dataset's pools, and the one place where their kind is chosen."""

import enum
import os
from dataclasses import replace

from keras_sharedfeed.batches.slots import Slots
from keras_sharedfeed.errors import FeedError
from keras_sharedfeed.measure.counters import ProducerTotals
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers import shared_pickle
from keras_sharedfeed.producers.inline import InlinePool
from keras_sharedfeed.producers.pool import Pool
from keras_sharedfeed.producers.processes.pool import ProcessPool
from keras_sharedfeed.producers.shared_pickle import SharedPickle
from keras_sharedfeed.producers.threads import ThreadPool
from keras_sharedfeed.sources.source import Indexed, Location, Stream, Traits


class Executor(enum.Enum):
    INLINE = enum.auto()
    THREAD = enum.auto()
    PROCESSES = enum.auto()

    @classmethod
    def choose(cls, traits: Traits, settings: Settings) -> "Executor":
        if settings.workers == 0 or traits.is_live:
            return cls.INLINE
        return cls.THREAD if traits.location is Location.TRAINER else cls.PROCESSES


class Pools:
    def __init__(
        self, source: Indexed | Stream, settings: Settings, counts: ProducerTotals
    ) -> None:
        self.executor = Executor.choose(source.traits, settings)
        self.running: list[Pool] = []
        self.closed = False
        self._source, self._settings, self._counts = source, settings, counts
        self._slots: Slots | None = None
        self._pickles: list[SharedPickle] = []
        self._pid = os.getpid()

    def start(self, size: int) -> Pool:
        self.check_usable()
        pool: Pool
        match self.executor:
            case Executor.INLINE:
                pool = InlinePool(self._source, self._settings)
            case Executor.THREAD:
                pool = ThreadPool(self._source, self._settings)
            case Executor.PROCESSES:
                pool = self._processes(size)
        self.running.append(pool)
        return pool

    def stop(self, pool: Pool) -> None:
        if pool in self.running and self._pid == os.getpid():
            self.running.remove(pool)
            pool.close()
            self._counts.add_seconds(*pool.seconds())

    def totals(self) -> ProducerTotals:
        totals = replace(self._counts)
        for pool in list(self.running):
            totals.size += pool.size
            totals.add_seconds(*pool.seconds())
        return totals

    def check_picklable(self) -> None:
        if self.executor is Executor.PROCESSES:
            shared_pickle.dump(self._source, "source")
            shared_pickle.dump(self._settings.for_producers(), "transform")

    def check_usable(self) -> None:
        if self.closed:
            raise FeedError("This dataset is closed. Make a new one, or close it later.")
        if self._pid != os.getpid():
            if self.running:
                raise FeedError(
                    "A dataset that is running cannot be used after a fork. Make it in the child."
                )
            self._pid = os.getpid()

    def close(self) -> None:
        if self.closed or self._pid != os.getpid():
            return
        self.closed = True
        # A reader that waits in another thread sees `closed` when its producers are gone.
        for pool in list(self.running):
            self.stop(pool)
        if self._slots is not None:
            self._slots.close()
        self._pickles = []

    def _processes(self, size: int) -> Pool:
        source, settings = self._source, self._settings
        if not self._pickles:
            fixed = [] if source.traits.has_hooks else [shared_pickle.share_source(source)]
            self._pickles = [SharedPickle(settings.for_producers(), "transform"), *fixed]
        self._slots = self._slots or Slots()
        return ProcessPool(size, source, self._pickles, self._slots, self._counts, settings.timeout)
