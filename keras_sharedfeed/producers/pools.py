"""One dataset's pools. Nothing else knows their kinds."""

import contextlib
import functools
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from keras_sharedfeed.errors import FeedError, Unpicklable, warn
from keras_sharedfeed.measure.cache_usage import start as latest_start
from keras_sharedfeed.measure.counters import ProducerTotals
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers import trial
from keras_sharedfeed.producers.contents import ChangeDetector
from keras_sharedfeed.producers.executor import fall_back
from keras_sharedfeed.producers.inherited import Inherited
from keras_sharedfeed.producers.inline import InlinePool
from keras_sharedfeed.producers.jobs import IndexedJob, Notice, Outcome
from keras_sharedfeed.producers.pool import Pool, ProducerInfo
from keras_sharedfeed.producers.processes.pool import ProcessPool, SharedMemory
from keras_sharedfeed.producers.streams import lane_count
from keras_sharedfeed.producers.threads import ThreadPool
from keras_sharedfeed.sources.source import AnySource

_told_by_any: set[str] = set()
_DEFAULTS = "float32", 1e-7, "channels_last"  # These are the values of Keras's settings at first.


class Changes(NamedTuple):
    source: bool
    transforms: bool
    interpreter: bool


class Pools:
    def __init__(self, source: AnySource, settings: Settings, counts: ProducerTotals) -> None:
        self.running: list[Pool] = []
        self.closed = False
        self.source, self.settings, self.counts = source, settings, counts
        self._pid = os.getpid()
        self._told: set[str] = set()
        self._shared: SharedMemory | None = None
        self._watches: tuple[ChangeDetector, ChangeDetector] | None = (
            None  # over the source, and the transforms
        )
        self._interpreter: object = None  # This is how it was when the producers started.

    def start(self, size: int) -> Pool:
        self.check_usable()
        source, settings = self.source, self.settings
        copies = settings.runs_in == "processes"
        if self._watches is None:
            latest_start.renew()
            # A source with hooks is sent anew after them, whether or not it has changed.
            watched = None if source.traits.has_hooks and source.traits.is_indexed else source
            self._watches = (
                ChangeDetector(watched, large=copies),
                ChangeDetector(settings.functions, large=copies),
            )
            self._interpreter = _interpreter()
        contents = self._watches[0].seen
        if copies and not settings.on_dask and self._shared is None:
            try:
                self._shared = SharedMemory(source, settings, contents)
            except Unpicklable as refusal:  # it has opened something since it was checked
                if lane_count(source.traits, settings) > 1:
                    raise
                settings.runs_in = fall_back(refusal, settings)
        if settings.on_dask:
            from keras_sharedfeed.producers.dask.pool import DaskPool  # which imports Dask

            pool: Pool = DaskPool(source, settings, self.counts, contents)
        elif self._shared is not None:
            pool = ProcessPool(self._shared, self.counts)
        elif settings.in_threads:
            pool = ThreadPool(source, settings, self.counts)
        else:
            pool, size = InlinePool(source, settings), 0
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

    def changes(self, *, large: bool) -> Changes:
        """What has changed since the last call. With `large`, it looks inside large data too."""
        if self._watches is None:
            return Changes(False, False, False)
        source, transforms = (watch.has_changed(large=large) for watch in self._watches)
        copies = self.settings.runs_in == "processes"
        interpreter = self._interpreter != (now := _interpreter())
        self._interpreter = self._interpreter if copies else now
        if source or interpreter:
            latest_start.renew()
        return Changes(source, transforms, copies and interpreter)

    def renew(self) -> None:
        """Makes later pools start from the user's objects and the interpreter as they are then."""
        self._shared = self._watches = None
        for pool in self.running:
            pool.is_reusable = False

    def move_to_thread(self, reason: str) -> None:
        self.renew()
        self.settings.runs_in = "thread"
        warn(
            f"{reason}. So batches are built in one thread, in order, which may be slower than "
            'processes. Pass executor="processes" or "threads" to choose for yourself.'
        )

    def compare_with_trainer(self, job: IndexedJob, outcome: Outcome) -> str | None:
        """Says how a producer's first batch differs from the one that this process builds."""
        if self._shared is None:
            return None
        again = functools.partial(_in_new_producer, self._shared)
        return trial.compare_with_trainer(self.source, self.settings, job, outcome, again)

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


def _interpreter() -> object:
    """What a producer can take over only as it starts."""
    inherited = Inherited.capture()
    # Importing a library makes its settings known, and changes none.
    keras = {name: value for name, value in inherited.keras.items() if value not in _DEFAULTS}
    dtype = inherited.torch_dtype or "float32"
    return dict(os.environ), os.getcwd(), keras, dtype, inherited.jax_has_64_bits


def _in_new_producer(shared: SharedMemory, job: IndexedJob) -> Outcome:
    with contextlib.closing(ProcessPool(shared, ProducerTotals())) as pool:
        pool.size = 1
        pool.start()
        return pool.collect(pool.submit(job), 0)
