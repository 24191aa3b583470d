"""Code that producer processes would get wrong runs in one thread, and other code keeps them."""

import decimal
import importlib
import multiprocessing
import os
import sys
import time
import types
import uuid

import keras
import numpy as np
import pytest
from marks import linux, unwarned
from models import assert_same_weights, linear
from support import Counted, flat, producers, write_script
from user_code import Rows, Stateful

import keras_sharedfeed as sf

pytestmark = [linux, unwarned]


def in_one_thread(data, reason, passes=2):
    """The batches of some passes, which must come with one notice and from no process."""
    with pytest.warns(sf.FeedWarning, match=f"{reason}.*one thread") as told:
        batches = [flat(data) for _ in range(passes)]
    assert (len(told), producers()) == (1, [])
    return batches


@pytest.mark.parametrize("workers", ["auto", 1])
@pytest.mark.parametrize("kind", ["items", "pending", "vocabulary", "lazy generator"])
def test_a_source_that_reading_advances_gives_what_it_gives_with_no_workers(dataset, kind, workers):
    inline = dataset(Stateful(kind), 4, shuffle=True, seed=0, workers=0)
    data = dataset(Stateful(kind), 4, shuffle=True, seed=0, workers=workers)
    assert in_one_thread(data, "Reading a sample changes") == [flat(inline), flat(inline)]


@pytest.mark.parametrize("words", ["aaaaaaaabbbbbbbb", "abababababababab", "aaaaaaaaaaaaaaab"])
@pytest.mark.parametrize("entropy", [False, True])
def test_a_transform_that_builds_a_vocabulary_gives_each_word_one_number(dataset, words, entropy):
    vocabulary = {}

    def encode(word):
        return vocabulary.setdefault(word, len(vocabulary)), entropy and os.urandom(1)[0]

    data = dataset(list(words), 4, transform=encode, workers=2)
    assert in_one_thread(data, "Reading a sample changes", 1) == [[w == "b" for w in words]]
    assert vocabulary == {"a": 0, "b": 1}


def test_a_vocabulary_beside_a_stream_gets_one_thread_or_is_refused(dataset):
    vocabulary, memo = {}, {}
    encode = lambda word: vocabulary.setdefault(word, len(vocabulary))  # noqa: E731
    divided = lambda shard: iter("abcdefgh"[shard.index :: shard.count])  # noqa: E731
    with pytest.raises(sf.ProducerError, match="copy of its own"):
        flat(dataset(divided, 2, transform=encode))
    with dataset(divided, 2, transform=lambda word: memo.setdefault(word, ord(word))) as data:
        assert sorted(flat(data)) == list(b"abcdefgh")
    data = dataset(lambda: iter("abab"), 2, transform=encode)
    assert in_one_thread(data, "Reading") == [[0, 1, 0, 1]] * 2
    assert vocabulary == {"a": 0, "b": 1}


def test_a_cursor_in_a_module_of_the_users_is_found(dataset, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    code = "AT = -1\ndef advance(_):\n    global AT\n    AT += 1\n    return AT"
    module = importlib.import_module(write_script(tmp_path, code, f"m{uuid.uuid4().hex}.py").stem)
    data = dataset(range(6), 2, transform=module.advance)
    assert in_one_thread(data, "Reading") == [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9, 10, 11]]


def test_a_cursor_loses_no_sample_between_short_epochs(dataset):
    def fit(workers):
        model = linear(run_eagerly=True)
        pair = lambda n: (np.full(4, n / 40, "f"), np.ones(1, "f"))  # noqa: E731
        data = dataset(Stateful("items"), 2, transform=pair, workers=workers)
        model.fit(data, steps_per_epoch=3, epochs=3, verbose=0)
        return model

    with pytest.warns(sf.FeedWarning, match="one thread"):
        assert_same_weights(fit("auto"), fit(0))


def test_state_that_shows_only_later_is_refused(dataset):
    calls = [0]

    def warm_up(sample):
        calls[0] += 1
        return calls[0] > 60

    with pytest.raises(sf.ProducerError, match=r'copy of its own.*executor="threads"'):
        flat(dataset(range(400), 2, transform=warm_up, workers=1, capacity=2))


def test_an_explicit_executor_is_obeyed(dataset):
    assert len(flat(dataset(Stateful("items"), 2, workers=2, executor="processes"))) == 40
    assert len(producers()) == 2


def test_a_memo_a_buffer_and_a_lock_that_is_made_late_keep_their_processes(dataset):
    data = dataset(source := Stateful("harmless"), 2, workers=2)
    assert flat(data) == flat(data) == list(range(40))
    assert (len(producers()), source.file, source.memo) == (2, None, {})


