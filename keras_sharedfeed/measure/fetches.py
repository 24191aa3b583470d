"""Times the batches of an input that is not ours, which someone else fetches."""

import math
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Cost
from keras_sharedfeed.measure.counters import BatchRecord, ProducerTotals, QueueFill
from keras_sharedfeed.measure.timer import IdleClock, StepTimer
from keras_sharedfeed.system import machine

T = TypeVar("T")
Shapes = tuple[tuple[int, ...], ...]

_NO_QUEUE, _NO_COST = QueueFill(), Cost()


class Fetches:
    """Counts the time in `wait_for` as the input wait of the next step that `add` hears of."""

    def __init__(self) -> None:
        self.timer = timer = StepTimer(traces=True)
        timer.has_queue, cores = False, machine.cores()
        timer.producers = lambda: ProducerTotals(trainer_cpu=time.process_time(), cores=cores)
        self._clock = IdleClock(timer.timeline)
        self.steps, self._wait = 0, 0.0
        self.shapes: Shapes = ()  # These are of the latest batch.
        self._asked = time.perf_counter()

    def begin_step(self) -> None:
        """A wait that no step has had yet, as at the end of the epoch before, is this one's."""
        self.timer.lap()
        self._asked = time.perf_counter() - self._wait

    def wait_for(self, fetch: Callable[..., T], *arguments: object) -> T:
        self._clock.start()
        try:
            return fetch(*arguments)
        finally:
            self._wait += self._clock.stop()

    def add(self, shapes: Shapes, rows: int, steps: int = 1, wait: float = 0.0) -> None:
        """So many steps have got these rows between them. `wait` was measured in another way."""
        size = sum(map(math.prod, shapes))
        wait, self._wait = wait + self._wait, 0.0
        self.steps, self.shapes = self.steps + steps, shapes
        for step in range(steps):
            part = len(range(step, rows, steps))
            record = BatchRecord(part, wait / steps, _NO_QUEUE, 0.0, 0, _NO_COST)
            self.timer.add(record, self._asked, shapes, size)

    def add_batch(self, batch: object) -> None:
        self.add(shapes := shapes_of(batch), rows_in(shapes))


def shapes_of(batch: object) -> Shapes:
    """Returns the shapes of the fields that have one, whatever else the batch may hold."""
    try:
        leaves = trees.flatten(batch)[1]
        shapes = [getattr(leaf, "shape", None) for leaf in leaves]
        return tuple([tuple([size or 0 for size in one]) for one in shapes if one is not None])
    except Exception:  # It is the user's own object, and plots are not worth a training run.
        return ()


def rows_in(shapes: Sequence[tuple[int, ...]]) -> int:
    return next((int(shape[0]) for shape in shapes if shape), 0)
