"""Which parameter-server worker trains which batch, with made-up workers of any pace."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from keras_sharedfeed.batches.batch import Position
from keras_sharedfeed.distributed.strategies.scheduler import Scheduler, StreamScheduler
from keras_sharedfeed.plan.reading import Reading

TRAINING = Reading()


def run_epoch(scheduler, batches, seconds, room=3, fails=lambda worker: False, has_batch=None):
    """`seconds` is each worker's step. The result lists (worker, position) as steps finish."""
    scheduler.begin_epoch(batches)
    now, running, trained = 0, {}, []
    while not scheduler.epoch_is_over:
        for worker in set(range(len(seconds))) - set(running):
            if assignments := scheduler.assign(worker, room):
                assert len(assignments) <= room
                running[worker] = now + seconds[worker], assignments[0]
        worker = min(running, key=running.get)
        now, assignment = running.pop(worker)
        if fails(worker):
            scheduler.fail(worker, assignment)
            continue
        stepped = has_batch is None or has_batch(worker, assignment.position)
        scheduler.finish(assignment, stepped=stepped)
        trained += [(worker, assignment.position)] * stepped
    assert not running
    return trained


def positions(trained):
    return sorted(position for _, position in trained)


@given(
    length=st.integers(1, 30),
    seconds=st.lists(st.integers(1, 50), min_size=1, max_size=5),
    room=st.integers(1, 8),
    failures=st.lists(st.booleans(), max_size=30),
)
def test_each_batch_is_trained_once_an_epoch_whatever_the_pace_and_the_failures(
    length, seconds, room, failures
):
    scheduler = Scheduler(Position(), TRAINING, lambda pass_: length)
    for epoch in range(3):
        trained = run_epoch(scheduler, length, seconds, room, lambda _: failures and failures.pop())
        assert positions(trained) == [(epoch, batch) for batch in range(length)]
        assert scheduler.position == (epoch + 1, 0)


def test_steps_run_on_through_passes_of_any_length():
    scheduler = Scheduler(Position(0, 1), TRAINING, lambda pass_: 3 + pass_)
    epochs = [positions(run_epoch(scheduler, 4, [1, 2])) for _ in range(2)]
    assert epochs == [[(0, 1), (0, 2), (1, 0), (1, 1)], [(1, 2), (1, 3), (2, 0), (2, 1)]]


def test_a_slow_worker_takes_its_share_and_holds_nobody_up():
    scheduler = Scheduler(Position(), TRAINING, lambda pass_: 60)
    steps = Counter(worker for worker, _ in run_epoch(scheduler, 60, [1, 5], room=8))
    assert steps == {0: 50, 1: 10}


def test_the_position_never_passes_a_batch_that_is_not_trained():
    scheduler = Scheduler(Position(), TRAINING, lambda pass_: 9)
    scheduler.begin_epoch(9)
    (slow,), (quick,) = scheduler.assign(0, 1), scheduler.assign(1, 1)
    scheduler.finish(quick, stepped=True)
    assert scheduler.position == (0, 0)
    scheduler.finish(slow, stepped=True)
    assert scheduler.position == (0, 2)


def test_an_evaluation_starts_at_the_first_batch_each_time():
    options = Reading.for_evaluation(shuffle=False, steps=None, again=True)
    scheduler = Scheduler(Position(), options, lambda pass_: 2)
    assert [positions(run_epoch(scheduler, 2, [1, 3])) for _ in range(3)] == [[(0, 0), (0, 1)]] * 3


def streams(*lengths):
    """Each worker has so many batches in a pass."""
    asked = Counter()

    def has_batch(worker, position):
        asked[worker, position] += 1
        return asked[worker, position] <= lengths[worker]

    return has_batch


def test_a_streams_pass_ends_when_every_workers_part_has():
    scheduler, has_batch = StreamScheduler(Position(), TRAINING, 2, runs_on=False), streams(2, 7)
    for epoch in range(2):
        trained = run_epoch(scheduler, None, [1, 1], has_batch=has_batch)
        assert Counter(trained) == {(0, (epoch, 0)): 2, (1, (epoch, 0)): 7}


def test_steps_run_on_through_a_streams_passes_unless_they_are_empty():
    scheduler = StreamScheduler(Position(), TRAINING, 2, runs_on=True)
    trained = run_epoch(scheduler, 7, [1, 2], has_batch=streams(1, 2))
    assert [position.pass_ for position in positions(trained)] == [0, 0, 0, 1, 1, 1, 2]
    empty = StreamScheduler(Position(), TRAINING, 2, runs_on=True)
    assert run_epoch(empty, 7, [1, 2], has_batch=streams(0, 0)) == []
