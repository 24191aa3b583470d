"""A generator function: a stream that is called anew each pass."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from keras_sharedfeed.checks import asks_for, parameters, required
from keras_sharedfeed.errors import BadType
from keras_sharedfeed.plan.order import key_of
from keras_sharedfeed.sources.source import Division, Iteration, Stream, Traits


class GeneratorFunction(Stream):
    """Calls the user's function for each pass, with the `shard`, `rng` and `epoch` it asks for."""

    def __init__(self, function: Callable[..., Iterable[Any]]) -> None:
        if names := required(function, "shard", "rng", "epoch"):
            raise BadType(
                "A generator function is called with no argument but `shard`, `rng` and `epoch`, "
                f"and this one needs ({', '.join(names)}). Bind them with functools.partial."
            )
        self._function = function
        if "shard" in parameters(function):
            self.traits = Traits(Division.BY_PRODUCER)

    def given(self) -> object:
        return self._function

    def items(self, iteration: Iteration) -> Iterator[Any]:
        arguments: dict[str, object] = (
            {"shard": iteration.shard} if self.traits.shards_itself else {}
        )
        if asks_for(self._function, "epoch"):
            arguments["epoch"] = iteration.pass_
        if asks_for(self._function, "rng"):
            # One that does not shard itself gives the same items on every worker.
            part = iteration.shard.index if self.traits.shards_itself else 0
            arguments["rng"] = np.random.default_rng(key_of(iteration.key, "generator", part))
        items = self._function(**arguments)
        if not isinstance(items, Iterable) or isinstance(items, tuple | dict | np.ndarray):
            raise TypeError(
                f"a function used as a source must yield its items, but this one returned a "
                f"{type(items).__name__}. Use `yield`, or pass what it returns as the source"
            )
        yield from items
