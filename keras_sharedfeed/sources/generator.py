"""A generator function: a stream that is called anew each pass."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from keras_sharedfeed.checks import asks_for, parameters, required
from keras_sharedfeed.errors import BadType, BadValue
from keras_sharedfeed.plan.order import Shard, key_of
from keras_sharedfeed.plan.randomness import Randomness, is_among_threads
from keras_sharedfeed.sources.iterables import begun
from keras_sharedfeed.sources.source import Division, Iteration, Stream, Traits


class GeneratorFunction(Stream):
    """Calls the user's function for each pass, with the `shard`, `rng` and `epoch` it asks for."""

    def __init__(self, function: Callable[..., Iterable[object]]) -> None:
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

    def items(self, iteration: Iteration) -> Iterator[object]:
        # One that does not shard itself gives the same items on every worker.
        shard = iteration.shard if self.traits.shards_itself else Shard()
        arguments: dict[str, object] = {"shard": shard} if self.traits.shards_itself else {}
        if asks_for(self._function, "epoch"):
            arguments["epoch"] = iteration.pass_
        if asks_for(self._function, "rng"):
            key = key_of(iteration.key, "generator", shard.index)
            arguments["rng"] = np.random.default_rng(key)
        yield from self._part(shard, arguments) if shard.count > 1 else self._called(arguments)

    def _part(self, shard: Shard, arguments: dict[str, object]) -> Iterator[object]:
        """Refuses a function that draws before it divides, since each part has other draws."""
        # What other threads draw from the generators that they share says nothing of this one.
        generators = Randomness.of(arguments, None if is_among_threads() else self._function)
        # A function that seeds a generator by itself leaves it as it was in the second try.
        for _ in range(2):
            with contextlib.suppress(_HasDrawn), _CheckedShard(*shard).checking(generators) as part:
                return begun(self._called(arguments | {"shard": part}))
        raise BadValue(
            "A generator function must read `shard.index` before it draws random numbers. Each of "
            f"its {shard.count} parts has other draws, so after a shuffle they would repeat some "
            "items and miss others. Divide first: `own = items[shard.index :: shard.count]`, and "
            "then shuffle `own`. If the draws decide no order, begin with `index = shard.index`."
        )

    def _called(self, arguments: dict[str, object]) -> Iterable[object]:
        items = self._function(**arguments)
        if not isinstance(items, Iterable) or isinstance(items, tuple | dict | np.ndarray):
            raise TypeError(
                f"a function used as a source must yield its items, but this one returned a "
                f"{type(items).__name__}. Use `yield`, or pass what it returns as the source"
            )
        return items


class _HasDrawn(BaseException):
    """Ends the user's function, past any `except Exception` in it."""


class _CheckedShard(Shard):
    """A shard that can tell whether random numbers were drawn before its index is first read."""

    _before: tuple[Randomness, str | None] | None = None

    @contextlib.contextmanager
    def checking(self, generators: Randomness) -> Iterator[Shard]:
        self._before = generators, generators.save()
        yield self
        self._before = None

    @functools.cached_property
    def index(self) -> int:  # type: ignore[override]
        return next(iter(self))

    def __iter__(self) -> Iterator[int]:
        before, self._before = self._before, None
        if before and before[0].save() != before[1]:
            raise _HasDrawn
        return super().__iter__()
