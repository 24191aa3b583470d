"""Generator functions, and several sources interleaved."""

import contextlib
import functools
import itertools
import pickle
import random
import time

import numpy as np
import pytest
from marks import linux
from support import filled_queue, flat, ids

import keras_sharedfeed as sf


def test_a_generator_runs_in_one_producer_however_many_are_asked_for(dataset):
    with pytest.warns(UserWarning, match="`shard` parameter"):
        data = dataset(lambda: iter(range(7)), 3, workers=3)
    assert ids(data) == ids(data) == [[0, 1, 2], [3, 4, 5], [6]]
    with pytest.raises(TypeError, match="unknown length"):
        len(data)


@pytest.mark.parametrize(("workers", "count"), [(0, 1), (3, 3), ("auto", 2)])
def test_a_shard_parameter_runs_it_in_every_producer(dataset, workers, count):
    own = np.random.default_rng(0)

    def stream(shard):
        for i in range(shard.index, 20, shard.count):
            yield i, shard.count, own.random()

    index, counts, draws = map(
        np.concatenate, zip(*dataset(stream, 3, workers=workers), strict=True)
    )
    assert sorted(index) == list(range(20))
    assert set(counts) == {count}
    assert len(set(draws)) == 20


def drawing(kind):
    """Returns a function that permutes `range(20)` with a generator of that kind."""
    own = np.random.default_rng(0)
    return {
        "rng": lambda rng: rng.permutation(20),
        "np.random": lambda _: np.random.permutation(20),
        "random": lambda _: random.sample(range(20), 20),
        "held": lambda _: own.permutation(20),
    }[kind]


def sliced(permuted, shard, rng):
    yield from permuted(rng)[shard.index :: shard.count]


def counted(permuted, shard, rng):
    for place, item in enumerate(permuted(rng)):
        with contextlib.suppress(Exception):
            if place % shard.count == shard.index:
                yield item


def unpacked(permuted, shard, rng):
    order = permuted(rng)
    index, count = shard
    return iter(order[index::count])


@pytest.mark.parametrize("function", [sliced, counted, unpacked])
@pytest.mark.parametrize("kind", ["rng", "np.random", "random", "held"])
def test_a_generator_that_shuffles_before_it_divides_is_refused(dataset, kind, function):
    """Its parts had other orders, so they repeated some items and missed others."""
    data = dataset(functools.partial(function, drawing(kind)), 4, workers=0)
    assert sorted(flat(data)) == list(range(20))
    with pytest.raises(sf.ProducerError, match=r"must read `shard.index` before.*Divide first"):
        next(iter(sf.shard(data, index=1, count=2)))


@pytest.mark.parametrize("executor", [None, "threads"])
def test_producers_refuse_a_shuffle_before_the_division(dataset, executor):
    data = dataset(functools.partial(sliced, drawing("rng")), 4, executor=executor)
    with pytest.raises(sf.ProducerError, match="Each of its 2 parts has other draws"):
        next(iter(data))


@linux
def test_a_generator_may_shuffle_with_a_seed_of_its_own_before_it_divides(dataset):
    items = list(range(20))

    def stream(shard, epoch):
        random.seed(epoch)
        order = random.sample(items, 20)
        yield from order[shard.index :: shard.count]

    data = dataset(stream, 4, workers=3)
    first, second = flat(data), flat(data)
    assert sorted(first) == sorted(second) == items and first != second


@pytest.mark.parametrize("executor", [None, "threads"])
def test_draws_after_the_division_or_after_the_first_item_are_free(dataset, executor):
    def divides_first(shard, rng):
        own = np.arange(20)[shard.index :: shard.count]
        yield from rng.permutation(own)
        yield 20 + pickle.loads(pickle.dumps(shard)).index

    def asks_late(shard, rng):
        yield rng.integers(2, 2**31)
        yield shard.index

    assert sorted(flat(dataset(divides_first, 4, executor=executor))) == list(range(22))
    assert len(set(flat(dataset(asks_late, 1, executor=executor)))) == 4


def test_passes_of_different_lengths_are_trained_whole(dataset, tmp_path):
    from models import recorder
    from support import regression

    x, y = regression()

    def stream():
        with open(tmp_path / "calls", "a+") as calls:
            length = [5, 12, 3][calls.tell()]
            calls.write("x")
        yield from zip(x[:length], y[:length], strict=True)

    model, new_epoch, epochs = recorder(steps_per_execution=2)
    model.fit(dataset(stream, 2), epochs=3, callbacks=[new_epoch], verbose=0)
    assert [[i for batch in epoch for i in batch] for epoch in epochs] == [
        list(range(n)) for n in (5, 12, 3)
    ]


def test_many_short_passes_keep_their_order_and_lose_nothing(dataset):
    """Each pass begins while the last one's spare tickets are being taken back."""
    data = dataset(lambda: iter(range(6)), 1, capacity=32)
    for _ in range(1000):
        assert flat(data) == list(range(6))


@pytest.mark.parametrize("steps", [None, 3])
def test_an_empty_stream_is_an_error_not_a_hang(dataset, steps):
    from models import linear

    with pytest.raises(sf.FeedError, match="the source gave none"):
        linear().fit(dataset(lambda: iter(()), 2), steps_per_epoch=steps, verbose=0)


@pytest.mark.parametrize("options", [{}, {"shuffle": True, "shuffle_buffer": 4}, {"pad_value": 0}])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_generator_may_reuse_its_buffer(dataset, options, workers):
    def stream():
        buffer = np.zeros(1)
        for buffer[0] in range(9):
            yield buffer

    assert sorted(flat(list(dataset(stream, 3, workers=workers, **options)))) == list(range(9))
    assert flat(list(dataset(stream, workers=workers))) == list(range(9))


