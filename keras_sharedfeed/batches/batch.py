"""A batch, and the arrays that it may hold: numbers, or text as objects."""

import math
import operator
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from keras_sharedfeed.batches import composite
from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.arrays import numpy_dtype
from keras_sharedfeed.batches.composite import Array as Array
from keras_sharedfeed.batches.composite import Composite, as_composite, is_composite
from keras_sharedfeed.batches.tree import Tree
from keras_sharedfeed.errors import BadBatch

Allocate: TypeAlias = Callable[[tuple[int, ...], np.dtype[Any]], Array]

# TensorFlow aborts the process when DLPack hands it a pointer aligned to less.
ALIGNMENT = 64


class Position(NamedTuple):
    """The next batch to deliver. Both numbers count from 0."""

    pass_: int = 0
    batch: int = 0


class Cost(NamedTuple):
    """The seconds that one batch took to build, and what a cache did for it or could do.

    Attributes:
        queued: The producer was ready to run, but every core was taken.
        paging: It was taking a new slot's memory. That time is no part of the others.
        cache_reads: The samples that were asked of a cache.
        cache_refusals: The samples that a cache had no room for.
        source_bytes: An estimate of the samples' size before the transform.
    """

    wall: float = 0.0
    cpu: float = 0.0
    queued: float = 0.0
    source: float = 0.0
    transform: float = 0.0
    paging: float = 0.0
    cache_reads: float = 0.0
    cache_hits: float = 0.0
    cache_refusals: float = 0.0
    source_bytes: float = 0.0

    def plus(self, other: "Cost") -> "Cost":
        return Cost(*map(operator.add, self, other))


@dataclass(slots=True, eq=False)
class Batch:
    """The samples of one step, as a structure and its leaves.

    Leaves are NumPy arrays, `Composite`s, or the dense tensors of a tf.data pipeline. A batch
    without leaves stands for a step whose samples were all skipped or belong to others.

    Attributes:
        skipped: One reason for each sample that was left out.
        finished: When it was complete, by `time.perf_counter`.
        after: Where the dataset stands once a step has taken it.
        part_rows: The rows of each part of the step, if other workers hold some.
        item_digest: The `ItemDigest` of something that every worker has read for this step.
    """

    tree: Tree = None
    leaves: list[Any] = field(default_factory=list)
    rows: int = 0
    nbytes: int = 0
    skipped: tuple[str, ...] = ()
    finished: float = field(default_factory=time.perf_counter)
    cost: Cost = Cost()  # noqa: RUF009 (immutable)
    after: Position = Position()  # noqa: RUF009 (immutable)
    part_rows: tuple[int, ...] = ()
    item_digest: tuple[int, ...] = ()

    @classmethod
    def of(cls, tree: Tree, leaves: list[Any]) -> "Batch":
        return cls(tree, leaves, _rows(leaves), sum(map(_nbytes, leaves)))

    @classmethod
    def from_value(cls, value: Any, origin: str) -> "Batch":
        """Take a whole batch as user code returned it. `origin` names that code in errors."""
        tree, leaves = trees.flatten(value)
        leaves = [packed(leaf) for leaf in leaves]
        leaves = as_arrays(tree, leaves, origin)
        if not any(leaf.ndim for leaf in leaves):
            raise BadBatch(
                f"A batch must hold arrays with one row for each sample, but {origin} is "
                f"{value!r:.80}. Return arrays, or pass batch_size if these are single samples."
            )
        return cls.of(tree, leaves)

    def value(self) -> Any:
        """Returns the batch in the user's structure, as NumPy where it can be."""
        leaves = [
            composite.as_given(v) if type(v) is Composite else to_numpy(v) for v in self.leaves
        ]
        return trees.unflatten(self.tree, leaves)

    def slice(self, start: int, stop: int) -> "Batch":
        part = Batch.of(self.tree, [_slice(leaf, start, stop) for leaf in self.leaves])
        part.skipped, part.finished = self.skipped, self.finished
        return part

    def is_older_than(self, seconds: float | None) -> bool:
        return seconds is not None and time.perf_counter() - self.finished > seconds

    def densified(self) -> "Batch":
        """Returns the batch with NumPy arrays for leaves."""
        return replace(self, leaves=[*map(to_numpy, self.leaves)])

    def emptied(self) -> "Batch":
        """Returns a batch like this one with no rows, which does not keep this one's memory."""
        return Batch.of(self.tree, [own(leaf) for leaf in self.slice(0, 0).leaves])


def _rows(leaves: list[Any]) -> int:
    for leaf in leaves:
        if len(leaf.shape):
            return int(leaf.shape[0])
    return 0


