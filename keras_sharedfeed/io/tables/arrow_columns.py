"""From Arrow's columns to NumPy's, with one dtype and shape for a column in all chunks."""

import base64
import functools
import itertools
import json
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.batches.collate import as_objects
from keras_sharedfeed.errors import BadValue

# These stand for a list's length if no list has been seen, or if the lengths differ.
_ANY, VARIES = -2, -1


class ColumnProfile(NamedTuple):
    """The type and the shape of a column, over all the values that have been seen."""

    # NumPy's, "str", "bytes", "json", "null" if there is no value, or "!" and why it is unusable.
    dtype: str
    shape: list[int]
    has_nulls: bool
    is_huge: bool = False  # It holds a whole number that a float would round.

    @property
    def is_ragged(self) -> bool:
        return VARIES in self.shape

    @property
    def delivered(self) -> str:
        """The dtype in a batch. Missing numbers are NaN, which makes their column float."""
        is_whole = self.dtype.startswith(("bool", "int", "uint"))
        return "float64" if self.dtype == "null" or (self.has_nulls and is_whole) else self.dtype

    @property
    def is_rounded(self) -> bool:
        """Whether two of its whole numbers, such as ids, could become one float."""
        return self.is_huge and self.delivered.startswith("float")

    @property
    def is_nested(self) -> bool:
        """Whether it holds lists of objects, maps, or lists of lists that differ in length."""
        return VARIES in self.shape[1:] or self.dtype.startswith(
            ("!of type struct", "!of type map")
        )

    @property
    def problem(self) -> str | None:
        return self.dtype[1:] if self.dtype[0] == "!" else None

    def merge(self, other: "ColumnProfile") -> "ColumnProfile":
        if self.dtype == "null" and not self.shape:
            if self.has_nulls and other.shape:  # A missing list is an empty one.
                return other.merge(ColumnProfile("null", [0, *other.shape[1:]], False))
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
            return ColumnProfile(f"!of two types, {both}", [], False)
        sizes = [{a, b} - {_ANY} or {_ANY} for a, b in zip(self.shape, other.shape, strict=False)]
        shape = [size.pop() if len(size) == 1 else VARIES for size in sizes]
        return ColumnProfile(
            dtypes[0], shape, self.has_nulls or other.has_nulls, self.is_huge or other.is_huge
        )

    def check(self, name: str) -> None:
        if self.problem:
            raise BadValue(
                f"No array can hold column {name!r}: it is {self.problem}. Leave it out with "
                "columns=."
            )


NOTHING = ColumnProfile("null", [], False)
ABSENT = ColumnProfile("null", [], True)
JSON = ColumnProfile("json", [], True)


def widened(
    known: Mapping[str, ColumnProfile] | None,
    new: Mapping[str, ColumnProfile],
    absent: ColumnProfile,
    merge: Callable[[ColumnProfile, ColumnProfile], ColumnProfile],
) -> dict[str, ColumnProfile]:
    """Merges one more chunk's columns into those so far. A column that some lack is `absent`."""
    before = dict.fromkeys(new, NOTHING) if known is None else known
    return {
        k: merge(ColumnProfile(*before.get(k, absent)), new.get(k, absent))
        for k in {**before, **new}
    }


def profile(column: pa.Array) -> ColumnProfile:
    shape = []
    while _is_list((column := _stored(column)).type):
        lengths = pc.min_max(pc.list_value_length(column).fill_null(0))
        least, most = lengths["min"].as_py(), lengths["max"].as_py()
        shape.append(_ANY if least is None else least if least == most else VARIES)
        column = pc.list_flatten(column)
    limits = pc.min_max(column).as_py().values() if may_be_huge(column.type) else ()
    return ColumnProfile(
        dtype_of(column.type), shape, column.null_count > 0, any(map(is_huge, limits))
    )


def may_be_huge(kind: pa.DataType) -> bool:
    is_wide = pa.types.is_decimal(kind) and kind.precision - kind.scale > 15
    return is_wide or kind in (pa.int64(), pa.uint64())


def is_huge(number: float | None) -> bool:
    return number is not None and abs(number) > 2**53


def flattened(table: pa.Table) -> pa.Table:
    """Returns the table with a column for each field of a struct."""
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


