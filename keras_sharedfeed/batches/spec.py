"""Describes a batch without its data: its structure, and each field's dtype and shape."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.arrays import dtype_name, numpy_dtype
from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.batches.tree import Tree
from keras_sharedfeed.errors import BadBatch


class FieldSpec(NamedTuple):
    """The dtype and the shape of one field."""

    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def of(cls, leaf: Any) -> "FieldSpec":
        return cls(dtype_name(leaf), tuple(leaf.shape))

    def __repr__(self) -> str:
        return f"{self.dtype} {self.shape}"


class BatchSpec:
    """The structure and fields of a batch, against which later batches are checked.

    One that has no fields takes on those of the first batch that it checks.
    """

    def __init__(self, tree: Tree = None, fields: Sequence[FieldSpec] = ()) -> None:
        self.tree, self.fields = tree, fields
        self.empty: Batch | None = None  # This is the first batch, without its rows.
        self._accepted: object = None

    def __str__(self) -> str:
        return repr(trees.unflatten(self.tree, self.fields))

    @classmethod
    def of(cls, batch: Batch) -> "BatchSpec":
        return cls(batch.tree, [*map(FieldSpec.of, batch.leaves)])

    @classmethod
    def from_json(cls, described: list[Any]) -> "BatchSpec":
        tree, fields = described
        shapes = [(name, [0] * shape if type(shape) is int else shape) for name, shape in fields]
        return cls(trees.from_json(tree), [FieldSpec(name, tuple(shape)) for name, shape in shapes])

    def to_json(self) -> list[Any]:
        return [self.tree, self.fields]

    def ranks_to_json(self) -> list[Any]:
        """Gives ranks in place of shapes, which is what all batches of a SharedQueue share."""
        if not all(isinstance(key, str | int) for key in trees.flatten(self.tree)[1]):
            raise BadBatch(
                f"Between programs, a batch's keys must be text or whole numbers, but this one is "
                f"{trees.sketch(self.tree)}. Rename them."
            )
        return [self.tree, [(name, len(shape)) for name, shape in self.fields]]

    def zeros(self, rows: int) -> Batch:
        """Returns a batch of this spec that holds zeros and empty text."""
        leaves = []
        for name, shape in self.fields:
            zero = {"str": "", "bytes": b""}.get(name, 0)
            leaves.append(np.full((rows, *shape[1:])[: len(shape)], zero, numpy_dtype(name)))
        return Batch.of(self.tree, leaves)

    def check(self, batch: Batch) -> None:
        """Raises if `batch` differs in more than its sizes. Puts its dict keys in this order."""
        summary = batch.tree, [(leaf.dtype, len(leaf.shape)) for leaf in batch.leaves]
        if summary == self._accepted:
            return
        if not self.fields:
            self.tree, self.fields = batch.tree, [*map(FieldSpec.of, batch.leaves)]
            self.empty = batch.emptied()
        leaves = trees.align(self.tree, batch.tree, batch.leaves)
        if leaves is None:
            raise BadBatch(
                f"All batches must have one structure, but {trees.sketch(batch.tree)} follows "
                f"{trees.sketch(self.tree)}. Give every batch the same fields."
            )
        is_alike = batch.tree == self.tree
        for number, (leaf, (dtype, shape)) in enumerate(zip(leaves, self.fields, strict=True)):
            found = FieldSpec.of(leaf)
            if (found.dtype, len(found.shape)) == (dtype, len(shape)):
                continue
            is_alike = False
            # Empty lists have no dtype or rank of their own.
            if found.shape[1:] == (0,) and len(shape) > 1:
                leaves[number] = np.empty((*found.shape, *shape[2:]), numpy_dtype(dtype))
            elif shape[1:] == (0,) and len(found.shape) > 1:
                self.fields = [*self.fields[:number], found, *self.fields[number + 1 :]]
                self.empty, self._accepted = Batch.of(self.tree, leaves).emptied(), None
            elif 0 not in found.shape:
                raise BadBatch(
                    "A field must keep its dtype and rank from batch to batch, but "
                    f"{trees.field_name(self.tree, number)} is {found.dtype} of shape "
                    f"{found.shape} after {dtype} of rank {len(shape)}. "
                    "Cast or reshape it where it is made."
                )
        if is_alike:
            self._accepted = summary
        batch.tree, batch.leaves = self.tree, leaves
