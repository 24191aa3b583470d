"""Keys every random generator that user code can reach to the batch being built.

Without this, a generator that travels inside a transform would repeat the same draws in every
producer, and which batch got which draws would depend on timing.
"""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_sharedfeed.plan.generators import SeededGenerator, controls, narrow
from keras_sharedfeed.plan.order import key_of
from keras_sharedfeed.plan.search import search


class Randomness:
    """The global generators, and those found inside `roots`."""

    def __init__(self, *roots: Any) -> None:
        self._generators = [
            SeededGenerator(random.seed, random.getstate, random.setstate),
            SeededGenerator(narrow(np.random.seed), np.random.get_state, np.random.set_state),
            *search(roots),
        ]
        # Last, so that the others' keys do not depend on whether torch happens to be loaded.
        if (torch := sys.modules.get("torch")) and (generator := controls(torch.default_generator)):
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
