"""write_shards."""

import os
import signal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from marks import unwarned
from support import ROOT, columns_of, run_script

import keras_sharedfeed as sf

READERS = {"tfrecord": sf.read_tfrecord, "parquet": sf.read_parquet}


def samples():
    for n in range(7):
        yield (
            {"image": np.full((2, 3), n, "uint8"), "word": "é" * n, "tokens": [n] * (n % 3)},
            n / 2,
        )


def assert_samples(folder, format):
    declared = {"features": {"image": ("uint8", (2, 3)), "word": str, "tokens": "int64"}}
    source = READERS[format](folder, label="label", **(declared if format == "tfrecord" else {}))
    ((features, label),) = sf.SharedQueueDataset(
        source, 7, pad_value=({"tokens": -1}, None), workers=0
    )
    assert sorted(label) == [n / 2 for n in range(7)]
    for row, n in enumerate((2 * label).astype(int)):
        np.testing.assert_array_equal(
            features["image"][row], np.full((2, 3), n, "uint8"), strict=True
        )
        assert features["word"][row] == "é" * n
        assert features["tokens"][row].tolist() == [n] * (n % 3) + [-1] * (2 - n % 3)


@pytest.mark.parametrize("format", READERS)
def test_a_stream_comes_back_as_it_was_written(tmp_path, format, capsys):
    assert (
        len(sf.write_shards(samples, tmp_path, 3, format=format)) == len(os.listdir(tmp_path)) == 3
    )
    assert "7 samples" in capsys.readouterr().err
    assert_samples(tmp_path, format)


@pytest.mark.parametrize("format", READERS)
def test_shards_of_version_1_open(format):
    assert_samples(ROOT / f"tests/stored/shards_v1/{format}", format)


def test_tensorflow_reads_the_shards_of_a_dataset_with_its_transform(tmp_path):
    import tensorflow as tf

    data = sf.SharedQueueDataset(
        (np.arange(5.0), -np.arange(5)),
        2,
        transform=lambda s: (s[0] * 2, s[1]),
        drop_remainder=True,
    )
    spec = {
        "x": tf.io.FixedLenFeature([], tf.float32),
        "label": tf.io.FixedLenFeature([], tf.int64),
    }
    records = tf.data.TFRecordDataset(sf.write_shards(data, tmp_path, 1)).batch(9)
    parsed = tf.io.parse_example(next(iter(records)), spec)
    assert parsed["x"].numpy().tolist() == [0, 2, 4, 6, 8]
    assert parsed["label"].numpy().tolist() == [0, -1, -2, -3, -4]


@pytest.fixture(scope="module")
def tf_data():
    """Sixteen samples each, of which the first values are 0 to 15."""
    import tensorflow as tf

    data, x = tf.data.Dataset, np.arange(16)[:, None].repeat(3, axis=1)
    rows = data.from_tensor_slices(x)
    fours = rows.batch(4, drop_remainder=True)
    uneven = data.range(16).map(lambda n: tf.fill([n % 2 + 1], n))
    ragged = data.from_tensor_slices(tf.ragged.constant([[n] * (n % 3 + 1) for n in range(16)]))
    windows = data.range(18).window(3, 1, 1, True).flat_map(lambda window: window.batch(3, True))
    starts = data.range(0, 16, 4)

    def generated(items, shape):
        signature = tf.TensorSpec(shape, tf.int64)
        return data.from_generator(lambda: iter(items), output_signature=signature)

    told = {
        "samples": rows.map(abs).shuffle(4),
        "batch": rows.batch(5),
        "static": fours,
        "steps after": fours.map(abs).cache().shuffle(4).repeat().take(4).prefetch(1),
        "parallel": rows.batch(4, True, num_parallel_calls=2).with_options(tf.data.Options()),
        "padded": uneven.padded_batch(4, drop_remainder=True),
        "rebatched": fours.rebatch(8, drop_remainder=True),
        "buckets": uneven.bucket_by_sequence_length(tf.size, [2], [4, 4], drop_remainder=True),
        "unbatched": uneven.padded_batch(4).unbatch(),
        "ragged rows": ragged.prefetch(1),
        "ragged batches": ragged.ragged_batch(4, drop_remainder=True),
        "zipped": data.zip(data.counter(), fours).map(lambda _, batch: batch),
        "joined": fours.take(1).concatenate(fours.skip(1)),
        "sampled": data.sample_from_datasets([fours.take(1), fours.skip(1)]),
        "inner batch": data.range(2).interleave(lambda n: rows.shard(2, n).batch(4, True)),
        "inner samples": fours.flat_map(data.from_tensor_slices),
        "no shape": fours.map(lambda batch: tf.numpy_function(abs, [batch], tf.int64)),
        "version 1": tf.compat.v1.data.Dataset.from_tensor_slices(x).batch(4, True),
        "interleave": sf.interleave([fours.take(1), fours.skip(1)]),
        "said to be samples": uneven.batch(1),
        "said to be batches": generated(x.reshape(4, 4, 3), (4, 3)).unbatch(),
    }
    guessed = {
        "lengths": (uneven.prefetch(1), "one sample"),
        "loaded": (
            starts.map(lambda n: (tf.constant(x)[n : n + 4], tf.range(n, n + 4))),
            "a batch",
        ),
        "windows": (windows, "one sample"),
        "reduced": (rows.batch(1, True).map(lambda batch: batch[0]), "one sample"),
        "generator": (generated(x, (3,)), "one sample"),
        "generated batches": (generated(x.reshape(4, 4, 3), (None, 3)), "a batch"),
    }
    return told, guessed


