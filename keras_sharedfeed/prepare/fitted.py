"""A fitted scikit-learn transformer, as a `batch_transform`.

It gives the columns of a batch, which are plain arrays, the dtypes of the user's frame again, and
turns text labels into class numbers.
"""

import contextlib
from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.batches.composite import Foreign
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.sources.interleaved import Interleaved
from keras_sharedfeed.sources.mixed import Mixed
from keras_sharedfeed.sources.source import Source

Dtypes: TypeAlias = Mapping[Hashable, Foreign]  # These are pandas's dtypes, by the column's name.

# A text label's sorted values, None for any other label, and for several labels a nest of those
Classes: TypeAlias = "list[str | bytes] | Mapping[object, Classes] | tuple[Classes, ...] | None"

_MOST_CLASSES = 100_000

VERSION = 2


def dtypes_of(source: Source) -> Dtypes:
    """Returns the dtypes of those of its features that come from pandas."""
    if isinstance(source, Interleaved | Mixed):
        first, *others = map(dtypes_of, source.sources)
        return {
            name: dtype
            for name, dtype in first.items()
            if all(name in other and other[name] == dtype for other in others)
        }
    if (layout := source.layout()) is None:
        return {}
    nest = trees.unflatten(layout.tree, [*map(layout.dtypes.get, trees.paths(layout.tree))])
    features = nest[0] if isinstance(nest, tuple) else nest
    columns = features.items() if isinstance(features, Mapping) else ()
    return {name: dtype for name, dtype in columns if hasattr(dtype, "kind")}


def restored(column: Foreign, dtype: Foreign) -> Foreign:
    """No value is lost: a column that does not fit the dtype stays as it is."""
    if isinstance(dtype, pd.CategoricalDtype):
        return _categorical(column, dtype)
    if dtype is None or (isinstance(dtype, np.dtype) and dtype.kind != "O"):
        return column
    series = pd.Series(column, dtype=column.dtype, copy=False)
    with contextlib.suppress(TypeError, ValueError):
        return series.astype(dtype)
    return column


def without_na(dtypes: Dtypes) -> Dtypes | None:
    """Many of scikit-learn's steps take NaN, but not `pd.NA`. None if no column can hold that."""
    nullable = [name for name, dtype in dtypes.items() if getattr(dtype, "na_value", 0) is pd.NA]
    text = np.dtype(object)
    with contextlib.suppress(TypeError):  # That fails before pandas 2.3.
        text = pd.StringDtype(na_value=np.nan)
    changed = {name: text if dtypes[name].type is str else None for name in nullable}
    return {**dtypes, **changed} if changed else None


def _categorical(column: Foreign, dtype: Foreign) -> Foreign:
    """A new value becomes a last category, so that an encoder does not take it for missing."""
    codes, found = pd.factorize(column)
    categories = dtype.categories
    places = categories.get_indexer(found)
    if (places < 0).any():
        # In a batch an interval is text, and a missing value makes its ends float, and True 1.0.
        with_gap = pd.Categorical.from_codes([*range(len(categories)), -1], dtype=dtype)
        pairs = enumerate(zip(categories, np.asarray(with_gap), strict=False))
        known = {key: n for n, (one, other) in pairs for key in (str(other), str(one), one)}
        new = [value for value in pd.Index(found) if value not in known]
        known |= {value: n for n, value in enumerate(new, len(categories))}
        places = [known[value] for value in pd.Index(found)]
        categories = categories.append(pd.Index(new)) if new else categories
    dtype = dtype if categories is dtype.categories else type(dtype)(categories, dtype.ordered)
    return pd.Categorical.from_codes(np.append(places, -1).astype(int)[codes], dtype=dtype)


class ClassFinder:
    """Collects the values of text labels."""

    def __init__(self) -> None:
        self._tree: trees.Tree = None
        self._found: list[set[str | bytes]] = []

    def add(self, labels: object) -> None:
        self._tree, columns = trees.flatten(labels)
        self._found = self._found or [set() for _ in columns]
        for found, column in zip(self._found, columns, strict=True):
            if column.size and isinstance(column.flat[0], str | bytes):
                found.update(column.flat)
            if len(found) > _MOST_CLASSES:
                raise BadValue(
                    f"Text labels are classes, but one has over {_MOST_CLASSES:,} values. Make it "
                    "a feature, or leave it out."
                )

    def classes(self) -> Classes:
        each = [sorted(found) or None for found in self._found]
        classes: Classes = trees.unflatten(self._tree, each) if any(each) else None
        return classes


