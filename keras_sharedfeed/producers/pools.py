"""Chooses a dataset's executor, and looks after the pools that it starts."""

import os
import weakref
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from keras_sharedfeed.errors import BadValue, CannotLoad, FeedError, Unpicklable, warn
from keras_sharedfeed.measure.cache_usage import start as latest_start
from keras_sharedfeed.measure.counters import ProducerTotals
from keras_sharedfeed.measure.stacks import Profile
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers import trial
from keras_sharedfeed.producers.contents import ChangeDetector
from keras_sharedfeed.producers.executor import Executor, Inline
from keras_sharedfeed.producers.inherited import Inherited
from keras_sharedfeed.producers.jobs import Effect, Notice, Outcome
from keras_sharedfeed.producers.pool import Pool, Task
from keras_sharedfeed.producers.processes.pool import Processes, try_pickling
from keras_sharedfeed.producers.threads import OneThread, Threads
from keras_sharedfeed.sources.source import AnySource, Location
from keras_sharedfeed.system import machine

_DEFAULTS = "float32", 1e-7, "channels_last"  # These are the values of Keras's settings at first.

_told_by_any: set[str] = set()
# The sides of a split need not try their source again.
_picklable: "weakref.WeakSet[AnySource]" = weakref.WeakSet()


def choose_executor(
    source: AnySource, settings: Settings, before: type[Executor] | None = None
) -> type[Executor]:
    """`before` is the executor of the dataset that this one derives from."""
    traits, asked = source.traits, settings.executor
    if settings.workers == 0 or traits.is_live:
        return Inline
    if not (asked is None or isinstance(asked, str)):
        from keras_sharedfeed.distributed.dask.pool import Dask

        return _if_picklable(Dask, source, settings, before) if traits.is_indexed else Dask
    if traits.location is Location.TRAINER:
        if asked == "processes":
            raise BadValue(
                'executor="processes" cannot apply to tf.data, which lives in this process\'s '
                "TensorFlow. Drop it."
            )
        return OneThread
    if asked == "threads":
        return Threads
    if asked == "processes":
        machine.require_posix('executor="processes"', 'Pass executor="threads"')
    elif traits.has_hooks and not traits.is_indexed:  # They must act on the user's own object.
        return OneThread
    # Threads are tried too where they are the default: what cannot be pickled is seldom safe there.
    kind = Processes if asked or machine.PREFERS_PROCESSES else Threads
    return _if_picklable(kind, source, settings, before)


def _if_picklable(
    kind: type[Executor], source: AnySource, settings: Settings, before: type[Executor] | None
) -> type[Executor]:
    try:
        if source not in _picklable:
            try_pickling(source, "source")
            _picklable.add(source)
        try_pickling(settings.for_producers(), "transform")
    except Unpicklable as refusal:
        return _fall_back(refusal, settings, before)
    return kind


def _fall_back(
    refusal: Unpicklable, settings: Settings, before: type[Executor] | None
) -> type[Executor]:
    if settings.executor is not None:
        raise refusal
    if refusal.is_bound_to_thread:
        kind: type[Executor] = Inline
        where, several = "between steps, as with workers=0", ""
    else:
        kind = OneThread
        where, several = "in one thread", ' If it is safe in several, pass executor="threads".'
    if kind is not before:
        warn(
            f"The {refusal.what} cannot be pickled ({refusal.reason}), so batches are built "
            f"{where}. For producer processes, open files, locks and connections where they are "
            f"first used.{several}"
        )
    return kind


class Changes(NamedTuple):
    """Which of the things that producers depend on have changed."""

    source: bool
    transforms: bool
    interpreter: bool


