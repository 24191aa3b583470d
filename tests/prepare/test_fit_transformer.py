"""fit_transformer, against scikit-learn on the whole table."""

import pickle
import zlib

import numpy as np
import pandas as pd
import pytest
from marks import unwarned
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.decomposition import PCA, IncrementalPCA
from sklearn.feature_selection import RFE
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, RobustScaler, StandardScaler
from support import ROOT

import keras_sharedfeed as sf


def table(n):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(n, 3)) * [1, 5, 9], columns=list("abc"))
    frame["a"] += np.linspace(0, 100, n)  # so that the first rows are no fair sample
    label = np.where(frame["b"] > 0, "yes", "no")
    frame.loc[::9, "c"] = np.nan
    frame["colour"] = [*rng.choice(["red", "blue"], n - 1), "rare"]
    return frame, label


def by_column(*steps):
    return make_column_transformer(
        (make_pipeline(*steps), list("abc")), (OneHotEncoder(), ["colour"])
    )


@pytest.mark.parametrize(
    "steps",
    [
        (SimpleImputer(strategy="mean"), StandardScaler()),
        (SimpleImputer(strategy="median"), RobustScaler(), PCA(2)),
        (KNNImputer(), StandardScaler(), RFE(LogisticRegression(), n_features_to_select=1)),
        (SimpleImputer(), IncrementalPCA(2, batch_size=500)),
    ],
)
def test_a_csv_that_fits_the_sample_gives_what_scikit_learn_gives(dataset, tmp_path, steps):
    frame, label = table(200)
    frame.assign(label=label).to_csv(tmp_path / "a.csv", index=False)
    source = sf.read_csv(tmp_path / "a.csv", label="label")
    prepare = sf.fit_transformer(by_column(*steps), source)
    ((x, y),) = dataset(source, 200, batch_transform=prepare, workers=0)
    assert x.dtype == "float32"
    np.testing.assert_allclose(x, by_column(*steps).fit_transform(frame, label), atol=1e-4)
    assert np.array(prepare.classes)[y].tolist() == label.tolist()


def test_partial_fit_and_encoders_see_every_row_and_the_rest_a_uniform_sample():
    frame, label = table(300_000)
    steps = make_column_transformer(
        (StandardScaler(), ["a"]), (RobustScaler(), ["a"]), (OneHotEncoder(), ["colour"])
    )
    fitted = sf.fit_transformer(steps, (frame, label), max_rows=2000).transformer
    standard, robust, encoder = (branch for _, branch, _ in fitted.transformers_[:3])
    assert standard.n_samples_seen_ == 300_000
    assert standard.mean_ == pytest.approx(frame["a"].mean())
    assert 0 < abs(robust.center_ - frame["a"].median()) < 4
    assert encoder.categories_[0].tolist() == ["blue", "rare", "red"]
    assert not hasattr(steps, "transformers_")


def test_a_fitted_transformer_is_saved_by_pickle_and_serves_features_alone():
    fitted = sf.fit_transformer(StandardScaler(), np.array([[0.0], [2.0]]))
    stored = (ROOT / "tests/stored/transformer_v1.pickle").read_bytes()
    assert pickle.loads(pickle.dumps(fitted))(np.array([[3.0]])).tolist() == [[2.0]]
    features, labels = pickle.loads(stored)((np.array([[4.0]]), np.array(["b"])))
    assert (features.tolist(), labels.tolist()) == ([[2.0]], [1])


def test_a_stored_transformer_of_version_2_opens_with_its_several_labels():
    fitted = pickle.loads((ROOT / "tests/stored/transformer_v2.pickle").read_bytes())
    features, labels = fitted((np.array([[6.0]]), {"kind": np.array(["b"]), "size": np.array([7])}))
    assert (features.tolist(), labels["kind"], labels["size"]) == ([[2.0]], [1], [7])


def test_what_would_spoil_training_is_said():
    frame, label = table(50)
    with pytest.warns(UserWarning, match="Add an imputer"):
        fitted = sf.fit_transformer(StandardScaler(), (frame[["c"]], label))
    with pytest.raises(sf.FeedError, match="'maybe'"):
        fitted((frame[["c"]][:1], ["maybe"]))
    with pytest.raises(sf.FeedError, match="numbers only"):
        sf.fit_transformer(make_column_transformer(("passthrough", ["colour"])), frame)
    with pytest.raises(sf.FeedError, match="fit and transform"):
        sf.fit_transformer(LogisticRegression(), frame)


@pytest.mark.parametrize("nest", [dict, pd.DataFrame, tuple, list])
def test_each_text_label_among_several_is_encoded(dataset, nest):
    x, text = np.arange(8.0).reshape(4, 2), np.array(["dog", "cat", "dog", "emu"])
    named = {"kind": text, "age": x[:, 0], "size": np.array([*"SLLS"])}
    is_named = nest in (dict, pd.DataFrame)
    labels = nest(named if is_named else named.values())
    prepare = pickle.loads(pickle.dumps(sf.fit_transformer(StandardScaler(), (x, labels))))
    classes = {"kind": ["cat", "dog", "emu"], "age": None, "size": ["L", "S"]}
    assert prepare.classes == (classes if is_named else tuple(classes.values()))
    for _, y in (
        *dataset((x, labels), 4, batch_transform=prepare, workers=0),
        prepare((x, labels)),
    ):
        found = [np.asarray(label).tolist() for label in (y.values() if is_named else y)]
        assert found == [[1, 0, 1, 2], [0, 2, 4, 6], [1, 0, 0, 1]]
    with pytest.raises(sf.FeedError, match="structure that was fitted"):
        prepare((x, text))


