"""Blocks: rows that are written to a file or fitted on. Unlike a batch's, they may be ragged."""

from typing import Any, NamedTuple

import numpy as np

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.batches.tree import Tree


class Block(NamedTuple):
    tree: Tree
    columns: list[Array]  # one whose rows differ in shape holds an array for each

    @property
    def rows(self) -> int:
        return len(self.columns[0])

    def take(self, rows: Array | slice) -> "Block":
        return Block(self.tree, [column[rows] for column in self.columns])

    def value(self) -> Any:
        return trees.unflatten(self.tree, self.columns)


def as_objects(parts: list[Any]) -> Array:
    """One object for each, even if they happen to be arrays of one shape."""
    return np.fromiter(parts, object, len(parts))


def nbytes(block: Block) -> int:
    """Roughly."""
    objects = (v for column in block.columns if column.dtype == object for v in column.flat)
    held = sum(getattr(value, "nbytes", None) or len(value) for value in objects)
    return held + sum(column.nbytes for column in block.columns)


def join(blocks: list[Block]) -> Block:
    columns = []
    for parts in zip(*(block.columns for block in blocks), strict=True):
        alike = len({part.shape[1:] for part in parts}) == 1
        rows = (row for part in parts for row in part)
        columns.append(np.concatenate(parts) if alike else as_objects([*rows]))
    return Block(blocks[0].tree, columns)
