"""Reads the batches that someone else names: a parameter-server worker's side of an epoch."""

from keras_sharedfeed.batches.batch import Position
from keras_sharedfeed.delivery.indexed import IndexedPasses, TaskQueue
from keras_sharedfeed.delivery.position import Item, PassEnd
from keras_sharedfeed.delivery.reader import Reader
from keras_sharedfeed.plan.reading import Reading


class AssignedReader(Reader):
    """After each `assign` it gives the first of those batches, and then a `PassEnd`."""

    def __init__(self, passes: IndexedPasses, reading: Reading) -> None:
        self.position, self._reading, self._lock = Position(), reading, passes.lock
        self._queue = TaskQueue(passes, reading)
        self._assigned: list[Position] = []  # It is emptied when the first has been given.

    @property
    def room(self) -> int:
        """The number of batches that are worth naming."""
        return self._queue.plan_task(most=1)[1]

    def assign(self, positions: list[Position]) -> None:
        """Builds these, and gives up any others, which another worker has taken."""
        with self._lock:
            self._assigned = positions
            self._queue.keep_only(positions)

    def poll(self, wanted: float, held: int) -> None:
        self.fill = self._queue.fill(1, held)

    def next(self, wanted: float, wait: bool) -> Item | None:
        while self._assigned:
            if self._queue.follow_pool():
                self._queue.keep_only(self._assigned)
            if not (wait or self._queue.is_ready()):
                return None
            if batch := self._queue.pop():
                batch.after = self.position = self._reading.after(self._assigned[0])
                self._assigned = []
                return batch
        return PassEnd(self.position)

    def close(self, *, broken: bool) -> None:
        self._queue.cancel()
