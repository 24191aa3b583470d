"""One dataset's pools. Nothing else knows their kinds."""

import os
from collections.abc import Iterable
from dataclasses import replace

from keras_sharedfeed.errors import FeedError, Unpicklable, warn
from keras_sharedfeed.measure.counters import ProducerTotals
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers.executor import fall_back
from keras_sharedfeed.producers.inline import InlinePool
from keras_sharedfeed.producers.pool import Pool, ProducerInfo
from keras_sharedfeed.producers.processes.pool import ProcessPool, SharedMemory
from keras_sharedfeed.producers.threads import ThreadPool
from keras_sharedfeed.sources.source import AnySource


class Pools:
    def __init__(self, source: AnySource, settings: Settings, counts: ProducerTotals) -> None:
        self.running: list[Pool] = []
        self.closed = False
        self.source, self.settings, self.counts = source, settings, counts
        self._pid = os.getpid()
        self._told: set[str] = set()
        self._shared: SharedMemory | None = None

    def start(self, size: int) -> Pool:
        self.check_usable()
        source, settings = self.source, self.settings
        if settings.runs_in == "processes" and self._shared is None:
            try:
                self._shared = SharedMemory(source, settings)
            except Unpicklable as refusal:  # it has opened something since it was checked
                settings.runs_in = fall_back(refusal, settings)
        if self._shared is not None:
            pool: Pool = ProcessPool(self._shared, self.counts)
        elif settings.in_threads:
            pool = ThreadPool(source, settings, self.counts)
        else:
            pool, size = InlinePool(source, settings), 0
        pool.size = size
        self.running.append(pool)
        return pool

    def stop(self, pool: Pool) -> None:
        if pool in self.running and self._pid == os.getpid():
            self.running.remove(pool)
            pool.close()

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
