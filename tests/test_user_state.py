"""What differs between the caller's objects and a producer's either carries over or is named."""

import gzip
import importlib
import itertools
import sys
import types
import uuid
import warnings

import h5py
import numpy as np
import pandas as pd
import pytest
from marks import everywhere, linux, unwarned
from support import flat, kill, producers, require, write_script
from user_code import Lines, Pair, Record, Resize, Rows, Stateful

import keras_sharedfeed as sf


def eights(size=200):
    return [np.full(size, 8.0) for _ in range(4)]


# How a source may hold its arrays, and how a transform gets at one.
HOLDINGS = {
    "tuples": (lambda rows: [(x, 0) for x in rows], lambda sample: sample[0]),
    "named tuples": (lambda rows: [Pair(x, 0) for x in rows], lambda sample: sample.x),
    "a column of dicts": (lambda rows: ([{"x": [x]} for x in rows],), lambda s: s[0]["x"][0]),
    "records": (lambda rows: [*map(Record, rows)], lambda sample: sample.x),
    "namespaces": (lambda rows: [types.SimpleNamespace(x=x) for x in rows], lambda s: s.x),
    "series": (lambda rows: [*map(pd.Series, rows)], lambda sample: sample),
    "a class": (Rows, lambda sample: sample),
    "a generator": (lambda rows: lambda: iter(rows), lambda sample: sample),
}


@everywhere
@pytest.mark.parametrize("holding", HOLDINGS)
def test_a_transform_that_works_in_place_gives_the_same_each_pass(dataset, holding, options):
    rows, (hold, pick) = eights(), HOLDINGS[holding]

    def halve(sample):
        x = pick(sample)
        x /= 2
        return np.asarray(x)

    options = {"workers": 1} if holding == "a generator" and options == {"workers": 2} else options
    data = dataset(hold(rows), 2, transform=halve, **options)
    assert {value for _ in range(3) for value in flat(data)} == {4}
    np.testing.assert_array_equal(rows, eights())


@pytest.mark.parametrize("stage", ["transform", "batch_transform"])
def test_so_does_one_on_whole_batches_or_on_a_samples_keys(dataset, stage):
    def halve(batch):
        x = batch.pop("x")
        x /= 2
        return x

    data = dataset([{"x": x} for x in eights()], workers=0, **{stage: halve})
    assert {value for _ in range(3) for value in flat(data)} == {4}


def test_so_does_one_on_images_and_tensors(dataset):
    require("torch")
    import torch
    from PIL import Image

    def darken(sample):
        image, tensor = sample
        image.putpixel((0, 0), image.getpixel((0, 0)) // 2)
        return np.append(image, tensor.div_(2))

    data = dataset([(Image.new("L", (1, 1), 8), torch.tensor(8.0))], 1, transform=darken, workers=0)
    assert flat(data) == flat(data) == [4, 4]


def test_a_large_array_is_copied_only_for_a_transform_that_writes_to_it(dataset):
    volumes = eights(2_000_000)

    def crop(volume):
        return np.shares_memory(volume, volumes[0])

    def halve(volume, rng):
        draw = rng.random()
        volume /= 2
        return volume[0], draw

    assert flat(dataset(volumes[:1], 1, transform=crop, workers=0)) == [1]
    large, small = (dataset(rows, 4, transform=halve, workers=0) for rows in (volumes, eights()))
    for _ in range(2):
        np.testing.assert_array_equal(list(large), list(small))


@pytest.mark.filterwarnings("ignore:The source cannot be pickled")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"newline": ""},
        {"newline": "\n"},
        {"encoding": "utf-16"},
        {"encoding": "ascii", "errors": "replace"},
        {"mode": "r+"},
        {"opener": gzip.open, "mode": "rt"},
    ],
)
def test_a_text_file_that_is_kept_open_gives_the_right_lines(dataset, tmp_path, options):
    options, path = {"encoding": "utf-8", **options}, tmp_path / "lines"
    opener = options.pop("opener", open)
    with opener(path, "wb") as file:
        text = "".join(f"café {i}\r\n" for i in range(20))
        file.write(text.encode(options["encoding"].replace("ascii", "utf-8")))
    with opener(path, **options) as file:
        expected = list(file)
        file.seek(0)
        data = dataset(Lines(file), 2, workers=1 if sys.platform == "win32" else 2)
        assert [line for batch in data for line in batch] == expected
        assert len(producers()) == 2 * (sys.platform == "linux" and "mode" not in options)