@pytest.mark.parametrize("entropy", [False, True])
def test_a_file_that_is_opened_at_first_use_keeps_its_processes(dataset, tmp_path, entropy):
    (tmp_path / "bytes").write_bytes(bytes(range(40)))
    held = types.SimpleNamespace(file=None)

    def read(index):
        held.file = held.file or open(tmp_path / "bytes", "rb")  # noqa: SIM115
        held.file.seek(index)
        return held.file.read(1)[0], entropy and os.urandom(4)[0]

    assert flat(dataset(range(40), 4, transform=read, workers=2)) == list(range(40))
    assert (len(producers()), held.file) == (2, None)


def test_a_file_that_is_opened_at_first_use_and_read_in_order_is_a_cursor(dataset, tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(range(40)))
    held = types.SimpleNamespace(file=None)

    def read(_):
        held.file = held.file or open(tmp_path / "bytes", "rb")  # noqa: SIM115
        return held.file.read(1)[0]

    assert in_one_thread(dataset(range(40), 4, transform=read), "Reading", 1) == [list(range(40))]
    held.file.close()


def test_a_text_file_that_is_held_open_and_read_in_order_is_a_cursor(dataset, tmp_path):
    (tmp_path / "lines").write_text("".join(f"{n}\n" for n in range(40)))
    with open(tmp_path / "lines") as file:
        data = dataset(range(40), 4, transform=lambda _: int(file.readline()))
        assert in_one_thread(data, "Reading", 1) == [list(range(40))]


@pytest.mark.parametrize("draw", [os.getpid, time.perf_counter_ns], ids=["pid", "clock"])
def test_code_that_never_repeats_itself_keeps_its_processes(dataset, draw):
    assert len(flat(dataset(range(8), 2, transform=lambda _: draw(), workers=2))) == 8
    assert len(producers()) == 2


def test_code_that_writes_is_not_run_a_second_time(dataset, tmp_path):
    source = Counted(tmp_path / "log", 40)
    next(iter(dataset(source, 4, workers=1, capacity=1)))
    assert set(source.calls().values()) == {1}


def test_a_librarys_setting_that_changes_the_batches_is_followed(dataset):
    third = lambda n: float(decimal.Decimal(n) / 3 * 1000)  # noqa: E731
    with decimal.localcontext(prec=1):
        assert in_one_thread(dataset([1, 2], 2, transform=third), "differs", 1) == [[300, 700]]


def test_code_that_works_only_in_the_trainer_runs_there(dataset, monkeypatch):
    monkeypatch.setattr(np, "alias", abs, raising=False)
    data = dataset([-1, -2], 1, transform=lambda n: np.alias(n))
    assert in_one_thread(data, "works here, but not in a producer.*alias") == [[1, 2]] * 2


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_source_that_a_producer_cannot_load_runs_in_a_thread(
    dataset, tmp_path, monkeypatch, is_stream
):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "a_shim", types.ModuleType("a_shim"))
    code = "import a_shim\nclass Rows(list): pass\ndef stream(): yield from [1, 2]"
    module = importlib.import_module(write_script(tmp_path, code, f"m{uuid.uuid4().hex}.py").stem)
    source = module.stream if is_stream else module.Rows([1, 2])
    assert in_one_thread(dataset(source, 1), "could not load.*a_shim") == [[1, 2]] * 2
    with pytest.raises(sf.ProducerError, match=r'(?s)a_shim.*executor="threads"'):
        flat(dataset(source, 1, executor="processes"))


def test_a_source_may_hold_a_managers_value(dataset):
    with multiprocessing.get_context("spawn").Manager() as manager:
        data = dataset(Rows(manager.list([5, 6])), 1, workers=1, executor="processes")
        assert flat(data) == [5, 6]


@pytest.mark.backends("torch")
def test_torchs_default_dtype_reaches_the_producers(dataset):
    import torch

    width = lambda n: torch.ones(n).element_size()  # noqa: E731
    data = dataset([1], 1, transform=width, workers=1, executor="processes")
    assert flat(data) == [4]
    torch.set_default_dtype(torch.float64)
    try:
        assert flat(data) == [8]
    finally:
        torch.set_default_dtype(torch.float32)


def test_where_threads_are_the_default_a_cursor_gets_only_one(dataset, monkeypatch):
    monkeypatch.setattr("keras_sharedfeed.system.machine.PREFERS_PROCESSES", False)
    data = dataset(
        Stateful("items"), 2, transform=lambda n: time.sleep(n % 3 / 500) or n, workers=4
    )
    assert in_one_thread(data, "Reading changes") == [list(range(40)), list(range(40, 80))]


def test_threads_may_share_a_model_that_is_not_built_yet(dataset):
    class SlowToBuild(keras.layers.Dense):
        def build(self, shape):
            time.sleep(0.2)
            super().build(shape)

    model = keras.Sequential([keras.layers.Rescaling(2), SlowToBuild(1)])
    x = np.ones((16, 3), "f")
    data = dataset(x, 2, batch_transform=model, executor="threads", workers=4)
    np.testing.assert_allclose(np.concatenate(list(data)), model(x), rtol=1e-5)
