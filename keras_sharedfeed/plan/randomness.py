"""Keys every random generator that user code can reach to the batch being built.

Without this, a generator that travels inside a transform would repeat the same draws in every
producer, and which batch got which draws would depend on timing.
"""

import contextlib
import functools
import itertools
import random
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from keras_sharedfeed.plan.order import key_of

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_ITEMS_SEARCHED = 256  # of each container: beyond that it holds data
_OBJECTS_SEARCHED = 50_000
_OPAQUE = (str, bytes, int, float, np.ndarray, np.generic, type(None))


class SeededGenerator(NamedTuple):
    """One generator's controls."""

    seed: Callable[[int], Any]
    get: Callable[[], Any]
    set: Callable[[Any], Any]


class Randomness:
    """The global generators, and those found inside `roots`."""

    def __init__(self, *roots: Any) -> None:
        self._generators = [
            SeededGenerator(random.seed, random.getstate, random.setstate),
            SeededGenerator(_narrow(np.random.seed), np.random.get_state, np.random.set_state),
            *_search(roots),
        ]
        # Last, so that the others' keys do not depend on whether torch happens to be loaded.
        if (torch := sys.modules.get("torch")) and (generator := _seeded(torch.default_generator)):
            self._generators.append(generator)

    def seed(self, key: int) -> None:
        for number, generator in enumerate(self._generators):
            generator.seed(key_of(key, number))

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        states = [generator.get() for generator in self._generators]
        try:
            yield
        finally:
            for generator, state in zip(self._generators, states, strict=True):
                generator.set(state)


def _narrow(seed: Callable[[int], Any]) -> Callable[[int], Any]:
    return lambda key: seed(key & 0x7FFFFFFF)


def _seeded(value: Any) -> SeededGenerator | None:
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        put = functools.partial(setattr, bits, "state")
        return SeededGenerator(lambda key: put(type(bits)(key).state), lambda: bits.state, put)
    if isinstance(value, np.random.RandomState):
        return SeededGenerator(_narrow(value.seed), value.get_state, value.set_state)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return SeededGenerator(value.seed, value.getstate, value.setstate)
    kind = str(type(value).__module__).partition(".")[0], type(value).__name__
    if kind == ("keras", "SeedGenerator"):
        state = value.state
        seed = _narrow(lambda key: state.assign([key, 0]))
        return SeededGenerator(seed, state.numpy, state.assign)
    if kind == ("torch", "Generator"):
        return SeededGenerator(value.manual_seed, value.get_state, value.set_state)
    if kind == ("tensorflow", "Generator"):
        return SeededGenerator(_narrow(value.reset_from_seed), value.state.numpy, value.reset)
    return None


def _search(roots: Iterable[Any]) -> Iterator[SeededGenerator]:
    """Breadth first and in a fixed order, so that every process numbers the generators alike."""
    found, seen = list(roots), set()
    for value in itertools.islice(found, _OBJECTS_SEARCHED):
        if id(value) in seen:
            continue
        seen.add(id(value))
        if generator := _seeded(value):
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