def replace_file(path, how):
    other = np.arange(400, dtype="float32")
    if how == "in place":
        np.save(path, other)
    else:
        np.save(path.with_name("new.npy"), other)
        path.with_name("new.npy").replace(path)


@linux
@pytest.mark.parametrize("how", ["in place", "by renaming"])
@pytest.mark.parametrize("when", ["before the dataset", "before its use", "for a new producer"])
def test_a_memmap_whose_file_is_replaced_is_an_error(dataset, tmp_path, how, when):
    np.save(path := tmp_path / "x.npy", np.arange(100))
    mapped = np.load(path, "r")[10:]
    with pytest.raises(sf.FeedError, match=r"x\.npy has been replaced.*Load it again"):
        when == "before the dataset" and replace_file(path, how)
        data = dataset(mapped, 2, workers=1, capacity=1)
        if when == "for a new producer":
            assert flat(data) == list(range(10, 100))
            kill(*producers())
        when == "before the dataset" or replace_file(path, how)
        with warnings.catch_warnings(action="ignore"):
            list(data)


@linux
def test_so_is_an_hdf5_file(dataset, tmp_path):
    for name in ("x.h5", "new.h5"):
        with h5py.File(tmp_path / name, "w") as file:
            file["x"] = np.arange(10) * len(name)
    with h5py.File(tmp_path / "x.h5") as file:
        data = dataset(file["x"], 2)
        (tmp_path / "new.h5").replace(tmp_path / "x.h5")
        with pytest.raises(sf.FeedError, match=r"x\.h5 has been removed or replaced"):
            list(data)


def changing(kind):
    """A transform that gives 1, how to make it give 2, and the name of what that changes."""
    resize, size = Resize(), 1

    def enclosing(sample):
        return size

    def rebind():
        nonlocal size
        size = 2

    return {
        "attribute": (resize, lambda: setattr(resize, "size", 2), "transform.size"),
        "list": (resize, lambda: resize.options["steps"].append(2), "transform.options['steps']"),
        "array": (resize, lambda: resize.table.fill(1), "transform.table"),
        "closure": (enclosing, rebind, "enclosing.size"),
        "method": (resize.__call__, lambda: setattr(resize, "size", 2), "transform.__self__.size"),
    }[kind]


CHANGES = ["attribute", "list", "array", "closure", "method"]


@linux
@pytest.mark.parametrize("kind", CHANGES)
def test_a_change_that_processes_cannot_see_is_named_once_with_its_remedies(dataset, kind):
    transform, change, name = changing(kind)
    data = dataset(range(4), 2, transform=transform, workers=1)
    assert flat(data) == [1] * 4
    change()
    with pytest.warns(UserWarning) as warned:
        assert flat(data) == flat(data) == [1] * 4
    (message,) = (str(warning.message) for warning in warned)
    assert message.startswith(f"`{name}` changed")
    assert all(remedy in message for remedy in ("`epoch`", "replace", "threads"))
    with data.replace() as anew:
        assert flat(anew) == [2] * 4


@unwarned
@pytest.mark.parametrize("kind", CHANGES)
def test_in_threads_it_acts_from_the_next_pass_on(dataset, kind):
    transform, change, _ = changing(kind)
    data = dataset(range(4), 2, transform=transform, executor="threads")
    assert flat(data) == [1] * 4
    change()
    assert flat(data) == [2] * 4


