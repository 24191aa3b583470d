"""Arrays and frames of any library, and what a model is handed of them."""

import collections
import decimal

import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
import scipy.sparse
from marks import everywhere, linux, unwarned
from models import linear
from support import Pair, columns_of, library, regression, run_script

import keras_sharedfeed as sf

pytestmark = unwarned
X, Y = regression(10)
GAPS = {
    "text": ["a", None, "c"],
    "kind": pa.array(["x", "y", None]).dictionary_encode(),
    "count": [1, None, 3],
    "flag": [True, None, False],
    "price": [decimal.Decimal("1.5"), None, decimal.Decimal(2)],
    "whole": [1, 2, 3],
}


class OnlyArrowStream:
    def __arrow_c_stream__(self, requested_schema=None):
        return pa.table(GAPS).__arrow_c_stream__(requested_schema)


class OnlySlices:
    shape = X.shape

    def __getitem__(self, rows):
        assert type(rows) is slice
        return X[rows]


FRAMES = {
    "pandas": lambda table: table.to_pandas(),
    "nullable": lambda table: table.to_pandas().convert_dtypes(),
    "pandas on Arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "polars": lambda table: library("polars").from_arrow(table),
    "a table": lambda table: table,
    "a record batch": lambda table: table.to_batches()[0],
    "a stream": lambda table: OnlyArrowStream(),
}


@pytest.mark.parametrize("kind", FRAMES)
@pytest.mark.parametrize("transform", [None, dict])
def test_a_frames_missing_values_are_those_of_a_file(dataset, tmp_path, kind, transform):
    pa.parquet.write_table(table := pa.table(GAPS), tmp_path / "rows.parquet")
    expected = columns_of(sf.read_parquet(tmp_path / "rows.parquet"))
    (batch,) = dataset(FRAMES[kind](table), 3, transform=transform, workers=0)
    assert expected["text"].tolist() == ["a", "", "c"]
    assert {name: column.dtype for name, column in batch.items()} == {
        name: column.dtype for name, column in expected.items()
    }
    np.testing.assert_equal(batch, expected)


def test_large_whole_numbers_beside_a_missing_value_are_refused(dataset):
    ids = [2**60 + 1, None]
    for frame in [
        pa.table({"id": ids}),
        *(pd.DataFrame({"id": ids}, dtype=t) for t in ("Int64", "O")),
    ]:
        with pytest.raises(sf.FeedError, match=r"field \['id'\] float.*2\*\*53"):
            dataset(frame, 2)


@pytest.mark.filterwarnings("error::keras_sharedfeed.FeedWarning")
def test_a_transform_gets_missing_text_as_empty_text_with_no_warning(dataset):
    def length(row):
        return len(row["text"]) if isinstance(row["text"], str) else -1

    (batch,) = dataset(pd.DataFrame({"text": ["a", None]}), 2, transform=length, workers=0)
    assert batch.tolist() == [1, 0]


def test_a_frames_lists_can_be_padded(dataset):
    frame = library("polars").DataFrame({"ids": [[1, 2], None, [3]]})
    (batch,) = dataset(frame, 3, pad_value=0, workers=0)
    assert batch["ids"].tolist() == [[1, 2], [0, 0], [3, 0]]


@everywhere
def test_arrays_that_lie_elsewhere_are_read_in_any_order(dataset, tmp_path, options):
    stored = library("zarr").create_array(tmp_path / "x", data=np.tile(X, (9, 1)), chunks=(8, 4))
    for x, y in dataset((stored, np.tile(Y, (9, 1))), 4, shuffle=True, **options):
        np.testing.assert_allclose(x.sum(axis=1, keepdims=True), y, atol=1e-6)


@pytest.mark.parametrize("transform", [None, np.array])
def test_a_shape_and_slices_are_enough(dataset, transform):
    data = dataset(OnlySlices(), 4, transform=transform, workers=0).subset([9, 0, 1, 9, 3, 2])
    np.testing.assert_array_equal(np.concatenate(list(data)), X[[9, 0, 1, 9, 3, 2]])


@everywhere
@pytest.mark.parametrize("form", ["csr_matrix", "csc_array", "dok_matrix"])
def test_a_sparse_matrix_comes_in_sparse_batches(dataset, options, form):
    dense = np.where(X > 0.5, X, 0)
    data = dataset((getattr(scipy.sparse, form)(dense), np.arange(10)), 4, shuffle=True, **options)
    batches = list(data)
    assert [x.shape[0] for x, _ in batches] == [4, 4, 2]
    for x, rows in batches:
        np.testing.assert_array_equal(x.toarray(), dense[rows])


def test_a_transform_gets_a_sparse_row_dense_and_a_shard_its_own_rows(dataset):
    whole = dataset(scipy.sparse.csr_matrix(X), 10, workers=0)
    np.testing.assert_array_equal(*whole.replace(transform=np.negative), -X)
    (part,) = sf.shard(whole, index=1, count=2)
    np.testing.assert_array_equal(part.toarray(), X[5:])


@everywhere
@pytest.mark.parametrize("as_samples", [False, True])
def test_containers_keep_their_types(dataset, options, as_samples):
    def nest(x):
        return Pair(collections.OrderedDict(z=x, a=None), collections.defaultdict(list, b=x))

    (batch,) = dataset([*map(nest, X)] if as_samples else nest(X), 10, **options)
    assert [type(part) for part in (batch, *batch)] == [type(p) for p in (nest(X), *nest(X))]
    assert (list(batch.right), batch.left.default_factory) == (["z", "a"], list)
    np.testing.assert_array_equal(batch.right["z"], X)


