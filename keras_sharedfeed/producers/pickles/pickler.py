"""Pickles with cloudpickle, except for what that would copy needlessly or would change."""

import collections
import functools
import io
import pickle
import sys
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from keras_sharedfeed.errors import BadValue, Unpicklable
from keras_sharedfeed.plan.generators import global_targets
from keras_sharedfeed.producers.contents import Contents
from keras_sharedfeed.producers.pickles import frameworks, modules
from keras_sharedfeed.producers.pickles.data import (
    THIS_MACHINE,
    ArrayReducer,
    Destination,
    reduce_hdf5,
    reduce_text,
)
from keras_sharedfeed.system.files import MemoryFile
from keras_sharedfeed.system.imports import when_imported

_WORTH_SHARING = 512  # A buffer of fewer bytes stays inside the pickle.


class Dump(NamedTuple):
    """A pickled value, with what must travel beside it."""

    parts: list[memoryview]  # The first is the pickle. The others are its buffers, not copied.
    files: list[MemoryFile]  # A process must inherit these to share them.
    needs_keras: bool


def dump(
    value: Any, what: str, substitutes: Mapping[int, object], to: Destination = THIS_MACHINE
) -> Dump:
    """Pickles a value. `substitutes` are sent in place of the objects that have those ids.

    After the value come the members of the user's modules that it can reach. One that cannot be
    pickled is left out, so a producer has it as importing the module makes it.
    """
    left_out: set[modules.Path] = set()
    while True:
        pickler = (_Substituting if substitutes else _Pickler)(to)
        pickler.substitutes = substitutes
        try:
            pickler.dump((value, pickler.main))  # Pickling the value fills `main`.
        except BadValue:
            raise
        except Exception as error:
            raise _refusal(what, error, pickler.latest) from error
        if (failed := pickler.dump_members(left_out)) is None:
            parts = [pickler.stream.getbuffer(), *pickler.buffers]
            return Dump(parts, pickler.files, frameworks.needs_keras(pickler.code_met))
        left_out.add(failed)


def load(stream: memoryview, buffers: list[memoryview]) -> Any:
    """Unpickles a value, and sets the members of the user's modules as each is imported.

    The script's functions get their names in `__main__` back, since `multiprocessing` sends them on
    by name.
    """
    unpickler = _Unpickler(_Reader(stream), buffers=buffers)
    value, main = unpickler.load()
    vars(sys.modules["__main__"]).update(main)
    by_module = collections.defaultdict(list)
    for path, member in iter(unpickler.load, None):
        by_module[path[0]].append((path, member))
    for name, members in by_module.items():
        when_imported(name, functools.partial(_set_members, members))
    return value


def _set_members(members: list[tuple[modules.Path, object]], _: object) -> None:
    """Sets the members that differ. An equal one stays, since code may know it by its identity."""
    contents = functools.partial(Contents.of, large=True, generators=True)
    for path, member in members:
        present, owner = modules.find(path), modules.find(path[:-1])
        if owner is not ... and present is not member and contents(present) != contents(member):
            setattr(owner, path[-1], member)


def _refusal(what: str, error: Exception, latest: type) -> Unpicklable:
    refusal = Unpicklable(
        f"The {what} must be picklable to reach producer processes, but is not: {error}. Open "
        'files and connections where they are first used, or pass executor="threads" (with '
        "workers=1, unless it is safe in several)."
    )
    refusal.what, refusal.reason = what, str(error)
    refusal.is_bound_to_thread = "sqlite3" in {base.__module__ for base in latest.__mro__}
    return refusal


class _Reader(io.RawIOBase):
    """Reads a memoryview as a file. `BytesIO` would copy all of it."""

    def __init__(self, data: memoryview) -> None:
        self._rest = data

    def readinto(self, buffer: Any) -> int:
        part, self._rest = self._rest[: len(buffer)], self._rest[len(buffer) :]
        buffer[: len(part)] = part
        return len(part)


class _Unpickler(pickle.Unpickler):
    """Loads a substitute in the place of the object that it stands for."""

    def persistent_load(self, substitute: Any) -> Any:
        return substitute


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles one value, and then the members of the user's modules that it has met."""

    def __init__(self, destination: Destination) -> None:
        self.stream = io.BytesIO()
        self.buffers: list[memoryview] = []
        keep_inline = functools.partial(_keep_inline, self.buffers)
        super().__init__(self.stream, protocol=5, buffer_callback=keep_inline)
        self.code_met: list[object] = []
        self._global_generators = global_targets()[:2]
        self.latest: type = object  # This is the type of the last value that it has met.
        self.main: dict[str, Any] = {}  # These are the script's functions that it has met.
        self.files: list[MemoryFile] = []
        self._destination = destination
        self._arrays = ArrayReducer(destination)

    def dump_members(self, left_out: set[modules.Path]) -> modules.Path | None:
        """Pickles the members. If one fails, it returns its path, and the stream is of no use."""
        done, visited = set(left_out), set()
        for code in self.code_met:  # The list grows as members are pickled.
            if id(code) in visited:
                continue
            visited.add(id(code))
            home = modules.home(code)
            # Code that cannot be imported travels whole, with the globals of its own module.
            whole = ("__main__",) if home else ("__main__", getattr(code, "__module__", None))
            for path, member in modules.members(code, home or ("__main__",)):
                if path in done or path[0] in whole:
                    continue
                done.add(path)
                is_code = issubclass(type(member), modules.CODE)
                if is_code and (modules.home(member) or ("",))[-1].split(".")[-1] == path[-1]:
                    self.code_met.append(member)  # Importing the module gives it this name too.
                    continue
                try:
                    self.dump((path, member))
                except Exception:
                    return path
        self.dump(None)
        return None

    def reducer_override(self, value: Any) -> Any:
        self.latest = kind = type(value)
        if issubclass(kind, modules.CODE):
            self.code_met.append(value)
        if kind is type and (twin := frameworks.reduce_py_dataset(value)):
            return twin
        if kind is object and (home := modules.home_of_sentinel(value)):
            return modules.imported, (home,)
        for number, generator in enumerate(self._global_generators):
            if value is generator:  # `from random import shuffle` leads here.
                return _global_generator, (number,)
        if (moved := self._destination.reduce(value)) is not None:
            return moved
        if kind in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            return self._arrays.reduce(value)
        if kind is types.CodeType:
            return modules.reduce_code(value, self.dispatch_table[kind](value)[1])
        if kind is MemoryFile:
            self.files.append(value)
        if kind is io.TextIOWrapper:
            return reduce_text(value, self._destination)
        if "h5py" in sys.modules and issubclass(kind, sys.modules["h5py"].HLObject):
            return reduce_hdf5(value, self._destination)
        if callable(value) and modules.is_named_in_main(value):
            self.main[value.__qualname__] = value
        if (reduced := modules.reduce_wrapper(value)) is not NotImplemented:
            return reduced
        return super().reducer_override(value)


def _keep_inline(buffers: list[memoryview], buffer: pickle.PickleBuffer) -> bool:
    if buffer.raw().nbytes < _WORTH_SHARING:
        return True
    buffers.append(buffer.raw())
    return False


def _global_generator(number: int) -> object:
    return global_targets()[number]


class _Substituting(_Pickler):
    """A pickler that replaces some objects, by the only hook that is called for a list.

    It is a class of its own, since that hook costs a call for every object.
    """

    def persistent_id(self, value: object) -> object:
        return self.substitutes.get(id(value))
