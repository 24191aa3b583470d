"""One suite for both transports."""

import itertools
import json
import pickle
import queue
import re
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from queue_hosts import Server, drain, fill
from support import (
    filled_queue,
    finish,
    ids,
    median,
    regression,
    scalars,
    start_script,
)

import keras_sharedfeed as sf
from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.cli import main


@pytest.fixture(scope="module")
def server():
    with Server() as running:
        yield running


@pytest.fixture(params=["local", "remote"])
def address(request):
    return request.getfixturevalue("server").address if request.param == "remote" else None


@pytest.fixture
def make(address):
    made = []

    def make(*args, **options):
        made.append(sf.SharedQueue(f"../{uuid.uuid4()}", *args, address=address, **options))
        return made[-1]

    yield make
    for one in made:
        one.close()


@pytest.fixture
def program(tmp_path, address):
    """Starts a script, to which `queue_client.connect` gives the queue `shared`."""
    started = []

    def start(shared, script, *args, fast_clocks=()):
        folder = tmp_path / str(len(started))
        folder.mkdir()
        queue = json.dumps([shared.name, address])
        env = {"TEST_QUEUE": queue, "TEST_FAST_CLOCKS": " ".join(fast_clocks)}
        started.append(start_script(folder, script, *args, env=env, forked=bool(address)))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def put_long_ago(shared, batch, seconds):
    def stamped(*args, make=Batch.from_value):
        made = make(*args)
        made.finished -= seconds
        return made

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Batch, "from_value", stamped)
        shared.put(batch)


@pytest.mark.slow
def test_three_producers_and_two_readers_move_each_batch_once(make, program, address):
    shared = make(16)
    readers = [program(shared, "queues/get_until_finished.py") for _ in range(2)]
    for producer in [program(shared, "queues/put_every_third.py", first) for first in range(3)]:
        assert finish(producer)[0] == f"{address is not None}\n"
    shared.finish()
    seen = [json.loads(finish(reader)[0]) for reader in readers]
    assert sorted(seen[0] + seen[1]) == list(range(3000))
    for numbers, first in itertools.product(seen, range(3)):
        assert (own := [n for n in numbers if n % 3 == first]) == sorted(own)
    assert (shared.stats().put, shared.stats().taken) == (3000, 3000)


def test_structure_dtypes_and_text_come_through_and_sizes_may_change(make):
    shared = make()
    for rows in (2, 3):
        shared.put(({"w": ["é"] * rows, 7: np.ones((rows, rows), "f2")}, [b"\0"] * rows, None))
        x, raw, nothing = shared.get()
        assert (x["w"].tolist(), raw.tolist(), nothing) == (["é"] * rows, [b"\0"] * rows, None)
        np.testing.assert_array_equal(x[7], np.ones((rows, rows), "f2"), strict=True)


def test_a_batch_of_another_structure_is_refused_from_any_client(make, address):
    shared = make()
    shared.put({"a": [1], "b": [0.5]})
    with sf.SharedQueue.connect(shared.name, address) as other:
        for wrong in ({"a": [1]}, {"a": [1.0], "b": [0.5]}, ([1], [0.5]), {"a": [object()]}):
            with pytest.raises(ValueError, match=r"one structure|dtype and rank|numbers, text"):
                other.put(wrong)
        other.put({"b": [1.5], "a": [2]})
    assert [shared.get()["a"].tolist() for _ in range(shared.size())] == [[1], [2]]


@pytest.mark.parametrize("timeout", [0, 0.1])
@pytest.mark.parametrize("limit", [{"capacity": 2}, {"max_bytes": 20}])
def test_back_pressure_and_misses(make, timeout, limit):
    shared = make(**limit)
    with pytest.raises(queue.Empty):
        shared.get(timeout)
    fill(shared, [0, 1])
    with pytest.raises(queue.Full):
        shared.put(np.array([2]), timeout)
    with ThreadPoolExecutor() as pool:
        blocked = pool.submit(fill, shared, [3])
        assert shared.get(timeout).tolist() == [0]
        blocked.result(30)
    assert drain(shared) == [1, 3]


def test_an_oversized_batch_is_refused_at_once(make):
    shared = make(max_bytes=1000)
    with pytest.raises(ValueError, match="8,000 bytes and max_bytes is 1,000"):
        shared.put(np.zeros(1000))
    fill(shared, [5])
    assert drain(shared) == [5]


def test_calls_that_time_out_lose_and_repeat_nothing(make):
    shared, seen = make(2), []

    def produce():
        for number in range(200):
            while True:
                try:
                    shared.put(np.array([number]), timeout=0.001)
                    break
                except queue.Full:
                    pass
        shared.finish()

    with ThreadPoolExecutor() as pool, pytest.raises(sf.QueueFinished):
        pool.submit(produce)
        while True:
            try:
                seen += shared.get(timeout=0.001).tolist()
            except queue.Empty:
                time.sleep(0.003 * (len(seen) % 3))
    assert seen == list(range(200))


