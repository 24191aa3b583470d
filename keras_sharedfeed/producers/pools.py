"""One dataset's pools, and the one place where their kind is chosen."""

import os
from collections.abc import Iterable
from dataclasses import replace

from keras_sharedfeed.errors import FeedError, warn
from keras_sharedfeed.measure.counters import ProducerTotals
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers.inline import InlinePool
from keras_sharedfeed.producers.pickles.pickler import dump
from keras_sharedfeed.producers.pool import Pool, ProducerInfo
from keras_sharedfeed.producers.processes.pool import ProcessPool, SharedMemory
from keras_sharedfeed.producers.threads import ThreadPool
from keras_sharedfeed.sources.source import AnySource, Location


class Pools:
    def __init__(self, source: AnySource, settings: Settings, counts: ProducerTotals) -> None:
        self.running: list[Pool] = []
        self.closed = False
        self.source, self.settings, self.counts = source, settings, counts
        self._pid = os.getpid()
        self._told: set[str] = set()
        self._in_trainer: type[Pool] | None = None  # None: producers are processes
        if settings.workers == 0 or source.traits.is_live:
            self._in_trainer = InlinePool
        elif source.traits.location is Location.TRAINER:
            self._in_trainer = ThreadPool
        self._shared: SharedMemory | None = None

    def start(self, size: int) -> Pool:
        self.check_usable()
        if self._in_trainer is None:
            self._shared = self._shared or SharedMemory(self.source, self.settings)
            pool: Pool = ProcessPool(self._shared, self.counts)
            pool.size = size
        else:
            pool = self._in_trainer(self.source, self.settings)
        self.running.append(pool)
        return pool

    def stop(self, pool: Pool) -> None:
        if pool in self.running and self._pid == os.getpid():
            self.running.remove(pool)
            pool.close()
            for producer in pool.producers():
                self.counts.add_seconds(producer.busy, producer.alive)

    def tell(self, notices: Iterable[str]) -> None:
        """Each once, however many producers give it."""
        for notice in notices:
            if notice not in self._told:
                self._told.add(notice)
                warn(notice)

    def producers(self) -> list[ProducerInfo]:
        return [producer for pool in list(self.running) for producer in pool.producers()]

    def totals(self) -> ProducerTotals:
        totals = replace(self.counts, size=sum(pool.size for pool in list(self.running)))
        for producer in self.producers():
            totals.add_seconds(producer.busy, producer.alive)
        return totals

    def check_picklable(self) -> None:
        if self._in_trainer is None:
            dump(self.source, "source")
            dump(self.settings.for_producers(), "transform")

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
        if self._shared is not None:
            self._shared.close()
