"""The folder of indexes: damage, limits, other processes, interruptions."""

import errno
import gzip
import os
import signal
import tempfile
from pathlib import Path

import numpy as np
import pytest
from marks import linux, unwarned
from servers import HttpServer
from support import PIPES, columns_of, environment, finish, python, run_script, write_script

import keras_sharedfeed as sf
from keras_sharedfeed.io.tables import index, indexing

pytestmark = [pytest.mark.timeout(120), pytest.mark.usefixtures("without_pandas"), unwarned]
READ = "import sys, keras_sharedfeed as sf; print(len(sf.read_csv(sys.argv[1])))"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHAREDFEED_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def examined(monkeypatch):
    """It grows by one with each chunk that this process indexes."""
    chunks, real = [], index._packed
    monkeypatch.setattr(index, "_packed", lambda task: chunks.append(1) or real(task))
    return chunks


def write(path, rows=100):
    """A gzip CSV, whose rows take 1 kB, and half of that in the cache."""
    rng = np.random.default_rng(0)
    lines = "".join(f"{n},x{rng.bytes(500).hex()}\n" for n in range(rows))
    path.write_bytes(gzip.compress(f"id,pad\n{lines}".encode(), 0))
    return path


def ids(source):
    return columns_of(source)["id"].tolist()


def contents(cache):
    files = {path.relative_to(cache): path.read_bytes() for path in cache.glob("*/*")}
    states = {p: index._read_state(cache / p) for p in files if p.suffix == ".index"}
    return files | states


