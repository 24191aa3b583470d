"""Producers that die, raise or hang, and trainers that do."""

import ctypes
import os
import random
import signal
import subprocess
import sys
import threading
import time
import traceback

import numpy as np
import psutil
import pytest
from support import (
    eventually,
    finish,
    first_time,
    flat,
    ids,
    is_alive,
    kill,
    producers,
    start_script,
)

import keras_sharedfeed as sf

pytestmark = pytest.mark.filterwarnings("ignore:A producer died")


def test_killed_producers_are_replaced_and_the_batches_stay_the_same(dataset):
    def slow(i, rng):
        time.sleep(0.002)
        return i + rng.random()

    options = {"transform": slow, "shuffle": True}
    data, batches = dataset(np.arange(200), 4, workers=2, **options), []
    with pytest.warns(UserWarning, match="SIGKILL.*is replaced"):
        for number, batch in enumerate(data):
            batches.append(batch.copy())
            if number in (5, 15, 25):
                kill(random.choice(eventually(producers)))
    np.testing.assert_array_equal(batches, list(dataset(np.arange(200), 4, workers=0, **options)))
    assert data.stats().restarts == 3


def test_a_segfault_in_mid_batch_leaves_no_half_written_batch(dataset, tmp_path):
    def crash_once(i):
        if i == 6 and first_time(tmp_path / "crashed"):
            ctypes.string_at(0)
        return np.full(1000, i)

    data = dataset(np.arange(12), 4, transform=crash_once, workers=1)
    np.testing.assert_array_equal(
        np.concatenate(list(data)), np.arange(12).repeat(1000).reshape(12, -1)
    )
    assert data.stats().restarts == 1


def test_a_death_is_seen_although_a_child_of_the_producer_lives_on(dataset, tmp_path):
    def fork_and_die(i):
        if i == 1 and first_time(tmp_path / "forked"):
            if os.fork():
                os._exit(3)
            time.sleep(600)
        return i

    assert flat(dataset(np.arange(3), 1, transform=fork_and_die, workers=1, timeout=30)) == [
        0,
        1,
        2,
    ]


@pytest.mark.parametrize("bulk", [False, True])
def test_a_sample_that_keeps_killing_producers_is_named_with_the_signal(dataset, bulk):
    class Deadly:
        def __len__(self):
            return 20

        def __getitem__(self, index):
            return os.kill(os.getpid(), signal.SIGSEGV) if index == 13 else index

        if bulk:

            def __getitems__(self, indices):
                return [self[index] for index in indices]

    delivered = []
    with pytest.raises(sf.ProducerError, match=r"sample 13 .*SIGSEGV"):
        delivered.extend(dataset(Deadly(), 4, workers=2))
    assert flat(delivered) == list(range(12))


def test_producers_that_cannot_load_the_source_say_why(dataset):
    class Unloadable(list):
        def __reduce__(self):
            return __import__, ("a_module_that_is_missing",)

    with pytest.raises(sf.ProducerError, match=r"could not load.*a_module_that_is_missing"):
        list(dataset(Unloadable([1]), 1, workers=2, executor="processes"))


def test_producers_that_die_as_they_start_end_the_run(dataset):
    class Fatal(list):
        def __reduce__(self):
            return os._exit, (7,)

    with pytest.raises(sf.ProducerError, match=r"die as they start \(exit status 7"):
        list(dataset(Fatal([1]), 1, workers=2))


def test_the_death_of_a_streams_producer_is_an_error_and_the_next_pass_works(dataset, tmp_path):
    def stream():
        yield from range(4)
        if first_time(tmp_path / "died"):
            os.kill(os.getpid(), signal.SIGKILL)

    data = dataset(stream, 2)
    with pytest.raises(sf.ProducerError, match=r"SIGKILL.*cannot be rebuilt"):
        list(data)
    assert flat(data) == [0, 1, 2, 3]


