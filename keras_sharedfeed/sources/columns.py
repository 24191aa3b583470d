"""Reads arrays and data frames, alone or in tuples and dicts, as columns of one length.

`take_apart` turns what the user gave into columns, going by what each object can do and not by its
library. `Columns` is the source that reads them, a batch at once where it can.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Allocate, Array, Batch, from_tensor, on_heap
from keras_sharedfeed.batches.composite import Composite, as_composite, is_composite
from keras_sharedfeed.errors import BadType, BadValue
from keras_sharedfeed.plan import ownership
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.sources import frames
from keras_sharedfeed.sources.sequence import Samples, label_among
from keras_sharedfeed.sources.shared_list import SharedList, shared
from keras_sharedfeed.sources.source import Indexed, Layout, Source, Values

# A column is an array, a `Composite`, a `Sliced`, or anything with `__len__` and `__getitem__`.
Column: TypeAlias = Any

FEW = 8  # So many arrays in a list are likelier a model's inputs than its samples.
AS_TUPLES = "A list is one column. Pass several inputs or targets as a tuple: `((a, b), (y, z))`."


class Sliced:
    """Wraps an array that lies on disk and is read in parts, as those of HDF5 and zarr are.

    The array needs only a `shape`, and slices of rows.
    """

    def __init__(self, array: Any) -> None:
        self.array = array
        dtype = getattr(array, "dtype", None)
        self.dtype = dtype if isinstance(dtype, np.dtype) else self._between(0, 1).dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, index: int) -> object:
        return self._between(index, index + 1)[0]

    def read(self, indices: Array) -> tuple[Array, Array]:
        """Reads rows that include those at `indices`. Returns them, and where each of those is."""
        wanted, places = np.unique(indices, return_inverse=True)
        first, last = wanted[[0, -1]].tolist()
        if last - first < 2 * len(wanted):
            return self._between(first, last + 1), indices - first
        if hasattr(self.array, "oindex"):  # With this, zarr decodes each chunk once.
            return np.asarray(self.array.oindex[wanted]), places
        if hasattr(self.array, "read_direct"):  # HDF5 takes indices in rising order.
            return self.array[wanted], places
        runs = np.split(wanted, np.flatnonzero(np.diff(wanted) > 1) + 1)
        return np.concatenate([self._between(int(r[0]), int(r[-1]) + 1) for r in runs]), places

    def _between(self, start: int, stop: int) -> Array:
        return np.asarray(self.array[start:stop])


def is_table(value: object) -> bool:
    """Returns whether it is one column or several, and not an object that gives samples."""
    is_array = isinstance(value, np.ndarray) or is_composite(value) or _is_array_like(value)
    return is_array or frames.is_frame(value) or frames.is_series(value) or frames.is_unread(value)


def is_list_of_arrays(value: object) -> bool:
    """Returns whether it is a list that may be Keras's way to pass several inputs."""
    return isinstance(value, list) and bool(value) and _common_length(value) is not None


def take_apart(table: object) -> tuple[Layout, list[Column]]:
    """Returns how the user gave the data, and its columns in the order of the tree's leaves."""
    builder = _LayoutBuilder()
    tree, given = trees.flatten(builder.unpacked(_with_tuples(table), ""), lists_are_leaves=True)
    paths = trees.paths(tree)
    columns = [*map(builder.column, given, paths)]
    if len(set(map(len, columns))) > 1:
        found = ", ".join(f"{path} has {len(c)}" for path, c in zip(paths, columns, strict=True))
        raise BadValue(
            f"Columns must have one length, but {found}. Give each sample a row in each."
        )
    readers = [
        one.file_paths for one in given if isinstance(one, Source) and hasattr(one, "file_paths")
    ]
    for pair in itertools.combinations(readers, 2):
        from keras_sharedfeed.io.images.masks import check_paired_in_order

        check_paired_in_order(*pair)
    dtypes = {p: v.dtype for p, v in zip(paths, given, strict=True) if frames.is_pandas(v)}
    return Layout(
        tree,
        builder.frames,
        builder.series,
        builder.lists,
        builder.label_name,
        dtypes,
    ), columns


class _LayoutBuilder:
    """Converts the user's values to columns, and notes their forms for a `Layout`."""

    def __init__(self) -> None:
        self.frames: list[str] = []
        self.series: list[str] = []
        self.lists: list[tuple[str, int]] = []
        self.label_name: str | None = None

    def unpacked(self, value: Any, path: str) -> object:
        """Frames and record arrays become dicts of columns, so that each keeps its own dtype."""
        if isinstance(value, tuple) or trees.is_mapping(value):
            tree, parts = trees.flatten(value, lists_are_leaves=True)
            return trees.unflatten(tree, [*map(self.unpacked, parts, trees.paths(tree, path))])
        value = frames.read(value) if frames.is_unread(value) else value
        if frames.is_frame(value):
            self.frames.append(path)
            return frames.columns_of(value)
        if isinstance(value, np.ndarray) and value.dtype.names:
            return self.unpacked({name: value[name] for name in value.dtype.names}, path)
        if frames.is_pandas(value) and hasattr(value, "index"):
            self.series.append(path)
        return value

    def column(self, value: Any, path: str) -> Column:
        name = f"field {path}" if path else "the value"
        if isinstance(value, np.ma.MaskedArray):
            raise BadType(f"A batch has no place for the mask of {name}. Pass its .filled(value).")
        if path == "[1]" and frames.is_series(value):
            self.label_name = getattr(value, "name", None)
        if is_list_of_arrays(value):
            self.lists.append((path, len(value)))
        column = frames.values_of(value, name) if frames.is_series(value) else _column(value)
        if _length(column) is None:
            raise BadType(
                f"Each part of a tuple or dict must be a column with a row for each sample, but "
                f"{name} is {value!r:.80}. Pass arrays or lists as columns, or the samples in one "
                "list."
            )
        return column


