"""Disks that fill up. A limit on the size of files stands in for one, and so does /dev/full."""

import contextlib
import errno
import gzip

import numpy as np
import pytest
from models import linear
from support import regression

import keras_sharedfeed as sf

X, Y = regression()


@contextlib.contextmanager
def room_for(nbytes):
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.linux
@pytest.mark.parametrize("writer", ["cache", "backup", "shards"])
def test_a_full_disk_is_an_error_with_the_path(dataset, tmp_path, monkeypatch, writer):
    folder, numbers = tmp_path / "full", np.random.default_rng(0).random((5000, 2))
    with gzip.open(tmp_path / "rows.csv.gz", "wt") as file:
        np.savetxt(file, numbers, delimiter=",", header="a,b", comments="")
    monkeypatch.setenv("SHAREDFEED_CACHE", str(folder))
    model, data = linear(5000), dataset((numbers.T, Y[:2]), 2, workers=0)
    write = {
        "cache": lambda: sf.read_csv(tmp_path / "rows.csv.gz"),
        "backup": lambda: model.fit(data, callbacks=[sf.BackupAndRestore(folder)], verbose=0),
        "shards": lambda: sf.write_shards(numbers, folder, 1),
    }[writer]
    with pytest.raises(sf.FeedError, match=f"written to {folder}.*Make room") as caught:  # noqa: SIM117
        with room_for(15_000):
            write()
    assert caught.value.errno == errno.EFBIG
    assert not [path for path in folder.rglob("*") if path.is_file()]
    write()
