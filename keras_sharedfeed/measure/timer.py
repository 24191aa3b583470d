"""Times a consumer's steps, and adds them up. No backend says which of them compile."""

import bisect
import contextlib
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeAlias

from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.measure.counters import (
    BatchRecord,
    BatchTotals,
    GpuTimes,
    ProducerTotals,
    QueueFill,
)
from keras_sharedfeed.measure.stacks import Profile
from keras_sharedfeed.measure.timeline import (
    CALLBACKS,
    FETCH,
    HAND_OVER_SECONDS,
    TRANSFER,
    Timeline,
)

_SHAPES_REMEMBERED = 1 << 12
_FACTOR = 3  # A step with new shapes has compiled if it takes this many times the usual.
_LEAST_SECONDS = 0.01  # No compiler is quicker.
_STEPS_REMEMBERED = 1 << 14
# The steps of so many seconds are added up together, while they are held up and otherwise.
_TALLY_SECONDS = 0.02, 0.4
_HELD_UP, _HELD_UP_SECONDS = 0.05, 2.0  # It takes this share of about so many recent seconds.


class CompileDetector:
    """Judges the steps of one step function, for as long as that keeps what it has compiled."""

    def __init__(self, *, for_each_shape: bool = False) -> None:
        """With `for_each_shape`, the step is known to compile for each shape, as XLA does."""
        self._for_each_shape = for_each_shape
        self._shapes: set[Hashable] = set()
        self._nbytes = self._usual_nbytes = 0.0
        self._usual: float | None = None  # A step that does not compile takes so many seconds.
        self._quickest: float | None = None  # While that is unknown, the quickest step stands in.

    def judge(self, batches: Sequence[tuple[Hashable, int]], seconds: float) -> float:
        """Returns how much of an execution's time went into compiling.

        Each of its batches has its shapes and its size.
        """
        known, steps, self._nbytes = len(self._shapes), len(batches), batches[-1][1] or 1
        for shapes, _ in batches if known < _SHAPES_REMEMBERED else ():
            self._shapes.add(shapes)
        is_new, each = len(self._shapes) > known, seconds / steps
        if is_new and seconds > _LEAST_SECONDS and each > _FACTOR * self._expected():
            if len(self._shapes) > 1 and not self._for_each_shape:
                self._quickest = each  # Every shape may be new, and none of them compile.
                self._usual_nbytes = self._usual_nbytes or self._nbytes
            return seconds - steps * (self._usual or 0.0)
        if self._usual is None:
            self._usual, self._usual_nbytes = each, self._nbytes
        self._usual += (each - self._usual) / 8
        self._usual_nbytes += (self._nbytes - self._usual_nbytes) / 8
        return 0.0

    def _expected(self) -> float:
        usual = self._usual or self._quickest or 0.0
        if self._for_each_shape or not usual:
            return usual
        # A longer sequence takes longer anyway, and attention's cost grows with the square.
        return usual * max(1.0, self._nbytes / self._usual_nbytes) ** 2


# These are a step's batches, the shapes and the size of each, its seconds, and the seconds of them
# that the device lost to callbacks, to the transfer and to the preprocessor. A named tuple would be
# slower to make.
_Lap: TypeAlias = tuple[list[BatchRecord], list[tuple[Hashable, int]], float, float, float, float]


