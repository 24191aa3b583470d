"""Puts samples together into a batch. No value is cast on the way: a mismatch is an error.

`Stacker` is the usual way, and `Padder` serves `pad_value`. `Sorter` wraps either of them under
`on_error="skip"`. `RaggedStacker` makes the `Block`s that `write_shards` and `fit_transformer` work
on.
"""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.arrays import dtype_name
from keras_sharedfeed.batches.batch import Allocate, Array, Batch, as_arrays, copy_to, on_heap
from keras_sharedfeed.batches.spec import BatchSpec
from keras_sharedfeed.batches.tree import Tree
from keras_sharedfeed.errors import BadBatch

Namer: TypeAlias = Callable[[int], str]  # It turns a sample's index into its name in messages.

_PLAIN = (np.ndarray, int, float, bool)

Sizes: TypeAlias = dict[tuple[int, int], set[int]]  # It has the sizes seen, by field and axis.


_MOST_KINDS = 8  # A batch with more groups of samples than this is an error.


class SampleChecker:
    """Takes samples apart into arrays, and checks that each has the structure of the first."""

    def __init__(self, name: Namer) -> None:
        self._name = name
        self.tree: Tree = None
        self.first = 0  # This is the index of the sample that gave `tree`.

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
        """Returns the error for a field that differs from `model`, its value in sample `other`."""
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
    """Stacks samples of one shape. Each is written straight into its row, so it is copied once."""

    def __init__(self, rows: int, allocate: Allocate, name: Namer) -> None:
        self._limit, self._allocate, self._samples = rows, allocate, SampleChecker(name)
        self._rows = 0
        self._columns: list[Array] = []
        # The fast path needs the first sample's type and keys, and each field's type and shape.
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
        """Prepares the fast path for numbers and arrays, alone or in one tuple or dict."""
        kind = type(sample)
        values = sample if kind is tuple else sample.values() if kind is dict else (sample,)
        plain = all(type(v) in _PLAIN or isinstance(v, np.generic) for v in values)
        if plain and all(column.dtype.kind in "fiub" for column in self._columns):
            self._form = kind, tuple(sample) if kind is dict else ()
            pairs = zip(self._columns, values, strict=True)
            self._fields = [(c, type(value), c.shape[1:], c.dtype) for c, value in pairs]

    def _add_alike(self, sample: Any, kind: Any, keys: tuple[Any, ...]) -> bool:
        """Adds a sample quickly, or returns False if it differs from the first in any way."""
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


def differ(leaf: Array, other: Array) -> bool:
    """Returns whether two arrays differ in dtype. str and bytes count as two dtypes."""
    if leaf.dtype != other.dtype:
        return True
    is_text = leaf.dtype.hasobject and leaf.size > 0 and other.size > 0
    return is_text and dtype_name(leaf) != dtype_name(other)