def first_values(source, folder):
    import pyarrow.parquet as pq

    (path,) = sf.write_shards(source, folder, 1, format="parquet")
    return sorted(row[0] for row in pq.read_table(path)["x"].to_pylist())


@unwarned
def test_a_tf_dataset_is_written_by_the_sample_however_it_is_batched(tf_data, tmp_path):
    for name, source in tf_data[0].items():
        assert first_values(source, tmp_path / name) == [*range(16)], name


def test_a_tf_dataset_that_may_be_batched_is_refused_until_it_says(tf_data, tmp_path):
    for name, (source, items) in tf_data[1].items():
        with pytest.raises(sf.FeedError, match=r"\.unbatch\(\).*\.batch\(1\)"):
            sf.write_shards(source, tmp_path / name, 1)
        settled = source.unbatch() if "batch" in items else source.batch(1)
        assert first_values(settled, tmp_path / name) == [*range(16)], name


@pytest.mark.parametrize("values", [[1.7e9 + 1, 1.7e9 + 2, 1.7e9 + 3], [48.85837, 48.858371]])
def test_floats_that_float32_would_spoil_need_a_format(tmp_path, values):
    rows = {"at": np.array(values)}
    with pytest.raises(sf.FeedError, match=r"'at'.*format=.parquet.*format=.tfrecord"):
        sf.write_shards(rows, tmp_path, 1)
    sf.write_shards(rows, tmp_path, 1, format="tfrecord")
    assert columns_of(sf.read_tfrecord(tmp_path))["at"].tolist() == np.float32(values).tolist()


def test_a_transformer_is_fitted_on_the_rows_of_static_batches(tf_data):
    from sklearn.preprocessing import StandardScaler

    fitted = sf.fit_transformer(StandardScaler(), tf_data[0]["static"])
    assert fitted.transformer.mean_.tolist() == [7.5] * 3


def test_an_interleave_of_batches_and_samples_is_refused(tf_data, tmp_path):
    with pytest.raises(ValueError, match="source 1 gives batches"):
        sf.write_shards(sf.interleave([[1], tf_data[0]["static"]]), tmp_path, 1)


@settings(max_examples=30)
@given(
    labels=st.lists(st.sampled_from("aaabbcd"), min_size=1, max_size=120), count=st.integers(1, 7)
)
def test_sizes_and_class_counts_differ_by_one_at_most(tmp_path_factory, labels, count):
    import pyarrow.parquet as pq

    folder, source = tmp_path_factory.mktemp("shards"), (np.arange(len(labels)), labels)
    paths = sf.write_shards(source, folder, count, stratify=True, format="parquet")
    shards = [pq.read_table(path).to_pydict() for path in paths]
    assert sorted((x, y) for s in shards for x, y in zip(s["x"], s["label"], strict=True)) == list(
        enumerate(labels)
    )
    assert np.ptp([len(shard["x"]) for shard in shards]) <= 1
    for label in set(labels):
        assert np.ptp([shard["label"].count(label) for shard in shards]) <= 1


def test_shards_are_replaced_only_when_asked_and_only_by_complete_ones(tmp_path):
    def failing():
        yield from range(100)
        raise OSError("the disk")

    (tmp_path / "notes").mkdir()
    sf.write_shards([1, 2, 3], tmp_path, 3)
    with pytest.raises(sf.FeedError, match="overwrite=True"):
        sf.write_shards([4], tmp_path, 1)
    with pytest.raises(OSError, match="the disk"):
        sf.write_shards(failing, tmp_path, 2, overwrite=True)
    assert columns_of(sf.read_tfrecord(tmp_path))["x"].tolist() == [1, 2, 3]
    sf.write_shards([4], tmp_path, 1, overwrite=True)
    assert sorted(os.listdir(tmp_path)) == ["notes", "shard-00000-of-00001.tfrecord"]


@pytest.mark.linux
def test_a_killed_run_leaves_nothing_that_looks_complete(tmp_path):
    run_script(tmp_path, "prepare/killed_writer.py", status=-signal.SIGKILL)
    with pytest.raises(sf.FeedError, match="No local file matches"):
        sf.read_tfrecord(tmp_path / "out")
    os.remove(sf.write_shards([1, 2], tmp_path / "out", 2)[1])
    with pytest.raises(sf.FeedError, match="1 of 2 shards"):
        sf.read_tfrecord(tmp_path / "out")


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ([1], {"num_shards": 0}, "num_shards=0"),
        ([1], {"format": "csv"}, "'tfrecord' or 'parquet'"),
        ([], {}, "is empty"),
        ([1], {"stratify": True}, r"\(features, label\)"),
        ([{"a": 1}], {"stratify": "b"}, "no column 'b'"),
        ([1e300], {}, 'format="parquet"'),
        ([1, 2.5], {}, "agree in dtype"),
        ([1] * 16 + [2.5], {}, "agree in dtype"),
    ],
)
def test_what_cannot_be_written_is_refused_and_leaves_no_file(tmp_path, source, options, message):
    with pytest.raises(sf.FeedError, match=message):
        sf.write_shards(source, tmp_path, **{"num_shards": 1, **options})
    assert not os.listdir(tmp_path)
