"""A folder is read whole, or refused with the glob to use. And compressed files."""

import re
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from marks import unwarned
from support import columns_of

import keras_sharedfeed as sf

pytestmark = unwarned


def ids(source):
    return columns_of(source)["id"].tolist()


def records(folder, rows):
    (path,) = sf.write_shards({"id": np.array(rows)}, folder / ".made", 1, overwrite=True)
    return Path(path).read_bytes()


def fill(folder, *names):
    """Each file has one row, whose id is its place among `names`."""
    for number, name in enumerate(names):
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        frame = pd.DataFrame({"id": [number]})
        if ".parquet" in name:
            frame.to_parquet(path)
        elif ".json" in name:
            frame.to_json(path, orient="records", lines=True)
        else:
            frame.to_csv(path, index=False)
    return folder


def advised(read, folder, message):
    """What the glob reads that the error advises."""
    with pytest.raises(sf.FeedError, match=message) as refusal:
        read(folder)
    return ids(read(re.search(r"glob .*?such as '(.*?)'", str(refusal.value))[1]))


@pytest.mark.parametrize("other", ["test", "extra"])
def test_the_splits_of_tensorflow_datasets_are_not_mixed(tmp_path, other):
    (folder := tmp_path / "mnist").mkdir()
    for name in ("dataset_info.json", "features.json", "label.labels.txt"):
        (folder / name).write_text("{}")
    for n in range(2):
        (folder / f"mnist-train.tfrecord-{n:05}-of-00002").write_bytes(records(tmp_path, [n]))
    assert ids(sf.read_tfrecord(folder)) == [0, 1]
    (folder / f"mnist-{other}.tfrecord-00000-of-00001").write_bytes(records(tmp_path, [9]))
    assert advised(sf.read_tfrecord, folder, "several splits") == [0, 1]


@pytest.mark.parametrize(
    "names",
    [
        ["train.csv", "test.csv"],
        ["data/train-00000-of-00001.csv", "data/validation-00000-of-00001.csv"],
        ["Training/part.csv", "Testing/part.csv"],
    ],
)
def test_splits_that_files_or_folders_are_named_for_are_not_mixed(tmp_path, names):
    assert advised(sf.read_csv, fill(tmp_path, *names), "several splits") == [0]
    assert sorted(ids(sf.read_csv(tmp_path / "**/*"))) == [0, 1]


def test_a_split_that_is_a_partition_becomes_a_column(tmp_path):
    fill(tmp_path, "split=test/a.parquet", "split=train/a.parquet")
    assert columns_of(sf.read_parquet(tmp_path))["split"].tolist() == ["test", "train"]


@pytest.mark.parametrize("log", ["_delta_log/0.json", ".hoodie/x", "metadata/v1.metadata.json"])
def test_a_table_whose_log_names_its_current_files_is_refused(tmp_path, log):
    fill(tmp_path, "deleted.parquet", "current.parquet", log)
    with pytest.raises(sf.FeedError, match=r"whose log.*Pass a list"):
        sf.read_parquet(tmp_path)
    assert ids(sf.read_parquet([tmp_path / "current.parquet"])) == [1]


def test_a_folder_that_spark_wrote(tmp_path):
    fill(tmp_path, "part-0.parquet", "part-1.parquet", "_temporary/part-2.parquet")
    for name in ("_SUCCESS", "_metadata", ".part-0.parquet.crc"):
        (tmp_path / name).touch()
    assert ids(sf.read_parquet(tmp_path)) == [0, 1]


def test_files_beside_subfolders_of_more_are_all_read_without_their_descriptions(tmp_path):
    fill(tmp_path, "0.csv", "b/1.csv", "b/c/2.tsv", "README.txt", "LICENSE", "b/schema.json")
    assert ids(sf.read_csv(tmp_path)) == [0, 1, 2]


@pytest.mark.parametrize(
    ("read", "names"),
    [
        (sf.read_csv, ["a.csv", "license.csv", "licenses.csv", "readme_scores.csv"]),
        (sf.read_csv, ["a.txt", "license_plates.txt"]),
        (sf.read_parquet, ["a.parquet", "license_plates.parquet"]),
        (sf.read_jsonl, ["a.json", "licenses.json"]),
        (sf.read_csv, ["a.log", "a.log.1"]),
    ],
)
def test_a_table_whose_name_is_like_a_descriptions_is_read(tmp_path, read, names):
    assert ids(read(fill(tmp_path, *names, "LICENSE-MIT", "README"))) == [*range(len(names))]


def test_a_folder_with_no_table_of_the_readers_format_is_refused(tmp_path):
    with pytest.raises(sf.FeedError, match="No local file matches"):
        sf.read_csv(fill(tmp_path, "README"))
    with pytest.raises(sf.FeedError, match=r"holds 'a\.jsonl', which may be no csv table"):
        sf.read_csv(fill(tmp_path, "a.jsonl"))


@pytest.mark.parametrize(
    ("read", "names"),
    [
        (sf.read_csv, ["a.csv", "b.parquet"]),
        (sf.read_csv, ["a.csv", "notes.txt"]),
        (sf.read_csv, ["a.txt", "b.jsonl"]),
        (sf.read_jsonl, ["b/a.jsonl", "meta.json"]),
        (sf.read_jsonl, ["a.jsonl", "more.txt"]),
    ],
)
def test_a_folder_with_tables_of_two_kinds_is_refused(tmp_path, read, names):
    assert advised(read, fill(tmp_path, *names), "is read whole") == [0]


@pytest.mark.parametrize("level", [1, 2, 6, 9])
def test_zlib_records(tmp_path, level):
    (tmp_path / "a").write_bytes(zlib.compress(records(tmp_path, [1, 2, 3]), level))
    assert ids(sf.read_tfrecord(tmp_path / "a")) == [1, 2, 3]


def test_a_table_that_begins_like_zlib_is_text(tmp_path):
    (tmp_path / "a.csv").write_text("x^2,id\n4,2\n")
    assert ids(sf.read_csv(tmp_path / "a.csv")) == [2]


def test_zlib_records_that_are_cut_short_are_refused(tmp_path):
    (tmp_path / "a").write_bytes(zlib.compress(records(tmp_path, range(500)))[:-50])
    with pytest.raises(sf.FeedError, match="a damaged zlib file"):
        sf.read_tfrecord(tmp_path / "a")


def test_a_zip_file_that_has_lost_bytes_is_refused(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.csv", "id\n" + "1\n" * 100)
    path.write_bytes(path.read_bytes()[:50] + path.read_bytes()[55:])
    with pytest.raises(sf.FeedError, match=r"a\.zip is an unusable zip file"):
        sf.read_csv(path)
