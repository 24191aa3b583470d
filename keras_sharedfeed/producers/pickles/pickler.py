"""cloudpickle, with our own ways for what it would copy needlessly or change."""

import io
import pickle
import sys
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from keras_sharedfeed.errors import BadValue, Unpicklable
from keras_sharedfeed.producers.pickles import files, script
from keras_sharedfeed.producers.pickles.arrays import ArrayReducer
from keras_sharedfeed.producers.pickles.destination import THIS_MACHINE, Destination
from keras_sharedfeed.system.random_access import MemoryFile

_WORTH_SHARING = 512


class Dump(NamedTuple):
    parts: list[memoryview]  # the pickle, then the buffers that it refers to, not copied
    files: list[MemoryFile]  # which a process must inherit, to share them


def dump(
    value: Any, what: str, substitutes: Mapping[int, object], to: Destination = THIS_MACHINE
) -> Dump:
    """`substitutes` are sent in place of the objects with those ids."""
    stream, buffers = io.BytesIO(), []

    def keep_inline(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _WORTH_SHARING:
            return True
        buffers.append(buffer.raw())
        return False

    pickler = (_Substituting if substitutes else _Pickler)(
        to, stream, protocol=5, buffer_callback=keep_inline
    )
    pickler.substitutes = substitutes
    try:
        pickler.dump((value, pickler.main))  # which the first fills
    except BadValue:
        raise
    except Exception as error:
        refusal = Unpicklable(
            f"The {what} must be picklable to reach producer processes, but is not: {error}. Open "
            'files and connections where they are first used, or pass executor="threads" (with '
            "workers=1, unless it is safe in several)."
        )
        refusal.what, refusal.reason = what, str(error)
        refusal.is_bound_to_thread = "sqlite3" in {
            base.__module__ for base in pickler.latest.__mro__
        }
        raise refusal from error
    return Dump([stream.getbuffer(), *buffers], pickler.files)


def load(stream: memoryview, buffers: list[memoryview]) -> Any:
    """The script's functions get their names back, by which `multiprocessing` sends them on."""
    value, main = _Unpickler(_Reader(stream), buffers=buffers).load()
    vars(sys.modules["__main__"]).update(main)
    return value


class _Reader(io.RawIOBase):
    """Unlike `BytesIO`, it does not copy the whole."""

    def __init__(self, data: memoryview) -> None:
        self._rest = data

    def readinto(self, buffer: Any) -> int:
        part, self._rest = self._rest[: len(buffer)], self._rest[len(buffer) :]
        buffer[: len(part)] = part
        return len(part)


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, substitute: Any) -> Any:
        return substitute


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, destination: Destination, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.latest: type = object  # of the values that it has met
        self.main: dict[str, Any] = {}  # what it has met of the main script's
        self.files: list[MemoryFile] = []
        self._destination = destination
        self._arrays, self._code = ArrayReducer(destination), script.CodeReducer()

    def reducer_override(self, value: Any) -> Any:
        self.latest = kind = type(value)
        if (moved := self._destination.reduce(value)) is not None:
            return moved
        if kind in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            return self._arrays.reduce(value)
        if kind is types.CodeType:
            return self._code.reduce(value, self.dispatch_table[kind](value))
        if kind is MemoryFile:
            self.files.append(value)
        if kind is io.TextIOWrapper:
            return files.reduce_text(value, self._destination)
        if "h5py" in sys.modules and issubclass(kind, sys.modules["h5py"].HLObject):
            return files.reduce_hdf5(value, self._destination)
        if callable(value) and script.is_named_in_main(value):
            self.main[value.__qualname__] = value
        if (reduced := script.reduce_wrapper(value)) is not NotImplemented:
            return reduced
        return super().reducer_override(value)


class _Substituting(_Pickler):
    """A class of its own, since this costs a call for every object. No other hook sees a list."""

    def persistent_id(self, value: object) -> object:
        return self.substitutes.get(id(value))
