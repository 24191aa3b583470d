"""Assigns batches to parameter-server workers that run at their own pace. It holds no lock.

Each worker has a queue of batches that it builds ahead. A batch is only ever in one queue or in
training, so it is trained once; one whose worker fails goes back, so none is lost.
"""

import math
from typing import NamedTuple

from keras_sharedfeed.batches.batch import Position
from keras_sharedfeed.delivery.indexed import IndexedPasses, TaskQueue
from keras_sharedfeed.delivery.position import Item, PassEnd, PassLength
from keras_sharedfeed.delivery.reader import Reader
from keras_sharedfeed.plan.reading import Reading


class Assignment(NamedTuple):
    """A batch that a worker is to build."""

    number: int  # It counts on through the passes.
    position: Position


class Scheduler:
    """Deals out the batches of an indexed source, each to whichever worker has room."""

    is_spent = False

    def __init__(self, start: Position, reading: Reading, length: PassLength) -> None:
        self._reading, self._length = reading, length
        self._next = Assignment(0, start)  # This is the first that has not been assigned.
        self._limit = 0  # This is the first number that belongs to a later epoch.
        self._queues: dict[int, list[Assignment]] = {}
        self._returned: list[Assignment] = []
        self._unfinished: set[Assignment] = set()

    @property
    def position(self) -> Position:
        """Resuming here loses nothing, and repeats the few batches that were finished early."""
        return self._first_unfinished().position

    @property
    def epoch_is_over(self) -> bool:
        return self._first_unfinished().number >= self._limit

    def begin_epoch(self, batches: int | None) -> None:
        assert batches is not None
        self._limit = self._first_unfinished().number + batches

    def assign(self, worker: int, room: int) -> list[Assignment]:
        """Returns the batch to train now and those to build ahead, or else an empty list."""
        queue = self._queues.setdefault(worker, [])
        while self._returned and (len(queue) < room or not self._has_due(queue)):
            queue.append(self._returned.pop())
        while len(queue) < room and (self._reading.ahead or self._next.number < self._limit):
            number, position = self._next
            queue.append(self._next)
            self._unfinished.add(self._next)
            following = self._reading.after(position, self._length(position.pass_))
            self._next = Assignment(number + 1, following)
        if not self._has_due(queue):
            # Better to build a batch twice than to wait for a slow worker to get to it.
            left = [(a, q) for q in self._queues.values() for a in q if a.number < self._limit]
            if not left:
                return []
            assignment, holder = max(left)
            holder.remove(assignment)
            queue.append(assignment)
        queue.sort()
        return [queue.pop(0), *queue[: room - 1]]

    def finish(self, assignment: Assignment, *, stepped: bool) -> None:
        self._unfinished.remove(assignment)

    def fail(self, worker: int, assignment: Assignment) -> None:
        """The worker was lost while it trained on `assignment`."""
        self._returned += [assignment, *self._queues.pop(worker, [])]
        self._returned.sort(reverse=True)

    def _first_unfinished(self) -> Assignment:
        return min(self._unfinished, default=self._next)

    def _has_due(self, queue: list[Assignment]) -> bool:
        return any(assignment.number < self._limit for assignment in queue)


class StreamScheduler:
    """Deals out turns on a stream, of which each worker reads its own part."""

    def __init__(self, start: Position, reading: Reading, workers: int, runs_on: bool) -> None:
        self.position = Position(start.pass_)
        self._reading, self._workers, self._runs_on = reading, workers, runs_on
        self._ended: set[int] = set()  # These workers have come to the end of this pass.
        self._running = 0
        self._left: float = 0  # So many steps of this epoch are still to be begun.
        self._stepped = False  # It says whether this pass has had a step.
        self.is_spent = False  # If so, no pass will ever give a batch again.

    @property
    def epoch_is_over(self) -> bool:
        return not self._running and (self._left <= 0 or self.is_spent)

    def begin_epoch(self, batches: int | None) -> None:
        self._left = math.inf if batches is None else batches
        if self._reading.rewind:
            self._ended.clear()

    def assign(self, worker: int, room: int) -> list[Assignment]:
        if self._left <= 0 or worker in self._ended or self.is_spent:
            return []
        self._left -= 1
        self._running += 1
        return [Assignment(worker, self.position)]

    def finish(self, assignment: Assignment, *, stepped: bool) -> None:
        self._running -= 1
        self._stepped |= stepped
        if not stepped:
            self._left += 1
            self._ended.add(assignment.number)
        if len(self._ended) == self._workers:
            if not (self._runs_on and self._stepped):
                self._left = 0
            self._ended, self._stepped = set(), False
            self.position = self._reading.next_pass(self.position)

    def fail(self, worker: int, assignment: Assignment) -> None:
        self._running -= 1
        self._left += 1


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