@pytest.mark.parametrize("workers", [0, 1])
def test_an_exception_leaves_fit_with_the_sample_its_cause_and_its_traceback(dataset, workers):
    from models import linear

    def open_photo(sample):
        if sample[0] == "cat_7.jpg":
            raise FileNotFoundError(2, "No such file", sample[0])
        return np.zeros(4), sample[1]

    source = [f"cat_{i}.jpg" for i in range(10)], np.zeros(10)
    data = dataset(source, 2, transform=open_photo, workers=workers)
    with pytest.raises(
        sf.ProducerError, match=r"transform failed on sample 7 \('cat_7.jpg'\)"
    ) as caught:
        linear().fit(data, verbose=0)
    assert isinstance(caught.value.__cause__, FileNotFoundError)
    assert caught.value.__cause__.filename == "cat_7.jpg"
    assert "in open_photo" in "".join(traceback.format_exception(caught.value.__cause__))
    assert "in open_photo" in caught.value.__notes__[0]  # what Python prints under fit


def test_exceptions_that_pickle_badly_still_arrive(dataset):
    class Awkward(Exception):
        def __init__(self, code, held):
            super().__init__(f"code {code}")
            self.held = held

    def fail(hold):
        raise Awkward(5, threading.Lock() if hold else None)

    for hold, kind in [(False, Awkward), (True, RuntimeError)]:
        with pytest.raises(sf.ProducerError, match="Awkward: code 5") as caught:
            list(dataset([hold], 1, transform=fail, workers=1))
        assert type(caught.value.__cause__) is kind


def test_a_built_in_exception_with_fields_of_its_own_arrives_whole(dataset):
    with pytest.raises(sf.ProducerError) as caught:
        list(dataset([b"caf\xe9"], 1, transform=lambda text: text.decode(), workers=1))
    assert (caught.value.__cause__.object, caught.value.__cause__.start) == (b"caf\xe9", 3)


@pytest.mark.parametrize("workers", [0, 2])
def test_skip_leaves_out_just_that_sample_and_counts_it(dataset, workers):
    def picky(i):
        return 1 // 0 if i in (1, 4, 5) else i

    data = dataset(np.arange(8), 2, transform=picky, on_error="skip", workers=workers)
    with pytest.warns(UserWarning, match="Skipped: transform failed on sample") as warned:
        assert ids(data) == [[0], [2, 3], [6, 7]]
    assert data.stats().skipped == len(warned) == 3


