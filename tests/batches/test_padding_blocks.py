"""Columns that are padded a batch at a time come out as their samples would, one by one."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import library

import keras_sharedfeed as sf
from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.collate import Padder

LENGTHS = [3, 1, 0, 5, 2, 2, 2, 2, 1, 0, 0, 0, 0]
COLUMNS = {
    "tokens": [[*range(n)] for n in LENGTHS],
    "words": [["a", "b", "c", "d", "e"][:n] for n in LENGTHS],
    "pair": [[0.5, n] for n in LENGTHS],
    "text": [str(n) for n in LENGTHS],
    "label": LENGTHS,
}
FILLS = {"tokens": -1, "words": "", "pair": 0}


def described(data):
    leaves = (leaf for batch in data for leaf in trees.flatten(batch)[1])
    return [(leaf.dtype, leaf.shape, leaf.tolist()) for leaf in leaves]


@pytest.fixture(params=["parquet", "hugging face"])
def source(request, tmp_path):
    if request.param == "hugging face":
        return library("datasets").Dataset.from_dict(COLUMNS).select(range(12))
    pq.write_table(pa.table(COLUMNS), tmp_path / "rows.parquet", 5)
    return sf.read_parquet(tmp_path / "rows.parquet")


@pytest.mark.parametrize("multiple", [1, 4])
def test_ragged_columns_are_padded_without_a_loop_over_samples(
    dataset, source, multiple, monkeypatch
):
    options = {"pad_value": FILLS, "pad_to_multiple": multiple, "workers": 0, "shuffle": False}
    one_by_one = described(dataset(source, 4, transform=lambda sample: sample, **options))
    stock, blocks = Padder.whole, []
    monkeypatch.setattr(Padder, "whole", lambda *a: blocks.append(stock(*a)) or blocks[-1])
    assert described(dataset(source, 4, **options)) == one_by_one
    assert len(blocks) >= 3 and all(blocks)


def test_a_ragged_column_with_no_pad_value_is_an_error_that_names_a_sample(dataset, source):
    with pytest.raises(ValueError, match=r"\['words'\] is \(1,\) in .*Pass a pad_value"):
        list(dataset(source, 4, pad_value={"tokens": 0}, workers=0, shuffle=False))
