"""Readers, `read_images` and `write_shards` on URLs. Every server is one of ours, on loopback."""

import contextlib
import gzip
import shutil
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest
from servers import HttpServer, s3_server
from stores import PETS, ROWS, Place, picture, save
from support import library

import keras_sharedfeed as sf
from keras_sharedfeed.io.storage import remote


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One table of several chunks in each format, a tree of small files, and images."""
    folder, rng = tmp_path_factory.mktemp("served"), np.random.default_rng(0)
    frame = pd.DataFrame({"id": range(ROWS), "pad": [rng.bytes(400).hex() for _ in range(ROWS)]})
    frame.to_csv(folder / "rows.csv", index=False)
    frame.to_parquet(folder / "rows.parquet", row_group_size=500)
    shutil.move(*sf.write_shards(frame, folder, 1), folder / "rows.tfrecord")
    for path in [*folder.iterdir()]:
        save(Path(f"{path}.gz"), gzip.compress(path.read_bytes(), 0))
    names = ["b.csv", "a b.csv", "é[1].csv", ".hidden.csv", "_SUCCESS"]
    for n, name in enumerate([*(f"x/{name}" for name in names), "y/c.csv", "y/z/d.csv"]):
        save(folder / "tree" / name, b"id\n%d\n" % n)
    for n, name in enumerate([*PETS, "cat/.hidden.png", "cat/notes.txt"]):
        save(folder / "pets" / name, picture(n))
    return folder


@pytest.fixture(autouse=True)
def short_pauses_and_an_empty_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(remote, "TRIES", 4)
    monkeypatch.setattr(remote, "FIRST_PAUSE", 0.0005)
    monkeypatch.setenv("SHAREDFEED_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:
        yield lambda folder, **options: stack.enter_context(HttpServer(folder, **options))


@pytest.fixture(scope="module")
def s3():
    library("moto"), library("s3fs")
    with s3_server() as options:
        fsspec.filesystem("s3", **options).makedirs("bucket", exist_ok=True)  # moto remembers it
        yield options


@pytest.fixture(params=["s3", "memory"])
def place(request):
    return Place(request, request.param)


@pytest.fixture(scope="module")
def store(request, folder):
    """The URL of a copy of `folder`, and its options."""
    kinds = {
        "http": {},
        "no ranges": {"ranges": False},
        "no versions": {"versions": False},
        "cdn": {"compresses": True},
    }
    if request.param in kinds:
        with HttpServer(folder, **kinds[request.param]) as server:
            yield server.url, {}
    else:
        yield Place(request, request.param).fill(folder)
