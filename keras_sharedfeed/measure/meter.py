"""Measures a producer. All of the user's code runs there through `Meter.call`."""

import enum
import time
from collections.abc import Callable, Sequence
from typing import Self, TypeVar

from keras_sharedfeed.batches.batch import Batch, Cost, nbytes_of
from keras_sharedfeed.measure.cache_usage import usage
from keras_sharedfeed.system.machine import Clock

T = TypeVar("T")

# These are the cells of a `ProducerStatus`.
_SAMPLE, _PHASE, _BATCH, _PASS, _BUSY, _SINCE = range(6)


class Phase(enum.IntEnum):
    """The parts of building a batch in which the user's code runs."""

    SOURCE = 0
    TRANSFORM = 1
    BATCH_TRANSFORM = 2
    COLLATE = 3

    def __str__(self) -> str:
        return self.name.lower()


class ProducerStatus:
    """What a producer is doing, in memory that the trainer can read when it is stuck or dead."""

    SIZE = 6 * 8

    def __init__(self, page: memoryview | None = None) -> None:
        self.cells = (page or memoryview(bytearray(self.SIZE)))[: self.SIZE].cast("q")
        self.cells[_SAMPLE] = -1

    @classmethod
    def of(cls, cells: bytes) -> Self:
        """Returns the status that another machine has sent."""
        status = cls()
        status.cells[:] = memoryview(cells).cast("q")
        return status

    @property
    def sample(self) -> int:
        """The index of the sample that it is on, or -1 for the batch as a whole."""
        return self.cells[_SAMPLE]

    @property
    def batch(self) -> int:
        return self.cells[_BATCH]

    @property
    def is_busy(self) -> bool:
        return bool(self.cells[_SINCE])

    def busy_seconds(self) -> float:
        busy, since = self.cells[_BUSY], self.cells[_SINCE]
        return (busy + (time.perf_counter_ns() - since if since else 0)) / 1e9

    def subject(self, name: Callable[[int], str]) -> str:
        return name(sample) if (sample := self.sample) >= 0 else f"batch {self.batch}"

    def activity(self, name: Callable[[int], str]) -> str:
        """Returns a text such as "sample 7 in pass 1 (in the transform)"."""
        pass_, phase = self.cells[_PASS], Phase(self.cells[_PHASE])
        return f"{self.subject(name)} in pass {pass_ + 1} (in the {phase})"


class Meter:
    """Keeps a producer's status, and finds what each of its jobs costs.

    It belongs to the thread that makes it.
    """

    def __init__(
        self,
        status: ProducerStatus | None = None,
        cpu: Callable[[], float] = time.thread_time,
        paging: Callable[[], float] = float,
    ) -> None:
        """`cpu` and `paging` give the seconds so far on a core, and in mapping new slots."""
        self.status = status or ProducerStatus()
        self._cells, self._clock, self._paging = self.status.cells, Clock(cpu), paging

    def begin_job(self, pass_: int) -> None:
        usage.reset()
        self._seconds, self._sample_bytes = [0.0] * len(Phase), 0
        self._before = self._read()
        self._cells[_PASS], self._cells[_SINCE] = pass_, time.perf_counter_ns()

    def begin_batch(self, number: int) -> None:
        self._cells[_BATCH], self._cells[_SAMPLE], self._cells[_PHASE] = number, -1, Phase.SOURCE

    def call(self, phase: Phase, sample: int, code: Callable[..., T], *args: object) -> T:
        """Runs user code on a sample, or with -1 on the batch as a whole."""
        self._cells[_PHASE], self._cells[_SAMPLE] = phase, sample
        start = time.perf_counter()
        try:
            return code(*args)
        finally:
            self._seconds[phase] += time.perf_counter() - start

    def weigh(self, sample: object) -> None:
        """Takes a job's first sample, before its transform, to be the size of all."""
        self._sample_bytes = self._sample_bytes or nbytes_of(sample)

    def end_job(self, batches: Sequence[Batch]) -> None:
        """Gives each of the batches the time, and an equal share of the job's cost."""
        cells = self._cells
        since, cells[_SINCE], cells[_SAMPLE] = cells[_SINCE], 0, -1
        cells[_BUSY] += time.perf_counter_ns() - since
        if not batches:
            return
        spent = (now - then for now, then in zip(self._read(), self._before, strict=True))
        wall, cpu, queued, paging = spent
        building = 1 - paging / wall if paging else 1.0
        total = Cost(
            wall=wall * building,
            cpu=cpu * building,
            queued=queued * building,
            source=self._seconds[Phase.SOURCE] * building,
            transform=sum(self._seconds[Phase.TRANSFORM :]),
            paging=paging,
            cache_reads=usage.reads,
            cache_hits=usage.hits,
            cache_refusals=usage.refusals,
            source_bytes=self._sample_bytes * sum(batch.rows for batch in batches),
        )
        cost, finished = Cost(*[part / len(batches) for part in total]), time.perf_counter()
        for batch in batches:
            batch.cost, batch.finished = cost, finished

    def _read(self) -> tuple[float, ...]:
        return *self._clock.read(), self._paging()
