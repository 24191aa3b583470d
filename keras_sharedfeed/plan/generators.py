"""The kinds of random generator that we can seed, behind one interface."""

import contextlib
import functools
import random
import sys
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

# What its draws follow from. "used entropy" has been drawn from already.
Origin: TypeAlias = Literal["seed", "entropy", "used entropy", "unknown"]

_LARGEST_SEED = 1 << 96  # of those that people choose. The system's entropy has 128 bits


class SeededGenerator(NamedTuple):
    """One generator's controls."""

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
        """Code may hold one of these too, as it does after `from random import shuffle`."""
        return any(self.target is one for one in global_targets())

    def to_json(self) -> Any:
        return _plain(self.get())

    def from_json(self, state: Any) -> None:
        self.set(_like(self.get(), state))


def global_targets() -> list[object]:
    """Python's, NumPy's, and torch's if it is loaded."""
    bound: list[Any] = [random.random, np.random.get_state]
    torch = getattr(sys.modules.get("torch"), "default_generator", None)
    return [method.__self__ for method in bound] + [torch] * (torch is not None)


def controls(value: Any) -> SeededGenerator | None:
    """None for anything else, and for a generator whose state cannot be read."""
    with contextlib.suppress(Exception):
        if generator := _controls(value):
            generator.get()
            return generator
    return None


def _controls(value: Any) -> SeededGenerator | None:
    kind = type(value)  # not isinstance, which asks a proxy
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
    if name == ("torch", "Generator"):  # a new one has a fixed seed, of 46 bits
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
    """Undoes `_plain`, with the types of another state."""
    if isinstance(model, dict):
        return {key: _like(part, plain[key]) for key, part in model.items()}
    if isinstance(model, tuple):
        return tuple(map(_like, model, plain))
    if isinstance(model, np.ndarray):
        return np.array(plain, model.dtype)
    return model.new_tensor(plain) if hasattr(model, "new_tensor") else plain
