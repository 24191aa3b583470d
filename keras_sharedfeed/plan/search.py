"""Finds the random generators that user code can reach."""

import contextlib
import functools
import itertools
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from keras_sharedfeed.plan.generators import SeededGenerator, controls

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_ITEMS_SEARCHED = 256  # of each container: beyond that it holds data
_OBJECTS_SEARCHED = 50_000
_OPAQUE = (str, bytes, int, float, np.ndarray, np.generic, type(None))


def search(roots: Iterable[Any]) -> Iterator[SeededGenerator]:
    """Breadth first and in a fixed order, so that every process numbers the generators alike."""
    found, seen = list(roots), set()
    for value in itertools.islice(found, _OBJECTS_SEARCHED):
        if id(value) in seen:
            continue
        seen.add(id(value))
        if generator := controls(value):
            yield generator
        else:
            parts = itertools.islice(_parts(value), _ITEMS_SEARCHED)
            found.extend(part for part in parts if not issubclass(type(part), _OPAQUE))


def _parts(value: Any) -> Iterator[Any]:
    kind = type(value)
    if issubclass(kind, dict):
        yield from dict.values(value)
    elif issubclass(kind, list | tuple):
        yield from value
    elif kind is functools.partial:
        yield from (value.func, value.args, value.keywords)
    elif kind in (types.MethodType, types.BuiltinMethodType):
        yield from (value.__self__, getattr(value, "__func__", None))
    elif kind is types.FunctionType:
        yield from (value.__defaults__, value.__kwdefaults__)
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # not assigned yet
                yield cell.cell_contents
        if _is_users(value.__module__):
            yield from (value.__globals__.get(name) for name in _names(value.__code__))
    elif kind is types.ModuleType:
        if _is_users(value.__name__):
            yield from (v for name, v in vars(value).items() if not name.startswith("__"))
    elif issubclass(kind, type):
        if _is_users(value.__module__):
            yield from (*(v for _, v in sorted(vars(value).items())), *value.__bases__)
    else:
        yield kind
        with contextlib.suppress(Exception):  # a proxy may raise anything
            yield from list(vars(value).values())


def _names(code: types.CodeType) -> list[str]:
    inner = (_names(c) for c in code.co_consts if isinstance(c, types.CodeType))
    return [*code.co_names, *itertools.chain.from_iterable(inner)]


def _is_users(module: str | None) -> bool:
    """A library's globals are its own business: tempfile's generator must not be seeded."""
    if module is None or module.partition(".")[0] in {*sys.stdlib_module_names, "keras_sharedfeed"}:
        return False
    return not (getattr(sys.modules.get(module), "__file__", None) or "").startswith(_LIBRARIES)
