"""From Arrow's columns to NumPy's, with one dtype and shape for a column in all chunks."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.batches.blocks import as_objects
from keras_sharedfeed.errors import BadValue

_ANY, _VARIES = -2, -1  # of a list's length: no list has been seen, or they differ


class Profile(NamedTuple):
    # NumPy's, "str", "bytes", "null" if there is no value, or "!" and why it is unusable.
    dtype: str
    shape: list[int]
    has_nulls: bool

    @property
    def is_ragged(self) -> bool:
        return _VARIES in self.shape

    def ragged(self) -> "Profile":
        return self._replace(shape=[_VARIES])

    def merge(self, other: "Profile") -> "Profile":
        if self.dtype == "null" and not self.shape:
            return other._replace(has_nulls=self.has_nulls or other.has_nulls)
        if other.dtype == "null" and not other.shape:
            return other.merge(self)
        dtypes = sorted({self.dtype, other.dtype} - {"null"}) or ["null"]
        if len(dtypes) == 2 and not any(d[0] == "!" or d in ("str", "bytes") for d in dtypes):
            kinds = {np.dtype(dtype).kind for dtype in dtypes}
            if len(kinds) == 1 or kinds <= set("biuf"):
                dtypes = [np.result_type(*dtypes).name]
        if dtypes[0][0] != "!" and (len(dtypes) > 1 or len(self.shape) != len(other.shape)):
            both = f"{self.dtype}{self.shape} and {other.dtype}{other.shape}"
            return Profile(f"!of two types, {both}", [], False)
        sizes = [{a, b} - {_ANY} or {_ANY} for a, b in zip(self.shape, other.shape, strict=False)]
        shape = [size.pop() if len(size) == 1 else _VARIES for size in sizes]
        return Profile(dtypes[0], shape, self.has_nulls or other.has_nulls)

    def check(self, name: str) -> None:
        problem = self.dtype[1:] if self.dtype[0] == "!" else None
        if _VARIES in self.shape[1:]:
            problem = "of lists of lists that differ in length"
        if problem:
            raise BadValue(
                f"No array can hold column {name!r}: it is {problem}. Leave it out with columns=."
            )


NOTHING = Profile("null", [], False)


def profile(column: Any) -> Profile:
    shape = []
    while _is_list(column.type):
        lengths = pc.min_max(pc.list_value_length(column).fill_null(0))
        least, most = lengths["min"].as_py(), lengths["max"].as_py()
        shape.append(_ANY if least is None else least if least == most else _VARIES)
        column = pc.list_flatten(column)
    return Profile(_dtype(column.type), shape, column.null_count > 0)


def to_numpy(column: Any, profile: Profile) -> Array:
    """Missing numbers are NaN, which makes their column float. Missing text is empty."""
    rows, lists = len(column), column
    if pa.types.is_null(column.type) and profile.shape:
        lists = column = pa.nulls(rows, pa.list_(pa.null()))
    while _is_list(column.type):
        column = pc.list_flatten(column)
    dtype = profile.dtype
    if dtype in ("str", "bytes"):
        text = column.cast(pa.large_string() if dtype == "str" else pa.large_binary())
        values: Array = text.fill_null("").to_numpy(zero_copy_only=False)
    else:
        if dtype == "null" or (profile.has_nulls and np.dtype(dtype).kind in "biu"):
            dtype = "float64"
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if np.dtype(dtype).kind in "biuf":
            column = column.cast(pa.from_numpy_dtype(dtype), safe=False)
        values = column.to_numpy(zero_copy_only=False).astype(dtype, copy=False)
    shape = [max(0, size) for size in profile.shape]
    if not rows and profile.is_ragged:
        return as_objects([])
    if not profile.is_ragged:
        return values.reshape(rows, *shape)
    ends = np.cumsum(pc.list_value_length(lists).fill_null(0).to_numpy())
    return as_objects(np.split(values.reshape(ends[-1], *shape[1:]), ends[:-1]))


def _is_list(kind: Any) -> bool:
    return type(kind) in (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def _dtype(kind: Any) -> str:
    types = pa.types
    if types.is_dictionary(kind):
        return _dtype(kind.value_type)
    if types.is_null(kind):
        return "null"
    if "string" in str(kind) and not types.is_nested(kind):
        return "str"
    if "binary" in str(kind) and not types.is_nested(kind):
        return "bytes"
    if types.is_decimal(kind):
        return "float64"
    if types.is_primitive(kind) and not types.is_time(kind) and not types.is_interval(kind):
        return str(pa.array([], kind).to_numpy(zero_copy_only=False).dtype.name)
    return f"!of type {kind}"
