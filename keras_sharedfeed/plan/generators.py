"""The kinds of random generator that we can seed, behind one interface."""

import functools
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class SeededGenerator(NamedTuple):
    """One generator's controls."""

    seed: Callable[[int], Any]
    get: Callable[[], Any]
    set: Callable[[Any], Any]


def narrow(seed: Callable[[int], Any]) -> Callable[[int], Any]:
    return lambda key: seed(key & 0x7FFFFFFF)


def controls(value: Any) -> SeededGenerator | None:
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        put = functools.partial(setattr, bits, "state")
        return SeededGenerator(lambda key: put(type(bits)(key).state), lambda: bits.state, put)
    if isinstance(value, np.random.RandomState):
        return SeededGenerator(narrow(value.seed), value.get_state, value.set_state)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return SeededGenerator(value.seed, value.getstate, value.setstate)
    kind = str(type(value).__module__).partition(".")[0], type(value).__name__
    if kind == ("keras", "SeedGenerator"):
        state = value.state
        seed = narrow(lambda key: state.assign([key, 0]))
        return SeededGenerator(seed, state.numpy, state.assign)
    if kind == ("torch", "Generator"):
        return SeededGenerator(value.manual_seed, value.get_state, value.set_state)
    if kind == ("tensorflow", "Generator"):
        return SeededGenerator(narrow(value.reset_from_seed), value.state.numpy, value.reset)
    return None