def _column(value: Any) -> Column:
    if isinstance(value, np.ndarray):
        return np.asarray(value) if isinstance(value, np.matrix) else value
    if is_composite(value):
        return as_composite(value)
    if isinstance(value, range) or (isinstance(value, list) and _is_one_type(value)):
        return np.asarray(value)
    if not _is_array_like(value):
        return value
    is_in_memory = any(hasattr(type(value), name) for name in ("__dlpack__", "numpy"))
    return Sliced(value) if _can_slice(value) and not is_in_memory else from_tensor(value)


def _is_array_like(value: object) -> bool:
    kind = type(value)
    if hasattr(kind, "__dlpack__") and hasattr(value, "shape"):
        return True
    if not (hasattr(kind, "__len__") and hasattr(kind, "__getitem__")):
        return hasattr(kind, "__array__") or _can_slice(value)
    # The user's own `__getitem__` may do anything, and is called for each sample.
    is_plain = hasattr(kind, "read_direct") or not ownership.is_local(kind.__module__)
    return hasattr(kind, "__array__") and _can_slice(value) and is_plain


def _can_slice(value: object) -> bool:
    return hasattr(type(value), "__getitem__") and len(getattr(value, "shape", ())) > 0


def _is_one_type(values: list[object]) -> bool:
    """Returns whether all are numbers of one type. Ints among floats count, if they are exact."""
    kinds = set(map(type, values))
    if kinds == {int, float}:
        return all(abs(value) <= 2**53 for value in values if type(value) is int)
    return len(kinds) == 1 and issubclass(kinds.pop(), int | float | np.number | np.bool_)


def _length(value: Any) -> int | None:
    """Returns the number of rows, or None if the value is no column."""
    if is_table(value) and (shape := getattr(value, "shape", ())):
        return int(shape[0])
    if isinstance(value, str | bytes) or not hasattr(value, "__getitem__"):
        return None
    try:
        return len(value)
    except TypeError:
        return None


def _common_length(value: Any) -> int | None:
    """Returns the length of the arrays in a nest, if they agree and it holds nothing else."""
    if isinstance(value, list | tuple) or trees.is_mapping(value):
        parts = value if isinstance(value, list | tuple) else value.values()
        lengths = (_common_length(part) for part in parts if part is not None)
        first = next(lengths, None)
        return first if first is not None and all(n == first for n in lengths) else None
    return _length(value) if is_table(value) else None


def _with_tuples(table: object) -> object:
    """Turns lists of arrays into tuples, as Keras reads them, where they cannot be columns."""
    tree, parts = trees.flatten(table, lists_are_leaves=True)
    outer = [*map(_length, parts)]
    if len(set(outer)) < 2:
        return table
    inner = [_common_length(part) if isinstance(part, list) else None for part in parts]
    for rows in filter(None, [*outer, *inner]):
        if all(rows in pair for pair in zip(outer, inner, strict=True)):
            pairs = zip(parts, outer, strict=True)
            return trees.unflatten(tree, [v if n == rows else _as_tuple(v) for v, n in pairs])
    return table


def _as_tuple(inputs: list[object]) -> object:
    return trees.unflatten(*trees.flatten(inputs))