def typed_frame():
    days = pd.date_range("2024-03-29", periods=6)
    return pd.DataFrame(
        {
            "float": np.arange(6, dtype="float32"),
            "category": pd.Categorical(["b", "a", None, "b", "c", "a"], [*"cbaz"]),
            "ordered": pd.Categorical([*"LSSMLM"], [*"SML"], ordered=True),
            "codes": pd.Categorical([30, 10, 20, 10, None, 30]),
            "flags": pd.Categorical([True, False, None, True, True, False]),
            "bins": pd.cut([1, 9, 5, np.nan, 12, 2], [0, 4, 10, 20]),
            "object": pd.Series([*"pqpqrp"], dtype=object),
            "string": pd.array(["u", "v", None, "u", "w", "v"], "string"),
            "bool": np.arange(6) % 2 == 0,
            "boolean": pd.array([True, None, False, True, False, False]),
            "Int64": pd.array([1, 2, None, 4, 5, 6]),
            "day": days,
            "zoned": days.tz_localize("Europe/Berlin").where(days.day != 1),
        }
    )


def as_numbers(frame):
    """They depend on each value and on its column's dtype."""

    def numbers(column):
        if column.dtype == "category":
            return column.cat.codes + 100 * column.cat.ordered
        return [-1 if pd.isna(v) else zlib.crc32(str(v).encode()) % 999 for v in column]

    return np.transpose([numbers(column) for _, column in frame.items()])


@unwarned
@pytest.mark.parametrize(
    "selection",
    [
        *({"dtype_include": kind} for kind in ("category", "string", "number", "bool", object)),
        {"dtype_include": ["datetime", "datetimetz", "boolean", "Int64"]},
        {"dtype_exclude": "category"},
        {"dtype_exclude": "number"},
    ],
    ids=str,
)
def test_a_transformer_sees_the_dtypes_of_the_frame(dataset, selection):
    frame = typed_frame()
    branch = FunctionTransformer(as_numbers), make_column_selector(**selection)
    expected = make_column_transformer(branch).fit_transform(frame)
    prepare = sf.fit_transformer(make_column_transformer(branch), (frame, np.arange(6)))
    batches = dataset(frame, 1, batch_transform=prepare, workers=0)
    np.testing.assert_array_equal(np.concatenate(list(batches)), expected)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(prepare))(frame[2:]), expected[2:])


def by_dtype():
    return make_column_transformer(
        (OneHotEncoder(sparse_output=False), make_column_selector(dtype_include="category")),
        (StandardScaler(), make_column_selector(dtype_include="float32")),
    )


@unwarned
def test_categories_are_encoded_in_producers_as_scikit_learn_encodes_them(dataset):
    frame = typed_frame()[["float", "category", "ordered", "object", "day"]]
    data, expected = dataset(frame, 4, workers=1), by_dtype().fit_transform(frame)
    for source in (sf.interleave([frame[:3], frame[3:]]), data):
        prepare = sf.fit_transformer(by_dtype(), source, max_rows=2)
        np.testing.assert_allclose(prepare(frame), expected, atol=1e-6)
    batches = list(data.replace(batch_transform=prepare))
    np.testing.assert_allclose(np.concatenate(batches), expected, atol=1e-6)
    with pytest.raises(ValueError, match=r"unknown categories.*'new'"):
        prepare(frame[:1].assign(category="new"))


@unwarned
def test_missing_values_of_nullable_dtypes_are_imputed():
    frame = pd.DataFrame(
        {"a": pd.array(["x", "y", "y", None], "string"), "b": pd.array([1, 1, 1, None])}
    )
    steps = make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder())
    for fitted_on in (frame, frame.dropna()):
        assert sf.fit_transformer(steps, fitted_on)(frame)[:, 0].tolist() == [1, 0, 0, 0]


def test_a_step_that_takes_no_categories_gets_plain_columns_with_a_warning():
    frame = pd.DataFrame({"a": pd.Categorical([1, 2])})
    with pytest.warns(sf.FeedWarning, match="fitted on plain columns"):
        prepare = sf.fit_transformer(FunctionTransformer(lambda x: x * 2), frame)
    assert prepare(frame).tolist() == [[2], [4]]


def test_a_selector_that_would_drop_a_files_categories_is_refused(tmp_path):
    frame = pd.DataFrame({"n": np.float32([1, 2]), "colour": pd.Categorical(["red", "blue"])})
    frame.to_parquet(tmp_path / "a")
    with pytest.raises(sf.FeedError, match="'onehotencoder' selects no column"):
        sf.fit_transformer(by_dtype(), sf.read_parquet(tmp_path))
    numbers = sf.read_parquet(tmp_path, columns="n")
    assert sf.fit_transformer(by_dtype(), numbers)({"n": [1]}).shape == (1, 1)