def test_a_torch_tensor_may_be_bfloat16_or_need_gradients(dataset):
    torch = library("torch")
    columns = torch.ones(2, 3, dtype=torch.bfloat16), torch.ones(2, requires_grad=True)
    (batch,) = dataset(columns, 2, workers=0)
    assert [(field.dtype.name, field.sum()) for field in batch] == [("bfloat16", 6), ("float32", 2)]


@linux
def test_no_library_is_imported_to_tell_what_a_source_is(tmp_path):
    script = """
        import sys, numpy as np, keras_sharedfeed as sf
        for source in np.ones((4, 2)), [1, 2], {1: 2}.keys():
            sf.SharedQueueDataset(source, 2, workers=0)
        print(*{"pandas", "polars", "pyarrow", "scipy", "torch", "datasets"} & set(sys.modules))
    """
    assert not run_script(tmp_path, script).strip()


def two_inputs():
    inputs = [keras.Input((4,)), keras.Input((4,))]
    (model := keras.Model(inputs, keras.layers.Dense(1)(inputs[0] + inputs[1]))).compile(loss="mse")
    return model


def test_a_list_that_can_be_a_column_is_one_and_the_error_says_to_use_a_tuple(dataset):
    for source in ([X[:2], X[:2]], Y[:2]), ([X, X], [Y, Y]), [X, X]:
        with pytest.raises(ValueError, match=r"2 inputs.*as a tuple: `\(\(a, b\), "):
            two_inputs().predict(dataset(source, 4, workers=0), verbose=0)


@pytest.mark.parametrize("declares", [True, False])
def test_a_model_that_takes_columns_by_name_still_gets_them(dataset, declares):
    class ByName(keras.Model):
        def call(self, columns):
            return columns["b"] - columns["a"]

    inputs = {name: keras.Input((), name=name) for name in "ab"}
    model = keras.Model(inputs, inputs["b"] - inputs["a"]) if declares else ByName()
    frame = pd.DataFrame({"a": [1.0, 2], "b": [5.0, 9]})
    assert model.predict(dataset(frame, 2, workers=0), verbose=0).tolist() == [4, 7]


def test_a_step_that_was_written_for_a_dict_of_columns_still_gets_one(dataset):
    class Stacking(keras.Sequential):
        def predict_step(self, data):
            return self(keras.ops.stack([data[name] for name in "ba"], 1))

    model = Stacking([keras.Input((2,)), keras.layers.Identity()])
    data = dataset(pd.DataFrame({"a": [1.0], "b": [5.0]}), 2, workers=0)
    assert model.predict(data, verbose=0).tolist() == [[5, 1]]


def test_a_frame_with_text_cannot_be_one_matrix(dataset):
    frame = pd.DataFrame(X[:, :3]).assign(town="Oslo")
    with pytest.raises(ValueError, match="one matrix, but column 'town' is str"):
        linear().fit(dataset((frame, Y), 4, workers=0), verbose=0)


@pytest.mark.parametrize("own", ["loss", "compute_loss"])
def test_a_series_of_targets_reaches_the_users_own_code_as_under_stock_keras(dataset, own):
    class Own(keras.Loss):
        def call(self, y_true, y_pred):
            return keras.ops.mean((y_true - y_pred) ** 2)

    class Computing(keras.Sequential):
        def compute_loss(self, x, y, y_pred, *args, **kwargs):
            return keras.ops.mean((y - y_pred) ** 2)

    model, y = linear() if own == "loss" else Computing([linear()]), pd.Series(Y[:, 0])
    model.compile(loss=Own())
    stock = model.evaluate(X, y, batch_size=4, verbose=0)
    assert model.evaluate(dataset((X, y), 4, workers=0), verbose=0) == pytest.approx(stock)


@pytest.mark.parametrize("own", ["call", "predict_step"])
def test_a_series_of_inputs_reaches_the_users_own_code_as_under_stock_keras(dataset, own):
    class Calling(keras.Model):
        def call(self, x):
            return x * 2

    class Stepping(keras.Sequential):
        def predict_step(self, data):
            return data[:, 0]

    model = Calling() if own == "call" else Stepping([keras.Input((1,)), keras.layers.Identity()])
    x = pd.Series(X[:, 0])
    ours = model.predict(dataset(x, 4, workers=0), verbose=0)
    np.testing.assert_array_equal(ours, model.predict(x, 4, verbose=0), strict=True)


def test_a_float64_model_keeps_its_precision(dataset):
    class Exact(keras.Model):
        def predict_step(self, data):
            return data

    data = dataset(np.array([[1 + 1e-12]]), 1, workers=0)
    assert Exact(dtype="float64").predict(data, verbose=0).item() == 1 + 1e-12


@pytest.mark.parametrize("extra", [{}, {"other": X}])
def test_rows_that_are_one_dict_get_the_transform_that_mends_them(dataset, extra):
    rows = library("datasets").Dataset.from_dict({"label": Y, "x": X, **extra})
    inputs = {name: keras.Input((4,), name=name) for name in ["x", *extra]}
    model = keras.Model(inputs, keras.layers.Dense(1)(sum(inputs.values()))) if extra else linear()
    model.compile(loss="mse")
    data = dataset(rows, 4, workers=0)
    with pytest.raises(sf.FeedError, match="needs targets, but each batch is one dict") as caught:
        model.fit(data, verbose=0)
    mended = eval(f"data.replace({str(caught.value).split('`')[1]})")
    expected = model.evaluate({"x": X, **extra} if extra else X, Y, 4, verbose=0)
    assert model.evaluate(mended, verbose=0) == pytest.approx(expected)