def _nbytes(leaf: Any) -> int:
    if isinstance(leaf, np.ndarray):
        return sum(map(len, leaf.flat)) if leaf.dtype == object else leaf.nbytes
    if type(leaf) is Composite:
        return sum(map(_nbytes, leaf.parts))
    return int(math.prod(leaf.shape) * leaf.dtype.size)


def nbytes_of(sample: object) -> int:
    """Estimates the bytes of a sample, whatever it holds."""
    if type(size := getattr(sample, "nbytes", None)) is int:
        return size
    if isinstance(sample, tuple | list | dict):
        parts = [*sample.values()] if isinstance(sample, dict) else sample
        return sum(map(nbytes_of, parts[:8])) * len(parts) // max(1, min(8, len(parts)))
    if hasattr(sample, "getbands"):  # It is an image of Pillow's.
        return math.prod(getattr(sample, "size", ())) * len(sample.getbands())
    return len(sample) if isinstance(sample, str | bytes) else 8


def _slice(leaf: Any, start: int, stop: int) -> Any:
    if type(leaf) is Composite:
        return leaf.take(np.arange(start, min(stop, len(leaf))))
    return leaf[start:stop] if len(leaf.shape) else leaf


def packed(leaf: Any) -> Any:
    """Returns a field of a whole batch, as a `Composite` if it is sparse or ragged."""
    return leaf if type(leaf) is np.ndarray or not is_composite(leaf) else as_composite(leaf)


def to_numpy(leaf: Any) -> Any:
    """A sparse or ragged leaf is filled up with zeros."""
    if type(leaf) is np.ndarray:
        return leaf
    return leaf.dense() if type(leaf) is Composite else leaf.numpy()


def as_arrays(tree: Tree, leaves: list[Any], origin: str) -> list[Any]:
    arrays = []
    for number, leaf in enumerate(leaves):
        array = leaf if type(leaf) is Composite else as_array(leaf)
        if array is None:
            raise BadBatch(
                f"Data must be numbers, text or regular arrays of one of them, but in {origin} "
                f"{trees.field_name(tree, number)} is {leaf!r:.80} ({type(leaf).__name__}). "
                "Convert it in the source or in a transform."
            )
        arrays.append(array)
    return arrays


def as_array(leaf: Any) -> Array | None:
    """Returns `leaf` as an array with no value changed, or None if there is no such array."""
    try:
        array = from_tensor(leaf)
    except (ValueError, TypeError):
        return None
    dtype = array.dtype
    if dtype.kind in "OUST":
        # From the leaf again: NumPy's own text types drop trailing zeros and spell out numbers.
        array = np.array(leaf if isinstance(leaf, list | str | bytes) else array, dtype=object)
        is_text = any(all(isinstance(v, kind) for v in array.flat) for kind in (str, bytes))
        return array if is_text else None
    if dtype.names:
        return None
    return array if dtype.isnative else array.astype(dtype.newbyteorder("="))


def from_tensor(value: Any) -> Array:
    """Works like `np.asarray`, which would refuse torch's bfloat16, gradients and other devices."""
    if type(value) is np.ndarray or isinstance(value, list | int | float | str):
        return np.asarray(value)
    if is_composite(value):
        # SciPy keeps a sample, which is one row of a matrix, in two dimensions.
        dense = as_composite(value).dense()
        return dense[0] if hasattr(value, "tocsr") and dense.shape[:-1] == (1,) else dense
    if not hasattr(value, "requires_grad_"):
        return np.asarray(value)
    value = value.detach().cpu().to_dense()
    if (name := str(value.dtype).removeprefix("torch.")).startswith(("bfloat", "float8")):
        return np.asarray(value.float()).astype(numpy_dtype(name))
    return np.asarray(value)


class Heap(np.ndarray[Any, np.dtype[Any]]):
    """Marks the memory that was allocated for a batch, and that no user code holds."""


def on_heap(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Serves as an `Allocate` for private memory, aligned as a slot is."""
    if dtype.hasobject:
        return np.empty(shape, dtype)
    raw = Heap(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % ALIGNMENT)


def copy_to(allocate: Allocate, array: Array) -> Array:
    copy = allocate(array.shape, array.dtype)
    copy[...] = array
    return copy


def own(leaf: Any, allocate: Allocate = on_heap) -> Any:
    """Returns `leaf` in memory that no user code holds. Tensors cannot change, so they stay."""
    if type(leaf) is Composite:
        return leaf.map(lambda part: own(part, allocate))
    if not isinstance(leaf, np.ndarray) or (type(leaf.base) is Heap and leaf.flags.c_contiguous):
        return leaf
    return copy_to(allocate, leaf)
