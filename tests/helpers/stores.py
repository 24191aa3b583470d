"""Shared by the tests of URLs."""

import io
import os
import uuid

import fsspec
import pytest
from PIL import Image
from support import columns_of

import keras_sharedfeed as sf

READERS = {"csv": sf.read_csv, "parquet": sf.read_parquet, "tfrecord": sf.read_tfrecord}
ROWS = 1500
PETS = ["dog/b.png", "dog/a b%.PNG", "dog/10.png", "dog/9.png", "Zé bra/z.png", "cat/x.png"]
PETS += ["cat/old/1.png", "cat/old-2/1.png", "cat/old/er/1.png"]


def picture(shade):
    Image.new("RGB", (6, 4), (shade, 0, 0)).save(file := io.BytesIO(), "PNG", compress_level=0)
    return file.getvalue()


def save(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


class Place:
    """A new folder in a store that can be written to."""

    def __init__(self, request, kind):
        self.options = request.getfixturevalue("s3") if kind == "s3" else {}
        self.fs = fsspec.filesystem(kind, **self.options)
        self.url = f"{kind}://bucket/{uuid.uuid4().hex}"

    def names(self):
        self.fs.invalidate_cache()
        return sorted(os.path.basename(path) for path in self.fs.find(self.url))

    def fill(self, folder):
        files = [path for path in folder.rglob("*") if path.is_file()]
        self.fs.pipe(
            {f"{self.url}/{p.relative_to(folder).as_posix()}": p.read_bytes() for p in files}
        )
        return self.url, self.options


def stores(*kinds):
    return pytest.mark.parametrize("store", kinds, indirect=True)


def read(url, options=None):
    kind = next(kind for kind in READERS if f".{kind}" in str(url))
    return READERS[kind](url, storage_options=options)


def batches(source, **options):
    options = {"batch_size": 200, "shuffle": True, "seed": 1, "workers": 0, **options}
    with sf.SharedQueueDataset(source, **options) as data:
        return [
            [part.tolist() for part in (one.values() if isinstance(one, dict) else one)]
            for one in data
        ]


def ids(source):
    return columns_of(source)["id"].tolist()
