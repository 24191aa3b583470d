"""What holds for all file formats, and for Parquet and TFRecord in particular."""

import gzip
import os
import struct
import sys

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from support import columns_of, kill, producers

import keras_sharedfeed as sf
from keras_sharedfeed.sources.files import records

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
    sf.write_shards(frame, folder / "records", 1)
    return folder


@pytest.fixture(params=["one.csv", "large.parquet", "small.parquet", "records"])
def source(request, folder):
    readers = {"csv": sf.read_csv, "parquet": sf.read_parquet, "records": sf.read_tfrecord}
    return readers[request.param.split(".")[-1]](
        folder / request.param, label="label", columns=["id"]
    )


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
    data = dataset(source, 10, batch_transform=lambda _: ["tensorflow" in sys.modules], workers=1)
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
    assert len(list((tmp_path / "cache").glob("*/*"))) == 1
    with pytest.raises(sf.FeedError, match="has changed"):
        columns_of(old)


def test_a_thousand_files(tmp_path):
    for number in range(1000):
        (tmp_path / f"{number:04}.csv").write_text(f"a,b\n{number},x\n")
    assert columns_of(sf.read_csv(tmp_path))["a"].tolist() == list(range(1000))


@pytest.mark.parametrize("zipped", [False, True])
def test_parquet_types(tmp_path, zipped):
    first = {
        "n": [1, 2],
        "kind": pa.array(["a", None]).dictionary_encode(),
        "pair": [[1, 2], [3, 4]],
    }
    first |= {"at": [{"x": 0.5}, {"x": 1.5}], "tokens": [[1], []]}
    second = {"TOKENS": [[7, 8]], "at": [{"x": 2.5}], "pair": [[5, 6]], "kind": ["c"], "n": [None]}
    for name, table in [("a", first), ("b", second)]:
        pq.write_table(pa.table(table), tmp_path / name)
        if zipped:
            (tmp_path / name).write_bytes(gzip.compress((tmp_path / name).read_bytes()))
    (batch,) = sf.SharedQueueDataset(
        sf.read_parquet(tmp_path), 3, pad_value={"tokens": 0}, workers=0
    )
    np.testing.assert_equal(
        {name: values.tolist() for name, values in batch.items()},
        {
            "n": [1, 2, np.nan],
            "kind": ["a", "", "c"],
            "pair": [[1, 2], [3, 4], [5, 6]],
            "at.x": [0.5, 1.5, 2.5],
            "tokens": [[1, 0], [0, 0], [7, 8]],
        },
    )


@pytest.mark.filterwarnings("ignore:Skipped")
def test_damaged_parquet(dataset, tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"a": np.arange(300)}), path, 100, write_page_checksum=True)
    data, offset = (
        bytearray(path.read_bytes()),
        pq.read_metadata(path).row_group(1).column(0).data_page_offset,
    )
    data[offset - 20] ^= 0xFF
    path.write_bytes(data)
    with pytest.raises(sf.FeedError, match=r"a\.parquet, offset \d+: row group 1"):
        dataset(sf.read_parquet(path), 50)
    skipping = dataset(sf.read_parquet(path), 50, on_error="skip", workers=0)
    assert np.concatenate([b["a"] for b in skipping]).tolist() == [*range(100), *range(200, 300)]
    assert skipping.stats().skipped == 100
    path.write_bytes(data[:-9])
    with pytest.raises(sf.FeedError, match="not a whole Parquet file"):
        sf.read_parquet(path)


def example(**features):
    made = tf.train.Example()
    for name, values in features.items():
        kind = {bytes: "bytes_list", float: "float_list", int: "int64_list"}[
            type(values[0]) if values else int
        ]
        getattr(made.features.feature[name], kind).value.extend(values)
    return made.SerializeToString()


def write_records(path, data, compression=None):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in data:
            writer.write(record)


