"""Arrays, memmaps, HDF5 datasets and data frames, alone or in tuples and dicts."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Allocate, Array, Batch, on_heap
from keras_sharedfeed.errors import BadType, BadValue, warn
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.sources.sequence import label_among
from keras_sharedfeed.sources.shared_list import SharedList, shared
from keras_sharedfeed.sources.source import Indexed


class Columns(Indexed):
    def __init__(self, table: Any) -> None:
        self._tree, columns = trees.flatten(_unpacked(table), lists_are_leaves=True)
        self._columns = [_column(c, trees.field_name(self._tree, n)) for n, c in enumerate(columns)]
        lengths = [len(column) for column in self._columns]
        if len(set(lengths)) > 1:
            pairs = zip(trees.paths(self._tree), lengths, strict=True)
            found = ", ".join(f"{path} has {length}" for path, length in pairs)
            raise BadValue(
                f"Columns must have one length, but {found}. Give each sample a row in each."
            )
        self._length = lengths[0] if lengths else 0
        self._numeric = all(map(_is_numeric, self._columns))

    def __len__(self) -> int:
        return self._length

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_columns": [*map(_shareable, self._columns)]}

    def refresh(self) -> None:
        if any(len(column) != self._length for column in self._columns):
            warn(
                f"A column has changed its length, but this dataset keeps to {self._length} rows. "
                "Make a new dataset, or pass the samples as one list."
            )

    def given(self) -> object:
        return trees.unflatten(self._tree, self._columns)

    def user_code(self) -> object | None:
        plain = all(isinstance(c, np.ndarray | list) or _is_hdf5(c) for c in self._columns)
        return None if plain else self

    def check(self, settings: Settings) -> None:
        super().check(settings)
        if not self._numeric or settings.transform or settings.batch_transform:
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
        if not any(map(_is_hdf5, self._columns)):
            return None
        listed = indices.tolist()
        columns = [
            _gather(c, indices, on_heap) if _is_numeric(c) else [_row(c, i) for i in listed]
            for c in self._columns
        ]
        return [trees.unflatten(self._tree, row) for row in zip(*columns, strict=True)]

    def gather(self, indices: Array, allocate: Allocate) -> Batch | None:
        columns = list(enumerate(self._columns))
        texts = {n: _texts(column, indices) for n, column in columns if not _is_numeric(column)}
        if any(text is None for text in texts.values()):
            return None
        leaves = [texts[n] if n in texts else _gather(c, indices, allocate) for n, c in columns]
        return Batch.of(self._tree, leaves)

    def label(self, index: int) -> str | None:
        plain = (c for c in self._columns if isinstance(c, list | np.ndarray))
        return label_among([column[index] for column in plain if not _is_numeric(column)])


def is_table(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray) or _is_tensor(value)
    return is_array or _is_hdf5(value) or _is_pandas(value)


def _is_hdf5(value: Any) -> bool:
    return "h5py" in sys.modules and isinstance(value, sys.modules["h5py"].Dataset)


def _is_pandas(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series | pandas.Index)


def _is_tensor(value: Any) -> bool:
    return hasattr(type(value), "__dlpack__") and hasattr(value, "shape")


def _is_numeric(column: Any) -> bool:
    is_array = isinstance(column, np.ndarray) or _is_hdf5(column)
    return is_array and column.dtype.kind not in "OUST" and not column.dtype.names


def _unpacked(value: Any) -> Any:
    """Frames and record arrays become dicts of columns, so that each keeps its own dtype."""
    if isinstance(value, tuple | Mapping):
        tree, parts = trees.flatten(value, lists_are_leaves=True)
        return trees.unflatten(tree, [*map(_unpacked, parts)])
    if _is_pandas(value) and value.ndim == 2:
        if not value.columns.is_unique:
            repeated = value.columns[value.columns.duplicated()][0]
            raise BadValue(f"A frame's columns need names of their own. Rename {repeated!r}.")
        return {name: column.to_numpy() for name, column in value.items()}
    if isinstance(value, np.ndarray) and value.dtype.names:
        return {name: _unpacked(value[name]) for name in value.dtype.names}
    return value


def _column(value: Any, name: str) -> Any:
    if isinstance(value, np.ma.MaskedArray):
        raise BadType(f"A batch has no place for the mask of {name}. Pass its .filled(value).")
    is_numbers = isinstance(value, range) or (isinstance(value, list) and _is_one_type(value))
    if _is_pandas(value):
        value = value.to_numpy()
    elif is_numbers or _is_tensor(value):
        value = np.asarray(value)
    try:
        if not isinstance(value, str | bytes) and hasattr(value, "__getitem__"):
            len(value)
            return value
    except TypeError:
        pass
    raise BadType(
        f"Each part of a tuple or dict must be a column with a row for each sample, but {name} "
        f"is {value!r:.80}. Pass arrays or lists as columns, or the samples in one list."
    )


def _is_one_type(values: list[Any]) -> bool:
    """Whether all are numbers of one type. Ints among floats count, if exact as floats."""
    kinds = set(map(type, values))
    if kinds == {int, float}:
        return all(abs(value) <= 2**53 for value in values if type(value) is int)
    return len(kinds) == 1 and issubclass(kinds.pop(), int | float | np.number | np.bool_)


def _shareable(column: Any) -> Any:
    """Text in an array of objects, as a frame has it, is read as a list would be."""
    if type(column) is np.ndarray and column.dtype == object and column.ndim == 1:
        return shared(column.tolist()) or column
    return column


def _row(column: Any, index: int) -> Any:
    row = column[index]
    if isinstance(row, np.ndarray):
        return np.asarray(row)
    return str(row) if isinstance(row, np.str_) else row


def _texts(column: Any, indices: Array) -> Array | None:
    """Those rows, if each is a string."""
    if isinstance(column, np.ndarray):
        values = column[indices].tolist()
    elif type(column) in (list, SharedList):
        values = [column[index] for index in indices.tolist()]
    else:
        return None
    return np.array(values, object) if set(map(type, values)) in ({str}, {bytes}) else None


def _gather(column: Any, indices: Array, allocate: Allocate) -> Array:
    rows = allocate((len(indices), *column.shape[1:]), column.dtype.newbyteorder("="))
    if _is_hdf5(column):  # which takes only rising indices, and is quickest on a slice
        wanted, places = np.unique(indices, return_inverse=True)
        first, last = wanted[0], wanted[-1]
        column = column[first : last + 1] if last - first < 2 * len(wanted) else column[wanted]
        indices = places if len(column) == len(wanted) else indices - first
    if column.flags.c_contiguous and column.flags.aligned and column.dtype.isnative:
        np.take(column, indices, axis=0, out=rows, mode="clip")  # "raise" would buffer `out`
    else:
        rows[...] = column[indices]  # `take` would first copy the whole column
    return rows
