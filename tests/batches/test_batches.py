"""What comes out of an indexed source, and in which order."""

import random
import time
import tracemalloc

import h5py
import numpy as np
import pandas as pd
import psutil
import pytest
from support import eventually, finish, flat, ids, producers, run_script, start_script

import keras_sharedfeed as sf

pytestmark = pytest.mark.quick


def test_each_pass_has_every_sample_once_in_a_new_order(dataset):
    data = dataset(np.arange(103), 10, shuffle=True)
    first, second = flat(data), flat(data)
    assert len(data) == 11
    assert sorted(first) == sorted(second) == list(range(103))
    assert first != second
    assert max(first[:10]) > 50


@pytest.mark.linux
def test_batches_and_random_draws_are_the_same_for_any_workers(dataset):
    def noisy(sample, rng):
        return sample, rng.random(), np.random.random(), random.random()

    def passes(workers):
        jitter = lambda batch, rng: (*batch, rng.random(len(batch[0])))  # noqa: E731
        data = dataset(
            np.arange(23), 4, transform=noisy, batch_transform=jitter, shuffle=True, workers=workers
        )
        return np.concatenate([np.stack(batch, 1) for _ in range(2) for batch in data])

    inline = passes(0)
    np.testing.assert_array_equal(inline, passes(1))
    np.testing.assert_array_equal(inline, passes(3))
    assert len(np.unique(inline[:, 1:])) == 46 * 4


def test_without_workers_the_callers_random_state_is_put_back(dataset):
    data = dataset(
        np.arange(8), 2, transform=lambda i: np.random.random() + random.random(), workers=0
    )
    np.random.seed(1)
    random.seed(1)
    list(data)
    assert np.random.random() == np.random.RandomState(1).random()
    assert random.random() == random.Random(1).random()


