"""What holds for all file formats."""

import functools
import gc
import os
import sys

import numpy as np
import pandas as pd
import psutil
import pytest
from support import columns_of, kill, producers

import keras_sharedfeed as sf
from keras_sharedfeed.io.tables import indexing
from keras_sharedfeed.sources import needs
from keras_sharedfeed.system.helper import HelperProcess

pytestmark = pytest.mark.usefixtures("without_pandas")
ROWS = 40_000


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One table, sorted by label, in each format: some 20 MB, or 40 chunks."""
    folder = tmp_path_factory.mktemp("sorted")
    ids = np.arange(ROWS)
    frame = pd.DataFrame({"id": ids, "pad": [f"{i:0480}x" for i in ids], "label": ids * 4 // ROWS})
    frame.to_csv(folder / "one.csv", index=False)
    frame.to_parquet(folder / "large.parquet")
    frame.to_parquet(folder / "small.parquet", row_group_size=1000)
    frame.to_json(folder / "one.jsonl", orient="records", lines=True)
    sf.write_shards(frame, folder / "records", 1)
    return folder


@pytest.fixture(params=["one.csv", "large.parquet", "small.parquet", "one.jsonl", "records"])
def source(request, folder):
    return read(folder / request.param, label="label", columns=["id"])


def read(path, **options):
    return getattr(sf, f"read_{path.suffix[1:] or 'tfrecord'}")(path, **options)


def ids_of(batches):
    return [features["id"].tolist() for features, _ in batches]


def test_a_file_sorted_by_label_gives_each_row_once_in_mixed_batches(dataset, source):
    data = dataset(source, 96, shuffle=True, workers=2)
    first, second = list(data), ids_of(data)
    assert len(data) == len(first) == 417
    assert (
        sorted(np.concatenate(ids_of(first))) == sorted(np.concatenate(second)) == list(range(ROWS))
    )
    assert all((x["id"] * 4 // ROWS == y).all() for x, y in first)
    assert min(len(set(y)) for _, y in first) >= 3
    assert len(set(first[0][0]["id"]) & set(second[0])) < 10


@pytest.mark.linux
def test_batches_are_the_same_for_any_workers_after_a_death_and_on_resume(dataset, source):
    expected = ids_of(dataset(source, 500, shuffle=True, workers=0))
    data, resumed = (dataset(source, 500, shuffle=True, workers=n, capacity=5) for n in (2, 1))
    seen = []
    with pytest.warns(UserWarning, match="A producer died"):
        for number, batch in enumerate(data):
            seen += ids_of([batch])
            if number == 10:
                kill(producers()[0])
                resumed.set_state(data.get_state())
    assert seen == expected
    assert ids_of(resumed) == expected[11:]


@pytest.mark.linux
def test_shards_split_the_reading_of_a_single_file(dataset, folder):
    def bytes_read(data):
        before = psutil.Process().io_counters().read_chars
        return ids_of(data), psutil.Process().io_counters().read_chars - before

    make = lambda: sf.read_csv(folder / "one.csv", label="label", columns=["id"])  # noqa: E731
    whole, all_bytes = bytes_read(dataset(make(), 64, shuffle=True, workers=0))
    shards = [
        sf.shard(dataset(make(), 64, shuffle=True, workers=0), index=i, count=2) for i in range(2)
    ]
    (left, left_bytes), (right, _) = map(bytes_read, shards)
    assert [a + b for a, b in zip(left, right, strict=True)] == whole
    assert left_bytes < 0.62 * all_bytes < 0.62 * 1.2 * (folder / "one.csv").stat().st_size


def test_split_takes_its_share_from_all_over_the_file(dataset, source):
    train, validation = dataset(source, 500, shuffle=True, workers=0).split(0.8)
    held_out = np.concatenate(ids_of(validation))
    assert sorted([*np.concatenate(ids_of(train)), *held_out]) == list(range(ROWS))
    for classes in (held_out * 4 // ROWS, held_out % 5):
        assert np.bincount(classes).std() < 40


@pytest.mark.linux
def test_producers_read_files_without_tensorflow(dataset, source):
    options = {"workers": 1, "executor": "processes"}
    data = dataset(source, 10, batch_transform=lambda _: ["tensorflow" in sys.modules], **options)
    assert next(iter(data)).tolist() == [False]


def test_the_index_is_cached_and_built_again_when_the_file_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("SHAREDFEED_CACHE", str(tmp_path / "cache"))
    path = tmp_path / "a.csv"
    path.write_text("a\n1\n2\n")
    old = sf.read_csv(path)
    (cache,) = (tmp_path / "cache").glob("*/*")
    built = cache.stat().st_ino, cache.stat().st_mtime_ns
    sf.read_csv(path)
    assert (cache.stat().st_ino, cache.stat().st_mtime_ns) == built
    cache.write_bytes(b"damaged")
    assert len(sf.read_csv(path)) == 2
    path.write_text("a\n1\n2\n3.5\n")
    assert columns_of(sf.read_csv(path))["a"].tolist() == [1, 2, 3.5]
    with pytest.raises(sf.FeedError, match="has changed"):
        columns_of(old)
    del old
    gc.collect()
    sf.read_csv(path)
    assert len(list((tmp_path / "cache").glob("*/*"))) == 1


def test_a_thousand_files(tmp_path):
    for number in range(1000):
        (tmp_path / f"{number:04}.csv").write_text(f"a,b\n{number},x\n")
    assert columns_of(sf.read_csv(tmp_path))["a"].tolist() == list(range(1000))


@pytest.mark.parametrize("name", ["one.csv", "one.jsonl", "records"])
def test_processes_index_a_large_file_as_this_one_would(folder, tmp_path, monkeypatch, name):
    expected, ended = columns_of(read(folder / name)), []
    monkeypatch.setenv("SHAREDFEED_CACHE", str(tmp_path))
    monkeypatch.setattr(indexing, "_SPREAD_BYTES", 0)
    monkeypatch.setattr(indexing.machine, "cores", lambda: 2)
    close = HelperProcess.close
    monkeypatch.setattr(
        HelperProcess, "close", lambda r: ended.append(r.run(os.getpid)) or close(r)
    )
    np.testing.assert_equal(columns_of(read(folder / name)), expected)
    assert len({*ended} - {os.getpid()}) == len(ended) == 2
    assert not any(map(psutil.pid_exists, ended))


def test_work_that_fails_in_a_process_is_done_here():
    helper = HelperProcess()
    psutil.Process(helper.run(os.getpid)).kill()
    assert helper.run(os.getpid) == os.getpid()
    with pytest.raises(ValueError, match="invalid literal"):
        HelperProcess().run(functools.partial(int, "x"))


@pytest.mark.parametrize("name", ["a.csv", "a.parquet", "a.jsonl", "records"])
def test_a_table_with_more_columns_than_a_chunk_has_rows(dataset, tmp_path, name):
    rng, path = np.random.default_rng(0), tmp_path / name
    ids = rng.integers(1000, size=(700, 500))
    kinds = [lambda n: n, lambda n: n + 0.5, lambda n: np.char.add("w", n.astype(str))]
    frame = pd.DataFrame({f"c{n:03}": kinds[n % 3](column) for n, column in enumerate(ids)})
    {
        "a.csv": lambda: frame.to_csv(path, index=False),
        "a.parquet": lambda: frame.to_parquet(path),
        "a.jsonl": lambda: frame.to_json(path, orient="records", lines=True),
        "records": lambda: sf.write_shards(frame, path, 1),
    }[name]()
    batches = list(dataset(read(path), 64, workers=0))
    for key, column in frame.items():
        found = np.concatenate([batch[key] for batch in batches]).tolist()
        assert [v.decode() if isinstance(v, bytes) else v for v in found] == column.tolist()


@pytest.mark.parametrize("mixed", [False, True])
def test_the_rows_of_a_changed_file_are_not_skipped(dataset, tmp_path, mixed):
    (path := tmp_path / "a.csv").write_text("a\n1\n2\n")
    source = sf.read_csv(path)
    path.write_text("a\n3\n4\n5\n")
    with pytest.raises(sf.FeedError, match="has changed"):
        list(dataset(sf.interleave([source]) if mixed else source, 2, on_error="skip", workers=0))


def test_any_reader_gives_one_sample_by_its_index(source):
    assert (source[7], source[-1]) == (({"id": 7}, 0), ({"id": ROWS - 1}, 3))
    with pytest.raises(IndexError):
        source[ROWS]


def test_a_workers_copy_must_have_the_time_of_an_original_from_1970(tmp_path):
    (path := tmp_path / "large").write_bytes(bytes(2**20 + 1))
    os.utime(path, (0, 0))
    stamps = {str(path): needs.portable_stamp(str(path))}
    os.utime(path, (5, 5))
    needs.Needs(named=stamps).check_files()
    with pytest.raises(sf.FeedError, match="another modification time"):
        needs.Needs(files=stamps).check_files()


def test_a_worker_must_be_able_to_read_only_the_files_that_are_surely_used(tmp_path, monkeypatch):
    def refuse(path, mode):
        raise PermissionError(13, "Permission denied")

    (path := tmp_path / "a").touch()
    stamps = {str(path): needs.portable_stamp(str(path))}
    monkeypatch.setattr(needs, "open", refuse, raising=False)
    needs.Needs(named=stamps).check_files()
    with pytest.raises(sf.FeedError, match="cannot be read on a worker"):
        needs.Needs(files=stamps).check_files()
