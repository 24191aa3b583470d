"""The controller behind "auto", on a simulated clock and machines of up to 128 cores."""

import heapq
import math
import random
from dataclasses import dataclass, replace

import pytest

from keras_sharedfeed.measure.policy import MOST_WORKERS, Limits, Policy, ThroughputModel


@dataclass(frozen=True)
class Machine:
    """Times are seconds for each batch."""

    cores: int
    step: float
    cpu: float
    io: float = 0.0
    lanes: float = math.inf  # reads that the source serves at once
    hiccup: float = 0.0  # added to one batch in 50

    def window(self, workers, depth, rng, batches=None):
        """Plays batches through an ordered queue. Its first filling only warms it up."""
        by_cores, by_lanes = self.cpu / self.cores, self.io / self.lanes
        free_running = max(self.step, (self.cpu + self.io) / workers)
        period = max(free_running, by_cores, by_lanes)
        build = workers * period if period > free_running else self.cpu + self.io
        queued = build - self.cpu - self.io if by_cores >= by_lanes else 0.0
        batches = batches or max(4, 2 * workers, math.ceil(0.2 / period))
        free, taken, builds = [build * n / workers for n in range(workers)], [0.0] * depth, []
        for _ in range(depth + batches):
            builds.append(build * rng.uniform(0.9, 1.1) + self.hiccup * (rng.random() < 0.02))
            done = max(heapq.heappop(free), taken[-depth]) + builds[-1]
            heapq.heappush(free, done)
            taken.append(max(done, taken[-1] + self.step))
        wait, builds = (taken[-1] - taken[-1 - batches]) / batches - self.step, builds[-batches:]
        load = ThroughputModel(
            self.step, wait, 0.0, sum(builds) / batches, self.cpu, queued, max(builds)
        )
        return load, batches * load.period

    def period(self, workers, depth):
        return self.window(workers, depth, random.Random(0), 3000)[0].period


class Run:
    def __init__(self, workers=2, *, fixed=False):
        self.policy, self.now, self.counts = Policy(workers, fixed=fixed), 0.0, []
        self._rng = random.Random(0)

    def on(self, machine, seconds, **limits):
        policy, until = self.policy, self.now + seconds
        while self.now < until:
            load, elapsed = machine.window(policy.workers, policy.depth, self._rng)
            self.now += elapsed
            policy.update(self.now, load, Limits(machine.cores, **limits))
            self.counts.append(policy.workers)
        return policy


def assert_near_the_grids_best(policy, machine):
    counts = sorted({round(1.25**power) for power in range(25)} | {MOST_WORKERS})
    grid = {workers: machine.period(workers, 4 * workers + 60) for workers in counts}
    best = min(grid.values())
    assert machine.period(policy.workers, policy.depth) < 1.1 * best
    fewest = min(workers for workers, period in grid.items() if period < 1.02 * best)
    assert policy.workers <= 1.5 * fewest + 1


@pytest.mark.parametrize("cores", [1, 2, 8, 32, 128])
@pytest.mark.parametrize(
    ("cpu", "io"),
    [(0.002, 0), (0.05, 0), (0.6, 0), (3.0, 0), (0.001, 0.3), (0.1, 0.1)],
    ids=["cheap", "dear", "dearer", "beyond any cores", "waiting", "mixed"],
)
def test_auto_settles_near_the_best_setting_without_waste(cores, cpu, io):
    machine = Machine(cores, 0.01, cpu, io)
    assert_near_the_grids_best(Run().on(machine, 60 + 400 * cpu / cores), machine)


@pytest.mark.parametrize("cores", [1, 4, 128])
def test_computing_producers_never_outnumber_the_cores(cores):
    run = Run(1)
    run.on(Machine(cores, 0.001, 0.5), 200)
    assert max(run.counts) == run.counts[-1] == cores


def test_auto_follows_a_cost_that_jumps_up_and_down_again():
    run, cheap = Run(), Machine(64, 0.01, 0.005)
    for machine in (cheap, replace(cheap, cpu=0.3), cheap, replace(cheap, io=0.8), cheap):
        assert_near_the_grids_best(run.on(machine, 60), machine)
    assert (run.policy.workers, run.policy.depth) == (1, 2)


def test_producers_that_a_saturated_source_cannot_use_are_taken_back():
    run, machine = Run(), Machine(8, 0.001, 0.0005, 0.04, lanes=4)
    policy = run.on(machine, 600)
    assert policy.held
    assert machine.period(policy.workers, policy.depth) < 1.1 * 0.04 / 4
    assert sum(count > 12 for count in run.counts) < 0.02 * len(run.counts)


def test_the_queue_deepens_for_jitter_and_shrinks_when_that_is_over():
    run, calm = Run(4, fixed=True), Machine(8, 0.01, 0.001, 0.01)
    jittery = replace(calm, hiccup=0.3)
    assert jittery.period(4, run.policy.depth) > 0.013
    policy = run.on(jittery, 30)
    assert jittery.period(4, policy.depth) < 0.0105
    assert policy.depth < 40  # a hiccup lasts 30 steps
    assert run.on(calm, 60).depth <= 6
    assert set(run.counts) == {4}


def test_the_room_that_memory_leaves_is_respected_even_when_it_shrinks():
    run, machine = Run(), Machine(128, 0.01, 1.0)
    assert run.on(machine, 100, workers=20).held
    assert max(run.counts) == 20
    assert run.on(machine, 1, workers=5).workers == 5


def test_producers_that_are_slow_to_start_are_kept_through_a_lull():
    run, busy = Run(), Machine(16, 0.01, 0.1)
    workers = run.on(busy, 30).workers
    assert run.on(replace(busy, cpu=0.001), 30, start_seconds=5).workers == workers >= 10


def test_a_window_that_cuts_a_burst_short_does_not_undo_a_producer_that_helped():
    def load(batches_a_second):
        return ThroughputModel(0.001, 1 / batches_a_second - 0.001, 0, 0.05, 0, 0, 0.05)

    policy, limits = Policy(2, fixed=False), Limits(2, workers=3)
    for now, rate in enumerate([40, 40, 49]):  # three can make 60
        policy.update(now, load(rate), limits)
    assert policy.workers == 3