def flip(path, bit):
    with path.open("r+b") as file:
        file.seek(bit // 8)
        byte = file.read(1)[0]
        file.seek(bit // 8)
        file.write(bytes([byte ^ 1 << bit % 8]))


@pytest.mark.parametrize("suffix", ["index", "blobs"])
@pytest.mark.parametrize("kind", ["csv", "tfrecord"])
def test_a_flipped_bit_anywhere_in_the_cache_is_mended(tmp_path, cache, examined, kind, suffix):
    if kind == "csv":
        path, read = write(tmp_path / "a.csv.gz", 5), sf.read_csv
    else:
        path, read = sf.write_shards({"id": np.arange(5)}, tmp_path / "a", 1), sf.read_tfrecord
    expected = columns_of(read(path))
    (file,) = cache.glob(f"*/*.{suffix}")
    bits = 8 * file.stat().st_size
    for bit in [*range(0, 192, 21), *range(192, bits, bits // 8), bits - 1]:
        flip(file, bit)
        np.testing.assert_equal(columns_of(read(path)), expected)
    assert len(examined) > 10


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=linux)])
def test_a_running_job_outlasts_damage_to_the_cache_and_its_removal(
    dataset, tmp_path, cache, workers
):
    data = dataset(sf.read_csv(write(tmp_path / "a.csv.gz", 3000)), 50, workers=workers, capacity=2)
    (blobs,), seen = cache.glob("*/*.blobs"), []
    for number, batch in enumerate(data):
        seen += batch["id"].tolist()
        if number == 1:
            flip(blobs, 4 * blobs.stat().st_size)
        if number == 40:
            blobs.parent.rename(tmp_path / "removed")
    assert seen == list(range(3000))
    assert blobs.exists()


@pytest.mark.parametrize("elsewhere", [False, True])
def test_chmod_and_a_second_reader_leave_a_running_job_its_cache(
    tmp_path, cache, examined, elsewhere
):
    path = write(tmp_path / "a.csv.gz")
    running, before = sf.read_csv(path), contents(cache)
    path.chmod(0o444)
    rows = int(run_script(tmp_path, READ, path)) if elsewhere else len(sf.read_csv(path))
    examined.clear()
    assert ids(running) == list(range(rows))
    assert before.items() <= contents(cache).items() and not examined


def test_entries_that_no_reader_can_use_again_do_not_pile_up(tmp_path, cache):
    write(tmp_path / "a.csv.gz")
    with HttpServer(tmp_path, versions=False) as server:
        for _ in range(3):
            assert len(sf.read_csv(f"{server.url}/a.csv.gz")) == 100
    assert len([*cache.glob("*/*.blobs")]) == 1


def test_a_read_only_cache_is_used_and_new_indexes_go_elsewhere(
    tmp_path, cache, examined, monkeypatch
):
    def read_only(path, flags, *args, **options):
        if Path(path).is_relative_to(cache) and flags & os.O_CREAT:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return real(path, flags, *args, **options)

    known, damaged, new = (write(tmp_path / f"{name}.csv.gz") for name in "abc")
    sf.read_csv(damaged)
    flip(*cache.glob("*/*.blobs"), 999)
    sf.read_csv(known)
    before, real = contents(cache), os.open
    monkeypatch.setattr(os, "open", read_only)
    monkeypatch.setattr(os, "access", lambda path, mode: path != cache)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    examined.clear()
    assert ids(sf.read_csv(known)) == list(range(100)) and not examined
    assert ids(sf.read_csv(damaged)) == list(range(100))
    with pytest.warns(sf.FeedWarning, match="not writable.*SHAREDFEED_CACHE"):
        assert ids(sf.read_csv(new)) == list(range(100))
    assert contents(cache) == before


def test_the_least_recently_used_files_go_when_the_cache_is_full(
    tmp_path, cache, examined, monkeypatch
):
    def is_indexed(name):
        for folder in cache.glob("*"):  # clocks are coarse
            os.utime(folder, (0, folder.stat().st_mtime - 10))
        examined.clear()
        sf.read_csv(tmp_path / name)
        assert sum(path.stat().st_size for path in cache.glob("*/*")) <= 130_000
        return bool(examined)

    monkeypatch.setenv("SHAREDFEED_CACHE_GB", "0.00013")  # room for two
    for name in "abc":
        write(tmp_path / name)
    assert [*map(is_indexed, "abacab")] == [True, True, False, True, False, True]


def test_a_full_cache_keeps_what_a_running_job_uses(tmp_path, cache, monkeypatch):
    monkeypatch.setenv("SHAREDFEED_CACHE_GB", "0")
    running, used = sf.read_csv(write(tmp_path / "a")), contents(cache)
    sf.read_csv(write(tmp_path / "b"))
    run_script(tmp_path, READ, write(tmp_path / "c"))
    assert used.items() < contents(cache).items()
    assert len([*cache.glob("*/*.blobs")]) == 2
    del running
    sf.read_csv(tmp_path / "b")
    assert not used.keys() & contents(cache).keys()


def test_the_limit_must_be_a_number(tmp_path, monkeypatch):
    monkeypatch.setenv("SHAREDFEED_CACHE_GB", "5GB")
    with pytest.raises(sf.FeedError, match=r"SHAREDFEED_CACHE_GB must be a number.*'5GB'"):
        sf.read_csv(write(tmp_path / "a"))


@linux
def test_a_killed_run_holds_no_lease(tmp_path, cache, monkeypatch):
    write(tmp_path / "a")
    run_script(tmp_path, "io/tables/killed_reader.py", status=-signal.SIGKILL)
    left = contents(cache)
    monkeypatch.setenv("SHAREDFEED_CACHE_GB", "0")
    sf.read_csv(write(tmp_path / "b"))
    assert left and not left.keys() & contents(cache).keys()


@linux
def test_the_copies_of_private_data_are_private(tmp_path, cache):
    sf.read_csv(write(tmp_path / "a"))
    assert {path.stat().st_mode & 0o077 for path in cache.rglob("*")} == {0}


def test_an_entry_of_the_format_before_makes_way(tmp_path, cache):
    sf.read_csv(write(tmp_path / "a"))
    (entry,) = cache.glob("[!.]*")
    old = entry.rename(cache / entry.name[:24])
    assert len(sf.read_csv(tmp_path / "a")) == 100 and not old.exists()


@linux
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_interrupted_indexing_goes_on_where_it_was(tmp_path, cache, examined, monkeypatch, name):
    path = write(tmp_path / "a", 4000)
    run_script(tmp_path, "io/tables/interrupted_indexing.py", name, status=-getattr(signal, name))
    assert ids(sf.read_csv(path)) == list(range(4000))
    resumed = len(examined)
    monkeypatch.setenv("SHAREDFEED_CACHE", str(tmp_path / "fresh"))
    examined.clear()
    sf.read_csv(path)
    assert 0 < resumed <= len(examined) - 2
    assert contents(cache) == contents(tmp_path / "fresh")


def test_processes_that_index_one_file_at_once_agree(tmp_path, cache, monkeypatch):
    path = write(tmp_path / "a", 4000)
    command = [write_script(tmp_path, "io/tables/indexing_at_once.py")]
    jobs = [python(command, cwd=tmp_path, env=environment(), **PIPES) for _ in range(3)]
    assert [int(finish(job)[0]) for job in jobs] == [4000] * 3
    monkeypatch.setenv("SHAREDFEED_CACHE", str(tmp_path / "alone"))
    sf.read_csv(path)
    assert contents(cache) == contents(tmp_path / "alone")


def test_only_long_indexing_shows_a_progress_bar(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(indexing, "_QUIET_SECONDS", 1000)
    sf.read_csv(write(tmp_path / "a"))
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(indexing, "_QUIET_SECONDS", 0.05)
    with HttpServer(tmp_path, ranges=False, delay=0.06) as server:
        sf.read_csv(f"{server.url}/a")
    assert "Indexing: 100%" in capsys.readouterr().err
