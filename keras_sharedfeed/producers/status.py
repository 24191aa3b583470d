"""What one producer is doing. The trainer can read it when the producer is stuck, or dead."""

import enum
import time
from collections.abc import Callable


class Stage(enum.IntEnum):
    SOURCE = 0
    TRANSFORM = 1
    BATCH_TRANSFORM = 2
    COLLATE = 3

    def __str__(self) -> str:
        return self.name.lower()


class ProducerStatus:
    """A few numbers, in memory that the trainer sees too."""

    SIZE = 6 * 8
    # Indices into `cells`. A sample of -1 is the batch as a whole.
    SAMPLE, STAGE, BATCH, PASS, BUSY, SINCE = range(6)

    def __init__(self, page: memoryview | None = None) -> None:
        self.cells = (page or memoryview(bytearray(self.SIZE)))[: self.SIZE].cast("q")
        self.cells[self.SAMPLE] = -1

    @classmethod
    def of(cls, cells: bytes) -> "ProducerStatus":
        """One that another machine has sent."""
        status = cls()
        status.cells[:] = memoryview(cells).cast("q")
        return status

    def begin(self, pass_: int) -> None:
        self.cells[self.PASS], self.cells[self.SINCE] = pass_, time.perf_counter_ns()

    def end(self) -> None:
        cells = self.cells
        since, cells[self.SINCE], cells[self.SAMPLE] = cells[self.SINCE], 0, -1
        cells[self.BUSY] += time.perf_counter_ns() - since if since else 0

    def busy_seconds(self) -> float:
        busy, since = self.cells[self.BUSY], self.cells[self.SINCE]
        return (busy + (time.perf_counter_ns() - since if since else 0)) / 1e9

    def subject(self, name: Callable[[int], str]) -> str:
        sample = self.cells[self.SAMPLE]
        return name(sample) if sample >= 0 else f"batch {self.cells[self.BATCH]}"

    def activity(self, name: Callable[[int], str]) -> str:
        """Such as "sample 7 in pass 1 (in the transform)"."""
        pass_, stage = self.cells[self.PASS], Stage(self.cells[self.STAGE])
        return f"{self.subject(name)} in pass {pass_ + 1} (in the {stage})"
