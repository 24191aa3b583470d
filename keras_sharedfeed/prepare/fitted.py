"""A fitted scikit-learn transformer, as a `batch_transform`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.prepare.dtypes import Dtypes, restored, without_na
from keras_sharedfeed.prepare.labels import Classes, encoded

VERSION = 2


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
            if column.size and isinstance(column.flat[0], bytes):  # as TFRecords hold text
                column = np.frompyfunc(bytes.decode, 1, 1)(column)
            column[pd.isna(column)] = np.nan  # first, since `pd.NA` cannot be compared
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