class StepTimer:
    """Times one consumer's steps. A step runs from its request for a batch to the next `lap`.

    `totals` hear of a batch at once; `watchers` only when its step is over, so that a point in
    TensorBoard covers whole steps. While there are watchers, quick steps are added up many at a
    time, by `tally`. A step leaves the CPU's caches cold, so that each would cost several times as
    much alone.
    """

    has_queue = True  # If not, its batches have no fill, age or cost.

    def __init__(self, *totals: BatchTotals, traces: bool = False) -> None:
        self.totals = totals
        self.is_always_held_up = False
        self.is_crowded = False  # If so, several loading threads are taking turns at the GIL.
        self.worker: int | None = None  # This is the consumer's number in a cluster.
        self.producers: Callable[[], ProducerTotals] = ProducerTotals
        # It is None if the GPUs are this process's.
        self.gpus: Callable[[], GpuTimes] | None = None
        self.watchers: list[BatchTotals] = []
        self.profiles: list[Profile] = []  # These get what producer processes find out.
        self.timeline = Timeline()
        self.compiling = CompileDetector() if traces else None
        self.preprocessing = 0.0  # The open step has waited so long for the model's preprocessor.
        self.closing = 0.0  # Freeing Keras's iterator of the epoch before has taken so long.
        self.was_timed = False  # It says whether the steps that were last added up all counted.
        self._is_warm = not traces  # The first step opens the device, and waits for producers.
        self._open: list[BatchRecord] = []
        self._shapes: list[tuple[Hashable, int]] = []  # Each of those has its shapes and its size.
        self.untallied: list[_Lap] = []
        self._tally_at = 0.0
        self._began = 0.0
        self._deliveries: list[float] = []
        self._works: deque[float] = deque(maxlen=64)  # These are recent steps without their waits.
        self.is_late = False  # It says whether the device has waited for the latest batch.
        self._overlap = self._delivered = 0.0  # See `launched`.
        self._lost_seconds = self._seconds = 0.0
        self._lost = 2 * _HELD_UP  # Steps count as held up until they have shown otherwise.

    @property
    def is_held_up(self) -> bool:
        """Whether input and callbacks have cost enough to be worth a profile, lately or in all."""
        overall = self._lost_seconds / (self._seconds or 1.0)
        return self.is_always_held_up or (self._is_warm and max(self._lost, overall) > _HELD_UP)

    def deliver(self, batch: Batch, fill: QueueFill, asked: float) -> BatchRecord:
        wait = self.timeline.idle_since(asked)
        now, deliveries = time.perf_counter(), self._deliveries
        steps = len(deliveries) - bisect.bisect(deliveries, batch.finished)
        deliveries.append(now)
        if len(deliveries) > 2 * _STEPS_REMEMBERED:
            del deliveries[:_STEPS_REMEMBERED]
        age = max(0.0, now - batch.finished)
        record = BatchRecord(batch.rows, wait, fill, age, steps, batch.cost, batch.nbytes)
        shapes = tuple([tuple(leaf.shape) for leaf in batch.leaves]) if self.compiling else None
        self.add(record, asked, shapes, batch.nbytes)
        return record

    def add(self, record: BatchRecord, asked: float, shapes: Hashable, nbytes: int = 0) -> None:
        if not self._open:
            self._began = asked
        if record.wait > HAND_OVER_SECONDS or self.is_late:
            self.is_late, self._delivered = record.wait > HAND_OVER_SECONDS, time.perf_counter()
            self._overlap = self._delivered - asked - record.wait
        self._open.append(record)
        self._shapes.append((shapes, nbytes))
        for totals in self.totals:
            totals.add(record)

    def launched(self) -> None:
        """The device has only now begun the step. That is wait too, if the batch `is_late`.

        With the batch on time, the launch would have overlapped the step before.
        """
        if self._open and not self.timeline.is_idle():
            self._add_wait(min(self._overlap, time.perf_counter() - self._delivered))

    def _count_wait_for_gil(self, seconds: float) -> None:
        """Among loading threads, what a step takes beyond the usual is a wait for their GIL."""
        self._works.append(work := seconds - sum([record.wait for record in self._open]))
        if (excess := work - sorted(self._works)[len(self._works) * 3 // 4]) > 0:
            self.timeline.idle[CALLBACKS] = max(0.0, self.timeline.idle[CALLBACKS] - excess)
            self._add_wait(excess)

    def _add_wait(self, seconds: float) -> None:
        self._open[-1] = self._open[-1]._replace(wait=self._open[-1].wait + seconds)
        for totals in self.totals:
            totals.wait += seconds

    @contextlib.contextmanager
    def awaiting_preprocessor(self) -> Iterator[None]:
        """Counts the device's idle time meanwhile as the fault of the model's own preprocessor."""
        began = time.perf_counter()
        self.timeline.watch()
        yield
        self.preprocessing += self.timeline.idle_since(began)

    @property
    def latest(self) -> BatchRecord | None:
        return self._open[-1] if self._open else None

    def lap(self, seconds: float | None = None) -> None:
        """Ends the step. `seconds` is given for one that ran elsewhere.

        A wait that no step has had yet, as at the end of the epoch before, is the next one's.
        """
        now, began, idle = time.perf_counter(), self._began, self.timeline.idle
        self._began = now - idle[FETCH]
        if not self._open:
            return
        took = now - began if seconds is None else seconds
        if self.is_crowded:
            self._count_wait_for_gil(took)
        lap = self._open, self._shapes, took, idle[CALLBACKS], idle[TRANSFER], self.preprocessing
        self._open, self._shapes = [], []
        idle[CALLBACKS] = idle[TRANSFER] = self.preprocessing = 0.0
        if self.watchers:
            self.untallied.append(lap)
            if now >= self._tally_at or seconds is not None:
                self.tally()
        else:
            self.was_timed = self._add_up(lap, self.totals)

    def tally(self) -> None:
        """Brings all totals up to the latest step that has ended."""
        if not self.untallied:
            return
        laps, self.untallied, self.was_timed, new = self.untallied, [], True, BatchTotals()
        for lap in laps:
            for record in lap[0]:
                new.add(record)
            self.was_timed &= self._add_up(lap, (new, *self.totals))
        for totals in self.watchers:
            totals.merge(new)
        self._tally_at = time.perf_counter() + _TALLY_SECONDS[not self.is_held_up]

    def settle(self) -> None:
        """Ends the step, and counts the time that the device still needs for it."""
        self.lap()
        self.tally()
        if seconds := self.timeline.drain():
            for totals in (*self.totals, *self.watchers):
                totals.add_time([], seconds, not self.was_timed)

    def _add_up(self, lap: _Lap, all_totals: tuple[BatchTotals, ...]) -> bool:
        """Adds a step's time to these totals, and returns whether it counts as training time."""
        records, shapes, seconds, callbacks, transfer, preprocessing = lap
        lost = callbacks
        for record in records:
            lost += record.wait
        compiled = self.compiling.judge(shapes, seconds - lost) if self.compiling else 0.0
        is_timed, self._is_warm = self._is_warm and not compiled, True
        if is_timed and seconds:
            share = max(0.0, lost - 2 * HAND_OVER_SECONDS * len(records)) / seconds
            self._lost += (share - self._lost) * min(1.0, seconds / _HELD_UP_SECONDS)
            self._lost_seconds += share * seconds
            self._seconds += seconds
        for totals in all_totals:
            totals.add_time(records, seconds, not is_timed, compiled)
            if is_timed:
                totals.callbacks += callbacks
                totals.transfer += transfer
                totals.preprocessing += preprocessing
        return is_timed
