"""`sf.cache` computes each sample once, and changes no batch."""

import collections
import dataclasses
import functools
import gc
import os
import pickle
import re
import warnings

import numpy as np
import pytest
from marks import everywhere, linux, unwarned
from PIL import Image
from support import Counted, Pair, first_time, flat, library, regression, scalars, shared_bytes

import keras_sharedfeed as sf
from keras_sharedfeed.system import machine

pytestmark = unwarned
MANY = 400  # Beside so many samples, those that are computed again as a check are few.


@pytest.fixture
def source(tmp_path):
    return Counted(tmp_path / "calls", 24)


def noisy(sample, rng):
    sample += rng.random() + np.random.random()
    return sample


@pytest.mark.quick
@everywhere
def test_passes_and_derived_datasets_share_one_reading_and_get_the_same_batches(tmp_path, options):
    def run(samples):
        whole = sf.SharedQueueDataset(samples, 50, shuffle=True, seed=0, **options)
        train, held = whole.split(0.75)
        draw = noisy if "executor" not in options else lambda sample, rng: sample * rng.random()
        batches = []
        for part in (train.replace(transform=draw), held, whole.subset([3, 3, 7])):
            with part:
                batches += [batch.tolist() for _ in range(3) for batch in part]
        return batches

    cached = run(sf.cache(source := Counted(tmp_path / "calls", MANY)))
    assert MANY <= source.calls().total() < MANY + 100
    assert cached == run(source)


def test_transforms_that_work_in_place_change_neither_the_source_nor_the_cache(dataset):
    def double(sample):
        sample["x"] *= 2
        return sample

    rows = np.arange(6.0).reshape(3, 2)
    data = dataset(sf.cache({"x": rows}, double), 3, transform=double, workers=0)
    assert [batch["x"].sum() for _ in range(3) for batch in data] == [60] * 3
    assert rows.sum() == 15


@dataclasses.dataclass
class Record:
    name: str
    boxes: list


def odd_sample(index):
    read_only = np.broadcast_to(np.float16(index), (index, 3))
    return {
        "arrays": [
            read_only,
            np.eye(3, 4, index).T[::2],
            np.array(index),
            np.arange(index, dtype=">i2"),
        ],
        "scalars": (np.uint64(2**63 + index), np.float32(0.1), np.True_, 1j, None, b"\0" * index),
        "other": [
            np.array(["é"] * index),
            np.datetime64("2020") + index,
            np.array([[], 1], object),
        ],
        "kinds": collections.OrderedDict(pair=Pair(index, [1, 2]), record=Record("a", [index])),
        "image": Image.new("P", (index + 1, 2), index),
    }


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_sample_of_any_structure_comes_back_as_it_was(tmp_path, on_disk):
    cached = sf.cache(range(4), odd_sample, path=tmp_path if on_disk else None)
    for index in [0, 1, 2, 3] * 2:
        got, expected = cached[index], odd_sample(index)
        assert got.pop("image") == expected.pop("image")
        for one, other in zip(got["arrays"], expected["arrays"], strict=True):
            np.testing.assert_array_equal(one, other, strict=True)
            assert one.flags.writeable
        assert repr(got) == repr(expected)
    with pytest.raises(IndexError):
        cached[4]


def test_one_array_in_two_fields_and_a_class_without_a_name_come_back_apart():
    @dataclasses.dataclass
    class Local:
        x: np.ndarray

    cached = sf.cache(range(1), lambda _: (ones := np.ones(2), ones, Local(ones)))
    for _ in range(2):
        x, y, local = cached[0]
        x += 1
        assert (y.tolist(), local.x.tolist(), type(local)) == ([1, 1], [1, 1], Local)


def test_a_row_of_a_tensor_is_kept_without_the_rest(dataset):
    torch = library("torch")
    rows = torch.arange(40_000.0).reshape(40, -1)
    tensors = torch.utils.data.TensorDataset(rows, rows.bfloat16())
    cached = sf.cache(tensors, max_bytes=300_000)
    assert len(list(dataset(cached, 8, workers=0))) == 5
    assert all(map(torch.equal, cached[7], tensors[7]))


def test_files_keep_their_order_and_are_not_read_again(dataset, tmp_path):
    (path := tmp_path / "rows.csv").write_text("x\n" + "".join(f"{n}\n" for n in range(50)))
    plain, cached = (
        dataset(rows, 8, shuffle=True, workers=0)
        for rows in (sf.read_csv(path), sf.cache(sf.read_csv(path)))
    )
    first, second = ([batch["x"].tolist() for batch in plain] for _ in range(2))
    assert [batch["x"].tolist() for batch in cached] == first
    path.unlink()
    assert [batch["x"].tolist() for batch in cached] == second


class Holder:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


@linux
@pytest.mark.parametrize("wrap", [Holder, lambda one: sf.interleave([one]), lambda one: (one,)])
def test_a_cache_inside_another_source_is_shared_too(dataset, source, wrap):
    cached = sf.cache(source)
    assert len(list(dataset(wrap(cached), 6, workers=1))) == 4
    calls = source.calls().total()
    assert [int(sample[0]) for sample in cached] == [*range(24)]
    assert source.calls().total() <= calls + 5


def test_a_pickled_cache_whose_memory_is_out_of_reach_starts_empty(source):
    cached = sf.cache(source)
    cached[5]
    pickled = pickle.dumps(cached)
    del cached
    gc.collect()
    other = sf.cache(range(24))  # which takes over its descriptor
    assert (other[5], pickle.loads(pickled)[5][0], other[5]) == (5, 5, 5)