def test_a_billion_samples_are_shuffled_without_memory_for_each(dataset):
    tracemalloc.start()
    batch = next(iter(dataset(range(10**9), 1000, shuffle=True, workers=0)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(batch.tolist())) == 1000
    assert np.histogram(batch, 10, (0, 10**9))[0].min() > 60
    assert peak < 5e6


@pytest.mark.parametrize("workers", [0, 1])
def test_nested_samples_scalars_and_text_keep_their_values(dataset, workers):
    samples = [
        ({"word": "é" * i, "raw": b"\0" * i, "pair": (i / 2, i % 2 == 0)}, [i, i + 1], None)
        for i in range(3)
    ]
    ((x, tokens, nothing),) = dataset(samples, 3, workers=workers)
    assert x["word"].tolist() == ["", "é", "éé"]
    assert x["raw"].tolist() == [b"", b"\0", b"\0\0"]
    assert [field.tolist() for field in x["pair"]] == [[0, 0.5, 1], [True, False, True]]
    assert tokens.tolist() == [[0, 1], [1, 2], [2, 3]]
    assert nothing is None


def test_dict_keys_may_come_in_any_order(dataset):
    samples = [{"a": 1, "b": 2.5}, {"b": 3.5, "a": 4}, {"b": 6.5, "a": 5}]
    batches = [{k: v.tolist() for k, v in b.items()} for b in dataset(samples, 2, workers=0)]
    assert batches == [{"a": [1, 4], "b": [2.5, 3.5]}, {"a": [5], "b": [6.5]}]


def test_a_frame_is_a_dict_of_columns_read_by_position(dataset):
    frame = pd.DataFrame({"n": [1, 2, 3], "x": [0.5, 1.5, 2.5], "s": list("abc")}, index=[9, 4, 7])
    ((features, label),) = dataset((frame[["x", "s"]], frame["n"]), 3, workers=1)
    assert {k: v.tolist() for k, v in features.items()} == {"x": [0.5, 1.5, 2.5], "s": list("abc")}
    assert label.tolist() == [1, 2, 3]


@pytest.mark.parametrize("transform", [None, lambda row: row])
@pytest.mark.parametrize("kind", ["strided", "big-endian", "fortran", "memmap view", "hdf5"])
def test_arrays_in_any_layout_give_their_rows(dataset, tmp_path, kind, transform):
    values = np.arange(600.0).reshape(100, 6)
    np.save(tmp_path / "x.npy", values)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        source, expected = {
            "strided": (values[::2, ::2], values[::2, ::2]),
            "big-endian": (values.astype(">f8"), values),
            "fortran": (np.asfortranarray(values), values),
            "memmap view": (np.load(tmp_path / "x.npy", "r")[90:5:-2, 1:], values[90:5:-2, 1:]),
            "hdf5": (file.create_dataset("x", data=values), values),
        }[kind]
        columns = (np.arange(len(expected)), source)
        data = dataset(columns, 8, shuffle=True, workers=1, transform=transform and (lambda r: r))
        index, rows = map(np.concatenate, zip(*data, strict=True))
    assert len(rows) == len(expected)
    np.testing.assert_array_equal(rows, expected[index])


def test_a_transform_that_works_in_place_leaves_the_source_alone(dataset):
    def double(row):
        row *= 2
        return row

    for workers in (0, 1):
        data = dataset(np.ones((4, 200)), 4, transform=double, workers=workers)
        assert [batch.max() for _ in range(3) for batch in data] == [2, 2, 2]


def test_getitems_reads_a_batch_at_once(dataset):
    class Bulk:
        def __len__(self):
            return 5

        def __getitem__(self, index):
            raise AssertionError

        def __getitems__(self, indices):
            return [index * 10 for index in indices]

    assert ids(dataset(Bulk(), 2, workers=1)) == [[0, 10], [20, 30], [40]]


def test_without_a_batch_size_items_are_whole_batches(dataset):
    assert ids(dataset([np.arange(2), np.arange(5)], workers=1)) == [[0, 1], [0, 1, 2, 3, 4]]


def test_drop_remainder(dataset):
    data = dataset(np.arange(7), 3, drop_remainder=True, workers=0)
    assert (len(data), ids(data)) == (2, [[0, 1, 2], [3, 4, 5]])


def test_padding_takes_a_value_for_each_field_and_rounds_up(dataset):
    samples = [({"ids": [7] * n, "fixed": [1.0, 2.0]}, np.ones((n, 3))) for n in (1, 0, 3)]
    pads = ({"ids": -1}, np.nan)
    ((x, frames),) = dataset(samples, 3, pad_value=pads, pad_to_multiple=4, workers=1)
    assert x["ids"].tolist() == [[7, -1, -1, -1], [-1] * 4, [7, 7, 7, -1]]
    assert x["fixed"].shape == (3, 2)
    assert frames.shape == (3, 4, 3)
    assert np.isnan(frames).sum() == 8 * 3


def test_a_sampler_chooses_the_batches_and_repeats_get_draws_of_their_own(dataset):
    def sampler(rng):
        return [[3, 3], rng.permutation(10)[: rng.integers(2, 9)]]

    def passes(workers):
        data = dataset(
            np.arange(10),
            sampler=sampler,
            transform=lambda i, rng: (i, rng.random()),
            workers=workers,
        )
        return [(i.tolist(), draws.tolist()) for _ in range(3) for i, draws in data]

    batches = passes(2)
    assert batches == passes(0)
    assert batches[0][0] == [3, 3]
    assert len(set(batches[0][1])) == 2
    assert batches[1][0] != batches[3][0]


def test_split_gives_disjoint_random_parts_that_stay_the_same(dataset):
    train, rest = dataset(np.arange(100), 8, shuffle=True, workers=0).split(0.8)
    validation, test = rest.split(0.5)
    parts = [flat(part) for part in (train, validation, test)]
    assert [len(part) for part in parts] == [80, 10, 10]
    assert sorted(sample for part in parts for sample in part) == list(range(100))
    assert sorted(flat(train)) == sorted(parts[0]) != list(range(80))


@pytest.mark.parametrize("off", [False, np.False_, 0])
def test_split_keeps_the_order_when_shuffling_is_off(dataset, off):
    past, future = dataset(np.arange(10), 4, shuffle=off, workers=0).split(0.7)
    assert (flat(past), flat(future)) == (list(range(7)), [7, 8, 9])


def test_two_iterations_at_once_do_not_disturb_each_other(dataset):
    data = dataset(np.arange(40), 4, workers=2)
    outer = []
    for batch in data:
        outer += batch.tolist()
        assert flat(data) == list(range(40))
    assert outer == list(range(40))


def test_a_view_of_a_batch_stays_valid_even_after_close():
    with sf.SharedQueueDataset(np.arange(4000).reshape(-1, 10), 2, workers=1, capacity=2) as data:
        views = [batch[1, 2:] for number, batch in enumerate(data) if number % 50 == 0]
    assert [view[0] for view in views] == [12, 1012, 2012, 3012]


@pytest.mark.linux
def test_the_next_pass_is_produced_while_this_one_ends(dataset, tmp_path):
    def note(i):
        with open(tmp_path / "log", "a") as log:
            log.write("x")
        return i

    assert len(list(dataset(np.arange(4), 1, transform=note, capacity=3, workers=1))) == 4
    eventually(lambda: len((tmp_path / "log").read_text()) == 7)


def test_max_bytes_bounds_the_queue(dataset):
    data = dataset(np.zeros((40, 100_000), "uint8"), 1, capacity=20, max_bytes=350_000, workers=1)
    for _ in data:
        time.sleep(0.01)
    assert 100_000 < data.stats().queue_bytes <= 300_000


@pytest.mark.linux
def test_producers_share_one_copy_of_a_large_array_and_none_of_a_memmap(dataset, tmp_path):
    array = np.ones((200, 1_000_000), "uint8")
    np.save(tmp_path / "x.npy", array)
    for source, copies in [(array, 1), (np.load(tmp_path / "x.npy", "r"), 0)]:
        with dataset(source, 1, transform=lambda row: row.sum(), workers=3) as data:
            assert flat(data) == [1_000_000] * 200
            maps = [m for p in producers() for m in p.memory_maps()]
            shared = sum(m.pss for m in maps if "keras_sharedfeed" in m.path and "memfd" in m.path)
            assert shared / array.nbytes == pytest.approx(copies, abs=0.1)
            assert sum(m.anonymous for m in maps) < array.nbytes


@pytest.mark.linux
def test_producers_stop_when_the_dataset_is_collected():
    data = sf.SharedQueueDataset(np.arange(8), 2, workers=2)
    assert not producers()
    list(data)
    started = producers()
    del data
    assert len(started) == 2
    assert not any(psutil.pid_exists(process.pid) for process in started)


def test_a_script_needs_no_main_guard_and_loads_no_framework(tmp_path):
    script = "batches/no_main_guard.py"
    assert finish(start_script(tmp_path, script)) == ("ran\n[[11, 12], [0, 0]] 0\n", "")


def test_classes_defined_in_a_notebook_reach_the_producers(tmp_path):
    script = "batches/class_in_a_notebook.py"
    assert "[[0, 1], [4]]" in run_script(tmp_path, script, env={"IPYTHONDIR": str(tmp_path)})


def test_replace_keeps_the_samples_and_changes_the_rest(dataset):
    train, _ = dataset(np.arange(40), 8, workers=0).split(0.5)
    part = sf.shard(train, index=1, count=2)
    with part.replace(transform=lambda i: -i, executor="threads", workers=2) as negated:
        assert flat(negated) == [-i for i in flat(part)]
    assert ids(train.replace(batch_size=20)) == [flat(train)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.replace(batch_size=0), "batch_size=0"),
        (lambda data: data.replace(source=[1]), "except source"),
        (lambda data: setattr(data, "transform", abs), r"dataset.replace\(transform="),
    ],
)
def test_a_change_that_cannot_act_is_refused(dataset, change, message):
    with pytest.raises(sf.FeedError, match=message):
        change(dataset(np.arange(4), 2))


