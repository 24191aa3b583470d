"""Puts samples of unequal shapes together, and pads them."""

import contextlib
from typing import Any, TypeAlias

import numpy as np

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Allocate, Array, Batch
from keras_sharedfeed.batches.collate import Namer, SampleChecker, differ
from keras_sharedfeed.batches.dtypes import dtype_name
from keras_sharedfeed.batches.tree import Tree
from keras_sharedfeed.errors import BadBatch

Sizes: TypeAlias = dict[tuple[int, int], set[int]]  # These are by field and axis.


class Padder:
    """Holds the samples until the largest is known, then pads each axis at its end."""

    def __init__(
        self,
        allocate: Allocate,
        name: Namer,
        pad_value: Any,
        multiple: int,
        sizes: Sizes,
    ) -> None:
        """Only an axis that has had several `sizes` is rounded up. This batch adds its own."""
        self._allocate, self._samples = allocate, SampleChecker(name)
        self._pad_value, self._multiple = pad_value, multiple
        self._sizes = sizes
        self._fills: list[Any] = []
        self._models: dict[int, tuple[int, Array]] = {}  # each field's first sample with values
        self._rows: list[list[Array]] = []

    def add(self, index: int, sample: Any) -> None:
        # Copied, since a source may hand out one buffer again and again.
        leaves = [leaf.copy() for leaf in self._samples.leaves(index, sample)]
        if not self._rows:
            with contextlib.suppress(BadBatch):  # no fault of this sample's: `finish` raises it
                self._fills = pad_values(self._pad_value, self._samples.tree)
        for number, (leaf, fill) in enumerate(zip(leaves, self._fills, strict=False)):
            other, model = self._models.get(number, (index, leaf))
            if fill is None:
                fits = leaf.shape == model.shape
            else:  # an empty list has no rank or dtype of its own
                fits = leaf.ndim == model.ndim or _is_blank(leaf, model) or _is_blank(model, leaf)
            if not fits or (leaf.size and model.size and differ(leaf, model)):
                raise self._samples.misfit(number, index, leaf, other, model)
        for number, leaf in enumerate(leaves):
            _, model = self._models.setdefault(number, (index, leaf))
            if not model.size and (leaf.size or leaf.ndim > model.ndim):
                self._models[number] = index, leaf
        self._rows.append(leaves)

    def finish(self) -> Batch:
        if not self._rows:
            return Batch()
        tree = self._samples.tree
        fills = self._fills or pad_values(self._pad_value, tree)
        columns = list(zip(*self._rows, strict=True))
        padded = [self._pad(number, leaves, fills[number]) for number, leaves in enumerate(columns)]
        return Batch.of(tree, padded)

    def _pad(self, number: int, leaves: tuple[Array, ...], fill: Any) -> Array:
        _, model = self._models[number]
        blank = np.empty((0, *model.shape[1:]))
        leaves = tuple(leaf if leaf.ndim == model.ndim else blank for leaf in leaves)
        shape = [max(sizes) for sizes in zip(*(leaf.shape for leaf in leaves), strict=True)]
        for axis, size in enumerate(shape if fill is not None and self._multiple > 1 else ()):
            seen = self._sizes.setdefault((number, axis), set())
            if len(seen) < 2:
                seen.update(leaf.shape[axis] for leaf in leaves)
            if len(seen) > 1:
                shape[axis] = -(-size // self._multiple) * self._multiple
        column = self._allocate((len(leaves), *shape), model.dtype)
        if any(list(leaf.shape) != shape for leaf in leaves):
            column[...] = self._exact(fill, number, model)
        for row, leaf in enumerate(leaves):
            place: Any = (row, *map(slice, leaf.shape), ...)
            column[place] = leaf
        return column

    def _exact(self, fill: Any, number: int, model: Array) -> Any:
        if model.dtype == object:
            fits = type(fill).__name__ == dtype_name(model)
        elif isinstance(fill, str | bytes):
            fits = False
        else:
            with np.errstate(all="ignore"):
                stored = np.asarray(fill).astype(model.dtype)
            rounds = model.dtype.kind not in "iub"
            fits = np.isfinite(stored) == np.isfinite(fill) if rounds else stored.item() == fill
        if not fits:
            field = trees.field_name(self._samples.tree, number)
            raise BadBatch(
                f"A pad value must fit its field, but {field} is {dtype_name(model)} and its "
                f"pad_value is {fill!r}. Give one for each field."
            )
        return fill


def pad_values(pad_value: Any, samples: Tree) -> list[Any]:
    """One for each leaf. A scalar serves all the leaves below it."""

    def spread(value: Any, tree: Tree) -> list[Any]:
        if not isinstance(value, tuple | list | dict):
            return [value] * len(trees.paths(tree))
        if isinstance(value, dict) and tree and tree[0] == "dict" and set(value) <= set(tree[2]):
            value = [value.get(key) for key in tree[2]]
        elif isinstance(value, dict) or not tree or tree[0] != "tuple":
            value = None
        if value is None or len(value) != len(tree[1]):
            raise BadBatch(
                f"pad_value must be a scalar or have the samples' structure, which is "
                f"{trees.sketch(samples)}. Received: pad_value={pad_value!r}."
            )
        return [fill for v, t in zip(value, tree[1], strict=True) for fill in spread(v, t)]

    return spread(pad_value, samples)


def _is_blank(leaf: Array, other: Array) -> bool:
    """Whether it is an empty list that can stand for an array like `other` with no rows."""
    return leaf.shape == (0,) and other.ndim > 0
