"""Parquet files and folders."""

import datetime
import decimal
import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import columns_of, run_script

import keras_sharedfeed as sf
from keras_sharedfeed.io.tables import parquet

pytestmark = pytest.mark.filterwarnings("error::keras_sharedfeed.FeedWarning", "ignore:Skipped")


@pytest.fixture(params=["read at once", "by footers"])
def either_way(request, monkeypatch):
    if request.param == "by footers":
        monkeypatch.setattr(parquet, "_CHECKED_BYTES", 0)


@pytest.mark.quick
@pytest.mark.parametrize("zipped", [False, True])
def test_parquet_types(tmp_path, either_way, zipped):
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


@pytest.mark.quick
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


def assert_rows(actual, expected):
    np.testing.assert_equal({name: values.tolist() for name, values in actual.items()}, expected)


@pytest.mark.quick
@pytest.mark.parametrize("given", ["folder", "glob", "list", "folders"])
def test_partitions_are_columns_as_pyarrow_reads_them(tmp_path, either_way, given):
    root = tmp_path / "lr=0.1"
    table = pa.table({"x": range(6), "year": [2023, 2024] * 3, "city": ["a/b", "é c", "7"] * 2})
    pq.write_to_dataset(table, root, ["year", "city"])
    (root / "_SUCCESS").touch()
    paths = {"folder": root, "glob": root / "*/*/*.parquet", "folders": sorted(root.glob("y*"))}
    actual = columns_of(sf.read_parquet(paths.get(given) or sorted(root.rglob("*.parquet"))))
    assert_rows(actual, pq.read_table(root).to_pydict())
    assert ([*actual], actual["year"].dtype) == (["x", "year", "city"], "int32")


def test_a_partition_may_be_the_label_the_only_column_or_missing(dataset, tmp_path):
    rows = 300_000
    table = pa.table({"x": np.arange(2 * rows), "part": [1] * rows + [None] * rows})
    pq.write_to_dataset(table, tmp_path, ["part"], min_rows_per_group=rows)
    expected = [1] * rows + [np.nan] * rows
    ((_, label),) = dataset(sf.read_parquet(tmp_path, label="part"), 10**6, workers=1)
    np.testing.assert_array_equal(label, expected)
    np.testing.assert_array_equal(
        columns_of(sf.read_parquet(tmp_path, columns="part"))["part"], expected
    )


def test_a_file_that_lacks_the_label_is_refused(tmp_path):
    pq.write_table(pa.table({"a": [1], "y": [0]}), tmp_path / "0")
    pq.write_table(pa.table({"a": [2]}), tmp_path / "1")
    with pytest.raises(sf.FeedError, match=r"1 lacks one of the columns \['y'\]"):
        sf.read_parquet(tmp_path, label="y")


@pytest.mark.parametrize("group", [3, 300_000])
def test_lists_of_structs_and_maps_are_json_text(tmp_path, either_way, group):
    turns = [[{"role": "é", "n": 1}], None, []] * (group // 3)
    pairs = pa.array([[("k", b"1")]] * group, pa.map_(pa.string(), pa.binary()))
    pq.write_table(pa.table({"turns": turns, "map": pairs}), tmp_path / "a")
    source = sf.read_parquet(tmp_path)
    assert [json.loads(source[n]["turns"]) for n in (-3, -2, -1)] == turns[:3]
    assert json.loads(source[0]["map"]) == [["k", "MQ=="]]


@pytest.mark.parametrize("rows", [100_000, 400_000])
def test_a_long_text_that_many_rows_repeat_is_held_once(tmp_path, rows):
    texts = pa.DictionaryArray.from_arrays(np.arange(rows) % 2, ["x" * 4000, "y"])
    pq.write_table(pa.table({"id": range(rows), "text": texts}), tmp_path / "a", store_schema=False)
    assert int(run_script(tmp_path, "io/tables/parquet_peak_memory.py")) < 150e6


def test_a_column_that_some_files_lack_is_missing_there(tmp_path, either_way):
    pq.write_table(pa.table({"a": [1], "words": [["x"]]}), tmp_path / "0")
    pq.write_table(pa.table({"a": [2], "late": [3]}), tmp_path / "1")
    source = sf.read_parquet(tmp_path)
    (batch,) = sf.SharedQueueDataset(source, 2, pad_value={"words": ""}, workers=0)
    assert_rows(batch, {"a": [1, 2], "words": [["x"], [""]], "late": [np.nan, 3]})


@pytest.mark.parametrize("statistics", [True, False])
@pytest.mark.parametrize(
    "column", [[2**53 + 1, None], [[-(2**53) - 1], [None]], [decimal.Decimal(2**53 + 1)] * 2]
)
def test_ids_that_a_float_would_merge_are_text(tmp_path, either_way, column, statistics):
    table = pa.table({"id": column, "whole": [2**62 + 1, 0], "small": [1, None]})
    pq.write_table(table, tmp_path / "a", write_statistics=statistics)
    assert str(2**53 + 1) in str(sf.read_parquet(tmp_path)[0]["id"])
    actual = columns_of(sf.read_parquet(tmp_path, columns=["whole", "small"]))
    assert_rows(actual, {"whole": [2**62 + 1, 0], "small": [1, np.nan]})


def test_a_column_that_is_not_read_cannot_get_a_file_refused(tmp_path, either_way):
    pairs = pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8()))
    columns = [[1], [datetime.time(12, 30)], pairs, [[{"x": 1}]], [2], [3]]
    pq.write_table(pa.table(columns, ["a", "at", "map", "nested", "b", "b"]), tmp_path / "a")
    actual = columns_of(sf.read_parquet(tmp_path, columns=["a", "at"]))
    assert_rows(actual, {"a": [1], "at": ["12:30:00.000000"]})
    with pytest.raises(sf.FeedError, match="two columns"):
        sf.read_parquet(tmp_path, columns=["b"])


@pytest.mark.parametrize("group", [10_000, 200_000])
def test_a_large_file_is_not_read_before_training(dataset, tmp_path, group):
    """So damage shows only when its rows are due."""
    path, ids = tmp_path / "a", np.arange(600_000)
    vectors = pa.FixedSizeListArray.from_arrays(ids.repeat(2) / 2, 2)
    table = pa.table({"id": ids, "float": ids / 2, "pair": vectors})
    options = {"compression": None, "use_dictionary": False, "write_page_checksum": True}
    pq.write_table(table, path, group, **options)
    data = bytearray(path.read_bytes())
    data[pq.read_metadata(path).row_group(1).column(0).data_page_offset + 500] ^= 1
    path.write_bytes(data)
    source = sf.read_parquet(path)
    batches = iter(dataset(source, group, workers=0))
    assert next(batches)["pair"][3].tolist() == [1.5, 1.5]
    with pytest.raises(sf.FeedError, match=r"a, offset \d+: row group 1 is damaged"):
        next(batches)
    skipping = dataset(source, group, on_error="skip", workers=0)
    found = np.concatenate([batch["id"] for batch in skipping])
    np.testing.assert_array_equal(found, ids[ids // group != 1])
    assert skipping.stats().skipped == group
