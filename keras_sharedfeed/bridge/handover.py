"""Does to each batch what stock Keras does to its input arrays before training."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.arrays import numpy_dtype
from keras_sharedfeed.batches.batch import Array, Batch, on_heap, to_numpy
from keras_sharedfeed.batches.composite import Composite
from keras_sharedfeed.batches.tree import Tree
from keras_sharedfeed.bridge.compat import find
from keras_sharedfeed.errors import BadValue


class Handover(NamedTuple):
    """Reshapes, casts and weights a batch, so that the model gets what stock Keras would give it.

    It can travel to a worker as JSON. Fields are named by their `trees.paths`.
    """

    matrices: Sequence[str] = ()  # The columns of each of these frames become one array.
    columns: Sequence[str] = ()  # These series get a second axis.
    casts: Sequence[int] = ()  # The fields with these numbers then become `floatx`.
    floatx: str = "float32"
    class_weight: Sequence[tuple[int, float]] = ()

    def __call__(self, batch: Batch) -> Batch:
        if self.matrices or self.columns:
            leaves: list[Array] = []
            tree = self._reshaped(batch.tree, "", iter(batch.leaves), leaves)
            batch = replace(batch, tree=tree, leaves=leaves)
        if self.casts:
            batch = replace(batch, leaves=list(batch.leaves))
            for number in self.casts:
                batch.leaves[number] = _cast(batch.leaves[number], self.floatx)
        return _weighted(batch, dict(self.class_weight)) if self.class_weight else batch

    def _reshaped(self, tree: Tree, path: str, given: Iterator[Array], made: list[Array]) -> Tree:
        """Returns the new tree. It takes leaves from `given`, and adds new ones to `made`."""
        if tree is None:
            return None
        if path in self.matrices:
            made.append(self._matrix([next(given) for _ in tree[1]]))
            return trees.LEAF
        if tree == trees.LEAF:
            leaf = next(given)
            made.append(leaf[:, None] if path in self.columns and leaf.ndim == 1 else leaf)
            return tree
        children = trees.children(tree, path)
        return tree[0], tuple(self._reshaped(*child, given, made) for child in children), *tree[2:]

    def _matrix(self, columns: list[Array]) -> Array:
        dtype = np.result_type(*columns)
        dtype = numpy_dtype(self.floatx) if dtype.kind == "f" else dtype
        matrix = on_heap((len(columns[0]), len(columns), *columns[0].shape[1:]), dtype)
        for number, column in enumerate(columns):
            matrix[:, number] = column
        return matrix


def _cast(leaf: Array | Composite, dtype: str) -> Array | Composite:
    if isinstance(leaf, Composite):
        return leaf.astype(dtype)
    cast = on_heap(leaf.shape, numpy_dtype(dtype))
    cast[...] = leaf
    return cast


def _weighted(batch: Batch, class_weight: Mapping[int, float]) -> Batch:
    """Returns the batch with `class_weight` as its sample weights, as Keras would apply it."""
    tree = batch.tree
    if tree == trees.LEAF or tree[0] != "tuple" or tree[1][1:] != (trees.LEAF,):
        raise BadValue(
            "class_weight needs batches of (x, y) with one array as y, but these are "
            f"{trees.sketch(tree)}. Give sample weights as a third field instead."
        )
    weights = _weights(to_numpy(batch.leaves[-1]), class_weight)
    return replace(batch, tree=("tuple", (*tree[1], trees.LEAF)), leaves=[*batch.leaves, weights])


def _weights(y: Array, class_weight: Mapping[int, float]) -> Any:
    """Returns a weight for each row, faster than Keras's function does for plain labels."""
    if y.ndim > 2:
        convert = find("class_weight_to_sample_weights")
        return convert(y, class_weight)  # It handles these, or raises its own error.
    if y.ndim == 2:
        y = y[:, 0] if y.shape[1] == 1 else y.argmax(axis=1)
    labels = np.rint(y.astype(float)).astype(int).tolist()
    return np.array([class_weight.get(label, 1.0) for label in labels], keras.config.floatx())
