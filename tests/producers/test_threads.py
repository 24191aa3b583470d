"""Producers as threads: asked for, or because the source cannot be pickled."""

import itertools
import random
import sqlite3
import threading
import time
import warnings

import numpy as np
import pytest
from support import eventually, flat, ids, producers, regression, scalars

import keras_sharedfeed as sf

THREADS = {"executor": "threads"}
unnoticed = pytest.mark.filterwarnings("ignore:The .* cannot be pickled")


def threads():
    return [thread for thread in threading.enumerate() if thread.name == "sharedfeed"]


class Items:
    def __init__(self, read, length=40):
        self.read, self.length = read, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.read(index)


def test_as_many_threads_as_workers_run_at_once_on_the_callers_own_objects(dataset):
    together, seen = threading.Barrier(4, timeout=60), []

    def read(index):
        together.wait()
        seen.append(index)
        return index

    data = dataset(Items(read), 1, workers=4, capacity=4, **THREADS)
    assert flat(data) == sorted(seen) == list(range(40))
    assert (data.stats().producers, producers()) == (4, [])
    data.close()
    assert not threads()


def test_the_trainers_random_state_is_left_alone(dataset):
    np.random.seed(1), random.seed(1)
    data = dataset(range(40), 4, transform=lambda i, rng: rng.random(), **THREADS)
    assert len(np.unique(list(data))) == 40
    assert np.random.rand() == np.random.RandomState(1).rand()
    assert random.random() == random.Random(1).random()


def test_one_thread_seeds_the_generators_that_the_code_holds(dataset):
    own = np.random.default_rng()
    options = {"transform": lambda i: own.random(), **THREADS}
    one, inline = (list(dataset(range(8), 2, workers=n, **options)) for n in (1, 0))
    np.testing.assert_array_equal(one, inline)


@pytest.mark.parametrize("kind", ["lock", "binary file", "transform", "generator"])
def test_what_cannot_be_pickled_is_read_in_one_thread_with_one_notice(dataset, tmp_path, kind):
    (tmp_path / "bytes").write_bytes(bytes(range(40)))
    lock, users = threading.Lock(), set()

    def locked(index):
        with lock:
            users.add(threading.current_thread())
        return index

    def seek(index):
        users.add(threading.current_thread())
        file.seek(index)
        time.sleep(0.001)
        return file.read(1)[0]

    source, transform = {
        "lock": (Items(locked), None),
        "binary file": (Items(seek), None),
        "transform": (range(40), locked),
        "generator": (lambda shard: map(locked, range(shard.index, 40, shard.count)), None),
    }[kind]
    with open(tmp_path / "bytes", "rb") as file, pytest.warns(UserWarning) as warned:
        data = dataset(source, 2, transform=transform, workers=3)
        assert flat(data) == list(range(40))
    (notice,) = warned
    assert "cannot be pickled" in str(notice.message) and "one thread" in str(notice.message)
    assert len(users - {threading.current_thread()}) == 1


@unnoticed
def test_the_sides_of_a_split_take_turns_at_such_a_source(dataset):
    lock = threading.Lock()

    def read(index):
        assert lock.acquire(blocking=False)
        time.sleep(0.002)
        lock.release()
        return index

    whole = dataset(Items(read), 2)
    with warnings.catch_warnings(action="error"):
        first, second = whole.split(0.5)
    with first, second:
        both = itertools.chain.from_iterable(zip(first, second, strict=True))
        assert sorted(flat(both)) == list(range(40))


@pytest.mark.linux
def test_a_source_that_opens_something_before_its_first_use_falls_back_too(dataset):
    source = Items(int)
    data = dataset(source, 4)
    source.lock = threading.Lock()
    with pytest.warns(UserWarning, match="cannot be pickled"):
        assert flat(data) == flat(data) == list(range(40))


def test_a_database_cursor_stays_in_the_thread_that_made_it(dataset):
    cursor = sqlite3.connect(":memory:").cursor()
    source = Items(lambda index: cursor.execute("select 2 * ?", [index]).fetchone()[0])
    with pytest.warns(UserWarning, match="sqlite3.Cursor.*between steps"):
        assert flat(dataset(source, 4)) == list(range(0, 80, 2))
    cursor.connection.close()