@everywhere
def test_a_full_cache_keeps_what_it_has_and_says_once_what_it_needs(tmp_path, options):
    source = Counted(tmp_path / "calls", 40, width=12_500)  # 100 kB each
    whole = sf.SharedQueueDataset(sf.cache(source, max_bytes=1_050_000), 4, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for data in (whole, whole.replace(shuffle=True)):
            with data:
                for _ in range(2):
                    assert sorted(int(row[0]) for batch in data for row in batch) == [*range(40)]
    (notice,) = (str(warning.message) for warning in caught)
    assert re.search(r"full at 1\.1 MB.*needs about 4\.0 MB for all 40", notice)
    assert data.stats().cache_hit_fraction == 0.25


def test_the_memory_of_a_cache_counts_in_the_budget(dataset, tmp_path, monkeypatch):
    source = Counted(tmp_path / "calls", 400, width=12_500)
    gc.collect()  # The caches of other tests would count.
    monkeypatch.setattr(machine, "free_memory", lambda: 48_000_000)

    def room(samples):
        data = dataset(samples, 10, executor="threads", workers=1, capacity=100)
        batches = iter(data)
        for _ in range(3):
            next(batches)
        return data._pipeline.totals.capacity

    assert (room(source), room(sf.cache(source))) == (12, 6)


def test_a_cache_stops_growing_when_others_take_the_memory(dataset, source, monkeypatch):
    (cached := sf.cache(source)).given()  # This settles how much it may take.
    monkeypatch.setattr(machine, "free_memory", lambda: 1_000_000)
    with pytest.warns(sf.FeedWarning, match="leaves the last .* of memory free"):
        assert flat(dataset(cached, 6, workers=0)) == [*range(24)]


@linux
def test_deleting_a_cache_frees_its_shared_memory(tmp_path):
    gc.collect()
    before, cached = shared_bytes(), sf.cache(Counted(tmp_path / "calls", 40, width=12_500))
    with sf.SharedQueueDataset(cached, 4, workers=1) as data:
        assert sum(map(len, data)) == 40
    assert shared_bytes() - before > 4_000_000
    del cached, data
    gc.collect()
    assert shared_bytes() == before


def dying(marker, sample):
    if sample[0] == 7 and first_time(marker):
        os._exit(1)
    return sample


@linux
def test_a_producer_that_dies_holds_up_no_other(dataset, source, tmp_path):
    cached = sf.cache(source, functools.partial(dying, tmp_path / "died"))
    with pytest.warns(sf.FeedWarning, match="A producer died on sample 7"):
        assert flat(dataset(cached, 3, workers=2, timeout=4)) == [*range(24)]


def test_a_sample_that_fails_is_not_kept(dataset, tmp_path):
    def flaky(index):
        return index // (index != 2 or not first_time(tmp_path / "failed"))

    data = dataset(sf.cache(range(4), flaky), 4, workers=0, on_error="skip")
    with pytest.warns(sf.FeedWarning, match="sample 2"):
        assert [flat(data), flat(data)] == [[0, 1, 3], [0, 1, 2, 3]]


def test_a_label_that_the_function_makes_can_stratify(dataset):
    cached = sf.cache(range(12), lambda index: (index, index % 3))
    sides = dataset(cached, 6, workers=0).split(0.5, stratify=True)
    assert [sorted(next(iter(side))[1]) for side in sides] == [[0, 0, 1, 1, 2, 2]] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"transform": lambda sample, rng: sample}, "takes `rng`"),
        ({"transform": lambda sample, epoch: sample}, "takes `epoch`"),
        ({"transform": lambda x, y: x}, "whole sample as one argument"),
        ({"source": lambda: iter([1])}, "needs an indexed source"),
        ({"max_bytes": "1GB"}, "max_bytes must be a whole number"),
        ({"path": __file__}, "path must be a folder"),
        ({"path": "s3://bucket/cache"}, "local folder"),
        ({"transform": lambda sample: (n for n in [])}, "must be picklable"),
    ],
)
def test_what_cannot_be_cached_is_refused(arguments, message):
    with pytest.raises(sf.FeedError, match=message):
        sf.cache(**{"source": [1, 2], **arguments})[0]


def test_the_hit_fraction_is_plotted(dataset, tmp_path):
    from models import linear

    data = dataset(sf.cache(regression(16)), 4, workers=0)
    monitor = sf.FeedMonitor(tmp_path, update_freq="epoch", verbose=0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "GPU idle time")
        linear().fit(data, epochs=2, callbacks=[monitor], verbose=0)
    first, second = (hits for _, hits in scalars(tmp_path / "feed/train")["cache/hit_fraction"])
    assert (first <= 0.25, second) == (True, 1)


@pytest.mark.parametrize("stage", ["transform", "batch_transform", "collate", None])
def test_no_stage_writes_to_the_cache_or_is_kept_from_writing(dataset, stage):
    def bump(value):
        for array in value if isinstance(value, list) else [value]:
            array += 1
        return np.array(value)

    data = dataset(sf.cache(np.zeros((4, 2))), 4, workers=0, **{stage: bump} if stage else {})
    assert [bump(batch).sum() for _ in range(3) for batch in data] == [16 if stage else 8] * 3
