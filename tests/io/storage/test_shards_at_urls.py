"""`write_shards` to a URL, and its faults there and on a disk."""

import contextlib
import itertools
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from marks import unwarned
from stores import READERS, ids
from support import columns_of

import keras_sharedfeed as sf
from keras_sharedfeed.io.storage import remote

pytestmark = [pytest.mark.timeout(120), unwarned]
FAILURES = KeyboardInterrupt, PermissionError, sf.FeedError


def values(paths, **options):
    return sorted(columns_of(sf.read_tfrecord(paths, **options))["x"].tolist())


@pytest.mark.parametrize("format", ["tfrecord", "parquet"])
def test_shards_at_a_url_are_those_of_a_local_folder(place, tmp_path, monkeypatch, format):
    monkeypatch.chdir(tmp_path)
    rows, options = {"id": np.arange(50)}, {"storage_options": place.options}
    urls = sf.write_shards(rows, place.url, 3, format=format, **options)
    assert os.listdir() == []
    paths = [*map(Path, sf.write_shards(rows, "here", 3, format=format))]
    assert urls == [f"{place.url}/{name}" for name in place.names()]
    assert [*map(place.fs.cat_file, urls)] == [path.read_bytes() for path in paths]
    for given in (urls, place.url):
        assert ids(READERS[format](given, **options)) == ids(READERS[format](paths))


def test_shards_at_a_url_are_replaced_only_when_asked(place):
    options = {"storage_options": place.options}
    place.fs.pipe_file(f"{place.url}/notes", b"kept")
    sf.write_shards([1, 2, 3], place.url, 3, **options)
    with pytest.raises(sf.FeedError, match=f"{place.url} holds shards.*overwrite=True"):
        sf.write_shards([4], place.url, 1, **options)
    with pytest.raises(sf.FeedError, match="is a file"):
        sf.write_shards([4], f"{place.url}/notes", 1, **options)
    sf.write_shards([4], f"{place.url}/", 1, overwrite=True, **options)
    assert place.names() == ["notes", "shard-00000-of-00001.tfrecord"]


@pytest.mark.parametrize("step", ["source", "put_file", "mv"])
def test_a_refused_write_to_a_url_leaves_a_whole_set(place, tmp_path, monkeypatch, step):
    def source():
        yield from range(100)
        if step == "source":
            raise PermissionError("refused")

    def all_but_the_second(*paths):
        if "00001-of" in paths[1]:
            raise PermissionError("refused")
        return real(*paths)

    options = {"storage_options": place.options}
    sf.write_shards([1, 2], place.url, 2, **options)
    old = place.names()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    if step != "source":
        real = getattr(place.fs, step)
        monkeypatch.setattr(remote.RemoteStore, "_fs", place.fs)
        monkeypatch.setattr(place.fs, step, all_but_the_second)
    with pytest.raises((sf.FeedError, PermissionError), match="refused") as failure:
        sf.write_shards(source, place.url, 3, overwrite=True, **options)
    assert os.listdir(tmp_path) == []
    if step == "mv":
        assert "do not delete them" in failure.value.__notes__[0]
        assert values(place.url, **options) == list(range(100))
    else:
        assert place.names() == old and values(place.url, **options) == [1, 2]


class Faults:
    """Makes the change numbered `at` to a store fail, and all later ones if it `lasts`."""

    def __init__(self, patch, owner, names, at, lasts):
        self.changes, self.at, self.lasts = itertools.count(), at, lasts
        for name in names:
            patch.setattr(owner, name, self.failing(getattr(owner, name)))

    def failing(self, function):
        def change(*args, **kwargs):
            number = next(self.changes)
            if number == self.at and not self.lasts:
                raise KeyboardInterrupt
            if number >= self.at and self.lasts:
                raise PermissionError("refused")
            return function(*args, **kwargs)

        return change


@pytest.mark.parametrize("lasts", [False, True], ids=["Ctrl-C", "a lasting refusal"])
@pytest.mark.parametrize("old_count", [3, 2])
@pytest.mark.parametrize("is_url", [False, True], ids=["local", "URL"])
def test_a_fault_at_any_step_leaves_one_whole_set(tmp_path, monkeypatch, is_url, old_count, lasts):
    """Nothing changes after a lasting refusal, so it also stands for a kill at that step."""
    folder = f"memory://bucket/{tmp_path.name}" if is_url else str(tmp_path / "out")
    changes = (MemoryFileSystem, ["put_file", "cp_file", "rm_file", "rm"])
    changes = changes if is_url else (os, ["replace", "remove"])
    old, new, outcomes = list(range(6)), list(range(10, 19)), []
    for at in itertools.count():
        sf.write_shards(old, folder, old_count, overwrite=True)  # which tidies up after the fault
        assert values(folder) == values(f"{folder}/*") == old
        with monkeypatch.context() as patch, contextlib.suppress(*FAILURES):
            Faults(patch, *changes, at, lasts)
            sf.write_shards(new, folder, 3, overwrite=True)
            break
        outcomes.append(values(folder))
        assert outcomes[-1] in (old, new)
        assert lasts or values(f"{folder}/*") == outcomes[-1]
        with pytest.raises(sf.FeedError, match="holds shards"):
            sf.write_shards(new, folder, 3)
    assert old in outcomes and new in outcomes


def test_shards_do_not_go_to_an_http_server(serve, tmp_path):
    server = serve(tmp_path)
    with pytest.raises(sf.FeedError, match="a store that can move files"):
        sf.write_shards([1], f"{server.url}/out", 1)
    assert server.requests == []
