"""The cursor: one consumer's place in a dataset, through all of its epochs.

    producers -> Reader -> filters -> Cursor -> stages -> the step

The cursor opens a reader where the dataset stands. It replaces that reader when a state is set, or
when the user's objects have changed. It never moves the dataset's position: a step does that.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from keras_sharedfeed.batches.batch import Batch, Position
from keras_sharedfeed.delivery.filters import steps_of
from keras_sharedfeed.delivery.position import Item, PassEnd, Progress
from keras_sharedfeed.delivery.reader import Passes, Reader
from keras_sharedfeed.measure.counters import QueueFill
from keras_sharedfeed.plan.reading import Reading

P = ParamSpec("P")
T = TypeVar("T")


def _guarded(
    method: Callable[Concatenate["Cursor", P], T],
) -> Callable[Concatenate["Cursor", P], T]:
    """Runs a method under the dataset's lock, and closes the cursor if it raises."""

    @functools.wraps(method)
    def guarded(self: "Cursor", /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self._passes.lock:
            pools = self._passes.pools
            try:
                pools.check_usable()
                return method(self, *args, **kwargs)
            except BaseException as error:
                if pools.closed:  # Another thread has closed the dataset, which is the true cause.
                    pools.check_usable()
                if not isinstance(error, Exception):
                    pools.recover()
                self._close(broken=True)
                raise

    return guarded


class Cursor:
    """The innermost `Batches`, where the methods without a docstring are described."""

    _position: Position  # This is after all that `take` has given.
    _ahead: list[Item]  # It holds the next item, once that has been looked at.
    _wanted: float  # The epoch may take so many more batches.
    _hashed_pass: int  # Large data was last looked into during this pass.

    def __init__(
        self,
        passes: Passes,
        progress: Progress,
        resolve: Callable[[], Reading],
        reader: Reader | None = None,
    ) -> None:
        """`resolve` is asked again after a state is set, since that may bring its own seed."""
        self._passes, self._progress, self._resolve = passes, progress, resolve
        self._error: Exception | None = None  # Looking ahead met it, and its own step raises it.
        with passes.lock:
            self._open(reader)

    @property
    def fill(self) -> QueueFill:
        """How full the queue was when the latest batch was asked for."""
        return self._reader.fill

    @_guarded
    def begin_epoch(self) -> Position:
        if self._reading.rewind and self._position.batch:  # The last epoch was stopped short.
            self._close()
        self._follow_progress()
        (pass_, batch), self._has_begun = self._position, True
        # Large data is hashed once a pass, and only if something was built or copied from it.
        is_used = self._passes.pools.executor.has_copies or self._held() > 0
        self._catch_up(large=is_used and (not batch or pass_ != self._hashed_pass))
        self._hashed_pass, self._wanted = pass_, self._reading.epoch_steps or math.inf
        return self._position

    @_guarded
    def poll(self) -> bool:
        """Notes the `fill`, and returns whether `take` would not have to wait."""
        if self._held() == len(self._ahead):  # No pass is asked for before the last one has ended.
            self._reader.poll(self._wanted - self._held(), self._held())
        return self._look_ahead(wait=False) is not None

    @_guarded
    def take(self) -> Item:
        item = self._next()
        self._ahead.clear()
        self._position = item.after
        if isinstance(item, Batch):
            self._wanted -= 1
            if not item.after.batch:  # It is its pass's last, and no new reader may lose that end.
                self._look_ahead(wait=False)
        return item

    @_guarded
    def peek(self) -> Batch | None:
        self._follow_progress()
        if not self._has_begun:
            self._catch_up(large=False)
        if preview := self._passes.preview(self._reading):
            with contextlib.ExitStack() as stack:
                stack.callback(preview.close, broken=False)
                item = steps_of(preview, self._passes, self._reading, self._position).next(0, True)
        else:
            is_new, item = not self._ahead, self._next()
            if is_new and not self._passes.pools.executor.has_copies:
                self._passes.pools.changes(large=True)  # What reading did itself is no change.
        return item if isinstance(item, Batch) else None

    @_guarded
    def upcoming(self) -> Batch | None:
        return item if isinstance(item := self._look_ahead(wait=False), Batch) else None

    @_guarded
    def pass_is_over(self) -> bool:
        traits = self._passes.traits
        if traits.has_live_part and not self._ahead:
            self._reader.poll(self._wanted, 0)
        wait = not (traits.is_indexed or traits.is_live or traits.has_live_part)
        return isinstance(self._look_ahead(wait=wait), PassEnd)

    def end_epoch(self) -> None:
        with self._passes.lock:
            if self._is_open:
                self._reader.end_epoch()

    def is_spent(self) -> bool:
        return not self._held() and self._reader.is_spent()

    def close(self) -> None:
        self._close()

    def _next(self) -> Item:
        """Waits for the next item, and holds it."""
        if (item := self._look_ahead(wait=True)) is None:
            assert self._error is not None
            raise self._error
        return item

    def _look_ahead(self, *, wait: bool) -> Item | None:
        """Holds the next item and returns it. None says that it is not ready, or has failed."""
        ahead = self._ahead
        while self._error is None:
            if not ahead:
                try:
                    item = self._items.next(self._wanted, wait)
                except Exception as error:
                    self._error = error
                    break
                if item is None:
                    break
                ahead.append(item)
            if not (isinstance(ahead[0], Batch) and ahead[0].is_older_than(self._max_age)):
                return ahead[0]
            ahead.clear()
            self._passes.pools.counts.dropped += 1
        return None

    def _held(self) -> int:
        return bool(self._ahead) and isinstance(self._ahead[0], Batch)

    def _open(self, reader: Reader | None = None) -> None:
        passes = self._passes
        passes.pools.check_usable()
        self._reading = reading = self._resolve()
        self._progress.check_order(reading, passes.traits, passes.settings)
        self._max_age = passes.settings.age_limit(reading.every_sample)
        self._restores, self._position = self._progress.restores, self._progress.start(reading)
        self._ahead = passes.look_ahead_buffer()
        self._has_begun, self._hashed_pass = False, -1
        self._wanted = 0
        self._read_from(reader or passes.reader(reading, self._position))
        self._is_open = True

    def _read_from(self, reader: Reader) -> None:
        self._reader = reader
        self._items = steps_of(reader, self._passes, self._reading, self._position)

    def _catch_up(self, *, large: bool) -> None:
        """Sees to it that the coming batches are built from the user's objects as they are now."""
        self._passes.catch_up(self._position, large=large)
        if self._reader.is_stale(self._position):
            # The end of a pass that is due stays due, or the workers of a cluster would part.
            if self._held() or self._position.batch or not self._passes.traits.is_indexed:
                self._ahead.clear()
            self._reader.close(broken=True)
            self._read_from(self._passes.reader(self._reading, self._position))

    def _follow_progress(self) -> None:
        """Goes to where the dataset stands, if a state has been set since the reader was opened."""
        if self._is_open and not self._progress.was_restored(self._restores, self._reading):
            return
        start = self._progress.start(self._reading)
        has_only_peeked = self._is_open and self._held() and not self._has_begun
        if (
            has_only_peeked
            and self._position == Position(start.pass_) != start
            and self._passes.must_keep_reader
        ):
            self._restores, self._position, self._ahead = self._progress.restores, start, []
            self._read_from(self._reader)
        else:
            self._close()
            self._open()

    def _close(self, *, broken: bool = False) -> None:
        was_open, self._is_open = self._is_open, False
        broken, self._error = broken or self._error is not None, None
        if was_open and not self._passes.pools.closed:
            self._reader.close(broken=broken)
