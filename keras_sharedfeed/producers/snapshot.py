"""A bounded look at the user's objects, to tell by name what has changed in them.

It takes a few items of each container and a few numbers of each array, so its cost does not grow
with the data, and a change to a small part of something large can escape it. It runs no user code.
"""

import argparse
import collections
import contextlib
import enum
import functools
import itertools
import operator
import os
import types
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from keras_sharedfeed.batches.views import root_of
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.plan import ownership
from keras_sharedfeed.plan.generators import controls
from keras_sharedfeed.producers.pickles.arrays import mapped_file

Mark: TypeAlias = tuple[Any, ...]  # a kind, and what stands for the value. The same in any process

_MOST_VALUES = 600
_ITEMS = 16  # of each list
_ENTRIES = 128  # of each dict or object
_NUMBERS = 2048  # of each array
_ANY_DEPTH = 1 << 30
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace, collections.UserDict)


class _Place(NamedTuple):
    path: str  # as the user would write it
    value: Any
    is_imported: bool = False  # a producer gets it by importing its module, and not by pickle
    own_depth: int = _ANY_DEPTH  # levels, from this one down, that are not a library's insides
    is_root: bool = False

    def part(self, path: str, value: Any) -> "_Place":
        return _Place(path, value, self.is_imported, self.own_depth - 1)