def test_waiting_readers_are_served_in_turn(make):
    shared, served = make(), []
    fill(shared, [0])
    shared.get()

    def read(reader):
        served.extend(reader for _ in sf.SharedQueueDataset(shared))

    with ThreadPoolExecutor() as pool:
        for reader in range(3):
            pool.submit(read, reader)
        for number in range(30):
            time.sleep(0.03)
            fill(shared, [number])
        shared.finish()
    assert len(served) == 30
    assert np.bincount(served, minlength=3).min() >= 7


def test_drop_oldest_keeps_the_newest_and_counts(make):
    shared = make(3, when_full="drop_oldest")
    fill(shared, range(10))
    assert shared.stats().dropped == 7
    assert drain(shared) == [7, 8, 9]


def test_random_order_keeps_some_back_until_it_is_finished(make):
    shared = make(order="random", min_after_dequeue=10)
    fill(shared, range(30))
    first = [int(shared.get(0)[0]) for _ in range(20)]
    with pytest.raises(queue.Empty):
        shared.get(0.05)
    assert first != sorted(first)
    assert sorted(first + drain(shared)) == list(range(30))


def test_finish_wakes_everyone_and_close_only_lets_go(make, address):
    full, empty = make(1), make()
    fill(full, [1])
    with sf.SharedQueue.connect(full.name, address) as other:
        assert other.size() == 1
    with pytest.raises(sf.FeedError, match="closed"):
        other.size()
    with ThreadPoolExecutor() as pool:
        waits = [pool.submit(fill, full, [2]), pool.submit(empty.get)]
        time.sleep(0.3)
        full.finish()
        empty.finish()
        assert all(isinstance(wait.exception(30), sf.QueueFinished) for wait in waits)
    assert drain(full) == [1]


def test_kept_batches_stay_valid_even_after_close(make):
    shared = make(2)
    reader, kept = pickle.loads(pickle.dumps(shared)), []
    for number in range(30):
        shared.put(np.full(1000, number))
        kept.append(reader.get())
    reader.close()
    for _ in range(30):
        shared.put(np.full(1000, -1))
        shared.get()
    assert [set(batch) for batch in kept] == [{number} for number in range(30)]


def test_a_producer_killed_during_put_leaves_no_partial_batch(make, program):
    shared = make(4)
    for producer in [program(shared, "queues/put_large_batches.py") for _ in range(2)]:
        for _ in range(6):
            assert np.ptp(shared.get(120)) == 0
        producer.kill()
        producer.wait()
    time.sleep(0.5)  # a whole batch may still be on its way
    while shared.size():
        assert np.ptp(shared.get()) == 0
    fill(shared, range(4))  # all the room is back
    assert drain(shared) == [0, 1, 2, 3]


def test_a_killed_reader_costs_only_what_it_had_taken(make, program):
    shared = make()
    fill(shared, [0])
    reader = program(shared, "queues/get_two.py")
    assert reader.stdout.readline() == "[0]\n"
    time.sleep(0.3)
    reader.kill()
    reader.wait()
    time.sleep(0.3)
    fill(shared, range(1, 6))
    assert drain(shared) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("order", ["fifo", "random"])
def test_the_shell_shows_fill_rates_and_age_and_takes_nothing(
    make, address, order, capsys, monkeypatch
):
    shared = make(4, order=order, when_full="drop_oldest")
    for number in range(5):
        put_long_ago(shared, np.array([number]), 1000 * (9 - number))

    def meanwhile(seconds):
        put_long_ago(shared, np.array([5]), 4000)
        shared.get(), shared.get()

    clock = SimpleNamespace(sleep=meanwhile, perf_counter=iter([0, 2]).__next__)
    monkeypatch.setattr("keras_sharedfeed.queues.admin.time", clock)
    assert main(["queue", shared.name, *["--address", address] * bool(address)]) == 0
    rows = dict(line.split(None, 1) for line in capsys.readouterr().out.splitlines())
    assert rows["fill"] == "2 of 4 batches (50%)"
    counts = [rows[name].split(" a second")[0] for name in ("put", "taken", "dropped")]
    assert counts == ["6 in all; 0.5", "2 in all; 1.0", "2 in all; 0.5"]
    left, age = drain(shared), float(rows["age"].split()[0].replace(",", ""))
    assert left == [4, 5] if order == "fifo" else len(left) == 2
    assert age // 1000 == 9 - min(left)


def test_connecting_to_no_queue_says_so(address, capsys):
    assert main(["queue", "missing", *["--address", address] * bool(address)]) == 1
    assert re.search("cannot reach 'missing'.* queue of that name", capsys.readouterr().err)
    with pytest.raises(sf.FeedError, match="'missing' cannot be reached"):
        sf.SharedQueue.connect("missing", address, timeout=0.2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": ""}, "some text"),
        ({"capacity": 0}, "capacity=0"),
        ({"address": "nohost"}, "host:port"),
        ({"address": []}, "host:port"),
        ({"order": "lifo"}, "'fifo' or 'random'"),
        ({"min_after_dequeue": 2}, 'order="random"'),
        ({"order": "random", "min_after_dequeue": 64}, "below capacity"),
    ],
)
def test_bad_options_of_a_queue_are_refused(options, message):
    with pytest.raises(sf.FeedError, match=message):
        sf.SharedQueue(**{"name": "bad", **options})