class Pools:
    """One dataset's producers. An indexed source has one pool, and a stream one for each producer.

    If the default executor turns out to get the batches wrong, one thread takes its place.
    """

    def __init__(
        self,
        executor: type[Executor],
        source: AnySource,
        settings: Settings,
        counts: ProducerTotals,
    ) -> None:
        self.source, self.settings, self.counts = source, settings, counts
        self.closed = False
        self.is_profiled = False  # If so, new jobs are.
        self.profile = Profile()  # The producers have found this since it was last taken.
        self._running: list[Pool] = []
        self._pid = os.getpid()
        self._told: set[str] = set()
        self._detectors: tuple[ChangeDetector, ChangeDetector] | None = None
        self._interpreter: object = None  # This is how it was when the producers started.
        self._is_unread = True  # Nothing has been delivered from the objects as they were sent.
        self._use(executor)
        is_cut = source.traits.shards_itself and not source.traits.is_live
        self.parts = (self.executor.producer_count() or 1) * settings.shard.count if is_cut else 1
        # One thread cannot take over a stream that is cut into parts, which decide its batches.
        self.may_move = settings.executor is None and self.parts == 1

    def start(self, size: int) -> Pool:
        self.check_usable()
        source, copies = self.source, self.executor.has_copies
        if self._detectors is None:
            latest_start.renew()
            # A source with hooks is sent anew after them, whether or not it has changed.
            watched = None if source.traits.has_hooks and source.traits.is_indexed else source
            functions = self.settings.functions
            self._detectors = (
                ChangeDetector(watched, large=copies),
                ChangeDetector(functions, large=copies),
            )
            self._interpreter = _interpreter()
        try:
            pool = self.executor.new_pool(self._detectors[0].seen)
        except Unpicklable as refusal:  # It has opened something since it was tried.
            if self.parts > self.settings.shard.count:
                raise
            self._use(_fall_back(refusal, self.settings, None))
            return self.start(1)
        pool.resize(size)
        try:
            pool.start()
        except BaseException:
            pool.close()
            raise
        self._running.append(pool)
        return pool

    def stop(self, pool: Pool) -> None:
        if pool in self._running and self._pid == os.getpid():
            self._running.remove(pool)
            pool.close()

    def collect(self, pool: Pool, task: Task, max_lent: int) -> Outcome | None:
        """Waits for a task. None says that a thread has taken over, and that its pool must go."""
        may_move = self.may_move and (self._is_unread or self.source.traits.is_indexed)
        try:
            outcome = pool.collect(task, max_lent)
        except CannotLoad as error:
            if not may_move:
                raise
            outcome = Outcome([], error)
        if outcome.effect is Effect.ORDER and not (may_move and self._is_unread):
            raise trial.too_late()
        if may_move and self.executor.has_copies and (reason := self._objection(task, outcome)):
            self.move_to_thread(reason)
            return None
        self._is_unread &= not outcome.batches
        if outcome.profile:
            self.profile.add(outcome.profile)
        self._tell(outcome.notices)
        return outcome

    def publish(self, pool: Pool, *, source: bool, transforms: bool) -> int | None:
        """Does what `Pool.publish` does, but gives None for objects that cannot be pickled.

        A new pool then falls back to a thread, or raises the error again.
        """
        self._is_unread = True
        try:
            return pool.publish(source=source, transforms=transforms)
        except Unpicklable:
            return None

    def changes(self, *, large: bool) -> Changes:
        """Says what has changed since the last call. With `large` it looks inside large data."""
        if self._detectors is None:
            return Changes(False, False, False)
        source, transforms = (one.has_changed(large=large) for one in self._detectors)
        copies = self.executor.has_copies
        interpreter = self._interpreter != (now := _interpreter())
        self._interpreter = self._interpreter if copies else now
        if source or interpreter:
            latest_start.renew()
        return Changes(source, transforms, copies and interpreter)

    def renew(self) -> None:
        """Makes later pools start from the user's objects and the interpreter as they are then."""
        self._detectors, self._is_unread = None, True
        self.executor.renew()

    def move_to_thread(self, reason: str) -> None:
        """From now on one thread builds the batches, in order, from the user's own objects."""
        self.renew()
        self._use(OneThread)
        warn(
            f"{reason}. So batches are built in one thread, in order, which may be slower than "
            'processes. Pass executor="processes" or "threads" to choose for yourself.'
        )

    def recover(self) -> None:
        """This is called after Ctrl-C."""
        for pool in self._running:
            pool.recover()

    def totals(self) -> ProducerTotals:
        pools = [*self._running]
        totals = replace(self.counts, size=sum(pool.size for pool in pools))
        for producer in (producer for pool in pools for producer in pool.producers()):
            totals.add_seconds(producer.busy, producer.alive)
        return self.autotuner.describe(totals)

    def check_usable(self) -> None:
        if self.closed:
            raise FeedError("This dataset is closed. Make a new one, or close it later.")
        if self._pid != os.getpid():
            if self._running:
                raise FeedError(
                    "A dataset that is running cannot be used after a fork. Make it in the child."
                )
            self._pid = os.getpid()

    def close(self) -> None:
        if self.closed or self._pid != os.getpid():
            return
        self.closed = True
        # A reader that waits in another thread sees `closed` when its producers are gone.
        for pool in [*self._running]:
            self.stop(pool)
        self.executor.close()

    def _use(self, kind: type[Executor]) -> None:
        self.executor = kind(self.source, self.settings, self.counts)
        count = self.executor.producer_count()
        self.autotuner = kind.autotuner(
            self.settings, self._running, count, shares_gil=kind.shares_gil
        )

    def _objection(self, task: Task, outcome: Outcome) -> str | None:
        if isinstance(outcome.error, CannotLoad):
            return str(outcome.error).partition("\n")[0]
        if outcome.effect is Effect.ORDER:
            return trial.DEPENDS_ON_ORDER
        return self.executor.objection(task.job, outcome)

    def _tell(self, notices: Iterable[Notice]) -> None:
        """Warns of each kind once, however many producers report it."""
        for kind, text, is_for_all in notices:
            if kind not in (told := _told_by_any if is_for_all else self._told):
                told.add(kind)
                warn(text)


def _interpreter() -> object:
    """Returns what a producer can take over only as it starts."""
    inherited = Inherited.capture()
    # Importing a library makes its settings known, and changes none.
    keras = {name: value for name, value in inherited.keras.items() if value not in _DEFAULTS}
    dtype = inherited.torch_dtype or "float32"
    return dict(os.environ), os.getcwd(), keras, dtype, inherited.jax_has_64_bits
