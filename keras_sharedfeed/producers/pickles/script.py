"""What the user's script or notebook defines. It travels by value: no producer runs the script."""

import functools
import linecache
import os
import pickle
import sys
import types
from typing import Any

_CACHE = type(functools.cache(len))


def reduce_code(code: types.CodeType, fields: tuple[object, ...]) -> tuple[object, ...]:
    """Puts back the file name that cloudpickle takes out, so that tracebacks show the lines."""
    name = code.co_filename
    # A notebook's cell is in no file. Its lines are one list, and so are pickled only once.
    return _code, (fields, name, None if os.path.isfile(name) else linecache.getlines(name))


def reduce_wrapper(value: Any) -> Any:
    """For what a decorator has made of a function, which pickle would look for by its name."""
    kind = type(value)
    if kind is functools.cached_property:  # it holds a lock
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
