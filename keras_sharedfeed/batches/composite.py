"""Holds sparse and ragged fields as a few NumPy arrays, which can be cut by row and shared.

TensorFlow, JAX or SciPy is imported only to give back a value that the user made with it.
"""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Foreign: TypeAlias = Any  # It is an object of a library that we do not import, such as a frame.

RAGGED = "ragged"


@dataclass(frozen=True, eq=False)
class Composite:
    """A sparse or ragged field of a batch, in the manner of a CSR matrix.

    Row `n` owns the places from `splits[0][n]` to `splits[0][n + 1]` of the next array. A ragged
    field has splits for each ragged axis. A sparse one has one array of them, and for each value
    its `coordinates` within the row.
    """

    origin: str  # It is RAGGED, "tensorflow", "jax", "csr_matrix" or "csr_array".
    shape: tuple[Any, ...]  # None stands for a ragged axis.
    splits: Sequence[Array]
    values: Array
    coordinates: Array

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, index: int) -> Array | list[object]:
        """Returns a row as an array, or as lists if the row is ragged itself."""
        row = self.take(np.array([index]))
        if self.origin != RAGGED or len(self.splits) == 1:
            dense: Array = row.dense()[0]
            return dense
        nested = row.values.tolist()
        for splits in reversed(row.splits[1:]):
            nested = [*map(nested.__getitem__, map(slice, splits, splits[1:]))]
        return list(nested)

    @classmethod
    def from_parts(cls, origin: str, shape: Sequence[int | None], parts: Sequence[Array]) -> Self:
        *splits, values, coordinates = parts
        return cls(origin, tuple(shape), splits, values, coordinates)

    @property
    def parts(self) -> list[Array]:
        return [*self.splits, self.values, self.coordinates]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def astype(self, dtype: str) -> Self:
        return replace(self, values=self.values.astype(dtype))

    def map(self, change: Callable[[Array], Array]) -> Self:
        return self.from_parts(self.origin, self.shape, [*map(change, self.parts)])

    def take(self, rows: Array) -> Self:
        places, taken = rows, []
        for splits in self.splits:
            starts = splits[places]
            lengths = splits[places + 1] - starts
            taken.append(ends := _splits(lengths).astype(splits.dtype, copy=False))
            places = np.repeat(starts - ends[:-1], lengths) + np.arange(ends[-1])
        parts = [*taken, self.values.take(places, 0), self.coordinates.take(places, 0)]
        return self.from_parts(self.origin, (len(rows), *self.shape[1:]), parts)

    def indices(self) -> Array:
        """Returns where each value stands in the dense array."""
        found = np.arange(len(self))[:, None]
        for splits in self.splits:
            lengths = np.diff(splits)
            within = self.coordinates
            if self.origin == RAGGED:
                within = (np.arange(splits[-1]) - np.repeat(splits[:-1], lengths))[:, None]
            found = np.hstack([np.repeat(found, lengths, 0), within])
        return found

    def dense(self) -> Array:
        """Returns an array with zeros or empty text where there is no value."""
        shape = list(self.shape)
        for axis, splits in enumerate(self.splits, 1):
            shape[axis] = shape[axis] or np.diff(splits).max(initial=0)
        dense = np.zeros(shape, self.dtype)
        if self.dtype.hasobject:
            dense[...] = b""
        np.add.at(dense, tuple(self.indices().T), self.values)
        return dense


def is_composite(value: object) -> bool:
    telltales = "tocsr", "dense_shape", "nested_row_splits", "nse"
    return type(value) is Composite or any(hasattr(type(value), name) for name in telltales)


def as_composite(value: Foreign) -> Composite:
    """Converts a library's sparse or ragged value. The result may share its memory."""
    if type(value) is Composite:
        return value
    if hasattr(value, "nested_row_splits"):
        splits, values = [*map(np.asarray, value.nested_row_splits)], np.asarray(value.flat_values)
        shape = len(splits[0]) - 1, *value.shape[1:]
        return Composite(RAGGED, shape, splits, values, np.empty((len(values), 0), np.int64))
    if hasattr(value, "dense_shape"):
        return _from_indices("tensorflow", value.indices, value.values, value.dense_shape)
    if hasattr(value, "nse"):
        value = value.to_bcoo() if hasattr(value, "to_bcoo") else value
        value = value.update_layout(n_batch=0, n_dense=0)
        return _from_indices("jax", value.indices, value.data, value.shape)
    if value.ndim != 2:
        listed = value.tocoo()
        return _from_indices("tensorflow", np.transpose(listed.coords), listed.data, value.shape)
    if not (rows := value.tocsr()).has_canonical_format:
        (rows := rows.copy()).sum_duplicates()
    origin = "csr_matrix" if hasattr(rows, "getrow") else "csr_array"
    return Composite(origin, rows.shape, [rows.indptr], rows.data, rows.indices[:, None])


def _from_indices(origin: str, *given: Foreign) -> Composite:
    indices, values, shape = map(np.asarray, given)
    inside = np.flatnonzero((indices < shape).all(axis=1))
    order = inside[np.argsort(indices[inside, 0], kind="stable")]
    splits = _splits(np.bincount(indices[order, 0], minlength=shape[0]))
    return Composite(origin, tuple(shape.tolist()), [splits], values[order], indices[order, 1:])


def _splits(lengths: Array) -> Array:
    splits = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=splits[1:])
    return splits


def as_given(field: Composite) -> Foreign:
    """Converts a field back to the library's type that the user gave."""
    if field.origin == "jax":
        return to_jax(field, len(field.values))
    if not field.origin.startswith("csr"):
        return to_tensorflow(field)
    make = getattr(importlib.import_module("scipy.sparse"), field.origin)
    return make((field.values, field.coordinates[:, 0], field.splits[0]), shape=field.shape)


def to_tensorflow(field: Composite) -> Foreign:
    import tensorflow as tf

    values = tf.constant(field.values, tf.string if field.dtype.hasobject else None)
    if field.origin != RAGGED:
        return tf.SparseTensor(field.indices(), values, field.shape)
    for splits, size in reversed(list(zip(field.splits, field.shape[1:], strict=False))):
        if size is None:
            values = tf.RaggedTensor.from_row_splits(values, splits, validate=False)
        else:
            size, rows = (splits.dtype.type(n) for n in (size, len(splits) - 1))
            values = tf.RaggedTensor.from_uniform_row_length(values, size, rows, False)
    return values


def to_jax(field: Composite, count: int) -> Foreign:
    """Returns a sparse array padded to `count` values. JAX ignores those that lie outside it."""
    from jax.experimental.sparse import BCOO

    spare = count - len(field.values)
    values = np.concatenate([field.values, np.zeros(spare, field.dtype)])
    indices = np.vstack([field.indices(), np.tile(field.shape, (spare, 1))])
    return BCOO((values, indices), shape=field.shape)
