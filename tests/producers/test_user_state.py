"""Samples that are changed in place, and files that a source keeps open."""

import gzip
import sys
import types
import warnings

import h5py
import numpy as np
import pandas as pd
import pytest
from marks import everywhere, linux
from support import flat, kill, producers, require
from user_code import Lines, Pair, Record, Rows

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
def test_a_transform_may_change_whole_batches_and_a_samples_keys(dataset, stage):
    def halve(batch):
        x = batch.pop("x")
        x /= 2
        return x

    data = dataset([{"x": x} for x in eights()], workers=0, **{stage: halve})
    assert {value for _ in range(3) for value in flat(data)} == {4}


def test_a_transform_may_change_images_and_tensors(dataset):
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
def test_an_hdf5_file_that_is_replaced_is_an_error(dataset, tmp_path):
    for name in ("x.h5", "new.h5"):
        with h5py.File(tmp_path / name, "w") as file:
            file["x"] = np.arange(10) * len(name)
    with h5py.File(tmp_path / "x.h5") as file:
        data = dataset(file["x"], 2)
        (tmp_path / "new.h5").replace(tmp_path / "x.h5")
        with pytest.raises(sf.FeedError, match=r"x\.h5 has been removed or replaced"):
            list(data)