def joined(columns: list[pa.Array]) -> list[pa.Array]:
    """Lays the columns end to end, in as few arrays as their types allow."""
    runs = []
    for kind, run in itertools.groupby(columns, lambda column: column.type):
        first, *others = run
        is_joined = others and "dictionary" not in str(kind)
        runs += [pa.concat_arrays([first, *others])] if is_joined else [first, *others]
    return runs


def to_block(runs: list[pa.Array], width: int, profile: ColumnProfile) -> Array:
    """Returns `width` joined columns as one array, whose first axis tells them apart."""
    parts = [to_numpy(run, profile) for run in runs]
    flat = np.concatenate(parts) if len(parts) > 1 else parts[0]
    return flat.reshape(width, len(flat) // width, *flat.shape[1:])


def to_numpy(column: pa.Array, profile: ColumnProfile) -> Array:
    """Missing text and lists are empty."""
    if profile.dtype == "json":
        is_text = pa.types.is_large_string(column.type)
        dump = functools.partial(json.dumps, ensure_ascii=False, default=_for_json)
        return as_objects([one if is_text and one else dump(one) for one in column.to_pylist()])
    rows, lists = len(column), (column := _stored(column))
    if pa.types.is_null(column.type) and profile.shape:
        lists = column = pa.nulls(rows, pa.list_(pa.null()))
    while _is_list(column.type):
        column = _stored(pc.list_flatten(column))
    if (dtype := profile.delivered) in ("str", "bytes"):
        values = _texts(column, pa.large_string() if dtype == "str" else pa.large_binary())
    else:
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if np.dtype(dtype).kind in "biuf" or pa.types.is_null(column.type):
            column = column.cast(pa.from_numpy_dtype(np.dtype(dtype)), safe=False)
        values = _numbers(column, dtype)
    shape = [max(0, size) for size in profile.shape]
    if not rows and profile.is_ragged:
        return as_objects([])
    if not profile.is_ragged:
        return values.reshape(rows, *shape)
    ends = np.cumsum(_numbers(pc.list_value_length(lists).fill_null(0), "int32")).tolist()
    values = values.reshape(ends[-1], *shape[1:])
    return as_objects([values[start:end] for start, end in itertools.pairwise([0, *ends])])


def compacted(column: pa.Array) -> pa.Array:
    """If it has a dictionary, without the entries that it does not use."""
    if not isinstance(column, pa.DictionaryArray):
        return column
    used = column.indices.dictionary_encode()
    return pa.DictionaryArray.from_arrays(used.indices, column.dictionary.take(used.dictionary))


def _texts(column: pa.Array, kind: pa.DataType) -> Array:
    """Rows that share an entry of a dictionary share one object."""
    if isinstance(column := compacted(column), pa.DictionaryArray):
        entries = _texts(pa.concat_arrays([column.dictionary.cast(kind), pa.nulls(1, kind)]), kind)
        return entries.take(_numbers(column.indices.fill_null(-1), "int32"))
    texts: Array = column.cast(kind).fill_null("").to_numpy(zero_copy_only=False)
    return texts


def _for_json(value: object) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _numbers(column: pa.Array, dtype: str) -> Array:
    """Arrow's own way imports pandas, which doubles the time that a producer takes to start."""
    own = np.dtype(dtype)
    if own.kind in "iuf" and isinstance(column, pa.Array) and len(column) > column.null_count == 0:
        return np.frombuffer(column.buffers()[1], own, len(column), column.offset * own.itemsize)
    return np.asarray(column.to_numpy(zero_copy_only=False), dtype)


def _stored(column: pa.Array) -> pa.Array:
    is_extension = isinstance(column.type, pa.BaseExtensionType)
    return column.cast(column.type.storage_type) if is_extension else column


def _is_list(kind: pa.DataType) -> bool:
    return type(kind) in (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def dtype_of(kind: pa.DataType) -> str:
    types = pa.types
    if types.is_dictionary(kind):
        return dtype_of(kind.value_type)
    if types.is_time(kind) or ("string" in str(kind) and not types.is_nested(kind)):
        return "str"
    if "binary" in str(kind) and not types.is_nested(kind):
        return "bytes"
    if types.is_decimal(kind):
        return "float64"
    if types.is_null(kind) or types.is_integer(kind) or types.is_boolean(kind):
        return str(kind)
    if types.is_floating(kind):
        return f"float{kind.bit_width}"
    if types.is_primitive(kind) and not types.is_interval(kind):
        return str(pa.array([], kind).to_numpy(zero_copy_only=False).dtype.name)
    return f"!of type {kind}"
