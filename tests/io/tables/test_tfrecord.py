"""TFRecord files, against TensorFlow's own parser."""

import os
import struct

import numpy as np
import pytest
import tensorflow as tf
from support import columns_of

import keras_sharedfeed as sf
from keras_sharedfeed.io.tables import tfrecord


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


@pytest.mark.quick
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
    (tmp_path / "a").write_bytes(length + struct.pack("<I", tfrecord.checksum(length)))
    with pytest.raises(sf.FeedError, match=r"256\.0 MB.*offset 0"):
        sf.read_tfrecord(tmp_path / "a")


def random_spec(rng, kind):
    """And what draws a record's values for it: None for no feature at all."""
    dtype, fill = {int: (tf.int64, -7), float: (tf.float32, 0.5), bytes: (tf.string, "?")}[kind]
    value = {
        int: lambda: int(rng.integers(-(2**63), 2**63)) >> int(rng.integers(64)),
        float: lambda: float(rng.normal()),
        bytes: lambda: rng.bytes(rng.choice([0, 3, 200])),
    }[kind]
    shape, share = [[], [1], [3], [2, 2]][rng.integers(4)], rng.choice([0, 0.5, 1])
    size, form = int(np.prod(shape)), rng.integers(4)
    spec = [
        tf.io.FixedLenFeature(shape, dtype),
        tf.io.FixedLenFeature(shape, dtype, np.full(shape, fill).tolist()),
        tf.io.FixedLenSequenceFeature(shape, dtype, True, fill if rng.random() < 0.5 else None),
        tf.io.VarLenFeature(dtype),
    ][form]

    def draw():
        if form and rng.random() >= share:
            return None
        return [value() for _ in range(size * (rng.integers(1, 4) if form > 1 else 1))]

    return spec, draw


@pytest.mark.parametrize("seed", range(60))
def test_any_examples_read_as_tensorflow_parses_them(dataset, tmp_path, seed):
    rng = np.random.default_rng(seed)
    names = [f"{'long/' * rng.choice([0, 30])}{n}" for n in range(rng.integers(1, 7))]
    drawn = {name: random_spec(rng, rng.choice([int, float, bytes])) for name in names}
    spec = {name: own for name, (own, _) in drawn.items()}

    def record():
        made = tf.train.Example.FromString(
            example(**{name: values for name, (_, draw) in drawn.items() if (values := draw())})
        )
        for name in names:
            if rng.random() < 0.3:
                made.features.feature.get_or_create(name)  # with no list, if it is new
        return made.SerializeToString() + example(
            other=[rng.choice([1, 0.5, b""][: 1 + seed % 2]).item()]
        )

    made = [
        record() + (record() if rng.random() < 0.2 else b"") for _ in range(rng.choice([3, 150]))
    ]
    write_records(tmp_path / "a", made, rng.choice(["", "GZIP", "ZLIB"]).item())
    source, expected = (
        sf.read_tfrecord(tmp_path / "a", features=spec),
        tf.io.parse_example(made, spec),
    )
    sparse = [name for name, own in spec.items() if type(own) is tf.io.VarLenFeature]
    dense = {name: own for name, own in spec.items() if name not in sparse}
    for name, row in zip(sparse * len(made), np.repeat(range(len(made)), len(sparse)), strict=True):
        wanted = expected[name].values.numpy()[expected[name].indices.numpy()[:, 0] == row]
        np.testing.assert_array_equal(source.sample(row)[name], wanted, strict=True)
    if dense:
        (batch,) = dataset(sf.read_tfrecord(tmp_path / "a", features=dense), 200, workers=0)
        for name in dense:
            np.testing.assert_array_equal(batch[name], expected[name].numpy(), strict=True)


def test_the_context_of_a_sequence_example_is_read(tmp_path):
    made = tf.train.SequenceExample.FromString(example(n=[5]))
    made.feature_lists.feature_list["steps"].feature.add().float_list.value.append(0.5)
    write_records(tmp_path / "a", [made.SerializeToString()] * 2)
    with pytest.raises(sf.FeedError, match=r"only the context.*columns="):
        sf.read_tfrecord(tmp_path / "a")
    assert columns_of(sf.read_tfrecord(tmp_path / "a", columns="n"))["n"].tolist() == [5, 5]


def test_partitions_that_would_vanish_are_refused(tmp_path):
    (tmp_path / "year=2024").mkdir()
    write_records(tmp_path / "year=2024/a", [example(n=[1])])
    with pytest.raises(sf.FeedError, match=r"named by \['year'\].*columns="):
        sf.read_tfrecord(tmp_path)


def test_a_tail_of_zeros_is_refused_without_a_checksum_for_each_byte(tmp_path, monkeypatch):
    write_records(path := tmp_path / "a", [example(n=[1])])
    path.write_bytes(path.read_bytes() + bytes(4 * 10**6))
    sums, checksum = [], tfrecord.checksum
    monkeypatch.setattr(tfrecord, "checksum", lambda data: sums.append(1) or checksum(data))
    with pytest.raises(sf.FeedError, match=r"a, offset \d+: the record is cut short"):
        columns_of(sf.read_tfrecord(path))
    assert len(sums) < 1000


def test_a_record_without_a_bytes_feature_names_the_remedies(dataset, tmp_path):
    write_records(tmp_path / "a", [example(n=[0]), example(n=[1], text=[b"x"])])
    source = sf.read_tfrecord(tmp_path / "a")
    with pytest.raises(sf.FeedError, match=r"'text'.*pad_value.*default"):
        columns_of(source)
    (batch,) = dataset(source, 2, pad_value={"text": b""}, workers=0)
    assert batch["text"].tolist() == [[b""], [b"x"]]


@pytest.mark.parametrize("records", [1, 200])
def test_no_bytes_can_crash_or_hang_the_parser(tmp_path, records):
    rng, good = np.random.default_rng(0), example(n=[300, 1], x=[0.5], text=[b"abc"])
    for number in range(40):
        bad = bytearray(good)
        at = rng.integers(len(good))
        bad[at : at + 1] = [rng.bytes(1), b"\xff" * 8 + b"\x7f", b"\xff" * 10][number % 3]
        write_records(path := tmp_path / str(number), [good] * records + [bytes(bad)])
        source = sf.read_tfrecord(path, columns=["x"])
        assert len(source) == records + 1
        assert np.ravel(source.sample(0)["x"]).tolist() == [0.5]