@pytest.mark.filterwarnings("ignore:Skipped")
def test_predict_never_skips_since_its_rows_would_shift(dataset):
    from models import echo

    data = dataset([1, 0], 2, transform=lambda i: 1 / i, on_error="skip", workers=0)
    with pytest.raises(sf.ProducerError, match="sample 1"):
        echo().predict(data, verbose=0)


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("source", [[1, 2, 3], lambda: iter(int, 1)], ids=["indexed", "endless"])
def test_skipping_everything_is_an_error(dataset, monkeypatch, source):
    monkeypatch.setattr("keras_sharedfeed.delivery.filters._SKIPS_BEFORE_GIVING_UP", 100)
    with pytest.raises(sf.ProducerError, match=r"All \d+ samples of the pass were skipped"):
        list(dataset(source, 2, transform=lambda i: 1 // 0, on_error="skip", workers=0))


def stuck_once(marker):
    def wedged(i):
        if i == 3 and first_time(marker):
            ctypes.PyDLL(None).sleep(600)  # in C, holding the GIL
            time.sleep(600)
        return i

    return wedged


def test_a_producer_in_a_slow_import_is_described_in_one_line(dataset, tmp_path, monkeypatch):
    (tmp_path / "large_library.py").write_text("import time; time.sleep(600)")
    monkeypatch.syspath_prepend(tmp_path)
    options = {"workers": 1, "timeout": 1, "executor": "processes"}
    data = dataset(np.arange(6), 2, transform=lambda i: __import__("large_library"), **options)
    with pytest.raises(sf.FeedTimeout, match=r"It is importing \S+large_library.py") as caught:
        list(data)
    assert "importlib" not in str(caught.value)


def test_a_stuck_sample_is_named_with_its_stack_and_the_dataset_works_afterwards(dataset, tmp_path):
    data = dataset(np.arange(6), 2, transform=stuck_once(tmp_path / "stuck"), workers=1, timeout=1)
    with pytest.raises(
        sf.FeedTimeout, match=r"(?s)sample 3 in pass 1 \(in the transform.*wedged"
    ) as caught:
        list(data)
    assert isinstance(caught.value, TimeoutError)
    assert flat(data) == list(range(6))


def test_without_a_timeout_a_stall_warns_and_the_wait_goes_on(dataset, monkeypatch):
    def dawdle(i):
        time.sleep(2.5 * (i == 1))
        return i

    data = dataset(np.arange(2), 1, transform=dawdle, workers=1)
    batches = iter(data)
    next(batches)
    monkeypatch.setattr("keras_sharedfeed.measure.watchdog.STALL_SECONDS", 0.5)
    with pytest.warns(UserWarning, match=r"(?s)Still waiting.*sample 1.*dawdle"):
        assert flat(batches) == [1]


def both_busy(folder):
    eventually(lambda: (folder / "ready0").exists() and (folder / "ready1").exists())


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_busy_producers_go_with_their_trainer_and_leave_nothing(tmp_path, number):
    (tmp_path / "tmp").mkdir()
    script = "producers/busy_trainer.py"
    trainer = start_script(tmp_path, script, env={"TMPDIR": str(tmp_path / "tmp")})
    both_busy(tmp_path)
    family = psutil.Process(trainer.pid).children(recursive=True)
    mapped = [m.path for process in family for m in process.memory_maps()]
    assert len(family) == 4
    trainer.send_signal(number)
    eventually(lambda: not any(map(is_alive, family)), 5)
    _, errors = finish(trainer, -number)
    assert errors.count("Traceback") == (number == signal.SIGINT)
    assert not list((tmp_path / "tmp").iterdir())
    assert not [path for path in mapped if path.startswith("/dev/shm")]


def test_a_forked_child_of_the_trainer_does_not_keep_producers_alive(tmp_path):
    trainer = start_script(tmp_path, "producers/forking_trainer.py")
    child = psutil.Process(int(trainer.stdout.readline()))
    try:
        (producer,) = producers(trainer.pid)
        trainer.kill()
        eventually(lambda: not is_alive(producer), 5)
    finally:
        child.kill()
        finish(trainer, None)


def test_the_dataset_is_usable_after_ctrl_c(tmp_path):
    trainer = start_script(tmp_path, "producers/busy_trainer.py", "go-on", start_new_session=True)
    both_busy(tmp_path)
    os.killpg(trainer.pid, signal.SIGINT)  # as a terminal does
    assert finish(trainer) == ("[0, 1, 2, 3] 0\n", "")


def test_after_break_the_next_iteration_is_a_whole_new_pass(dataset):
    data = dataset(np.arange(40), 4, shuffle=True, workers=2)
    first = next(iter(data)).tolist()
    second = flat(data)
    assert sorted(second) == list(range(40))
    assert second[:4] != first


def test_producers_outlive_the_thread_that_started_them(dataset):
    data = dataset(np.arange(8), 2, workers=1)
    thread = threading.Thread(target=list, args=[data])
    thread.start()
    thread.join()
    assert flat(data) == flat(data) == list(range(8))
    assert data.stats().restarts == 0


def test_a_module_that_trains_when_imported_does_not_multiply(tmp_path):
    (tmp_path / "eager.py").write_text(
        "import keras_sharedfeed as sf\n"
        "def same(i): return i\n"
        "list(sf.SharedQueueDataset([1], 1, transform=same, workers=1))\n"
    )
    result = subprocess.run(
        [sys.executable, "-c", "import eager"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert "A producer cannot start producers" in result.stderr
