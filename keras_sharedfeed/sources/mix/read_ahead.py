"""Mixes streams as their items come, so that a slow one holds up no other."""

import copy
import threading
from collections import deque
from collections.abc import Iterator

from keras_sharedfeed.plan.randomness import leave_globals_alone

_READ_AHEAD = 4  # items of each source


class _Reader:
    """A few items of one source, read ahead by a thread."""

    def __init__(self, items: Iterator[object], change: threading.Condition) -> None:
        self.ready: deque[object] = deque()
        self.ended = False
        self._error: BaseException | None = None
        self._change = change
        threading.Thread(target=self._read, args=[items], name="interleave", daemon=True).start()

    def take(self) -> list[object]:
        """Wait for the next item. The list is empty when the source is spent."""
        with self._change:
            self._change.wait_for(lambda: self.ready or self.ended)
            self._change.notify_all()
            if not self.ready and self._error is not None:
                raise self._error
            return [self.ready.popleft()] if self.ready else []

    def stop(self) -> None:
        with self._change:
            self.ended = True
            self._change.notify_all()

    def _read(self, items: Iterator[object]) -> None:
        leave_globals_alone()
        try:
            for item in items:
                item = copy.deepcopy(item)  # a generator may yield one buffer again and again
                with self._change:
                    self.ready.append(item)
                    self._change.notify_all()
                    self._change.wait_for(lambda: len(self.ready) < _READ_AHEAD or self.ended)
                    if self.ended:
                        return
        except BaseException as error:
            self._error = error
        self.stop()


def as_they_come(streams: list[Iterator[object]]) -> Iterator[object]:
    change = threading.Condition()
    readers = [_Reader(items, change) for items in streams]
    turns = deque(readers)
    try:
        while turns:
            with change:
                reader = change.wait_for(
                    lambda: next((t for t in turns if t.ready or t.ended), None)
                )
            assert reader is not None
            turns.remove(reader)
            for item in reader.take():
                turns.append(reader)
                yield item
    finally:
        for reader in readers:
            reader.stop()
