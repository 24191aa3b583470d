"""A model of a running pipeline. The policy acts on it, and the diagnosis explains it.

A batch comes as often as the slowest of three things allows: the step, the producers, the cores.
"""

import math
from typing import NamedTuple

NOTABLE_WAIT = 0.05  # A wait for less than this share of the time is not worth a producer.
_HEADROOM = 1.2
_HANDOVER_SECONDS = 0.002  # A ticket takes so long to go out, and its report to come back.
_LEAST_SECONDS = 1e-6


class ThroughputModel(NamedTuple):
    """The mean seconds for each batch, over some stretch of steps.

    Attributes:
        step: The consumer's time, without its wait.
        trainer_cpu: The CPU time of all the trainer's threads.
        build: A producer's time by the clock.
        queued: The part of that in which it waited for a core.
        slowest: The longest `build`, which is no mean.
    """

    step: float
    wait: float
    trainer_cpu: float
    build: float
    cpu: float
    queued: float
    slowest: float

    @property
    def period(self) -> float:
        return max(self.step + self.wait, _LEAST_SECONDS)

    @property
    def blocked(self) -> float:
        """The part of `build` that goes into waiting for a disk, a network or a lock."""
        return max(0.0, self.build - self.cpu - self.queued)

    @property
    def cores_used(self) -> float:
        return (self.cpu + self.trainer_cpu) / self.period

    def period_with(self, workers: int, cores: float) -> float:
        """What to expect, if the source serves that many as it serves these."""
        producers = (self.cpu + self.blocked) / workers
        return max(self.step, producers, (self.cpu + self.trainer_cpu) / cores, _LEAST_SECONDS)

    def workers_needed(self, cores: float) -> int:
        """Returns how many producers keep up with the step, or else fill the cores."""
        to_keep_up = _HEADROOM * self.build / max(self.step, _LEAST_SECONDS)
        to_fill = cores * (self.cpu + self.blocked) / max(self.cpu, _LEAST_SECONDS)
        return max(1, min(math.ceil(to_keep_up), round(to_fill + 0.1)))

    def depth_needed(self, workers: int, span: int = 1) -> int:
        """Returns how many tasks keep all at work, while the slowest one holds up the rest."""
        period = max(self.step, self.build / workers, _LEAST_SECONDS)
        return max(workers, math.ceil((self.slowest + _HANDOVER_SECONDS / span) / period)) + 1
