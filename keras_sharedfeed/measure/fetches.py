"""Times the batches of an input that is not ours, which someone else fetches."""

import itertools
import math
import numbers
import time
from collections.abc import Callable
from typing import TypeVar

from keras_sharedfeed.batches.batch import Cost
from keras_sharedfeed.batches.composite import Foreign
from keras_sharedfeed.batches.tree import is_mapping
from keras_sharedfeed.measure.counters import BatchRecord, ProducerTotals, QueueFill
from keras_sharedfeed.measure.timeline import FETCH, STEP
from keras_sharedfeed.measure.timer import StepTimer
from keras_sharedfeed.system import machine

T = TypeVar("T")
Shapes = tuple[tuple[object, ...], ...]

_MOST_PARTS = 256  # A batch may hold long lists, or hold itself. Its outer parts come first.
_NO_QUEUE, _NO_COST = QueueFill(capacity=0), Cost()


class Fetches:
    """Counts the time in `wait_for` as the input wait of the next step that `add` hears of."""

    def __init__(self) -> None:
        self.timer = timer = StepTimer(traces=True)
        timer.has_queue, cores = False, machine.cores()
        timer.producers = lambda: ProducerTotals(trainer_cpu=time.process_time(), cores=cores)
        self._timeline, self.steps = timer.timeline, 0
        # These are the shapes of the latest batch, its rows, and the number of its values.
        self.shapes: tuple[tuple[int, ...], ...] = ()
        self._rows = self._size = 0
        self._asked = time.perf_counter()

    def begin_step(self) -> None:
        """A wait that no step has had yet, as at the end of the epoch before, is this one's."""
        self.timer.lap()
        self._asked = time.perf_counter() - self._timeline.idle[FETCH]

    def wait_for(self, fetch: Callable[..., T], *arguments: object) -> T:
        self._timeline.enter(FETCH)
        try:
            return fetch(*arguments)
        finally:
            self._timeline.enter(STEP)

    def add(self, shapes: Shapes, rows: int | None = None) -> None:
        """Notes a step's batch. Without `rows`, they are the length of its first field."""
        if shapes != self.shapes:
            self.shapes = tuple(tuple(map(_known, shape)) for shape in shapes)
            self._rows, self._size = rows_in(shapes), sum(map(math.prod, self.shapes))
        idle, rows = self._timeline.idle, self._rows if rows is None else rows
        record, idle[FETCH] = BatchRecord(rows, idle[FETCH], _NO_QUEUE, 0.0, 0, _NO_COST), 0.0
        self.steps += 1
        self.timer.add(record, self._asked, self.shapes, self._size)

    def add_several(self, shapes: Shapes, rows: int, steps: int, wait: float = 0.0) -> None:
        """So many steps have got these rows between them. `wait` was measured in another way."""
        wait += self._timeline.idle[FETCH]
        for step in range(steps):
            self._timeline.idle[FETCH] = wait / steps
            self.add(shapes, len(range(step, rows, steps)))


def shapes_of(batch: object) -> Shapes:
    """Returns the shapes of the fields that have one, whatever else the batch may hold."""
    shapes = []
    parts: list[Foreign] = [batch]
    try:
        for part in itertools.islice(parts, _MOST_PARTS):
            if isinstance(part, (tuple, list)):
                parts += part
            elif not isinstance(part, dict) and (shape := getattr(part, "shape", None)) is not None:
                shapes.append(tuple(shape))
            elif is_mapping(part):
                parts += part.values()
    except Exception:  # It is the user's own object, and plots are not worth a training run.
        return ()
    return tuple(shapes)


def rows_in(shapes: Shapes) -> int:
    return next((_known(shape[0]) for shape in shapes if shape), 0)


def _known(size: object) -> int:
    """A size that is unknown counts as 0. TensorFlow gives None for it, and Dask NaN."""
    return int(size) if isinstance(size, numbers.Integral) else 0