@unnoticed
def test_an_image_data_generator_trains(dataset):
    import keras
    from keras.src.legacy.preprocessing.image import ImageDataGenerator

    x = np.random.default_rng(0).random((20, 4, 4, 3), "f")
    flow = ImageDataGenerator(horizontal_flip=True).flow(x, np.arange(20), batch_size=6)
    data = dataset(flow)
    passes = [[int(label) for _, labels in data for label in labels] for _ in range(2)]
    assert sorted(passes[0]) == sorted(passes[1]) == list(range(20)) != passes[0] != passes[1]
    model = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(data, epochs=2, verbose=0)
    assert int(model.optimizer.iterations) == 8


def test_an_error_names_its_sample_and_can_be_skipped(dataset):
    source, delivered = Items(lambda index: index + 0 // (index != 13)), []
    with pytest.raises(sf.ProducerError, match="source failed on sample 13") as caught:
        delivered.extend(dataset(source, 4, workers=3, **THREADS))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert flat(delivered) == list(range(12))
    with pytest.warns(UserWarning, match="Skipped"):
        assert len(flat(dataset(source, 4, on_error="skip", **THREADS))) == 39


def test_a_stuck_thread_is_named_with_its_stack_and_others_take_its_place(dataset):
    release, stuck = threading.Event(), iter(range(2))

    def wedged(index):
        if index in (2, 3) and next(stuck, None) is not None:
            release.wait(120)
        return index

    data = dataset(Items(wedged), 1, workers=2, timeout=0.5, **THREADS)
    with pytest.raises(sf.FeedTimeout, match=r"(?s)sample 2 in pass 1 \(in the source.*wedged"):
        list(data)
    assert flat(data) == list(range(40))
    data.close()
    release.set()
    eventually(lambda: not threads())


def test_a_stall_warns_and_the_wait_goes_on(dataset, monkeypatch):
    monkeypatch.setattr("keras_sharedfeed.measure.watchdog.STALL_SECONDS", 0.2)
    data = dataset(Items(lambda index: time.sleep(index) or index, 2), 1, **THREADS)
    with pytest.warns(UserWarning, match="Still waiting.*sample 1"):
        assert flat(data) == [0, 1]


def test_closing_ends_a_wait_in_another_thread(dataset):
    entered, release = threading.Event(), threading.Event()
    data = dataset(Items(lambda index: entered.set() or release.wait(60)), 1, **THREADS)
    closer = threading.Thread(target=lambda: entered.wait() and data.close())
    closer.start()
    with pytest.raises(sf.FeedError, match="closed"):
        list(data)
    release.set()
    closer.join()
    eventually(lambda: not threads())


def test_large_batches_use_memory_again_but_never_while_it_is_held(dataset):
    data = dataset(Items(lambda index: np.full(100_000, index)), 1, capacity=2, **THREADS)
    blocks, kept = set(), []
    for number, batch in enumerate(data):
        blocks.add(batch.ctypes.data)
        kept += [batch[0, 5:]] * (number % 10 == 0)
    assert [(view.min(), view.max()) for view in kept] == [(n, n) for n in range(0, 40, 10)]
    assert len(blocks) <= 12


def test_files_are_read_by_several_threads_in_the_same_order(dataset, tmp_path):
    rows = "".join(f"{i},{i:0400}x\n" for i in range(8000))
    (tmp_path / "rows.csv").write_text(f"id,text\n{rows}")
    source = sf.read_csv(tmp_path / "rows.csv", columns=["id"])
    options = {"transform": lambda row: row["id"], "shuffle": True, **THREADS}
    several, inline = (ids(dataset(source, 100, workers=n, **options)) for n in (3, 0))
    assert several == inline


@pytest.mark.quiet
def test_auto_adds_threads_for_work_that_waits_and_the_plots_show_them(dataset, tmp_path):
    from models import SlowStep, linear

    data = dataset(regression(400), 1, transform=lambda s: time.sleep(0.08) or s, **THREADS)
    callbacks = [SlowStep(0.01), sf.FeedMonitor(tmp_path, verbose=0)]
    linear().fit(data, callbacks=callbacks, verbose=0)
    points = scalars(tmp_path / "feed/train")
    assert points["producers/count"][0][1] <= 4 < points["producers/count"][-1][1] < 30
    waits = [value for _, value in points["idle/input_wait_fraction"]]
    assert np.median(waits[-5:]) < 0.2 and max(waits) > 0.5
    assert 0.3 < data.stats().busy_fraction <= 1


def test_a_fault_outside_the_users_code_is_an_error_and_no_hang(dataset, monkeypatch):
    monkeypatch.setattr("keras_sharedfeed.system.machine.Clock.read", lambda self: 1 // 0)
    with pytest.raises(sf.ProducerError, match="could not build a batch: ZeroDivisionError"):
        list(dataset(range(4), 2, **THREADS))
