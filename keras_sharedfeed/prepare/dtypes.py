"""Gives the columns of a batch, which are plain arrays, the dtypes of the user's frame again."""

import contextlib
from collections.abc import Hashable, Mapping
from typing import TypeAlias

import numpy as np
import pandas as pd

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.composite import Foreign
from keras_sharedfeed.sources.mix.interleave import Interleaved
from keras_sharedfeed.sources.source import Source

Dtypes: TypeAlias = Mapping[Hashable, Foreign]  # pandas's, by the column's name


def dtypes_of(source: Source) -> Dtypes:
    """Of those of its features that come from pandas."""
    if isinstance(source, Interleaved):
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
    with contextlib.suppress(TypeError):  # before pandas 2.3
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
