"""Finds the random generators that user code can reach, and puts them behind one interface.

The search runs none of the user's code, and never fails. It goes breadth first and in a fixed
order, so that every process numbers the generators alike. It has two stages. What the first finds,
and in which order, is part of state version 1, so any new way to reach a generator belongs in the
second.
"""

import collections
import contextlib
import functools
import itertools
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from keras_sharedfeed.plan import ownership

# An origin is what a generator's draws follow from. "used entropy" has been drawn from already.
Origin: TypeAlias = Literal["seed", "entropy", "used entropy", "unknown"]

_LARGEST_SEED = 1 << 96  # People choose smaller seeds. The system's entropy has 128 bits.

Parts: TypeAlias = Callable[[Any], Iterator[Any]]

_ITEMS_SEARCHED = 256  # A container with more items than this holds data.
_OBJECTS_SEARCHED = 50_000, 3_000  # These are the limits of the two stages.
_OPAQUE = (str, bytes, int, float, np.ndarray, np.generic, type(None))


class SeededGenerator(NamedTuple):
    """The functions that seed, read and set one random generator of any library."""

    target: object
    seed: Callable[[int], Any]
    get: Callable[[], Any]
    set: Callable[[Any], Any]
    origin: Origin = "unknown"

    @property
    def kind(self) -> str:
        kind = type(self.target)
        return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"

    @property
    def is_global(self) -> bool:
        """Whether it is a library's global one, which code holds after `from random import
        shuffle`.
        """
        return any(self.target is one for one in global_targets())

    def to_json(self) -> Any:
        return _plain(self.get())

    def from_json(self, state: Any) -> None:
        self.set(_like(self.get(), state))


def global_targets() -> list[object]:
    """Returns the global generators of Python and NumPy, and torch's if it is loaded."""
    bound: list[Any] = [random.random, np.random.get_state]
    torch = getattr(sys.modules.get("torch"), "default_generator", None)
    return [method.__self__ for method in bound] + [torch] * (torch is not None)


def controls(value: Any) -> SeededGenerator | None:
    """Wraps a generator. The result is None for anything else, or if its state cannot be read."""
    with contextlib.suppress(Exception):
        if generator := _controls(value):
            generator.get()
            return generator
    return None


def _controls(value: Any) -> SeededGenerator | None:
    kind = type(value)  # `isinstance` would run the code of a proxy.
    if issubclass(kind, np.random.Generator):
        bits = value.bit_generator
        put = functools.partial(setattr, bits, "state")
        seed = lambda key: put(type(bits)(key).state)  # noqa: E731
        return SeededGenerator(value, seed, lambda: bits.state, put, _origin(bits))
    if issubclass(kind, np.random.RandomState):
        bits = value._bit_generator  # noqa: SLF001 (it has no public name)
        get, origin = functools.partial(value.get_state, legacy=False), _origin(bits)
        if type(bits) is np.random.MT19937 and (origin == "seed" or value is global_targets()[1]):
            return SeededGenerator(value, _narrow(value.seed), get, value.set_state, origin)
        # Its own `seed` would erase its origin, and works for that one algorithm.
        reseed = _narrow(lambda key: value.set_state(_seeded_state(type(bits), key)))
        return SeededGenerator(value, reseed, get, value.set_state, origin)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return SeededGenerator(value, value.seed, value.getstate, value.setstate)
    name = str(kind.__module__).partition(".")[0], kind.__name__
    if name == ("keras", "SeedGenerator"):
        state = value.state
        reset = _narrow(lambda key: state.assign([key, 0]))
        return SeededGenerator(value, reset, state.numpy, state.assign)
    if name == ("torch", "Generator"):  # A new one has a fixed seed, of 46 bits.
        origin = "seed" if value.initial_seed() < 1 << 48 else "entropy"
        return SeededGenerator(value, value.manual_seed, value.get_state, value.set_state, origin)
    if name == ("tensorflow", "Generator"):
        reset = _narrow(value.reset_from_seed)
        return SeededGenerator(value, reset, value.state.numpy, value.reset)
    return None


def _narrow(seed: Callable[[int], Any]) -> Callable[[int], Any]:
    return lambda key: seed(key & 0x7FFFFFFF)


def _seeded_state(algorithm: type[Any], key: int) -> Any:
    seed = key if algorithm is np.random.MT19937 else algorithm(key)
    return np.random.RandomState(seed).get_state(legacy=False)


def _origin(bits: Any) -> Origin:
    entropy = getattr(getattr(bits, "seed_seq", None), "entropy", 0)
    if not isinstance(entropy, int) or entropy < _LARGEST_SEED:
        return "seed"
    return (
        "entropy"
        if _plain(type(bits)(bits.seed_seq).state) == _plain(bits.state)
        else "used entropy"
    )


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(part) for key, part in state.items()}
    if isinstance(state, tuple):
        return [*map(_plain, state)]
    return state.tolist() if hasattr(state, "tolist") else state


def _like(model: Any, plain: Any) -> Any:
    """Undoes `_plain`, with the types that another state, `model`, has."""
    if isinstance(model, dict):
        return {key: _like(part, plain[key]) for key, part in model.items()}
    if isinstance(model, tuple):
        return tuple(map(_like, model, plain))
    if isinstance(model, np.ndarray):
        return np.array(plain, model.dtype)
    return model.new_tensor(plain) if hasattr(model, "new_tensor") else plain


def search(roots: Iterable[Any]) -> tuple[list[SeededGenerator], list[SeededGenerator]]:
    """Returns the generators that the first stage finds, and those that the second adds."""
    seen: dict[int, Any] = {}
    first = [*_walk(list(roots), seen, [_parts], _OBJECTS_SEARCHED[0])]
    further = [part for value in list(seen.values()) for part in _taken(_more_parts, value)]
    further = [part for part in further if id(part) not in seen]
    second = _walk(further, seen, [_parts, _more_parts], _OBJECTS_SEARCHED[1])
    return first, [generator for generator in second if not generator.is_global]


def reachable(roots: Iterable[Any]) -> list[Any]:
    """Returns the objects that the first stage meets, the nearest first."""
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
    with contextlib.suppress(Exception):  # A proxy may raise anything.
        taken.extend(itertools.islice(parts(value), _ITEMS_SEARCHED))
    return [part for part in taken if not issubclass(type(part), _OPAQUE)]


def _parts(value: Any) -> Iterator[Any]:
    """Yields the objects that the first stage reaches from `value`."""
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
    """Yields what the second stage adds: installed code, late imports, slots and properties."""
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