def test_a_dataset_rebatches_transforms_and_keeps_what_is_left_over(make):
    shared = make()
    for start in range(0, 15, 3):
        shared.put(np.arange(start, start + 3))
    shared.finish()
    data = sf.SharedQueueDataset(shared, 4, transform=lambda value: value * 2)
    assert next(iter(data)).tolist() == [0, 2, 4, 6]
    assert ids(data) == [[8, 10, 12, 14], [16, 18, 20, 22], [24, 26, 28]]


def test_fit_logs_the_shared_fill_and_the_age_since_put_and_drops_stale_batches(make, tmp_path):
    from models import linear

    shared, model, (x, y) = make(10), linear(), regression(4)
    model.fit(x, y, verbose=0)
    for _ in range(2):
        put_long_ago(shared, (x, y), 3)
    for _ in range(8):
        shared.put((x, y))
    time.sleep(0.3)
    shared.finish()
    data, monitor = sf.SharedQueueDataset(shared, max_age=2.9), sf.FeedMonitor(tmp_path, 1)
    with pytest.warns(UserWarning, match="training ends after 2 steps"):
        history = model.fit(data, steps_per_epoch=3, epochs=9, callbacks=[monitor], verbose=0)
    logged = scalars(tmp_path / "feed/train")
    assert history.epoch == [0, 1, 2]
    assert [fill for _, fill in logged["queue/fill"]] == pytest.approx(
        [1, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1]
    )
    assert 0.3 < median(logged["data_age/seconds"]) < 2.9
    assert logged["data_age/dropped"][-1][1] == 2


@pytest.mark.parametrize(("steps", "validated"), [(None, 1), (1, 2)])
def test_a_queue_as_validation_data_is_warned_of_and_so_is_each_epoch_without(steps, validated):
    import tensorflow as tf
    from models import linear

    with tf.distribute.OneDeviceStrategy("CPU:0").scope():  # Keras peeks before each validation
        model, batch = linear(), regression(4)
    with filled_queue([batch] * 2) as shared, pytest.warns(sf.FeedWarning) as told:
        data, train = sf.SharedQueueDataset(shared), sf.SharedQueueDataset(batch, 4, workers=0)
        options = {"validation_data": data, "validation_steps": steps, "epochs": 3, "verbose": 0}
        assert len(model.fit(train, **options).history["val_loss"]) == validated
        with pytest.raises(ValueError, match="finished and drained"):
            model.evaluate(data, verbose=0)
    first, *later = (str(w.message) for w in told if w.category is sf.FeedWarning)
    assert first.startswith("validation_data reads a SharedQueue")
    assert ["has no validation" in message for message in later] == [True] * (3 - validated)


def test_a_time_out_names_max_age_if_that_has_dropped_every_batch(make):
    put_long_ago(shared := make(), np.arange(3), 60)
    with pytest.raises(sf.FeedTimeout, match="were dropped for being older than max_age=5"):
        list(sf.SharedQueueDataset(shared, max_age=5, timeout=0.3))


def test_an_empty_queue_times_a_dataset_out(make):
    with pytest.raises(sf.FeedTimeout, match="Nothing is put"):
        list(sf.SharedQueueDataset(make(), timeout=0.2))


def test_age_is_right_when_the_producers_clocks_are_wrong(make, program, address):
    """Another machine's clocks may stand anywhere. On one machine only the wall clock can jump."""
    shared = make()
    clocks, began = ["time", "monotonic"] if address else ["time"], time.monotonic()
    finish(program(shared, "queues/put_one.py", fast_clocks=clocks))
    time.sleep(0.3)
    shared.finish()
    data = sf.SharedQueueDataset(shared)
    list(data)
    assert 0.3 < data.stats().data_age_seconds < time.monotonic() - began


@pytest.mark.parametrize("state", ["finished", "full", "closed at this end"])
def test_rows_left_over_by_a_closed_dataset_go_to_the_next_reader(make, address, state):
    shared = make(1, when_full="drop_oldest")
    shared.put(np.arange(10))
    end = sf.SharedQueue.connect(shared.name, address)
    with sf.SharedQueueDataset(end, 4) as data:
        assert next(iter(data)).tolist() == [0, 1, 2, 3]
        shared.put(np.arange(10, 20))
        {"finished": shared.finish, "full": shared.size, "closed at this end": end.close}[state]()
    assert sorted(drain(shared)) == list(range(4, 20))
    assert (shared.stats().put, shared.stats().taken) == (2, 2)


def test_a_batch_that_a_closed_dataset_only_looked_at_goes_to_the_next_reader(make):
    shared = make()
    shared.put(np.arange(10))
    with sf.SharedQueueDataset(shared, 4, transform=np.negative) as data:
        data.as_tf_dataset()  # It looks at a batch for its shapes.
    assert sorted(drain(shared)) == list(range(10))
