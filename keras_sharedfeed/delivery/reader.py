"""One consumer's way through a dataset's passes. It counts whatever it leaves out."""

import time
from abc import ABC, abstractmethod
from collections import deque
from itertools import islice
from typing import TYPE_CHECKING, Any

from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.batches.slots import LOANS
from keras_sharedfeed.errors import ProducerError, warn
from keras_sharedfeed.measure.counters import QueueFill, StepTimer
from keras_sharedfeed.plan.order import Position
from keras_sharedfeed.plan.plan import ReadOptions

if TYPE_CHECKING:
    from keras_sharedfeed.delivery.pipeline import Pipeline

_SKIPS_NAMED = 10
_SKIPS_BEFORE_GIVING_UP = 10_000  # in a pass that has delivered nothing, and may never end


class Reader(ABC):
    def __init__(self, pipeline: "Pipeline[Any]", route: ReadOptions, start: Position) -> None:
        self.route = route
        self.position = start  # of the next batch that `take` gives
        self.loans = LOANS
        self._pipeline = pipeline
        self._cursor = start  # of the next batch that `_next` gives
        self._peeked: deque[tuple[Batch | None, Position]] = deque()
        self._level = QueueFill()
        self._blank: Batch | None = None
        self._delivered, self._skipped = start.batch > 0, 0
        self._last_skip = ""
        self.broken = False

    @abstractmethod
    def _next(self) -> Batch | None:
        """Wait for the batch at `_cursor` and move on. None comes once, after each pass."""

    @abstractmethod
    def _look(self) -> None:
        """Ask for batches to be built, and note the queue's `_level`."""

    @abstractmethod
    def _release(self) -> None:
        """Give up the batches that were asked for, or keep them for the next reader."""

    def close(self) -> None:
        """Safe in a finalizer, and when Python exits."""
        if not self._pipeline.closed:
            self._release()

    def pass_is_over(self) -> bool:
        """Whether `take` is known to give None next. It does not wait."""
        return False

    def is_spent(self) -> bool:
        """Whether no pass will ever give a batch again."""
        return False

    def take(self, timer: StepTimer) -> Batch | None:
        """The next batch, or None at the end of a pass. The call after that starts the next."""
        asked = time.monotonic()
        with self._pipeline.lock:
            try:
                self._pipeline.check_usable()
                self._look()
                while True:
                    batch, self.position = self._peeked.popleft() if self._peeked else self._find()
                    if batch is None:
                        return None
                    if not self._is_stale(batch):
                        wait = timer.deliver(batch, self._level, asked).wait
                        if self._pipeline.autotuner.policy.workers and self._pipeline.pools:
                            self._pipeline.autotuner.note(
                                asked, wait, batch.cost, self._pipeline.pools
                            )
                        return batch
                    self._pipeline.counts.dropped += 1
            except BaseException as error:
                self._break(error)
                raise

    def peek(self) -> Batch | None:
        """The batch that `take` gives next."""
        with self._pipeline.lock:
            try:
                if not self._peeked:
                    self._look()
                    self._peeked.append(self._find())
                return self._peeked[0][0]
            except BaseException as error:
                self._break(error)
                raise

    def examples(self, most: int) -> list[Batch]:
        """The first batches, to learn their shapes from. Their rows are left out."""
        timer = StepTimer()
        return [batch.emptied() for batch in islice(iter(lambda: self.take(timer), None), most)]

    def _is_stale(self, batch: Batch) -> bool:
        max_age = self._pipeline.settings.max_age
        return max_age is not None and time.monotonic() - batch.finished > max_age

    def _break(self, error: BaseException) -> None:
        self.broken = True
        if self._pipeline.closed:
            self._pipeline.check_usable()
        if not isinstance(error, Exception):
            for pool in self._pipeline.pools:
                pool.recover()
        self.close()

    def _find(self) -> tuple[Batch | None, Position]:
        pipeline = self._pipeline
        sharded = pipeline.settings.shard.count > 1
        while (batch := self._next()) is not None:
            if batch.skipped:
                self._count_skips(batch.skipped)
            if batch.leaves:
                pipeline.spec.check(batch)
                self._delivered = self._delivered or batch.rows > 0
                if sharded:
                    self._blank = self._blank or batch.emptied()
                if batch.rows or sharded:
                    return batch, self._cursor
            elif self._blank is not None:  # every shard takes every step
                return self._blank.emptied(), self._cursor
        if self._skipped and not self._delivered:
            raise self._all_skipped()
        self._delivered, self._skipped = False, 0
        return None, self._cursor

    def _count_skips(self, reasons: tuple[str, ...]) -> None:
        counts = self._pipeline.counts
        for reason in dict.fromkeys(reasons[: max(0, _SKIPS_NAMED - counts.skipped)]):
            warn(f"Skipped: {reason}\nstats().skipped counts these; the first ten are named.")
        counts.skipped += len(reasons)
        self._skipped += len(reasons)
        self._last_skip = reasons[-1]
        endless = self._pipeline.length(self.route, self._cursor.pass_) is None
        if endless and not self._delivered and self._skipped >= _SKIPS_BEFORE_GIVING_UP:
            raise self._all_skipped()

    def _all_skipped(self) -> ProducerError:
        return ProducerError(
            f"All {self._skipped} samples of the pass were skipped. The last: {self._last_skip}\n"
            'Pass on_error="raise" to see its traceback.'
        )
