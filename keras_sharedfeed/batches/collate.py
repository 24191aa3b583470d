"""Puts samples together into a batch. No value is cast on the way: a misfit is an error."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Allocate, Array, Batch, as_arrays
from keras_sharedfeed.batches.blocks import Block, as_objects
from keras_sharedfeed.batches.dtypes import dtype_name
from keras_sharedfeed.batches.tree import Tree
from keras_sharedfeed.errors import BadBatch

Namer: TypeAlias = Callable[[int], str]  # from a sample's index to its name in messages

_PLAIN = (np.ndarray, int, float, bool)


class SampleChecker:
    """Takes samples apart, and holds each to the structure of the first."""

    def __init__(self, name: Namer) -> None:
        self._name = name
        self.tree: Tree = None
        self.first = 0  # the index of the sample that gave `tree`

    def leaves(self, index: int, sample: Any) -> list[Array]:
        tree, leaves = trees.flatten(sample)
        if not leaves:
            raise BadBatch(
                f"A sample must hold data, but {self._name(index)} is {sample!r}. "
                "Return the sample from the source and from the transform."
            )
        if self.tree is None:
            self.first, self.tree = index, tree
        aligned = trees.align(self.tree, tree, leaves)
        if aligned is None:
            raise BadBatch(
                f"Samples must have one structure, but {self._name(index)} is {trees.sketch(tree)} "
                f"and {self._name(self.first)} is {trees.sketch(self.tree)}. "
                "Give every sample the same fields."
            )
        if all(type(leaf) in (np.ndarray, int, float) for leaf in aligned):
            arrays = [np.asarray(leaf) for leaf in aligned]
            if all(a.dtype.kind in "fiub" and a.dtype.isnative for a in arrays):
                return arrays
        return as_arrays(self.tree, aligned, f"sample {index}")

    def misfit(self, number: int, index: int, leaf: Array, other: int, model: Array) -> BadBatch:
        if differ(leaf, model):
            what, found, wanted = "dtype", dtype_name(leaf), dtype_name(model)
            remedy = "Cast it in the source or in a transform."
        else:
            what, found, wanted = "shape", str(leaf.shape), str(model.shape)
            remedy = "Reshape it in a transform."
            if leaf.ndim == model.ndim:
                way = (
                    "resize it in a transform" if leaf.size and model.size else "give it a default"
                )
                remedy = f"Pass a pad_value for it, or {way}."
        return BadBatch(
            f"Samples must agree in {what}, but {trees.field_name(self.tree, number)} "
            f"is {found} in {self._name(index)} and {wanted} in {self._name(other)}. {remedy}"
        )


class Stacker:
    """Writes each sample straight into its row, so that none is held or copied twice."""

    def __init__(self, rows: int, allocate: Allocate, name: Namer) -> None:
        self._limit, self._allocate, self._samples = rows, allocate, SampleChecker(name)
        self._rows = 0
        self._columns: list[Array] = []
        # For the quick way: the first sample's type and keys, and each field's type and shape.
        self._form: tuple[type, tuple[Any, ...]] | None = None
        self._fields: list[tuple[Array, Any, tuple[int, ...], np.dtype[Any]]] = []

    def add(self, index: int, sample: Any) -> None:
        if self._form is not None and self._add_alike(sample, *self._form):
            return
        leaves = self._samples.leaves(index, sample)
        if not self._rows:
            self._columns = [self._allocate((self._limit, *a.shape), a.dtype) for a in leaves]
            self._learn(sample)
        for number, (column, leaf) in enumerate(zip(self._columns, leaves, strict=True)):
            if self._rows and (differ(leaf, column) or leaf.shape != column.shape[1:]):
                raise self._samples.misfit(number, index, leaf, self._samples.first, column[0, ...])
            column[self._rows, ...] = leaf
        self._rows += 1

    def finish(self) -> Batch:
        full = self._rows == self._limit
        return Batch.of(self._samples.tree, [c if full else c[: self._rows] for c in self._columns])

    def _learn(self, sample: Any) -> None:
        """Most samples are numbers and arrays, alone or in one tuple or dict."""
        kind = type(sample)
        values = sample if kind is tuple else sample.values() if kind is dict else (sample,)
        plain = all(type(v) in _PLAIN or isinstance(v, np.generic) for v in values)
        if plain and all(column.dtype.kind in "fiub" for column in self._columns):
            self._form = kind, tuple(sample) if kind is dict else ()
            pairs = zip(self._columns, values, strict=True)
            self._fields = [(c, type(value), c.shape[1:], c.dtype) for c, value in pairs]

    def _add_alike(self, sample: Any, kind: Any, keys: tuple[Any, ...]) -> bool:
        """False if the sample differs from the first in any way. Its row is then written again."""
        if type(sample) is not kind or (keys and tuple(sample) != keys):
            return False
        values = sample if kind is tuple else sample.values() if keys else (sample,)
        if len(values) != len(self._fields):
            return False
        row = self._rows
        for (column, leaf_kind, shape, dtype), value in zip(self._fields, values):  # noqa: B905
            if type(value) is not leaf_kind:
                return False
            if leaf_kind is np.ndarray:
                if value.shape != shape or value.dtype != dtype:
                    return False
            elif leaf_kind is int and not (dtype == np.int64 and -(2**63) <= value < 2**63):
                return False
            column[row] = value
        self._rows = row + 1
        return True


class RaggedStacker:
    """Stacks samples whose shapes may differ. Its blocks all have one structure and dtypes."""

    def __init__(self, name: Namer) -> None:
        self._samples = SampleChecker(name)
        self._models: dict[int, tuple[int, Array]] = {}  # each field's first sample with values

    def stack(self, samples: Iterable[Any], first: int) -> Block | None:
        """`first` is the index of the first sample. None if there is none."""
        rows = [self._row(index, sample) for index, sample in enumerate(samples, first)]
        columns = []
        for number, leaves in enumerate(zip(*rows, strict=True)):
            _, model = self._models.get(number, (0, leaves[0]))
            arrays = [leaf.astype(model.dtype, copy=False) for leaf in leaves]
            alike = len({array.shape for array in arrays}) == 1
            columns.append(np.stack(arrays) if alike else as_objects(arrays))
        return Block(self._samples.tree, columns) if rows else None

    def _row(self, index: int, sample: Any) -> list[Array]:
        leaves = [leaf.copy() for leaf in self._samples.leaves(index, sample)]
        for number, leaf in enumerate(leaves):
            if leaf.size:
                other, model = self._models.setdefault(number, (index, leaf))
                if leaf.dtype != model.dtype:
                    raise self._samples.misfit(number, index, leaf, other, model)
        return leaves


def differ(leaf: Array, other: Array) -> bool:
    """In dtype, with str and bytes counted as two."""
    if leaf.dtype != other.dtype:
        return True
    is_text = leaf.dtype.hasobject and leaf.size > 0 and other.size > 0
    return is_text and dtype_name(leaf) != dtype_name(other)
