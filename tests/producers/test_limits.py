"""Small machines, long runs, and generators that travel inside a transform."""

import contextlib
import copy
import gc
import itertools
import os
import pickle
import random
import sys
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
from support import producers, run_script, shared_bytes

import keras_sharedfeed as sf


def test_keeping_every_batch_works_under_a_descriptor_limit_and_outside_dev_shm(tmp_path):
    script = "producers/keep_every_batch.py"
    assert 0 < int(run_script(tmp_path, script)) < 4e6  # of the 240 MB that are kept


def test_running_out_of_memory_is_an_error_with_the_sizes(dataset):
    huge = lambda i: np.broadcast_to(np.float32(0), (10**13,))  # noqa: E731
    with pytest.raises(
        sf.FeedError, match=r"needs 40,000,\d+.\d MB, and [\d,.]+ MB is free"
    ) as caught:
        list(dataset([0], 1, transform=huge, workers=1))
    assert isinstance(caught.value, MemoryError)


def test_two_hundred_epochs_level_off(tmp_path):
    """Slots have a bound, but may reach it late: they grow when a task takes on a second batch."""
    growth, shared = map(int, run_script(tmp_path, "producers/two_hundred_epochs.py").split())
    batch = 8 * 10_000 * 8
    assert growth < 5 * batch
    assert 0 < shared < 40 * batch  # a slot lost at each `break` would be 67 more


@pytest.mark.slow
def test_fifty_open_and_close_cycles_leave_nothing(tmp_path):
    assert run_script(tmp_path, "producers/open_and_close.py") == "0\n"


def test_closing_frees_the_sources_copy_once_both_sides_of_a_split_are_closed(tmp_path):
    assert run_script(tmp_path, "producers/close_a_split.py").split() == ["2", "1", "0", "0"]


class Augmenter:
    def __init__(self):
        self.parts = [{"numpy": np.random.default_rng(0)}, np.random.RandomState(0)]
        self.python = random.Random(0)

    def __call__(self, sample):
        return self.parts[0]["numpy"].random(), self.parts[1].rand(), self.python.random()


AT_THE_TOP_OF_A_MODULE = Augmenter()


def augment_with_a_global(sample):
    return AT_THE_TOP_OF_A_MODULE(sample)


def draws(data):
    return np.concatenate([np.ravel(batch) for _ in range(2) for batch in data])


@pytest.mark.parametrize("transform", [Augmenter(), augment_with_a_global], ids=["held", "global"])
def test_a_generator_inside_a_transform_never_repeats_and_does_not_depend_on_workers(
    dataset, transform
):
    several, inline = (draws(dataset(range(24), 2, transform=transform, workers=n)) for n in (3, 0))
    assert len(np.unique(several)) == 24 * 2 * 3
    np.testing.assert_array_equal(several, inline)


def test_a_keras_random_layer_is_reseeded_too(dataset):
    import keras

    noise = keras.layers.GaussianNoise(1.0, seed=1)
    noise.build((2,))
    options = {"transform": lambda row: noise(row, training=True)}
    several, inline = (draws(dataset(np.zeros((8, 2)), 1, workers=n, **options)) for n in (2, 0))
    assert len(np.unique(several)) == 32
    np.testing.assert_array_equal(several, inline)


@pytest.mark.linux
@pytest.mark.parametrize("kind", ["memmap", "array", "Fortran", "dates", "slices", "broadcast"])
def test_views_that_overlap_travel_as_views(dataset, tmp_path, kind):
    series = np.arange(200_000.0).reshape(-1, 2)
    np.save(tmp_path / "series.npy", series)
    base = {
        "memmap": np.load(tmp_path / "series.npy", "r"),
        "Fortran": np.asfortranarray(series),
        "dates": series.astype("int64").astype("datetime64[s]"),
    }.get(kind, series)[::-1]
    source = np.lib.stride_tricks.sliding_window_view(base, 120, axis=0)
    if kind == "slices":
        source = [base[start : start + 50_000] for start in range(100)]
    elif kind == "broadcast":
        source = np.broadcast_to(base, (100, *base.shape))
    before, chosen = shared_bytes(), [0, 17, len(source) - 1]
    options = {"sampler": lambda rng: [chosen], "transform": lambda view: view[:50], "workers": 1}
    (batch,) = dataset(source, **options)
    np.testing.assert_array_equal(batch, [source[index][:50] for index in chosen])
    assert shared_bytes() - before < series.nbytes * (0.2 if kind == "memmap" else 2.2)


@pytest.mark.linux
@pytest.mark.parametrize("fault", ["raises", "dies", "is left"])
def test_failed_passes_of_a_stream_stay_within_max_bytes(dataset, fault):
    def stream():
        yield from np.zeros((6, 1_000_000), "uint8")
        os._exit(1) if fault == "dies" else 1 // 0

    def check(batch):
        return 1 // 0 if fault == "is left" and next(calls) % 3 == 2 else batch

    calls, before = iter(range(1000)), shared_bytes()
    data = dataset(stream, batch_transform=check, capacity=8, max_bytes=8_000_000)
    for _ in range(8):
        with pytest.raises(sf.ProducerError):
            for _ in data:
                time.sleep(0.02)
    assert shared_bytes() - before < 8_000_000


