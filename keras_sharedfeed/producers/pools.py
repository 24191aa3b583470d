"""One dataset's pools. Nothing else knows their kinds."""

import functools
import os
from collections.abc import Iterable
from dataclasses import replace

from keras_sharedfeed.errors import FeedError, Unpicklable, warn
from keras_sharedfeed.measure.counters import ProducerTotals
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers import changes
from keras_sharedfeed.producers.changes import Watch
from keras_sharedfeed.producers.executor import fall_back, is_picklable
from keras_sharedfeed.producers.inline import InlinePool
from keras_sharedfeed.producers.jobs import Notice
from keras_sharedfeed.producers.pool import Pool, ProducerInfo
from keras_sharedfeed.producers.processes.pool import ProcessPool, SharedMemory
from keras_sharedfeed.producers.streams import lane_count
from keras_sharedfeed.producers.threads import ThreadPool
from keras_sharedfeed.sources.source import AnySource

_told_by_any: set[str] = set()


class Pools:
    def __init__(self, source: AnySource, settings: Settings, counts: ProducerTotals) -> None:
        self.running: list[Pool] = []
        self.closed = False
        self.source, self.settings, self.counts = source, settings, counts
        self._pid = os.getpid()
        self._told: set[str] = set()
        self._shared: SharedMemory | None = None
        self._watches: tuple[Watch, Watch] | None = None  # over the source, and the transforms

    def start(self, size: int) -> Pool:
        self.check_usable()
        source, settings = self.source, self.settings
        if settings.runs_in == "processes" and not settings.on_dask and self._shared is None:
            try:
                self._shared = SharedMemory(source, settings)
            except Unpicklable as refusal:  # it has opened something since it was checked
                if lane_count(source.traits, settings) > 1:
                    raise
                settings.runs_in = fall_back(refusal, settings)
        if settings.on_dask:
            from keras_sharedfeed.producers.dask.pool import DaskPool  # which imports Dask

            pool: Pool = DaskPool(source, settings, self.counts)
        elif self._shared is not None:
            pool = ProcessPool(self._shared, self.counts)
        elif settings.in_threads:
            pool = ThreadPool(source, settings, self.counts)
        else:
            pool, size = InlinePool(source, settings), 0
        self._watches = self._watches or (
            Watch(functools.partial(changes.source_roots, source)),
            Watch(functools.partial(changes.transform_roots, settings)),
        )
        pool.size = size
        try:
            pool.start()
        except BaseException:
            pool.close()
            raise
        self.running.append(pool)
        return pool

    def stop(self, pool: Pool) -> None:
        if pool in self.running and self._pid == os.getpid():
            self.running.remove(pool)
            pool.close()

    def look_for_changes(self) -> bool:
        """In the user's objects. The result is whether new batches will show some."""
        if self._watches is None:
            return False
        in_source, in_transforms = (watch.changes() for watch in self._watches)
        if self.settings.runs_in != "processes":
            return bool(in_source or in_transforms)
        traits = self.source.traits
        can_act = traits.is_indexed and traits.is_mutable
        acts = bool(in_source) and can_act and (traits.has_hooks or is_picklable(self.source))
        if stale := in_transforms + in_source * (not acts):
            self.tell([changes.changed_in_trainer(stale)])
        return acts

    def tell(self, notices: Iterable[Notice]) -> None:
        """Each kind once, however many producers give it."""
        for kind, text, is_for_all in notices:
            if kind not in (told := _told_by_any if is_for_all else self._told):
                told.add(kind)
                warn(text)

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
