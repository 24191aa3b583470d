"""Quick steps are added up many at a time, and every figure still covers each of them."""

import collections
import dataclasses
import types

import numpy as np
import pytest

from keras_sharedfeed.batches.batch import Cost
from keras_sharedfeed.callbacks.figures import Interval
from keras_sharedfeed.measure import fetches as fetches_module
from keras_sharedfeed.measure import timeline as timeline_module
from keras_sharedfeed.measure import timer as timer_module
from keras_sharedfeed.measure.counters import BatchRecord, BatchTotals, QueueFill
from keras_sharedfeed.measure.fetches import FetchTimer, shapes_of
from keras_sharedfeed.measure.timeline import CALLBACKS, STEP


@pytest.fixture
def clock(monkeypatch):
    """Returns a function that moves the timer's clock on, as nothing else does."""
    now = [0.0]
    fake = types.SimpleNamespace(perf_counter=lambda: now[0], thread_time=float, process_time=float)
    for module in (timeline_module, timer_module, fetches_module):
        monkeypatch.setattr(module, "time", fake)
    return lambda seconds: now.__setitem__(0, now[0] + seconds)


def take_step(timer, clock, rows=8, wait=0.0001, seconds=0.004, callbacks=0.0002):
    timer.wait_for(clock, wait)
    timer.note(((rows, 3),))
    clock(seconds)
    timer.timeline.enter(CALLBACKS)
    clock(callbacks)
    timer.timeline.enter(STEP)
    timer.lap()


@pytest.mark.parametrize("steps", [1, 7, 1000])
def test_an_interval_has_every_step_that_has_ended(clock, steps):
    timer = FetchTimer()
    interval = Interval(timer)
    take_step(timer, clock)
    interval.cut()
    for _ in range(steps):
        take_step(timer, clock)
    assert timer.untallied
    totals = interval.cut().totals
    assert (totals.timed, totals.timed_samples) == (steps, 8 * steps)
    found = totals.seconds, totals.timed_wait, totals.callbacks
    assert found == pytest.approx((0.0043 * steps, 0.0001 * steps, 0.0002 * steps))
    assert not interval.cut().totals.batches


def test_a_step_that_compiles_among_quick_ones_is_no_training_time(clock):
    timer = FetchTimer()
    interval = Interval(timer)
    for _ in range(1000):
        take_step(timer, clock)
    interval.cut()
    for rows, seconds in [(8, 0.004), (5, 0.104), (8, 0.004)]:
        take_step(timer, clock, rows, seconds=seconds)
    assert len(timer.untallied) == 3
    totals = interval.cut().totals
    assert (totals.timed, totals.compiles, totals.compile_seconds) == (2, 1, pytest.approx(0.1))
    assert not timer.was_timed  # Or the GPU's idle time would include the compiling.


def test_a_long_wait_in_a_healthy_run_is_noticed_at_once(clock):
    timer = FetchTimer()
    Interval(timer)
    for _ in range(1000):
        take_step(timer, clock)
    assert not timer.is_held_up
    take_step(timer, clock, wait=0.5)
    assert timer.is_held_up


@pytest.mark.parametrize("cut", range(4))
def test_merged_totals_are_those_of_all_their_steps(cut):
    def totals_of(numbers):
        totals = BatchTotals()
        for n in numbers:
            totals.add(record := BatchRecord(n, n / 4, QueueFill(n, n, 8), n, n, Cost(n, n), n))
            totals.add_time([record], n, traced=n == 4, compiled=n == 4)
        return totals

    numbers = [2, 4, 1]
    (merged := totals_of(numbers[:cut])).merge(totals_of(numbers[cut:]))
    assert dataclasses.asdict(merged) == dataclasses.asdict(totals_of(numbers))


def test_shapes_are_found_in_any_nest_and_a_field_named_shape_is_a_field():
    pair = collections.namedtuple("Pair", "shape label")(np.ones((2, 3)), [1, 2])
    batch = types.MappingProxyType({"pair": pair, "more": [np.ones(2), None, "text"]})
    assert shapes_of(batch) == ((2, 3), (2,))


@pytest.mark.parametrize("size", [None, float("nan"), "rows", []])
def test_a_length_that_is_unknown_counts_as_no_rows(size):
    timer = FetchTimer()
    timer.note(shapes_of(types.SimpleNamespace(shape=(size, 3))))
    assert timer.latest.rows == 0
    timer.settle()


def test_a_batch_that_holds_itself_has_its_rows():
    batch = {"x": np.ones((2, 3))}
    batch["parent"] = batch
    assert shapes_of(batch)[0] == (2, 3)