@pytest.mark.linux
@pytest.mark.slow
def test_a_limit_on_the_size_of_files_leaves_room_for_shared_memory(tmp_path):
    *results, error = run_script(tmp_path, "producers/file_size_limit.py").splitlines()
    assert " ".join(results).split() == ["True"] * 5
    assert "100.0 MB on the size of files" in error and "50.0 MB. Raise `ulimit -f`" in error


@pytest.mark.parametrize(
    ("use", "options"),
    [
        *itertools.product(
            ["whole", "left", "hooks", "stream"], [{"workers": 0}, {"executor": "threads"}]
        ),
        *itertools.product(["whole", "left", "stream"], [{"workers": 2}]),
        ("hooks", {"workers": 1}),  # each producer of a PyDataset imports Keras
        # In the trainer, an exception's traceback keeps the sample's frames, for a debugger.
        pytest.param("failed", {"workers": 2}, marks=pytest.mark.linux),
    ],
)
def test_a_closed_dataset_lets_go_of_everything_without_a_collection(options, use):
    import keras

    class Hooked(keras.utils.PyDataset):
        num_batches, on_epoch_end = 4, lambda self: None
        __getitem__ = lambda self, index: self.rows[index]  # noqa: E731

    def cycle():
        source = rows = np.ones((40, 10_000))
        if use == "hooks":
            source = Hooked()
            source.rows = rows
        elif use == "stream":
            source = lambda shard: iter(rows)  # noqa: E731
        fail = (lambda row: 1 // 0) if use == "failed" else None
        data = sf.SharedQueueDataset(source, transform=fail, **options)
        with data, contextlib.suppress(sf.ProducerError):
            batches = [weakref.ref(b) for b in itertools.islice(data, 2 if use == "left" else None)]
        return [weakref.ref(rows), *([] if fail else batches)]

    gc.collect()
    gc.disable()
    try:
        before = shared_bytes() if sys.platform == "linux" else 0
        assert not any(alive() is not None for alive in cycle())
        assert sys.platform != "linux" or shared_bytes() == before
    finally:
        gc.enable()


class Paths:
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.paths[index]


def private_bytes(source, pick):
    """What one producer reads at the two ends of a source, and the memory that it holds."""
    options = {"transform": pick, "sampler": lambda rng: [[0, 399_999]], "workers": 1}
    with sf.SharedQueueDataset(source, **options) as data:
        (batch,) = data
        return batch.tolist(), sum(m.anonymous for m in producers()[0].memory_maps())


@pytest.fixture(scope="module")
def paths():
    return [f"/data/phötos/{number:060}.jpg" for number in range(400_000)]


@pytest.fixture(scope="module")
def least(paths):
    def pick(number):
        import pandas  # noqa: F401 (as the producer of a frame does)

        return number

    return private_bytes(Paths(range(len(paths))), pick)[1]


@pytest.mark.linux
@pytest.mark.parametrize("kind", ["list", "column", "frame", "pairs", "attribute", "closure"])
def test_producers_share_one_copy_of_a_long_list_of_paths(paths, least, kind):
    import pandas as pd  # here, since producers import this module

    source, pick = {
        "list": lambda: (paths, lambda path: path),
        "column": lambda: ((paths, range(len(paths))), lambda pair: pair[0]),
        "frame": lambda: (pd.DataFrame({"path": paths}), lambda row: row["path"]),
        "pairs": lambda: ([(path, 1) for path in paths], lambda pair: pair[0]),
        "attribute": lambda: (Paths(paths), lambda path: path),
        "closure": lambda: (range(len(paths)), lambda index: paths[index]),
    }[kind]()
    read, held = private_bytes(source, pick)
    assert read == [paths[0], paths[-1]]
    assert held - least < 10e6  # as objects they take over 60 MB


@pytest.mark.linux
@pytest.mark.parametrize(
    "item",
    [
        str,
        lambda n: b"\0" * (n % 3),
        lambda n: Path(f"é/{n}"),
        lambda n: (f"\udc80{n}", n, n / 2, n > 5),
    ],
)
def test_a_shared_list_behaves_as_the_list(dataset, item):
    values = [*map(item, range(30_000))]

    def use(_):
        facts = [
            isinstance(values, list),
            len(values),
            values[-1],
            values[np.int64(7)],
            values[5:1:-2],
        ]
        facts += [
            next(iter(values)),
            sorted(values)[9],
            np.array(values).shape,
            copy.copy(values)[3],
        ]
        facts += [
            pickle.loads(pickle.dumps(values))[4],
            values.index(values[2]),
            (values + values)[-2],
        ]
        values.reverse()
        facts += [values.pop(), len(values), values[0]]
        return ascii(facts)

    options = {"transform": use, "executor": "processes"}
    results = [next(iter(dataset([0], 1, workers=n, **options)))[0] for n in (1, 0)]
    assert results[0] == results[1]


@pytest.mark.linux
@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_a_batch_beyond_memory_names_its_size(dataset, executor):
    huge = lambda _: np.broadcast_to(np.uint8(0), (10**11,))  # noqa: E731
    with pytest.raises(MemoryError, match=r"a batch needs 1,000,00\d.\d MB.*Lower batch_size"):
        next(iter(dataset(range(10), 10, transform=huge, executor=executor, workers=1)))