def encoded(labels: object, classes: Classes) -> object:
    if classes is None:
        return labels
    if isinstance(classes, list):
        return _places(labels, classes)
    if isinstance(labels, list):
        labels = tuple(labels)
    elif isinstance(labels, pd.DataFrame):
        labels = dict(labels.items())
    tree, columns = trees.flatten(labels, lists_are_leaves=True)
    fitted, each = trees.flatten(classes, lists_are_leaves=True)
    by_path, paths = dict(zip(trees.paths(fitted), each, strict=True)), trees.paths(tree)
    if missing := [path for path in by_path if path not in paths]:
        raise BadValue(
            f"Labels must have the structure that was fitted, but {trees.sketch(tree)} has no "
            f"{missing[0]}. Pass all of the labels, or features alone."
        )
    return trees.unflatten(tree, [*map(encoded, columns, map(by_path.get, paths))])


def _places(labels: object, classes: list[str | bytes]) -> Array:
    values = np.asarray(labels, object)
    places: Array = pd.Index(classes).get_indexer(values.ravel()).reshape(values.shape)
    if (places < 0).any():
        raise BadValue(
            f"The label {values[places < 0][0]!r} was not among those fitted, "
            f"{classes!r:.300}. Fit on data that has it."
        )
    return places.astype(np.int64)


class FittedTransformer:
    """What `fit_transformer` gives: features become one float32 matrix, and text labels numbers.

    Call it on a batch, or on features alone when serving. Save it with `pickle` or `joblib`.

    Attributes:
        transformer: The fitted scikit-learn object.
        classes: If the labels were text, their sorted values: a label becomes its place here.
            For several labels, a dict or tuple like theirs, with None for one that is not text.
    """

    def __init__(self, transformer: Any, classes: Classes, dtypes: Dtypes | None = None) -> None:
        self.transformer, self.classes, self._dtypes = transformer, classes, dtypes or {}

    def __call__(self, batch: Any) -> Any:
        features, *rest = batch if isinstance(batch, tuple) else (batch,)
        matrix = self._matrix(features)
        if rest:
            rest[0] = encoded(rest[0], self.classes)
        return (matrix, *rest) if isinstance(batch, tuple) else matrix

    def _matrix(self, features: object) -> Array:
        try:
            return dense(self.transformer.transform(as_input(features, self._dtypes)))
        except (TypeError, ValueError):
            # The rows that it was fitted on may have had no missing value.
            if (milder := without_na(self._dtypes)) is None:
                raise
        return dense(self.transformer.transform(as_input(features, milder)))

    def __getstate__(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "transformer": self.transformer,
            "classes": self.classes,
            "dtypes": self._dtypes,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] not in (1, VERSION):
            raise BadValue(
                f"This release reads transformers up to version {VERSION}, but this one is of "
                f"version {state['version']}. Upgrade keras_sharedfeed."
            )
        self.transformer, self.classes = state["transformer"], state["classes"]
        self._dtypes = {} if state["version"] == 1 else state["dtypes"]


def as_input(features: Any, dtypes: Dtypes) -> Any:
    """Named columns become a data frame, in which empty text is missing; an array, a matrix."""
    if isinstance(features, tuple):
        raise BadValue("A transformer takes one array or one dict of columns as the features.")
    if not isinstance(features, Mapping | pd.DataFrame):
        array = np.asarray(features)
        return array.reshape(len(array), -1)
    columns: dict[Any, Any] = {}
    for name, values in features.items():
        column = np.asarray(values)
        if column.dtype.kind in "OUS":
            column = np.array(column, object)
            if column.size and isinstance(column.flat[0], bytes):  # TFRecords hold text as bytes.
                column = np.frompyfunc(bytes.decode, 1, 1)(column)
            column[pd.isna(column)] = np.nan  # This comes first, since `pd.NA` cannot be compared.
            column[column == ""] = np.nan
        parts = [column] if column.ndim == 1 else column.reshape(len(column), -1).T
        for number, part in enumerate(parts):
            key = name if column.ndim == 1 else f"{name}_{number}"
            columns[key] = pd.Series(part, dtype=object) if part.dtype == object else part
        if column.ndim == 1 and name in dtypes:
            columns[name] = restored(columns[name], dtypes[name])
    return pd.DataFrame(columns, copy=False)


def dense(result: Any) -> Array:
    try:
        return np.asarray(result.toarray() if hasattr(result, "toarray") else result, np.float32)
    except ValueError as error:
        raise BadValue(
            f"A transformer must give numbers only, but does not ({error}). Encode or drop the "
            "columns of text."
        ) from None
