"""Reads the batches that someone else names: a parameter-server worker's side of an epoch."""

from collections import deque

from keras_sharedfeed.batches.batch import Batch, Position
from keras_sharedfeed.delivery.indexed import IndexedPasses, Window
from keras_sharedfeed.delivery.position import ReadOptions
from keras_sharedfeed.delivery.reader import Reader


class AssignedReader(Reader):
    """After each `assign`, `next` gives the first of those batches, and then None."""

    def __init__(self, passes: IndexedPasses, options: ReadOptions) -> None:
        self.position, self._passes = Position(), passes
        self._options, self._lock, self._window = options, passes.lock, Window(passes, options)
        self._asked: list[Position] = []  # one for each task of the window
        self._is_due = False

    @property
    def room(self) -> int:
        """How many batches are worth naming."""
        return self._window.room(1)

    def assign(self, positions: list[Position]) -> None:
        """Build these, and give up any others: another worker has taken them."""
        with self._lock:
            window = self._window
            held = [] if window.follow_pool() else [*zip(self._asked, window.tasks, strict=True)]
            window.tasks, window.queued = deque(), 0
            for position in positions:
                if found := next((pair for pair in held if pair[0] == position), None):
                    held.remove(found)
                    window.tasks.append(found[1])
                    window.queued += 1
                else:
                    window.submit(position, 1)
            self._passes.pool.cancel([task for _, task in held])
            self._asked, self._is_due = list(positions), True

    def look(self, peeked: int) -> None:
        self.fill = self._window.fill(1, peeked)

    def next(self, loans: int) -> Batch | None:
        if not self._is_due:
            return None
        if self._window.follow_pool():
            asked, self._asked = self._asked, []
            self.assign(asked)
        batch, self._is_due = self._window.pop(loans), False
        batch.after = self.position = self._options.after(self._asked.pop(0))
        return batch

    def close(self, *, broken: bool) -> None:
        self._window.cancel()
        self._asked = []
