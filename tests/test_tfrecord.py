"""TFRecord files, against TensorFlow's own parser."""

import os
import struct

import numpy as np
import pytest
import tensorflow as tf
from support import columns_of

import keras_sharedfeed as sf
from keras_sharedfeed.sources.files import records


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
