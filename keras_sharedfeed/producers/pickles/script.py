"""What the user's script or notebook defines. It travels by value: no producer runs the script."""

import functools
import linecache
import os
import pickle
import sys
import types
from typing import Any

_CACHE = type(functools.cache(len))


class CodeReducer:
    """Puts back the file name that cloudpickle takes out, so that tracebacks show the lines."""

    def __init__(self) -> None:
        self._lines: dict[str, list[str] | None] = {}  # so that each file's are pickled once

    def reduce(self, code: types.CodeType, reduced: Any) -> Any:
        name = code.co_filename
        if name not in self._lines:  # a notebook's cell is in no file
            self._lines[name] = None if os.path.isfile(name) else linecache.getlines(name)
        return _code, (reduced[1], name, self._lines[name])


def reduce_wrapper(value: Any) -> Any:
    """For what a decorator has made of a function, which pickle would look for by its name."""
    kind = type(value)
    if kind is functools.cached_property:  # it holds a lock
        return _cached_property, (value.func, value.attrname)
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


def _cached_property(function: Any, name: str) -> Any:
    made = functools.cached_property(function)
    made.attrname = name
    return made


def _code(fields: tuple[Any, ...], name: str, lines: list[str] | None) -> types.CodeType:
    if lines:
        linecache.cache[name] = sum(map(len, lines)), None, lines, name
    return types.CodeType(*fields).replace(co_filename=name)
