"""What the batches of one dataset or queue must have in common: structure, dtypes and ranks."""

from typing import Any

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.batches.dtypes import dtype_name
from keras_sharedfeed.batches.tree import Tree
from keras_sharedfeed.errors import BadBatch


class Schema:
    """Learns from the first batch. Sizes are free to change from batch to batch."""

    def __init__(self, tree: Tree = None, kinds: list[tuple[str, int]] | None = None) -> None:
        self.tree, self.kinds = tree, kinds
        self._accepted: Any = None

    @classmethod
    def of(cls, batch: Batch) -> "Schema":
        return cls(batch.tree, [_kind(leaf) for leaf in batch.leaves])

    @classmethod
    def from_json(cls, described: list[Any]) -> "Schema":
        tree, kinds = described
        return cls(trees.from_json(tree), [(name, rank) for name, rank in kinds])

    def to_json(self) -> list[Any]:
        if not all(isinstance(key, str | int) for key in trees.keys(self.tree)):
            raise BadBatch(
                f"Between programs, a batch's keys must be text or whole numbers, but this one is "
                f"{trees.sketch(self.tree)}. Rename them."
            )
        return [self.tree, self.kinds]

    def check(self, batch: Batch) -> None:
        """Raise if `batch` is unlike the first one; put its dict keys in that one's order."""
        summary = batch.tree, [(leaf.dtype, len(leaf.shape)) for leaf in batch.leaves]
        if summary == self._accepted:
            return
        if self.kinds is None:
            self.tree, self.kinds = batch.tree, [_kind(leaf) for leaf in batch.leaves]
        leaves = trees.align(self.tree, batch.tree, batch.leaves)
        if leaves is None:
            raise BadBatch(
                f"All batches must have one structure, but {trees.sketch(batch.tree)} follows "
                f"{trees.sketch(self.tree)}. Give every batch the same fields."
            )
        for number, (leaf, kind) in enumerate(zip(leaves, self.kinds, strict=True)):
            if _kind(leaf) != kind and 0 not in tuple(leaf.shape):
                raise BadBatch(
                    "A field must keep its dtype and rank from batch to batch, but "
                    f"{trees.field_name(self.tree, number)} is {dtype_name(leaf)} of shape "
                    f"{tuple(leaf.shape)} after {kind[0]} of rank {kind[1]}. "
                    "Cast or reshape it where it is made."
                )
        if batch.tree == self.tree:
            self._accepted = summary
        batch.tree, batch.leaves = self.tree, leaves


def _kind(leaf: Any) -> tuple[str, int]:
    return dtype_name(leaf), len(leaf.shape)
