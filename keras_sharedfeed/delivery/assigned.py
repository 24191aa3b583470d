"""Reads the batches that someone else names: a parameter-server worker's side of an epoch."""

from collections import deque

from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.delivery.indexed import IndexedPipeline, IndexedReader
from keras_sharedfeed.plan.order import Position
from keras_sharedfeed.plan.plan import ReadOptions


class AssignedReader(IndexedReader):
    """`take` gives the first batch of the last `lease`, or None if it was skipped whole."""

    def __init__(self, pipeline: IndexedPipeline, route: ReadOptions) -> None:
        super().__init__(pipeline, route, Position())
        self._wanted = False

    @property
    def room(self) -> int:
        """How many batches are worth naming."""
        return self._room(1)

    def lease(self, positions: list[Position]) -> None:
        """Build these, and give up any others: another worker has taken them."""
        with self._pipeline.lock:
            held, self._window, self.queued = self._window, deque(), 0
            for position in positions:
                task = next((t for t in held if t.job[:2] == position), None)
                if task is None:
                    self._submit(
                        self._job(position, 1), self._indexed.plan(self.route, position.pass_)
                    )
                else:
                    held.remove(task)
                    self._window.append(task)
                    self.queued += 1
            self._pool.cancel(held)
            self._capacity, self._wanted = len(positions), True
            self._delivered = True  # whether a whole pass was skipped is for the chief to say

    def _release(self) -> None:
        self.cancel()

    def _refill(self) -> None:
        pass

    def _next(self) -> Batch | None:
        if not self._wanted:
            return None
        self._wanted = False
        self._open_task()
        self._indexed.autotuner.weigh(self._opened[0])
        return self._opened.popleft()
