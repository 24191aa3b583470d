"""fit_transformer, against scikit-learn on the whole table."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA, IncrementalPCA
from sklearn.feature_selection import RFE
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, RobustScaler, StandardScaler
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


def test_it_is_saved_by_pickle_and_serves_features_alone():
    fitted = sf.fit_transformer(StandardScaler(), np.array([[0.0], [2.0]]))
    stored = (ROOT / "tests/stored/transformer_v1.pickle").read_bytes()
    assert pickle.loads(pickle.dumps(fitted))(np.array([[3.0]])).tolist() == [[2.0]]
    features, labels = pickle.loads(stored)((np.array([[4.0]]), np.array(["b"])))
    assert (features.tolist(), labels.tolist()) == ([[2.0]], [1])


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
