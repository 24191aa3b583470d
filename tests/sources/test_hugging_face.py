"""A Hugging Face dataset's batches are those of its rows, by whichever way they are read."""

import numpy as np
import pytest
from marks import everywhere, unwarned
from support import library

import keras_sharedfeed as sf

pytestmark = unwarned
NUMBERS = np.arange(10)
COLUMNS = {
    "small": NUMBERS.astype("uint8"),
    "single": NUMBERS.astype("float32") / 3,
    "double": NUMBERS / 3,
    "flag": NUMBERS % 2 == 0,
    "text": [f"row {n}" for n in NUMBERS],
    "words": [[f"{n}", "b"] for n in NUMBERS],
    "grid": np.arange(60, dtype="int32").reshape(10, 2, 3).tolist(),
}
VIEWS = {
    "plain": lambda rows: rows,
    "numpy": lambda rows: rows.with_format("numpy"),
    "torch": lambda rows: rows.with_format("torch", columns=["double", "grid"]),
    "halves": lambda rows: rows.with_format("numpy", columns=["double"], dtype="float16"),
    "selected": lambda rows: rows.select([7, 1, 3, 3, 9]).class_encode_column("text"),
    "transformed": lambda rows: rows.with_transform(lambda batch: {"small": batch["double"]}),
    "nested": lambda rows: rows.add_column("pair", [{"a": n, "b": None} for n in range(10)]),
    "empty": lambda rows: rows.add_column("none", [[]] * 10),
}


def rows_of(columns):
    return library("datasets").Dataset.from_dict(columns)


def dtypes(batch):
    return [(name, getattr(field, "dtype", None)) for name, field in batch.items()]


def assert_batches_are_those_of_the_rows(dataset, rows, **options):
    ours, expected = dataset(rows, 4, shuffle=True, **options), [*map(dict, rows)]
    for batch, stacked in zip(ours, dataset(expected, 4, shuffle=True, workers=0), strict=True):
        np.testing.assert_equal(batch, stacked)
        assert dtypes(batch) == dtypes(stacked)


@pytest.mark.parametrize("view", VIEWS)
def test_each_format_keeps_its_values_and_dtypes(dataset, view):
    assert_batches_are_those_of_the_rows(dataset, VIEWS[view](rows_of(COLUMNS)), workers=0)


@everywhere
def test_a_stored_dataset_is_read_anywhere(dataset, tmp_path, options):
    rows_of(COLUMNS).save_to_disk(tmp_path, num_shards=3)
    stored = library("datasets").load_from_disk(tmp_path)
    assert_batches_are_those_of_the_rows(dataset, stored, **options)


@pytest.mark.parametrize(
    ("column", "cause"),
    [([1, None], "one structure"), ([[1], [2, 3]], "pad_value"), ([[1], None], "one structure")],
)
def test_a_row_that_does_not_fit_is_named(dataset, column, cause):
    with pytest.raises(sf.FeedError, match=cause) as caught:
        list(dataset(rows_of({"a": [0, 1], "b": column}), 2, workers=0))
    assert "sample 1" in str(caught.value)


def test_a_dict_of_splits_is_told_from_a_dict_of_columns(dataset):
    datasets, rows = library("datasets"), rows_of({"a": [0, 1]})
    uneven = datasets.DatasetDict(train=rows, test=rows.select([0]))
    for splits in uneven, datasets.IterableDatasetDict(train=rows.to_iterable_dataset()):
        with pytest.raises(ValueError, match=r"Pass one of them, as in `source\['train'\]`"):
            dataset(splits, 2)
    with pytest.raises(ValueError, match="holds the splits"):
        dataset(datasets.DatasetDict(left=rows, right=rows), 2)
    (batch,) = dataset({"left": rows, "right": rows}, 2, workers=0)
    np.testing.assert_equal(batch, {"left": {"a": [0, 1]}, "right": {"a": [0, 1]}})
