"""Parquet files and folders."""

import gzip

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import keras_sharedfeed as sf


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