@pytest.mark.parametrize("compression", [None, "GZIP"])
def test_examples_agree_with_tensorflow(dataset, tmp_path, compression):
    rng = np.random.default_rng(0)
    made = [
        example(
            n=[int(rng.integers(-(2**63), 2**63)) >> int(rng.integers(64))],
            floats=rng.normal(size=40).tolist(),
            blob=[rng.bytes(rng.integers(400))],
            tokens=rng.integers(-5, 500, rng.integers(5)).tolist(),
            **({"rare": [1.5]} if number % 7 == 0 else {}),
        )
        for number in range(3000)
    ]
    write_records(tmp_path / "a", made, compression)
    spec = {
        "n": tf.io.FixedLenFeature([], tf.int64),
        "floats": tf.io.FixedLenFeature([8, 5], tf.float32),
        "blob": tf.io.FixedLenFeature([], tf.string),
        "tokens": tf.io.VarLenFeature(tf.int64),
        "rare": tf.io.FixedLenFeature([], tf.float32, -1.0),
    }
    raw = next(iter(tf.data.TFRecordDataset(str(tmp_path / "a"), compression).batch(3000)))
    expected = tf.io.parse_example(raw, spec)
    expected["tokens"] = tf.sparse.to_dense(expected["tokens"])
    (declared,) = dataset(
        sf.read_tfrecord(tmp_path / "a", features=spec), 3000, pad_value=0, workers=0
    )
    for name, values in expected.items():
        np.testing.assert_array_equal(declared[name], values.numpy(), strict=True)
    inferred = columns_of(sf.read_tfrecord(tmp_path / "a", columns=["n", "floats"]))
    np.testing.assert_array_equal(inferred["floats"], declared["floats"].reshape(-1, 40))
    np.testing.assert_array_equal(inferred["n"], declared["n"])
    assert next(iter(dataset(sf.read_tfrecord(tmp_path / "a", raw=True), 3000))).tolist() == made


def test_a_declaration_that_does_not_fit_is_refused(tmp_path):
    write_records(tmp_path / "a", [example(n=[300, 1])])
    for spec, message in [
        (("int64", 3), "hold 2 int64"),
        (str, "hold 2 int64"),
        ("uint8", "holds 300"),
    ]:
        with pytest.raises(sf.FeedError, match=message):
            columns_of(sf.read_tfrecord(tmp_path / "a", features={"n": spec}))


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("fault", ["data", "length", "cut", "foreign", "other kind"])
def test_a_damaged_record_is_reported_with_its_offset_or_skipped_and_counted(
    dataset, tmp_path, fault
):
    made, bad = [example(n=[n]) for n in range(10)], 9 if fault == "cut" else 4
    made[bad] = {"foreign": b"no example", "other kind": example(n=[0.5])}.get(fault, made[bad])
    write_records(tmp_path / "a", made)
    data, offset = bytearray((tmp_path / "a").read_bytes()), bad * (16 + len(made[0]))
    if fault in ("data", "length"):
        data[offset + 14 * (fault == "data")] ^= 1
    (tmp_path / "a").write_bytes(data[: -3 if fault == "cut" else None])
    with pytest.raises(sf.FeedError, match=f"a, offset {offset}: "):
        dataset(sf.read_tfrecord(tmp_path / "a"), 4)
    skipping = dataset(sf.read_tfrecord(tmp_path / "a"), 4, on_error="skip", workers=0)
    assert [n for batch in skipping for n in batch["n"]] == [n for n in range(10) if n != bad]
    assert skipping.stats().skipped == 1


def test_damage_after_indexing_is_found_as_well(tmp_path):
    path = tmp_path / "a"
    write_records(path, [example(n=[1])])
    source, before = sf.read_tfrecord(path), path.stat()
    path.write_bytes(path.read_bytes().replace(b"\x01\x01", b"\x01\x02"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(sf.FeedError, match="fails its checksum"):
        columns_of(source)


def test_an_oversized_record_is_refused_without_reading_it(tmp_path):
    length = struct.pack("<Q", 10**12)
    (tmp_path / "a").write_bytes(length + struct.pack("<I", records.checksum(length)))
    with pytest.raises(sf.FeedError, match=r"256\.0 MB.*offset 0"):
        sf.read_tfrecord(tmp_path / "a")
