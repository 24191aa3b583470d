"""Finds the random generators that user code can reach. It runs none of that code, and never fails.

It goes breadth first and in a fixed order, so that every process numbers the generators alike.
What the first round finds, and its order, is part of state version 1. All else is the second's.
"""

import collections
import contextlib
import functools
import itertools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np

from keras_sharedfeed.plan import ownership
from keras_sharedfeed.plan.generators import SeededGenerator, controls

Parts: TypeAlias = Callable[[Any], Iterator[Any]]

_ITEMS_SEARCHED = 256  # of each container: beyond that it holds data
_OBJECTS_SEARCHED = 50_000, 3_000  # in each round
_OPAQUE = (str, bytes, int, float, np.ndarray, np.generic, type(None))


def search(roots: Iterable[Any]) -> tuple[list[SeededGenerator], list[SeededGenerator]]:
    """What each round finds."""
    seen: dict[int, Any] = {}
    first = [*_walk(list(roots), seen, [_parts], _OBJECTS_SEARCHED[0])]
    further = [part for value in list(seen.values()) for part in _taken(_more_parts, value)]
    further = [part for part in further if id(part) not in seen]
    second = _walk(further, seen, [_parts, _more_parts], _OBJECTS_SEARCHED[1])
    return first, [generator for generator in second if not generator.is_global]


def reachable(roots: Iterable[Any]) -> list[Any]:
    """The objects that the first round meets, the nearest first."""
    seen: dict[int, Any] = {}
    collections.deque(_walk(list(roots), seen, [_parts], _OBJECTS_SEARCHED[1]), maxlen=0)
    return list(seen.values())


def _walk(
    found: list[Any], seen: dict[int, Any], ways: list[Parts], most: int
) -> Iterator[SeededGenerator]:
    for value in itertools.islice(found, most):
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if generator := controls(value):
            yield generator
        else:
            found.extend(part for parts in ways for part in _taken(parts, value))


def _taken(parts: Parts, value: Any) -> list[Any]:
    taken: list[Any] = []
    with contextlib.suppress(Exception):  # a proxy may raise anything
        taken.extend(itertools.islice(parts(value), _ITEMS_SEARCHED))
    return [part for part in taken if not issubclass(type(part), _OPAQUE)]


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
        yield from (value.__defaults__, value.__kwdefaults__, *ownership.closure(value).values())
        if ownership.is_local(value.__module__):
            yield from map(value.__globals__.get, ownership.names(value.__code__))
    elif kind is types.ModuleType:
        if ownership.is_local(value.__name__):
            yield from (v for name, v in [*vars(value).items()] if not name.startswith("__"))
    elif issubclass(kind, type):
        if ownership.is_local(value.__module__):
            yield from _class_parts(value)
    else:
        yield kind
        yield from list(vars(value).values())


def _more_parts(value: Any) -> Iterator[Any]:
    """Installed code, imports inside functions, and the rarer ways to hold an object."""
    kind = type(value)
    if kind is types.FunctionType:
        yield from vars(value).values()
        if ownership.is_users(value.__module__):
            yield from (part for _, _, part in ownership.mentioned(value))
    elif issubclass(kind, type):
        if ownership.is_users(value.__module__):
            yield from _class_parts(value)
    elif kind in (staticmethod, classmethod):
        yield value.__func__
    elif kind is property:
        yield value.fget
    elif kind is collections.deque:
        yield from value
    elif kind is not types.ModuleType and not controls(value):
        yield from (kind, *ownership.attributes(value).values())


def _class_parts(kind: type) -> list[Any]:
    return [*(value for _, value in sorted(vars(kind).items())), *kind.__bases__]
