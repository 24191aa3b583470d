"""A feature as it was declared, by a dtype and a shape or by one of TensorFlow's specs."""

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.batches.collate import as_objects
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.sources.files import arrow_columns
from keras_sharedfeed.sources.files.arrow_columns import Profile

Spec: TypeAlias = Any  # TensorFlow's cannot be named without importing it

_TEXT = {"U": "str", "S": "bytes"}
_FITS = {"bytes": "US", "float32": "f", "int64": "biuf"}


class Feature(NamedTuple):
    stored: str  # the dtype
    dtype: str
    shape: tuple[int, ...]  # of a record's values, or of each step of a sequence
    is_sequence: bool = False
    default: tuple[object, ...] | None = None  # a record's values, or a sequence's padding

    @property
    def is_sparse(self) -> bool:
        return self.is_sequence and self.default is None

    def block(self, lists: pa.Array, keys: list[str], path: str) -> Array:
        """From a list for each record, for one key after the other."""
        profile, size = Profile(self.stored, [], False), math.prod(self.shape)
        is_absent = pa.types.is_null(lists.type)
        lengths = np.zeros(len(lists), int) if is_absent else np.diff(lists.offsets.to_numpy())
        values = arrow_columns.to_numpy(lists[:0] if is_absent else pc.list_flatten(lists), profile)
        rows = len(lists) // len(keys)
        if self.dtype != self.stored:
            values, exact = values.astype(self.dtype), values
            if values.dtype.kind != "f" and (wrong := np.flatnonzero(values != exact)).size:
                key = keys[np.cumsum(lengths).searchsorted(wrong[0], "right") // rows]
                raise BadValue(
                    f"Feature {key!r} is declared as {self.dtype}, but {path} holds "
                    f"{exact[wrong[0]]} in it. Declare a wider type."
                )
        misfits = lengths % max(size, 1) if self.is_sequence else lengths * (lengths != size)
        if (wrong := np.flatnonzero(misfits)).size:
            raise BadValue(
                f"Feature {keys[wrong[0] // rows]!r} is declared with the shape {self.shape}, but "
                f"a record of {path} holds {lengths[wrong[0]]} values in it. Mend the declaration."
            )
        if self.is_sequence:
            steps, ends = values.reshape(-1, *self.shape), (np.cumsum(lengths) // size).tolist()
            parts = [*map(steps.__getitem__, map(slice, [0, *ends], ends))]
            return as_objects(parts).reshape(len(keys), rows)
        if len(values) < len(lists) * size:
            present, values = values, np.empty((len(lists), size), values.dtype)
            values[:] = np.array(self.default, values.dtype)
            values[lengths > 0] = present.reshape(-1, size)
        return values.reshape(len(keys), rows, *self.shape)


def needs_no_values(spec: Spec) -> bool:
    """Whether it says what a record gives that lacks the feature."""
    is_fixed = type(spec).__name__ == "FixedLenFeature"
    return spec.default_value is not None if is_fixed else hasattr(spec, "_fields")


def declare(key: str, profile: Profile, spec: Spec) -> Feature:
    (length,) = profile.shape
    is_sequence = profile.is_ragged
    shape: tuple[int, ...] = () if length == 1 or is_sequence else (length,)
    if spec is None:
        return Feature(profile.delivered, profile.delivered, shape, is_sequence)
    dtype, default, form = spec, getattr(spec, "default_value", None), type(spec).__name__
    if hasattr(spec, "_fields"):  # TensorFlow's
        if form == "SparseFeature" or getattr(spec, "partitions", None):
            raise BadValue(f"Feature {key!r} is put together from others. Declare each of those.")
        dtype, shape = spec.dtype.name.replace("string", "bytes"), getattr(spec, "shape", ())
        is_sequence = form != "FixedLenFeature"
        if form == "FixedLenSequenceFeature" and default is None:
            default = b"" if dtype == "bytes" else 0
    elif isinstance(spec, tuple):
        dtype, shape = spec
        shape, is_sequence = () if shape is None else shape, shape is None
    try:
        kind, shape = np.dtype(dtype).kind, np.empty(shape, "V0").shape
    except (TypeError, ValueError):
        raise BadValue(
            f"Feature {key!r} must be declared as a dtype or (dtype, shape), not {spec!r}."
        ) from None
    may_lack = default is not None and (profile.is_ragged or not length)
    if kind not in _FITS.get(profile.dtype, kind) or not (
        is_sequence or may_lack or length == math.prod(shape)
    ):
        held = "a varying number of" if profile.is_ragged else length
        raise BadValue(
            f"Feature {key!r} is declared as {spec!r}, but records hold {held} {profile.dtype} "
            "values. Mend the declaration, or give it a default."
        )
    name = _TEXT.get(kind) or np.dtype(dtype).name
    stored = name if kind in "US" or profile.dtype == "null" else profile.dtype
    if default is not None:
        values = np.array(default, object if kind == "S" else name).ravel().tolist()
        default = tuple(value.encode() if isinstance(value, str) else value for value in values)
    return Feature(stored, name, shape, is_sequence, default)