@linux
def test_a_source_that_changes_is_named_and_replace_takes_it_anew(dataset):
    x = np.zeros(5000, int)
    data = dataset({"x": x}, 5000, batch_transform=lambda batch: batch["x"][:1], workers=1)
    assert flat(data) == [0]
    x += 1
    with pytest.warns(UserWarning, match=r"`source\['x'\]` changed"):
        assert flat(data) == [0]
    with data.replace() as anew:
        assert flat(anew) == [1]


@unwarned
@pytest.mark.parametrize("options", [{"workers": 0}, {"executor": "threads"}])
def test_a_source_may_grow_and_shrink_between_passes_in_the_trainer(dataset, options):
    rows = list(range(5))
    data = dataset(rows, 2, **options)
    for length in (5, 9, 3):
        rows[:] = range(length)
        assert flat(data) == rows
    assert len(data) == 2


@unwarned
@everywhere
def test_a_sampler_is_asked_again_if_it_changes_after_it_was_asked_ahead(dataset, options):
    chosen = [0]
    data = dataset(range(9), sampler=lambda rng: [chosen], **options)
    for chosen[0] in range(3):
        assert flat(data) == chosen


def test_looking_for_changes_reads_no_more_of_a_large_source_than_of_a_small_one(dataset):
    class Counted(list):
        reads = itertools.count()

        def __getitem__(self, index):
            next(self.reads)
            return super().__getitem__(index)

    def reads(length):
        data, before = dataset(Counted([(0,)] * length), 1, workers=0), next(Counted.reads)
        for _ in range(3):
            next(iter(data))
        return next(Counted.reads) - before

    assert reads(1_000_000) == reads(1000) < 200


@pytest.mark.parametrize("kind", ["items", "pending", "vocabulary"])
def test_state_that_reading_advances_is_named(dataset, kind):
    with pytest.warns(UserWarning, match=rf"^`source\.{kind}`.* changes as samples are read"):
        flat(dataset(Stateful(kind), 2, workers=2))


@unwarned
def test_caches_buffers_and_what_is_opened_late_are_not(dataset):
    data = dataset(Stateful("harmless"), 2, workers=2)
    assert flat(data) == flat(data) == list(range(40))


@unwarned
def test_nor_is_what_an_installed_library_keeps_inside(dataset, tmp_path, monkeypatch):
    code = """
        class Jitter:
            params = None

            def __call__(self, sample):
                self.params = {"alpha": sample}
                return sample
    """
    (tmp_path / "jitter-1.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    jitter = importlib.import_module(write_script(tmp_path, code, "jitter.py").stem).Jitter()
    assert flat(dataset(range(40), 2, transform=lambda i: jitter(i), workers=2)) == list(range(40))


SETTINGS = """
    SIZE, _TABLE = 1, None

    class Scale:
        factor = 1

        def __call__(self, sample):
            global _TABLE
            _TABLE = _TABLE or [0]
            return SIZE * self.factor
"""


@linux
@pytest.mark.parametrize("name", ["SIZE", "Scale.factor", None])
def test_what_the_trainer_has_set_in_a_module_is_named(dataset, tmp_path, monkeypatch, name):
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module(
        write_script(tmp_path, SETTINGS, f"m{uuid.uuid4().hex}.py").stem
    )
    module.Scale()(0)
    if name:
        monkeypatch.setattr(f"{module.__name__}.{name}", 2)
    with warnings.catch_warnings(record=True, action="always") as warned:
        flat(dataset(range(8), 2, transform=module.Scale(), workers=2))
    named = [str(warning.message).partition(" differs")[0] for warning in warned]
    assert named == [f"`{module.__name__}.{name}`"] * bool(name)


@linux
@unwarned
def test_a_global_that_only_shares_a_methods_name_may_change(dataset):
    scope = {"__name__": "__main__", "mean": 0}
    data = dataset(np.ones((2, 2)), 2, transform=eval("lambda row: row.mean()", scope), workers=1)
    for scope["mean"] in range(2):
        assert flat(data) == [1, 1]