def test_a_shuffle_buffer_mixes_nearby_items_anew_each_pass(dataset):
    data = dataset(lambda: iter(range(100)), 10, shuffle=True, shuffle_buffer=10)
    first, second = flat(data), flat(data)
    assert sorted(first) == list(range(100)) != first != second
    assert all(item < place + 10 for place, item in enumerate(first))


def test_max_age_drops_and_counts_stale_batches(dataset):
    data, seen = dataset(lambda: iter(range(30)), 1, max_age=0.2, capacity=4), []
    for batch in data:
        seen += batch.tolist()
        time.sleep(0.4 * (len(seen) == 1))
    stats = data.stats()
    assert stats.dropped == 30 - len(seen) > 0
    assert stats.data_age_max_seconds < 0.3


@pytest.mark.parametrize("kind", ["generator", pytest.param("queue", marks=linux)])
def test_predict_drops_nothing_for_its_age(dataset, kind):
    from models import echo

    rows = np.arange(20.0)[:, None]
    source = filled_queue(np.split(rows, 10)) if kind == "queue" else lambda: iter(rows)
    data = dataset(source, 2, max_age=1e-9)
    np.testing.assert_array_equal(echo().predict(data, verbose=0), rows)
    assert data.stats().dropped == 0


def test_an_exception_in_a_generator_cannot_be_skipped(dataset):
    def stream():
        yield 1
        raise OSError("disk")

    with pytest.raises(sf.ProducerError, match=r"source failed on item 1 of the stream.*disk"):
        list(dataset(stream, 1, on_error="skip"))


def test_two_iterations_of_a_stream_do_not_disturb_each_other(dataset):
    data = dataset(lambda: iter(range(6)), 2)
    assert [(a.tolist(), b.tolist()) for a, b in zip(data, data, strict=True)] == [
        ([i, i + 1],) * 2 for i in (0, 2, 4)
    ]


def test_a_generator_that_was_left_blocked_does_not_hold_up_the_next_pass(dataset):
    def stream():
        yield 1
        time.sleep(600)

    data = dataset(stream, 1, timeout=30)
    assert [int(next(iter(data))[0]) for _ in range(2)] == [1, 1]


def test_a_stream_resumes_by_passing_over_what_was_trained(dataset):
    data, resumed = (
        dataset(lambda: iter(range(20)), 2, shuffle=True, shuffle_buffer=5) for _ in "ab"
    )
    batches = iter(data)
    list(itertools.islice(batches, 4))
    resumed.set_state(data.get_state())
    with pytest.warns(UserWarning, match="first 4 batches are read again"):
        assert ids(resumed) == ids(batches)


def test_a_divided_stream_is_not_resumed_with_other_workers(dataset):
    data, resumed = (
        dataset(lambda shard: iter(range(shard.index, 20, shard.count)), 2, workers=n)
        for n in (2, 3)
    )
    next(iter(data))
    with pytest.raises(sf.FeedError, match="Use the same `workers`"):
        resumed.set_state(data.get_state())


def test_interleave_gives_everything_and_a_slow_source_holds_up_nothing(dataset, tmp_path):
    def late():
        while not (tmp_path / "go").exists():
            time.sleep(0.01)
        yield -1

    batches = iter(
        dataset(sf.interleave([late, list(range(30)), lambda: iter(range(30, 40))]), 1, timeout=30)
    )
    assert sorted(flat(itertools.islice(batches, 40))) == list(range(40))
    (tmp_path / "go").touch()
    assert flat(batches) == [-1]


def test_interleave_keeps_its_weights_while_the_sources_last(dataset):
    def slow():
        for _ in range(5):
            time.sleep(0.02)
            yield 1

    batches = ids(dataset(sf.interleave([[0] * 23, slow], weights=[3, 1]), 4))
    assert [sum(batch) for batch in batches] == [1, 1, 1, 1, 1, 0, 0]


def test_interleave_shuffles_its_indexed_sources_and_knows_their_length(dataset):
    data = dataset(sf.interleave([np.arange(50), np.arange(50, 100)], [1, 1]), 10, shuffle=True)
    first = flat(data)
    assert len(data) == 10
    assert sorted(first) == list(range(100))
    assert first != flat(data)


def test_interleave_passes_on_an_error(dataset):
    with pytest.raises(sf.ProducerError, match="ZeroDivisionError"):
        list(dataset(sf.interleave([[1, 2], lambda: (1 // i for i in (1, 0))]), 1))


@pytest.mark.parametrize("weights", [[1], [1, 0], [1, float("nan")], [1, "2"]])
def test_bad_weights_are_refused(weights):
    with pytest.raises(sf.FeedError, match="one number above 0 for each"):
        sf.interleave([[1], [2]], weights)


@linux
@pytest.mark.parametrize("nested", [False, True])
def test_resuming_an_interleaved_queue_passes_nothing_over(dataset, nested):
    def mixed(batches):
        source = sf.interleave([filled_queue(batches)])
        return dataset(sf.interleave([source]) if nested else source, workers=0)

    data, resumed = mixed(np.arange(6)[:, None]), mixed(np.arange(6, 12)[:, None])
    list(itertools.islice(data, 4))
    resumed.set_state(data.get_state())
    with pytest.warns(UserWarning, match="nothing is passed over"):
        assert flat(resumed) == list(range(6, 12))