class Padder:
    """Stacks samples of unequal shapes. It holds them all, then pads each axis at its end."""

    def __init__(
        self,
        allocate: Allocate,
        name: Namer,
        pad_value: Any,
        multiple: int,
        sizes: Sizes,
    ) -> None:
        """An axis is rounded up to `multiple` only if it has had several `sizes`.

        This batch adds its own sizes to them.
        """
        self._allocate, self._samples = allocate, SampleChecker(name)
        self._pad_value, self._multiple = pad_value, multiple
        self._sizes = sizes
        self._fills: list[Any] = []
        # For each field, this has the first sample in which it is not empty, and its value there.
        self._models: dict[int, tuple[int, Array]] = {}
        self._rows: list[list[Array]] = []

    def add(self, index: int, sample: Any) -> None:
        # The leaves are copied, since a source may hand out one buffer again and again.
        leaves = [leaf.copy() for leaf in self._samples.leaves(index, sample)]
        if not self._rows:
            # It is not this sample's fault. `finish` raises it.
            with contextlib.suppress(BadBatch):
                self._fills = pad_values(self._pad_value, self._samples.tree)
        for number, (leaf, fill) in enumerate(zip(leaves, self._fills, strict=False)):
            other, model = self._models.get(number, (index, leaf))
            if fill is None:
                fits = leaf.shape == model.shape
            else:  # An empty list has no rank or dtype of its own.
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

    def whole(self, block: "Block") -> Batch | None:
        """Pads a block's columns at once. None says that only its samples can name a misfit."""
        fills = pad_values(self._pad_value, block.tree)
        pairs = [*zip(block.columns, fills, strict=True)]
        if any(fill is None and is_ragged(column) for column, fill in pairs):
            return None
        self._samples.tree, leaves = block.tree, []
        for number, (column, fill) in enumerate(pairs):
            if is_ragged(column) or (column.ndim > 1 and self._multiple > 1):
                self._models[number] = 0, next((row for row in column if row.size), column[0])
                leaves.append(self._pad(number, [*column], fill))
            else:
                leaves.append(copy_to(self._allocate, column))
        return Batch.of(block.tree, leaves)

    def _pad(self, number: int, leaves: Sequence[Array], fill: Any) -> Array:
        _, model = self._models[number]
        if model.ndim > 1:
            blank = np.empty((0, *model.shape[1:]))
            leaves = [leaf if leaf.ndim == model.ndim else blank for leaf in leaves]
        shapes = {leaf.shape for leaf in leaves}
        shape = [*map(max, zip(*shapes, strict=True))]
        for axis, size in enumerate(shape if fill is not None and self._multiple > 1 else ()):
            seen = self._sizes.setdefault((number, axis), set())
            if len(seen) < 2:
                seen.update(one[axis] for one in shapes)
            if len(seen) > 1:
                shape[axis] = -(-size // self._multiple) * self._multiple
        column = self._allocate((len(leaves), *shape), model.dtype)
        if shapes != {tuple(shape)}:
            column[...] = self._exact(fill, number, model)
        if model.ndim == 1:
            write_rows(column, leaves)
        else:
            for row, leaf in enumerate(leaves):
                place: Any = (row, *map(slice, leaf.shape), ...)
                column[place] = leaf
        return column

    def _exact(self, fill: Any, number: int, model: Array) -> Any:
        """Returns `fill`, or raises if the field's dtype would change it."""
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


def write_rows(column: Array, rows: Sequence[Array]) -> None:
    """Writes each row to the start of its place. They may differ in their first axis alone."""
    lengths = np.fromiter(map(len, rows), np.intp, len(rows))
    values = np.concatenate(rows, dtype=column.dtype, casting="unsafe")  # An empty list is float.
    column[np.arange(column.shape[1]) < lengths[:, None]] = values


def pad_values(pad_value: Any, samples: Tree) -> list[Any]:
    """Returns a pad value for each leaf. A scalar serves all the leaves below it."""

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
    """Returns whether `leaf` is an empty list that can stand for `other` with no rows."""
    return leaf.shape == (0,) and other.ndim > 0


Collator: TypeAlias = Stacker | Padder


class _Kind(NamedTuple):
    """A group of samples that fit together."""

    collator: Collator
    indices: list[int]


class Sorter:
    """Leaves out the samples that do not fit the rest of their batch.

    The first sample may be the odd one. So it sorts samples into groups that fit together, and
    keeps the largest.
    """

    def __init__(
        self,
        make: Callable[[Allocate], Collator],
        allocate: Allocate,
        name: Namer,
        usual: Callable[[], Batch],
    ) -> None:
        """`usual` gives a batch of other samples, to decide between kinds that are as common."""
        self._make, self._allocate, self._name, self._usual = make, allocate, name, usual
        self._kinds: list[_Kind] = []
        self._misfit: BadBatch | None = None
        self._skipped: list[str] = []

    def add(self, index: int, sample: object) -> None:
        misfit = None
        for kind in self._kinds:
            try:
                kind.collator.add(index, sample)
                return kind.indices.append(index)
            except BadBatch as error:
                misfit = misfit or error
        try:
            (collator := self._make(on_heap if self._kinds else self._allocate)).add(index, sample)
        except BadBatch as error:  # This sample would fit no batch.
            return self._skipped.append(str(error))
        self._kinds.append(_Kind(collator, [index]))
        self._misfit = self._misfit or misfit
        if self._misfit and len(self._kinds) > _MOST_KINDS:
            raise self._misfit
        return None

    def finish(self) -> Batch:
        batches = [kind.collator.finish() for kind in self._kinds] or [Batch()]
        kept = self._commonest(batches, self._misfit) if self._misfit else batches[0]
        for kind, batch in zip(self._kinds, batches, strict=False):
            if batch is not kept:
                why = f"is {_sketch(batch)}, where the others of its batch are {_sketch(kept)}."
                self._skipped += (f"{self._name(index)} {why}" for index in kind.indices)
        kept.skipped = tuple(self._skipped)
        return kept

    def _commonest(self, batches: list[Batch], misfit: BadBatch) -> Batch:
        """Picks the batch to keep. If most samples would be lost, it raises `misfit` instead."""
        total = sum(batch.rows for batch in batches)
        largest = max(batches, key=lambda batch: batch.rows)
        if 2 * largest.rows > total:
            return largest
        usual = self._usual()
        for exact in (True, False) if isinstance(self._kinds[0].collator, Padder) else (True,):
            alike = [b for b in batches if _sketch(b, exact) == _sketch(usual, exact)]
            if len(alike) == 1 and 2 * alike[0].rows >= total:
                return alike[0]
        raise misfit


def _sketch(batch: Batch, with_sizes: bool = True) -> str:
    """Describes one sample of the batch, such as `(uint8[32, 32, 3], int64[])`."""
    fields = BatchSpec.of(batch).fields
    sizes = ([*shape[1:]] if with_sizes else len(shape) for _, shape in fields)
    names = [f"{dtype}{size}" for (dtype, _), size in zip(fields, sizes, strict=True)]
    return str(trees.unflatten(batch.tree, names)).replace("'", "")


class Block(NamedTuple):
    """Rows that are written to a file or fitted on. Unlike a batch's, they may differ in shape."""

    tree: Tree
    columns: list[Array]  # If a column's rows differ in shape, it holds an array for each.

    @property
    def rows(self) -> int:
        return len(self.columns[0])

    def take(self, rows: Array | slice) -> "Block":
        return Block(self.tree, [column[rows] for column in self.columns])

    def value(self) -> Any:
        return trees.unflatten(self.tree, self.columns)


def is_ragged(column: Array) -> bool:
    """Returns whether a block's column holds an array for each row."""
    return column.dtype == object and column.ndim == 1 and isinstance(column[0], np.ndarray)


def as_objects(parts: list[Any]) -> Array:
    """Returns an array with one object for each part, even if they are arrays of one shape."""
    return np.fromiter(parts, object, len(parts))


def nbytes(block: Block) -> int:
    """Estimates the bytes that a block holds."""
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


class RaggedStacker:
    """Stacks samples whose shapes may differ. Its blocks all have one structure and dtypes."""

    def __init__(self, name: Namer) -> None:
        self._samples = SampleChecker(name)
        # For each field, this has the first sample in which it is not empty, and its value there.
        self._models: dict[int, tuple[int, Array]] = {}

    def stack(self, samples: Iterable[Any], first: int) -> Block | None:
        """Returns a block, or None if there are no samples. `first` is the first one's index."""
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