class Snapshot:
    def __init__(self, roots: Mapping[str, object], lists: list[list[Any]] | None = None) -> None:
        """Raises if a memmap's file has been written over. `lists` gets those that it meets."""
        self.marks: dict[str, Mark] = {}
        self.imported: dict[str, Mark] = {}
        self._roots, self._own = set(roots), list[str]()
        self._assigned: set[str] = set()  # globals that the code fills in itself
        places, seen = [_Place(path, root, is_root=True) for path, root in roots.items()], set()
        for place in itertools.islice(places, _MOST_VALUES):
            try:
                if mark := _mark(place.value):
                    self._note(place, mark)
                if mark and mark[0] in ("list", "dict", "object") and id(place.value) not in seen:
                    seen.add(id(place.value))
                    if lists is not None and type(place.value) is list:
                        lists.append(place.value)
                    places.extend(itertools.islice(self._parts(place), _ENTRIES))
            except BadValue:
                raise
            except Exception:  # a proxy, or a container that another thread is changing
                continue

    def changes_since(self, before: "Snapshot") -> list[str]:
        added = (path.partition(".") for path in self._own if path not in before.marks)
        attributes = [
            f"{root}.{name}"
            for root, _, name in added
            if root in self._roots and name.isidentifier()
        ]
        return _differing(before.marks, self.marks) + attributes

    def imports_unlike(self, imported: Mapping[str, Mark]) -> list[str]:
        """What has other values here than in the process that noted `imported`."""
        differing = _differing(imported, self.imported)
        return [
            path
            for path in differing
            if not (_is_cache(path) or path.startswith((*self._assigned,)))
        ]

    def progress_since(self, before: "Snapshot", *, with_files: bool) -> list[str]:
        """The changes that look like a cursor's or a counter's, and not like a cache's."""
        pairs = ((path, before.marks.get(path), self.marks[path]) for path in self._own)
        return [
            path
            for path, old, new in pairs
            if old != new
            and not _is_cache(path)
            and (_counts(old, new) or (with_files and new[0] == "file"))
        ]

    def _note(self, place: _Place, mark: Mark) -> None:
        self.marks[place.path] = mark
        if place.is_imported:
            self.imported[place.path] = mark
        if place.own_depth > 0:
            self._own.append(place.path)

    def _parts(self, place: _Place) -> Iterator[_Place]:
        path, value = place[:2]
        kind = type(value)
        if isinstance(value, dict):
            entries = itertools.islice(dict.items(value), _ENTRIES)
            named = ((key, part) for key, part in entries if type(key) in (str, int))
            yield from (place.part(f"{path}[{key!r}]", part) for key, part in named)
        elif isinstance(value, list | tuple):
            chosen = {len(value) * n // _ITEMS for n in range(_ITEMS)} if len(value) else ()
            yield from (place.part(f"{path}[{n}]", value[n]) for n in sorted(chosen))
        elif kind is functools.partial:
            parts = {".func": value.func, ".args": value.args, ".keywords": value.keywords}
            yield from (
                place._replace(path=path + name, value=part) for name, part in parts.items()
            )
        elif kind is types.MethodType:
            yield place._replace(path=f"{path}.__self__", value=value.__self__)
            yield place._replace(path=f"{path}.__func__", value=value.__func__)
        elif kind in (staticmethod, classmethod):
            yield place._replace(path=f"{path}.__func__", value=value.__func__)
        elif kind is types.FunctionType:
            yield from self._function_parts(place)
        elif issubclass(kind, type):
            yield from _class_parts(place)
        elif kind is not collections.deque:
            yield from _object_parts(place)

    def _function_parts(self, place: _Place) -> Iterator[_Place]:
        function = place.value
        name, is_own = function.__name__, ownership.is_own(function.__module__)
        if not (is_own or place.is_root or "<locals>" in function.__qualname__):
            return
        held = {**ownership.closure(function), **vars(function), **(function.__kwdefaults__ or {})}
        for variable, value in {**held, "__defaults__": function.__defaults__}.items():
            if variable != "__class__":
                yield place.part(f"{name}.{variable}", value)
        if not ownership.is_users(function.__module__):
            return
        assigned = ownership.operands(function.__code__, "STORE_GLOBAL")
        self._assigned.update(f"{function.__module__}.{variable}" for variable in assigned)
        for module, variable, value in ownership.mentioned(function):
            if _is_watched(module, variable, value):
                yield _Place(_named(module, variable), value, module != "__main__")


def _class_parts(place: _Place) -> Iterator[_Place]:
    kind = place.value
    for base in kind.__mro__:
        module = base.__module__
        for name, value in [*vars(base).items()] if ownership.is_users(module) else ():
            is_code = type(value) in (types.FunctionType, staticmethod, classmethod)
            if is_code or (name != "_abc_impl" and _is_watched(module, name, value)):
                path = _named(module, f"{base.__name__}.{name}")
                is_entry = place.is_root and name in ("__getitem__", "__call__")
                if not is_code or name not in ("__init__", "__getstate__", "__setstate__"):
                    yield _Place(
                        path, value, module != "__main__" and not is_code, is_root=is_entry
                    )


def _object_parts(place: _Place) -> Iterator[_Place]:
    path, kind = place.path, type(place.value)
    is_users = ownership.is_users(kind.__module__) or issubclass(kind, _NAMESPACES)
    is_own = ownership.is_own(kind.__module__) or issubclass(kind, _NAMESPACES)
    if not is_users and ownership.is_standard(kind.__module__):
        return
    # Of an installed class, only the object that was passed in can be taken for the user's.
    depth = place.own_depth - 1 if is_own else int(place.is_root)
    for name, value in ownership.attributes(place.value).items():
        if is_users or not name.startswith("_"):
            yield _Place(f"{path}.{name}", value, place.is_imported, depth)
    if is_own or place.is_root:
        yield place._replace(path=f"type({path})", value=kind)


def _is_watched(module: str, name: str, value: Any) -> bool:
    """Of an installed module only the settings are, since it fills its registries as it goes."""
    is_setting = type(value) in (bool, int, float, str) and not name.startswith("_")
    return not name.startswith("__") and (is_setting or ownership.is_own(module))


def _named(module: str, name: str) -> str:
    return name if module == "__main__" else f"{module}.{name}"


def _mark(value: Any) -> Mark | None:
    """None for what may differ freely."""
    kind = type(value)
    if value is None or issubclass(kind, bool | np.bool_ | range | enum.Enum | os.PathLike):
        return "value", str(value)
    if issubclass(kind, int | float | np.number):
        return "number", float(value).hex()
    if issubclass(kind, str | bytes):
        return "value", len(value), value[:100], value[-100:]
    if issubclass(kind, np.ndarray):
        return _array_mark(value)
    if issubclass(kind, dict):
        return "dict", len(value), type(next(reversed(dict.values(value)), None)) is int
    if issubclass(kind, set | frozenset):
        return "set", len(value)
    if isinstance(value, list | tuple | collections.deque):
        return "list", len(value)
    if kind is types.ModuleType or controls(value):
        return None
    if kind is itertools.count:
        return "number", repr(value)
    if hasattr(kind, "__length_hint__") and kind.__module__ == "builtins":
        return "number", operator.length_hint(value)
    if hasattr(kind, "seek") and hasattr(kind, "read"):
        return ("file",)
    if hasattr(kind, "assign") and hasattr(kind, "numpy") and np.prod(value.shape) <= _ITEMS:
        with contextlib.suppress(Exception):  # JAX holds a model's variables while it trains
            return _array_mark(np.asarray(value.numpy()))
    is_code = kind is types.FunctionType or issubclass(kind, type)
    return "object", (value if is_code else kind).__qualname__


def _array_mark(array: Any) -> Mark:
    root = root_of(array)
    if isinstance(root, np.memmap):  # all processes see its bytes, and its pages may be gone
        mapped_file(root)
        return "array", array.shape
    some = np.asarray(array).flat[:: 1 + 2 * (array.size // (2 * _NUMBERS))]
    if array.dtype.kind in "OT":
        some = np.array(
            [part[:100] for part in some[:: 1 + len(some) // _ITEMS] if type(part) is str]
        )
    return "number" if array.size == 1 else "array", array.shape, zlib.crc32(some.tobytes())


def _differing(old: Mapping[str, Mark], new: Mapping[str, Mark]) -> list[str]:
    return [path for path, mark in new.items() if old.get(path, mark) != mark]


def _counts(old: Mark | None, new: Mark) -> bool:
    """A dict that gains whole numbers is a vocabulary, which each producer would number anew."""
    if old is None or old[0] != new[0]:
        return False
    return new[0] in ("number", "list") or (new[0] == "dict" and (new[2] or new[1] < old[1]))


def _is_cache(path: str) -> bool:
    return "cache" in path.lower()
