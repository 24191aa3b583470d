"""A model of a running pipeline, and the policy that chooses producers and depth by it.

A batch comes as often as the slowest of three things allows: the step, the producers, the cores.
The diagnosis uses the same model. Nothing here reads a clock or starts anything.
"""

import math
from collections import deque
from typing import NamedTuple

NOTABLE_WAIT = 0.05  # A wait for less than this share of the time is not worth a producer.
_HEADROOM = 1.2
_HANDOVER_SECONDS = 0.002  # A ticket takes so long to go out, and its report to come back.
_LEAST_SECONDS = 1e-6
MOST_WORKERS = 256
_GROWTH = 4  # One move multiplies the producers or the depth by this at most.
_IDLE_SECONDS = 3.0  # Producers must be spare for so long before they go.
_JITTER_SECONDS = 30.0  # A slow batch is remembered for so long.
# After more producers did not help, none are added for so long. It doubles each time.
_FIRST_HOLD_SECONDS = 10.0
# Quick batches are built several to a task of about this length, which saves wake-ups.
_TASK_SECONDS = 0.016
_MOST_TASK_SIZE = 16
_MOST_DEPTH_A_WORKER = 64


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
        """Returns the period to expect, if the source serves that many as it serves these."""
        producers = (self.cpu + self.blocked) / workers
        return max(self.step, producers, (self.cpu + self.trainer_cpu) / cores, _LEAST_SECONDS)

    def workers_needed(self, cores: float) -> int:
        """Returns how many producers keep up with the step, or else fill the cores."""
        to_keep_up = _HEADROOM * self.build / max(self.step, _LEAST_SECONDS)
        to_fill = cores * (self.cpu + self.blocked) / max(self.cpu, _LEAST_SECONDS)
        return max(1, min(math.ceil(to_keep_up), round(to_fill + 0.1)))

    def depth_needed(self, workers: int, task_size: int = 1) -> int:
        """Returns how many tasks keep all at work, while the slowest one holds up the rest."""
        period = max(self.step, self.build / workers, _LEAST_SECONDS)
        return max(workers, math.ceil((self.slowest + _HANDOVER_SECONDS / task_size) / period)) + 1


class Limits(NamedTuple):
    """What the machine has room for.

    Attributes:
        workers: The producers that memory and the capacity allow.
        start_seconds: How long a producer takes to start.
    """

    cores: float
    workers: int = MOST_WORKERS
    start_seconds: float = 0.0


class _Trial(NamedTuple):
    """How things stood before producers were added."""

    workers: int
    load: ThroughputModel


class Policy:
    """The present decisions, and the history that the next ones depend on.

    Attributes:
        depth: The tasks that may be queued.
        task_size: The batches of one task.
        held: Whether more producers are called for, but have no room or did not help.
    """

    def __init__(self, workers: int, *, fixed: bool) -> None:
        self.workers = workers
        self.depth = 2 * workers + 2
        self.task_size = 1
        self.held = False
        self._fixed = fixed
        self._called_for = 0
        self._trial: _Trial | None = None
        self._hold_until, self._hold_seconds = 0.0, _FIRST_HOLD_SECONDS
        # It says since when some are spare, and the most needed since.
        self._spare: tuple[float, int] | None = None
        # Each is a time, and by how much the slowest batch then exceeded the mean.
        self._peaks: deque[tuple[float, float]] = deque()

    def update(self, now: float, load: ThroughputModel, limits: Limits, task_size: int = 1) -> None:
        """`load` was measured with all of `workers` running, and tasks of `task_size` batches."""
        before = self.workers
        if not self._fixed:
            self._staff(now, load, limits)
        self._deepen(now, load, task_size, before, limits.cores)
        quick = _TASK_SECONDS / max(load.step, load.build, _TASK_SECONDS / _MOST_TASK_SIZE)
        if not self.task_size <= quick < 2 * self.task_size + 1:
            self.task_size = 2 ** int(math.log2(max(1.0, quick)))
        if self.workers != before:
            self._spare = None

    def _deepen(
        self, now: float, load: ThroughputModel, task_size: int, workers_before: int, cores: float
    ) -> None:
        """The queue grows only if steps waited while producers and cores had nothing to do."""
        while self._peaks and self._peaks[0][0] < now - _JITTER_SECONDS:
            self._peaks.popleft()
        self._peaks.append((now, load.slowest - load.build))
        slowest = load.build + max(excess for _, excess in self._peaks)
        needed = load._replace(slowest=slowest).depth_needed(self.workers, task_size)
        idle = 1 - load.build / (workers_before * load.period)
        if min(idle, 1 - load.cores_used / cores, load.wait / load.period) > NOTABLE_WAIT:
            most = min(_GROWTH * self.depth, _MOST_DEPTH_A_WORKER * self.workers)
        else:
            most = self.depth
        self.depth = max(min(needed, most), self.workers + 1 + self.workers // 4)

    def _staff(self, now: float, load: ThroughputModel, limits: Limits) -> None:
        trial, self._trial = self._trial, None
        if trial and not self._has_helped(trial, load, limits):
            useful = round(trial.workers * trial.load.period / load.period)
            self.workers, self.held = min(self.workers, max(trial.workers, useful)), True
            self._hold_until = now + self._hold_seconds
            self._hold_seconds *= 2
            return
        needed = load.workers_needed(limits.cores)
        if load.cores_used > 0.9 * limits.cores:  # A CPU quota's pauses look like I/O.
            needed = min(needed, max(self.workers, math.ceil(limits.cores)))
        room = max(1, min(limits.workers, MOST_WORKERS))
        starved = needed > self.workers and load.wait > NOTABLE_WAIT / 2 * load.period
        self.held = starved and (self.workers >= room or now < self._hold_until)
        # Twice in a row, since a virtual machine's pause passes for I/O as well.
        called_for, self._called_for = self._called_for, needed if starved else 0
        if self.workers > room:
            self.workers = room
        elif starved and not self.held and called_for > self.workers:
            self._trial = _Trial(self.workers, load)
            self.workers = min(needed, called_for, room, _GROWTH * self.workers)
            self._called_for = 0
        elif needed >= self.workers:
            self._spare = None
        else:
            since, most = self._spare or (now, needed)
            self._spare = since, max(most, needed)
            if now - since >= max(_IDLE_SECONDS, 10 * limits.start_seconds):
                self.workers = self._spare[1]

    def _has_helped(self, trial: _Trial, load: ThroughputModel, limits: Limits) -> bool:
        """A source with a limit of its own answers more producers by keeping each waiting."""
        before = 1 / trial.load.period
        hoped = 1 / trial.load.period_with(self.workers, limits.cores) - before
        gained = 1 / load.period - before
        if load.wait < NOTABLE_WAIT * load.period:
            return True
        if load.cpu > load.blocked:  # Hyperthreads give little, and the work itself may have grown.
            return gained > hoped / 10 or load.cpu > 1.5 * trial.load.cpu
        # Batches come in bursts, which blur a short window's rate but not the time that each took.
        return max(gained, 1 / load.period_with(self.workers, limits.cores) - before) > hoped / 2
