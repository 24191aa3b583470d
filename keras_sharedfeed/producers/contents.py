"""Tells whether the user's objects have changed, by a hash of all that they hold or refer to.

A pickler walks them, so the hash covers every byte that a producer would be sent. Unlike a pickle
it needs no copy of an array, and takes objects that cannot be pickled. It leaves out the states of
random generators, which are seeded or saved elsewhere.
"""

import contextlib
import copyreg
import io
import marshal
import math
import os
import pickle
import sys
import types
from typing import NamedTuple, Self

import numpy as np
import xxhash

from keras_sharedfeed.batches.arrays import root_of
from keras_sharedfeed.batches.composite import Foreign
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.plan import ownership
from keras_sharedfeed.plan.generators import controls
from keras_sharedfeed.producers.pickles import modules
from keras_sharedfeed.producers.pickles.data import THIS_MACHINE, ArrayReducer, mapped_file
from keras_sharedfeed.sources.source import Source

_SMALL_BYTES = 1 << 20  # So much is hashed at every look. What does not fit is large data.
_BYTES_AN_ITEM = 100  # An item of a list takes as long to hash as so many bytes.
_CONTAINERS = {list, tuple, dict, set, frozenset}
_NOTHING = -1  # It stands for None, and for a file that is open for writing.
_PLAIN = {type(None), bool, int, float, str}


class Contents(NamedTuple):
    """The hashes of an object and of all that it refers to, at one moment."""

    small: int  # This covers the sizes of the large data too.
    large: int | None  # It is None if the large data has not been read.
    outputs: int  # These files are open for writing, and count as None in the hashes.
    positions: list[int]  # These are of the files that are open for reading, and are not hashed.

    @classmethod
    def of(cls, value: object, *, large: bool, generators: bool = False) -> Self:
        """Hashes a value, and with `large` its large data too.

        With `generators`, the states of random generators count. It raises if a memmap's file has
        been written over.
        """
        first, second = _Budgeted(generators), _Hasher(generators)
        small = first.hash(value)
        return cls(
            small,
            second.hash([*map(_condensed, first.large)]) if large else None,
            first.outputs,
            first.positions,
        )


class ChangeDetector:
    """Reports whether some of the user's objects have changed since the last look."""

    def __init__(self, value: object, *, large: bool, seen: Contents | None = None) -> None:
        self._value, self.seen = value, seen or Contents.of(value, large=large)

    def has_changed(self, *, large: bool) -> bool:
        """Without `large`, a change inside large data is left for a later look to find."""
        before, now = self.seen, Contents.of(self._value, large=large)
        self.seen = now if large or now.small != before.small else now._replace(large=before.large)
        # Large data that has not been hashed before may have changed, unless there is none.
        known = _NO_DATA if before.large is None else before.large
        return now.small != before.small or (large and now.large != known)


class _Hasher(pickle.Pickler):
    """Hashes what a pickler writes. Each object stands for itself as a tuple of its parts.

    The pickle cannot be loaded, so this works for objects that cannot be pickled too.
    """

    def __init__(self, generators: bool) -> None:
        state = self._state = xxhash.xxh3_64()
        sink = types.SimpleNamespace(write=state.update)
        super().__init__(sink, 5, buffer_callback=lambda buffer: state.update(buffer.raw()))
        self._arrays, self._generators, self.outputs = ArrayReducer(THIS_MACHINE), generators, 0
        self.positions: list[int] = []

    def hash(self, value: object) -> int:
        try:
            self.dump(value)
        except BadValue:
            raise
        except Exception:  # What cannot be read to its end may have changed.
            self._state.update(os.urandom(8))
        return self._state.intdigest()

    def reducer_override(self, value: object) -> Foreign:
        if value is tuple:
            return NotImplemented
        try:
            parts = self._parts(value)
            if parts is NotImplemented:
                reduce = copyreg.dispatch_table.get(type(value))
                parts = reduce(value) if reduce else value.__reduce_ex__(5)
                if not isinstance(parts, str):
                    return tuple, (), parts[:3], *parts[3:5]
        except BadValue:
            raise
        except Exception:  # It cannot be pickled.
            parts = [type(value)]
            with contextlib.suppress(Exception):
                parts = [type(value), ownership.attributes(value)]
        return tuple, (), parts

    def _parts(self, value: Foreign) -> object:
        """Returns what to hash of a value, or `NotImplemented` for what pickle would take."""
        kind = type(value)  # `isinstance` would ask a proxy.
        if issubclass(kind, modules.CODE):
            return _code_parts(value)
        if type(value) is np.ndarray or type(value) is np.memmap:
            if file := mapped_file(root := root_of(value)):  # All processes see its bytes.
                return file, value.ctypes.data - root.ctypes.data, value.shape, value.strides
            is_plain = not (value.dtype.hasobject or isinstance(root, np.memmap))
            return self._arrays.reduce(value) if is_plain else np.asarray(value).__reduce_ex__(5)
        if type(value) is types.CodeType:
            return marshal.dumps(value, 2)
        if type(value) is types.GeneratorType:
            return value.gi_frame and (value.gi_frame.f_lasti, dict(value.gi_frame.f_locals))
        if issubclass(kind, Source):
            return [value.given()]
        if issubclass(kind, io.IOBase) and kind not in (io.BytesIO, io.StringIO):
            self.positions.append(value.tell())
            return [getattr(value, "name", None)]
        if not self._generators and controls(value):
            return kind
        return _library_parts(value)


class _Budgeted(_Hasher):
    """A hasher that sets large data aside, and hashes only its size."""

    def __init__(self, generators: bool) -> None:
        super().__init__(generators)
        self.large: list[object] = []
        self._room = _SMALL_BYTES

    def persistent_id(self, value: Foreign) -> object:
        if value is None:
            return _NOTHING
        if (kind := type(value)) in _PLAIN:
            return None
        if issubclass(kind, io.IOBase) and _is_output(value):
            self.outputs += 1
            return _NOTHING
        size = 0
        with contextlib.suppress(Exception):
            if kind in _CONTAINERS:
                size = len(value) * _BYTES_AN_ITEM
            elif hasattr(kind, "shape") and not ownership.is_own(kind.__module__):
                size = int(math.prod(value.shape)) * 4
        if size <= self._room:
            self._room -= size
            return None
        self.large.append(value)
        return size


def _condensed(value: Foreign) -> object:
    """Hashes a list of strings or numbers at once, since a pickler would remember each item."""
    is_plain = type(value) is list and set(map(type, value)) <= _PLAIN
    return xxhash.xxh3_64_intdigest(marshal.dumps(value, 2)) if is_plain else value


def _code_parts(value: object) -> object:
    name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    path = modules.home(value)
    is_library = path and not ownership.is_users(path[0])
    held = ownership.closure(value) if type(value) is types.FunctionType and not is_library else {}
    return path or name, held, [*modules.members(value, ())]


def _is_output(file: io.IOBase) -> bool:
    return type(file) not in (io.BytesIO, io.StringIO) and (file.closed or not file.readable())


def _library_parts(foreign: Foreign) -> object:
    """Returns the parts of Keras's and h5py's objects, whose pickles are missing or vary."""
    kind, keras, h5py = type(foreign), sys.modules.get("keras"), sys.modules.get("h5py")
    if issubclass(kind, getattr(keras, "Layer", ())):
        return kind, foreign.get_config(), foreign.get_weights()
    if issubclass(kind, getattr(h5py, "HLObject", ())):
        return foreign.file.filename, foreign.name, getattr(foreign, "shape", None)
    return NotImplemented


_NO_DATA = _Hasher(generators=False).hash([])