def test_an_image_with_no_boxes_is_padded_like_the_others(dataset):
    boxes = [[], np.ones((2, 4), "f"), [], [], np.ones((1, 4), "f"), []]
    first, empty, last = dataset(boxes, 2, pad_value=-1, workers=0)
    assert first.tolist() == [[[-1] * 4] * 2, [[1] * 4] * 2]
    assert (empty.shape, empty.dtype, last.shape) == ((2, 0, 4), "float32", (2, 1, 4))
    assert [batch.shape for batch in dataset(boxes[2:], 2, pad_value=0, workers=0)][1] == (2, 1, 4)


@pytest.mark.parametrize("pad_value", [None, (None, 0)])
@pytest.mark.parametrize(("odd", "size"), [(0, 4), (2, 4), (4, 4), (0, 2), (3, 2), (8, 4)])
def test_a_sample_that_does_not_fit_the_others_can_be_skipped(dataset, odd, size, pad_value):
    images = [(np.full((2, 2, 4 if n == odd else 3), n), n) for n in range(10)]
    data = dataset(images, size, on_error="skip", pad_value=pad_value, workers=0)
    with pytest.warns(sf.FeedWarning, match=rf"sample {odd} is \(int64\[2, 2, 4\]"):
        kept = [(image.shape, image[0, 0, 0], n) for b in data for image, n in zip(*b, strict=True)]
    assert kept == [((2, 2, 3), n, n) for n in range(10) if n != odd]
    assert data.stats().skipped == 1


def test_a_streams_odd_sample_is_told_by_the_batch_before(dataset):
    data = dataset(lambda: iter([0, 1, 2.5, 3, None, 5]), 2, on_error="skip", workers=0)
    with pytest.warns(sf.FeedWarning, match="Skipped"):
        assert ids(data) == [[0, 1], [3], [5]]


def test_skipping_does_not_hide_that_samples_need_padding(dataset):
    with pytest.raises(ValueError, match="Pass a pad_value"):
        list(dataset([[1] * n for n in range(1, 9)], 4, on_error="skip", workers=0))
