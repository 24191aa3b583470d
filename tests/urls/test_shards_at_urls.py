"""`write_shards` to a URL."""

import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
from marks import unwarned
from stores import READERS, ids

import keras_sharedfeed as sf
from keras_sharedfeed.sources.storage import remote

pytestmark = [pytest.mark.timeout(120), unwarned]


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
def test_a_failed_write_to_a_url_leaves_nothing_of_its_own(place, tmp_path, monkeypatch, step):
    def source():
        yield from range(100)
        if step == "source":
            raise PermissionError("refused")

    def all_but_the_second(*paths):
        if "00001-of" in paths[1] or paths[1].endswith("-1"):
            raise PermissionError("refused")
        return real(*paths)

    options = {"storage_options": place.options, "overwrite": True}
    sf.write_shards([1, 2], place.url, 2, **options)
    old = place.names()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    if step != "source":
        real = getattr(place.fs, step)
        monkeypatch.setattr(remote.Remote, "_fs", place.fs)
        monkeypatch.setattr(place.fs, step, all_but_the_second)
    with pytest.raises((sf.FeedError, PermissionError), match="refused"):
        sf.write_shards(source, place.url, 3, **options)
    assert place.names() == ([] if step == "mv" else old)
    assert os.listdir(tmp_path) == []


def test_shards_do_not_go_to_an_http_server(serve, tmp_path):
    server = serve(tmp_path)
    with pytest.raises(sf.FeedError, match="a store that can move files"):
        sf.write_shards([1], f"{server.url}/out", 1)
    assert server.requests == []
