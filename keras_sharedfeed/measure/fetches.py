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


class FetchTimer(StepTimer):
    """Counts the time in `wait_for` as the input wait of the next step that `note` hears of."""

    has_queue = False

    def __init__(self) -> None:
        super().__init__(traces=True)
        self.steps, cores = 0, machine.cores()
        self.producers = lambda: ProducerTotals(trainer_cpu=time.process_time(), cores=cores)
        # These are the shapes of the latest batch, its rows, and the number of its values.
        self.shapes: tuple[tuple[int, ...], ...] = ()
        self._rows = self._size = 0

    def wait_for(self, fetch: Callable[..., T], *arguments: object) -> T:
        self.timeline.enter(FETCH)
        try:
            return fetch(*arguments)
        finally:
            self.timeline.enter(STEP)

    def note(self, shapes: Shapes, rows: int | None = None) -> None:
        """Notes a step's batch. Without `rows`, they are the length of its first field."""
        if shapes != self.shapes:
            self.shapes = tuple(tuple(map(_known, shape)) for shape in shapes)
            self._rows, self._size = rows_in(shapes), sum(map(math.prod, self.shapes))
        idle, rows = self.timeline.idle, self._rows if rows is None else rows
        wait, idle[FETCH] = idle[FETCH], 0.0
        record = BatchRecord(rows, wait, _NO_QUEUE, 0.0, 0, _NO_COST)
        self.add(record, self._began, self.shapes, self._size)
        self.steps += 1

    def note_several(self, shapes: Shapes, rows: int, steps: int, wait: float = 0.0) -> None:
        """So many steps have got these rows between them. `wait` was measured in another way."""
        wait += self.timeline.idle[FETCH]
        for step in range(steps):
            self.timeline.idle[FETCH] = wait / steps
            self.note(shapes, len(range(step, rows, steps)))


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