class Columns(Indexed):
    """The indexed source whose sample `n` is row `n` of each column."""

    def __init__(self, table: Any) -> None:
        # A query's result may be readable only once. Anything else is read again if it changes.
        parts = trees.flatten(table, lists_are_leaves=True)[1]
        self._table = None if any(map(frames.is_unread, parts)) else table
        self._take_up(table)

    def _take_up(self, table: object) -> None:
        self._layout, self._columns = take_apart(table)
        self._tree = self._layout.tree
        self._length = len(self._columns[0]) if self._columns else 0
        self._numeric = all(map(_is_numeric, self._columns))
        dtypes = map(self._layout.dtypes.get, trees.paths(self._tree))
        self._as_text = {n for n, dtype in enumerate(dtypes) if frames.holds_pandas_values(dtype)}

    def __len__(self) -> int:
        return self._length

    def __getstate__(self) -> dict[str, Any]:
        layout = self._layout._replace(dtypes={})  # They would make each producer import pandas.
        columns = [*map(_shareable, self._columns)]
        return {**vars(self), "_table": None, "_layout": layout, "_columns": columns}

    def refresh(self) -> None:
        if self._table is not None:
            self._take_up(self._table)

    def given(self) -> object:
        return self._columns if self._table is None else self._table

    def layout(self) -> Layout:
        return self._layout

    def user_code(self) -> object | None:
        return self if any(map(_is_users, self._columns)) else None

    def check(self, settings: Settings) -> None:
        super().check(settings)
        columns = dict(zip(trees.paths(self._tree), self._columns, strict=True))
        is_stacked = settings.pad_value is None and not settings.runs_user_code
        for path, count in self._layout.lists if is_stacked and not settings.whole_batches else ():
            if count <= FEW and len({getattr(one, "shape", ()) for one in columns[path]}) > 1:
                raise BadValue(
                    f"The {count} arrays of a list differ in shape. {AS_TUPLES} If they are "
                    "samples, pass a pad_value."
                )
        if not self._numeric or settings.runs_user_code:
            return
        if settings.whole_batches and any(len(column.shape) < 2 for column in self._columns):
            raise BadValue(
                "With batch_size=None the source's items are whole batches, but these rows are "
                "single samples. Pass a batch_size."
            )
        row = sum(math.prod(column.shape[1:]) * column.dtype.itemsize for column in self._columns)
        rows = min(settings.batch_size or 1, len(settings.rows or self))
        settings.check_size(row * settings.shard._replace(index=0).bounds(rows)[1])

    def sample(self, index: int) -> Any:
        return trees.unflatten(self._tree, [_row(column, index) for column in self._columns])

    def samples(self, indices: Array) -> Sequence[Any] | None:
        if Sliced not in map(type, self._columns):
            return None
        listed = indices.tolist()
        columns = [
            _gather(c, indices, on_heap) if _is_numeric(c) else [_row(c, i) for i in listed]
            for c in self._columns
        ]
        return [trees.unflatten(self._tree, row) for row in zip(*columns, strict=True)]

    def gather(self, indices: Array, allocate: Allocate) -> Batch | None:
        columns = list(enumerate(self._columns))
        others = {n: _take(column, indices) for n, column in columns if not _is_numeric(column)}
        others |= {n: frames.as_text(self._columns[n][indices]) for n in self._as_text}
        if any(leaf is None for leaf in others.values()):
            return None
        leaves = [others[n] if n in others else _gather(c, indices, allocate) for n, c in columns]
        return Batch.of(self._tree, leaves)

    def column(self, path: str) -> Values | None:
        column = dict(zip(trees.paths(self._tree), self._columns, strict=True)).get(path)
        if type(column) is Sliced:
            return column.read(np.arange(len(self)))[0]
        is_whole = isinstance(column, np.ndarray | list | Composite)
        return column if is_whole or column is None else Samples(column)

    def label_name(self) -> str | None:
        return self._layout.label_name

    def label(self, index: int) -> str | None:
        plain = (c for c in self._columns if isinstance(c, list | np.ndarray))
        return label_among([column[index] for column in plain if not _is_numeric(column)])


def _is_numeric(column: Column) -> bool:
    is_array = isinstance(column, np.ndarray | Sliced)
    return is_array and column.dtype.kind not in "OUST" and not column.dtype.names


def _is_users(column: Column) -> bool:
    """Returns whether reading the column runs the user's code."""
    if type(column) is Sliced:
        return ownership.is_local(type(column.array).__module__)
    return not isinstance(column, np.ndarray | list | Composite)


def _shareable(column: Column) -> Column:
    """Moves an array of text objects, as a frame has, into a list that producers can share."""
    if type(column) is np.ndarray and column.dtype == object and column.ndim == 1:
        return shared(column.tolist()) or column
    return column


def _row(column: Column, index: int) -> Any:
    row = column[index]
    if isinstance(row, np.ndarray):
        return np.asarray(row)
    return str(row) if isinstance(row, np.str_) else row


def _take(column: Column, indices: Array) -> Array | Composite | None:
    """Returns those rows if they are sparse, ragged or single strings, and otherwise None."""
    if type(column) is Composite:
        return column.take(indices)
    if isinstance(column, np.ndarray):
        values = column[indices].tolist()
    elif type(column) in (list, SharedList):
        values = [column[index] for index in indices.tolist()]
    else:
        return None
    return np.array(values, object) if set(map(type, values)) in ({str}, {bytes}) else None


def _gather(column: Column, indices: Array, allocate: Allocate) -> Array:
    rows = allocate((len(indices), *column.shape[1:]), column.dtype.newbyteorder("="))
    if type(column) is Sliced:
        column, indices = column.read(indices)
    if column.flags.c_contiguous and column.flags.aligned and column.dtype.isnative:
        np.take(column, indices, axis=0, out=rows, mode="clip")  # "raise" would buffer `out`.
    else:
        rows[...] = column[indices]  # `take` would first copy the whole column.
    return rows
