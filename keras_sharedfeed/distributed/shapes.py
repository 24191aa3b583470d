"""Gives the parts of a step one shape. Each worker has padded its own to its longest sample."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Array, Batch, on_heap, to_numpy
from keras_sharedfeed.batches.collate import pad_values
from keras_sharedfeed.batches.composite import Composite
from keras_sharedfeed.bridge.peers import Peers
from keras_sharedfeed.errors import BadBatch
from keras_sharedfeed.plan.order import key_of
from keras_sharedfeed.plan.settings import Settings


class Shapes:
    """Pads a worker's part of a step to the longest sample of all workers, or refuses it."""

    def __init__(self, peers: Peers, settings: Settings) -> None:
        self._peers = peers
        # What a batch_transform has made of a padded batch cannot be padded further.
        self._pad_value = settings.pad_value if settings.batch_transform is None else None
        self._must_agree = peers.join_arrays or self._pad_value is not None

    def key(self, batch: Batch | None) -> int:
        """Returns a hash of the shapes to vote on. If these differ, all workers call `unify`."""
        if batch is None or not self._must_agree:
            return 0
        return key_of(*map(str, self._shapes(batch))) >> 12

    def unify(self, batch: Batch) -> Batch:
        """Returns the batch with the shapes that one process would have given the whole step."""
        told = self._peers.exchange_json(self._shapes(batch) if batch.rows else None)
        fills = pad_values(self._pad_value, batch.tree)
        leaves = list(batch.leaves)
        for number, shapes in enumerate(zip(*filter(None, told), strict=True)):
            leaf, fill = leaves[number], fills[number]
            is_ragged = type(leaf) is Composite and None in leaf.shape
            is_alike = all(shape == shapes[0] for shape in shapes)
            if is_alike or fill is not None or (is_ragged and self._peers.join_arrays):
                leaves[number] = _padded(leaf, [*map(max, zip(*shapes, strict=True))], fill)
            elif self._peers.join_arrays:
                raise BadBatch(
                    "The parts of a step become one array, so their samples must have one shape, "
                    f"but those of {trees.field_name(batch.tree, number)} are, by worker, "
                    f"{[*map(tuple, shapes)]}. Pad them to a fixed length, or with pad_value and "
                    "no batch_transform."
                )
        return replace(batch, leaves=leaves)

    def _shapes(self, batch: Batch) -> list[Sequence[int]]:
        """Returns the shape of one sample of each field."""
        is_ragged = (type(leaf) is Composite and None in leaf.shape for leaf in batch.leaves)
        pairs = zip(batch.leaves, is_ragged, strict=True)
        return [tuple((leaf.dense() if ragged else leaf).shape[1:]) for leaf, ragged in pairs]


def _padded(leaf: Array, shape: list[int], fill: object) -> Array:
    if list(leaf.shape[1:]) == shape:
        return leaf
    array = to_numpy(leaf)
    padded = on_heap((len(array), *shape), array.dtype)
    padded[...] = 0 if fill is None else fill
    if array.size:
        padded[np.s_[:,] + tuple(map(slice, array.shape[1:]))] = array
    return padded
