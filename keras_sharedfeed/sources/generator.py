"""A generator function: a stream that is called anew each pass."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from keras_sharedfeed.checks import parameters, required
from keras_sharedfeed.errors import BadType
from keras_sharedfeed.sources.source import Division, Stream, Traits, Visit


class GeneratorFunction(Stream):
    def __init__(self, function: Callable[..., Iterable[Any]]) -> None:
        if names := required(function, but="shard"):
            raise BadType(
                f"A generator function is called with no argument but `shard`, and this one needs "
                f"({', '.join(names)}). Bind them with functools.partial."
            )
        self._function = function
        if "shard" in parameters(function):
            self.traits = Traits(Division.BY_PRODUCER)

    def items(self, visit: Visit) -> Iterator[Any]:
        items = self._function(shard=visit.shard) if self.traits.shards_itself else self._function()
        if not isinstance(items, Iterable) or isinstance(items, tuple | dict | np.ndarray):
            raise TypeError(
                f"a function used as a source must yield its items, but this one returned a "
                f"{type(items).__name__}. Use `yield`, or pass what it returns as the source"
            )
        yield from items
