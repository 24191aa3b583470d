"""Sends the user's code as it is now, which may not be what importing it again would give.

Pickle sends a function or a class of a module by its name, and a producer imports the module. But
the script may have set one of its globals, and its file may have been edited. So the code and the
globals that the pickled objects can reach are sent too, each with the path at which it belongs.
"""

import enum
import functools
import importlib
import inspect
import linecache
import os
import pickle
import sys
import types
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from keras_sharedfeed.plan import ownership

Path: TypeAlias = tuple[str, ...]  # It is a module's name, and then the names of attributes.
Members: TypeAlias = Iterator[tuple[Path, object]]

_CACHE = type(functools.cache(len))
_WRAPPERS = staticmethod, classmethod, _CACHE
_METHODS = types.FunctionType, property, functools.cached_property, *_WRAPPERS
_SETTINGS = int, float, str, bytes, tuple, type(None), np.generic, os.PathLike, enum.Enum
CODE = types.FunctionType, _CACHE, type, types.ModuleType


def home(value: object) -> Path | None:
    """Returns the path at which another process would find a module, a function or a class."""
    if isinstance(value, types.ModuleType):
        return (value.__name__,)
    path = str(getattr(value, "__module__", "")), *getattr(value, "__qualname__", "").split(".")
    return path if path[0] != "__main__" and find(path) is value else None


def find(path: Path) -> object:
    """Returns what lies at a path in this process, or `Ellipsis` if nothing does."""
    value: object = sys.modules.get(path[0], ...)
    for name in path[1:]:
        is_scope = isinstance(value, type | types.ModuleType)
        value = vars(value).get(name, ...) if is_scope else getattr(value, name, ...)
    return value


def home_of_sentinel(sentinel: object) -> Path | None:
    """Finds the global that holds a bare `object()`, of which a copy would be another one."""
    own = (name for name in [*sys.modules] if name != "__main__" and ownership.is_own(name))
    scopes = ((name, [*getattr(sys.modules[name], "__dict__", {}).items()]) for name in own)
    return next(
        ((name, key) for name, scope in scopes for key, one in scope if one is sentinel), None
    )


def imported(path: Path) -> object:
    importlib.import_module(path[0])
    return find(path)


def members(value: object, path: Path) -> Members:
    """Yields what the behaviour of one of the user's modules, classes or functions depends on."""
    if isinstance(value, types.ModuleType):
        scope = [*vars(value).items()] if ownership.is_own(value.__name__) else []
        settings = ((name, one) for name, one in scope if issubclass(type(one), _SETTINGS))
        yield from (((*path, name), one) for name, one in settings if not name.startswith("__"))
    elif isinstance(value, type):
        for base in () if issubclass(value, enum.Enum) else value.__mro__:
            yield from _of_class(base, home(base) or ("__main__", base.__name__))
    elif isinstance(value, property | functools.cached_property):
        name = "fget" if isinstance(value, property) else "func"
        yield from members(getattr(value, name), (*path, name))
    elif isinstance(value, types.FunctionType):
        yield from _of_function(value, path)
    if issubclass(type(value), _METHODS) and hasattr(value, "__wrapped__"):
        yield from members(value.__wrapped__, (*path, "__wrapped__"))


def _of_class(kind: type, path: Path) -> Members:
    is_own = ownership.is_own(kind.__module__)
    for name, member in [*vars(kind).items()] if ownership.is_users(kind.__module__) else ():
        if not issubclass(type(member), _METHODS):
            is_data = not (name.startswith(("__", "_abc_")) or hasattr(type(member), "__get__"))
            if is_data and (is_own or _is_public_setting(name, member)):
                yield (*path, name), member
        elif is_own and _was_assigned(member, kind):
            yield (*path, name), member
        elif is_own or name in ("__call__", "__getitem__", "__iter__"):
            yield from members(member, (*path, name))


def _of_function(function: types.FunctionType, path: Path) -> Members:
    module = function.__globals__.get("__name__")
    if ownership.is_own(module):
        for name in ("__code__", "__defaults__", "__kwdefaults__", *vars(function)):
            if name != "__wrapped__":
                yield (*path, name), getattr(function, name)
    for scope, name, value in ownership.mentioned(function) if ownership.is_users(module) else ():
        if not name.startswith("__") and (
            ownership.is_own(scope) or _is_public_setting(name, value)
        ):
            yield (scope, name), value


def _was_assigned(method: object, kind: type) -> bool:
    """Tells whether the user has put a function into a class from outside its definition."""
    function = inspect.unwrap(method) if callable(method) else None
    return (
        isinstance(function, types.FunctionType)
        and ownership.is_own(function.__module__)
        and not function.__qualname__.startswith(f"{kind.__qualname__}.")
    )


def _is_public_setting(name: str, value: object) -> bool:
    """Tells whether to send an installed package's global. Its registries must not be sent."""
    return type(value) in (bool, int, float, str) and not name.startswith("_")


# What the script or the notebook defines travels by value, since no producer runs the script.


def reduce_code(code: types.CodeType, fields: tuple[object, ...]) -> tuple[object, ...]:
    """Puts back the file name that cloudpickle takes out, so that tracebacks show the lines."""
    name = code.co_filename
    # A notebook's cell is in no file. Its lines are one list, and so are pickled only once.
    return _code, (fields, name, None if os.path.isfile(name) else linecache.getlines(name))


def reduce_wrapper(value: Any) -> Any:
    """Reduces what a decorator has made of a function, which pickle would look for by its name."""
    kind = type(value)
    if kind is functools.cached_property:  # It holds a lock, which cannot be pickled.
        return kind, (value.func,), {"attrname": value.attrname}
    if kind is _CACHE and not _is_importable(value):
        return _cached, (value.__wrapped__, value.cache_parameters())
    is_wrapper = callable(value) and not isinstance(value, type | types.FunctionType)
    if is_wrapper and is_named_in_main(value) and isinstance(value.__reduce_ex__(5), str):
        raise pickle.PicklingError(f"{value.__qualname__} exists only in the main script")
    return NotImplemented


def is_named_in_main(value: Any) -> bool:
    name = getattr(value, "__qualname__", None)
    return (
        isinstance(name, str)
        and vars(sys.modules["__main__"]).get(name) is value
        and value.__module__ == "__main__"
    )


def _is_importable(value: Any) -> bool:
    return value.__module__ != "__main__" and "<" not in value.__qualname__


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _code(fields: tuple[Any, ...], name: str, lines: list[str] | None) -> types.CodeType:
    if lines:
        linecache.cache[name] = sum(map(len, lines)), None, lines, name
    return types.CodeType(*fields).replace(co_filename=name)
