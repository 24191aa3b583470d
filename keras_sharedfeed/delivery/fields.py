"""Reads one field of many samples, such as the label, for a split that goes by it."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Array, as_array, on_heap, packed, to_numpy
from keras_sharedfeed.batches.collate import as_objects
from keras_sharedfeed.batches.composite import is_composite
from keras_sharedfeed.batches.tree import LABELS, Tree
from keras_sharedfeed.errors import BadType, BadValue, ProducerError
from keras_sharedfeed.sources import frames
from keras_sharedfeed.sources.source import Indexed

_BLOCK = 256


class Fields:
    """Finds a value for each of a dataset's samples, by the cheapest way that the source has."""

    def __init__(self, source: Indexed, indices: Array, *, skips: bool) -> None:
        """With `skips`, a sample that cannot be read will be left out, so it needs no value."""
        self._source, self._indices, self._skips = source, indices, skips

    def values(self, argument: str, given: Any) -> Array:
        """`given` is a value for each sample, a column's name, or True for the label."""
        if given is True or isinstance(given, str):
            if (plain := self._source.untransformed()) is not self._source:
                with contextlib.suppress(BadValue):  # The source's function may make the field.
                    return Fields(plain, self._indices, skips=self._skips).values(argument, given)
            path = self._path(argument, given)
            column = self._source.column(path)
            return self._read(path) if column is None else _as_values(column)[self._indices]
        if isinstance(given, bytes | set | dict) or not (
            hasattr(given, "__len__") and _ndim(given)
        ):
            raise BadType(
                f"{argument} must be a value for each sample, or a column's name. Received: "
                f"{argument}={given!r:.80}."
            )
        if len(values := _as_values(given)) != len(self._indices):
            raise BadValue(
                f"{argument} must have a value for each of this dataset's {len(self._indices)} "
                f"samples, but has {len(values)}. Pass those of its samples, in their order."
            )
        return values

    def _path(self, argument: str, name: str | bool) -> str:
        samples = (self._sample(index) for index in self._indices.tolist())
        readable = (one for one in samples if one is not None)
        tree = self._source.tree() or trees.flatten(next(readable, None))[0]
        paths = trees.paths(tree)
        if name is True:
            found = _labels(tree)
        else:
            found = [path for path in paths if path.endswith(f"[{name!r}]")]
            found = found or (["[1]"] if name == self._source.label_name() else [])
        if len(found) != 1:
            what = "label" if name is True else f"column {name!r}"
            raise BadValue(
                f"{argument}={name!r} needs one {what}, but before any transform a sample is "
                f"{trees.sketch(tree):.400}. Name one of its fields, or pass a value for each "
                "sample."
            )
        return found[0]

    def _read(self, path: str) -> Array:
        wanted, places = np.unique(self._indices, return_inverse=True)
        blocks = np.split(wanted, range(_BLOCK, len(wanted), _BLOCK))
        return as_objects([value for block in blocks for value in self._block(block, path)])[places]

    def _block(self, indices: Array, path: str) -> Iterator[object]:
        self._source.preload(indices)
        if batch := self._source.gather(indices, on_heap):
            yield from to_numpy(batch.leaves[trees.paths(batch.tree).index(path)]).tolist()
            return
        for index in indices.tolist():
            tree, leaves = trees.flatten(self._sample(index))
            yield dict(zip(trees.paths(tree), leaves, strict=True)).get(path)

    def _sample(self, index: int) -> object:
        try:
            return self._source.sample(index)
        except Exception as error:
            if self._skips:
                return None
            raise ProducerError(
                f"source failed on {self._source.name(index)}, which split has to read: "
                f"{type(error).__name__}: {error}\nPass split a value for each sample instead."
            ) from error


def numbered(values: Array) -> tuple[Array, list[object]]:
    """Returns a number for each value, and what each stands for, in order of first appearance.

    A value may be a row, such as a one-hot label. All missing ones count as one.
    """
    if values.dtype == object or values.ndim > 1:
        known: dict[Hashable, int] = {}
        numbers = [known.setdefault(_key(value), len(known)) for value in values.tolist()]
        return np.array(numbers), list(known)
    distinct, first, places = np.unique(values, return_index=True, return_inverse=True)
    order = np.argsort(first)
    return np.argsort(order)[places], distinct[order].tolist()


def _key(value: object) -> Hashable:
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    if isinstance(value, np.generic):
        return None if value != value else value.item()
    if hasattr(value, "shape") and (array := as_array(value)) is not None:
        return _key(array.tolist())
    if isinstance(value, float) and np.isnan(value):
        return None
    return value if isinstance(value, Hashable) else repr(value)


def _labels(tree: Tree) -> list[str]:
    if tree in (None, trees.LEAF):
        return []
    if tree[0] == "tuple":
        return [path for child in trees.children(tree)[1:2] for path in trees.paths(*child)]
    return [f"[{key!r}]" for key in LABELS if key in tree[2]][:1]


def _ndim(values: object) -> int:
    return int(getattr(values, "ndim", 1))


def _as_values(column: Any) -> Array:
    if frames.is_frame(column):
        parts = [_as_values(part).tolist() for part in frames.columns_of(column).values()]
        return as_objects(list(zip(*parts, strict=True)))
    if frames.is_series(column):
        return frames.values_of(column, "the column")
    if is_composite(column):
        return np.asarray(to_numpy(packed(column)))
    return np.asarray(column) if hasattr(column, "__array__") else as_objects(list(column))
