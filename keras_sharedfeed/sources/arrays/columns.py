"""Reads columns by row, a batch at once where it can."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Allocate, Array, Batch, on_heap
from keras_sharedfeed.batches.composite import Composite
from keras_sharedfeed.errors import BadValue, warn
from keras_sharedfeed.plan import ownership
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.sources.arrays import frames
from keras_sharedfeed.sources.arrays.nest import AS_TUPLES, FEW, Column, take_apart
from keras_sharedfeed.sources.arrays.sliced import Sliced
from keras_sharedfeed.sources.sequence import label_among
from keras_sharedfeed.sources.shared_list import SharedList, shared
from keras_sharedfeed.sources.source import Indexed, Layout

_LOOKS_FOR_NAN = {"isna", "isnull", "notna", "notnull", "isnan", "isinstance", "NA"}


class Columns(Indexed):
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
        layout = self._layout._replace(dtypes={})  # or every producer would import pandas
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
        if self._layout.lacking_text and _LOOKS_FOR_NAN & _names_in(settings.transform):
            warn(
                f"The transform seems to look for missing values, but those of "
                f'{self._layout.lacking_text[0]} reach it as empty text. Compare with "", or '
                "fill them in the frame."
            )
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

    def column(self, path: str) -> Iterable[object] | None:
        column = dict(zip(trees.paths(self._tree), self._columns, strict=True)).get(path)
        if type(column) is Sliced:
            return column.read(np.arange(len(self)))[0]
        is_whole = isinstance(column, np.ndarray | list | Composite)
        return column if is_whole or column is None else [column[n] for n in range(len(self))]

    def label_name(self) -> str | None:
        return self._layout.label_name

    def label(self, index: int) -> str | None:
        plain = (c for c in self._columns if isinstance(c, list | np.ndarray))
        return label_among([column[index] for column in plain if not _is_numeric(column)])


def _is_numeric(column: Column) -> bool:
    is_array = isinstance(column, np.ndarray | Sliced)
    return is_array and column.dtype.kind not in "OUST" and not column.dtype.names


def _names_in(function: object) -> set[str]:
    code = getattr(function, "__code__", None)
    return set(ownership.names(code) if code else ())


def _is_users(column: Column) -> bool:
    """Whether reading it runs the user's code."""
    if type(column) is Sliced:
        return ownership.is_local(type(column.array).__module__)
    return not isinstance(column, np.ndarray | list | Composite)


def _shareable(column: Column) -> Column:
    """Text in an array of objects, as a frame has it, is read as a list would be."""
    if type(column) is np.ndarray and column.dtype == object and column.ndim == 1:
        return shared(column.tolist()) or column
    return column


def _row(column: Column, index: int) -> Any:
    row = column[index]
    if isinstance(row, np.ndarray):
        return np.asarray(row)
    return str(row) if isinstance(row, np.str_) else row


def _take(column: Column, indices: Array) -> Array | Composite | None:
    """Those rows, if they are sparse or ragged, or each is a string."""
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
        np.take(column, indices, axis=0, out=rows, mode="clip")  # "raise" would buffer `out`
    else:
        rows[...] = column[indices]  # `take` would first copy the whole column
    return rows
