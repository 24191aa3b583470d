"""Takes a nest of arrays and frames apart into columns. Each is known by what it can do."""

import itertools
from typing import Any, TypeAlias

import numpy as np

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import from_tensor
from keras_sharedfeed.batches.composite import as_composite, is_composite
from keras_sharedfeed.errors import BadType, BadValue
from keras_sharedfeed.plan import ownership
from keras_sharedfeed.sources.arrays import frames
from keras_sharedfeed.sources.arrays.sliced import Sliced
from keras_sharedfeed.sources.images.masks import check_paired_in_order
from keras_sharedfeed.sources.source import Layout, Source

# An array, a `Composite`, a `Sliced`, or anything of the user's with `__len__` and `__getitem__`.
Column: TypeAlias = Any

FEW = 8  # So many arrays in a list are likelier a model's inputs than its samples.
AS_TUPLES = "A list is one column. Pass several inputs or targets as a tuple: `((a, b), (y, z))`."


def is_table(value: object) -> bool:
    """Whether it is one column or several, and not an object that gives samples."""
    is_array = isinstance(value, np.ndarray) or is_composite(value) or _is_array_like(value)
    return is_array or frames.is_frame(value) or frames.is_series(value) or frames.is_unread(value)


def is_list_of_arrays(value: object) -> bool:
    """It may be Keras's way to pass several inputs."""
    return isinstance(value, list) and bool(value) and _common_length(value) is not None


def take_apart(table: object) -> tuple[Layout, list[Column]]:
    nest = _Nest()
    tree, given = trees.flatten(nest.unpacked(_with_tuples(table), ""), lists_are_leaves=True)
    paths = trees.paths(tree)
    columns = [*map(nest.column, given, paths)]
    if len(set(map(len, columns))) > 1:
        found = ", ".join(f"{path} has {len(c)}" for path, c in zip(paths, columns, strict=True))
        raise BadValue(
            f"Columns must have one length, but {found}. Give each sample a row in each."
        )
    readers = [
        one.file_paths for one in given if isinstance(one, Source) and hasattr(one, "file_paths")
    ]
    for pair in itertools.combinations(readers, 2):
        check_paired_in_order(*pair)
    dtypes = {p: v.dtype for p, v in zip(paths, given, strict=True) if frames.is_pandas(v)}
    return Layout(
        tree, nest.frames, nest.series, nest.lists, nest.lacking_text, nest.label_name, dtypes
    ), columns


class _Nest:
    """Collects a `Layout`."""

    def __init__(self) -> None:
        self.frames: list[str] = []
        self.series: list[str] = []
        self.lists: list[tuple[str, int]] = []
        self.lacking_text: list[str] = []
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
        if frames.is_series(value) and frames.lacks_text(value, column):
            self.lacking_text.append(name)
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
    """Whether all are numbers of one type. Ints among floats count, if exact as floats."""
    kinds = set(map(type, values))
    if kinds == {int, float}:
        return all(abs(value) <= 2**53 for value in values if type(value) is int)
    return len(kinds) == 1 and issubclass(kinds.pop(), int | float | np.number | np.bool_)


def _length(value: Any) -> int | None:
    """None for what is no column."""
    if is_table(value) and (shape := getattr(value, "shape", ())):
        return int(shape[0])
    if isinstance(value, str | bytes) or not hasattr(value, "__getitem__"):
        return None
    try:
        return len(value)
    except TypeError:
        return None


def _common_length(value: Any) -> int | None:
    """Of the arrays in a nest that holds nothing else."""
    if isinstance(value, list | tuple) or trees.is_mapping(value):
        parts = value if isinstance(value, list | tuple) else value.values()
        lengths = (_common_length(part) for part in parts if part is not None)
        first = next(lengths, None)
        return first if first is not None and all(n == first for n in lengths) else None
    return _length(value) if is_table(value) else None


def _with_tuples(table: object) -> object:
    """A list of arrays is a column, if it can be one. Otherwise it is read as Keras reads it."""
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
