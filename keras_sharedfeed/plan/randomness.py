"""Keys the random generators that user code can reach to the batch or the pass being made.

Without this, a generator that travels inside a transform would repeat the same draws in every
producer, and which batch got which draws would depend on timing.

Code that builds any batch at any time has all its generators seeded. Code that runs in order (a
stream, a sampler, epoch hooks) has the global ones seeded, and its own run on: a dataset's state
carries theirs.
"""

import contextlib
import json
import threading
from collections.abc import Iterator
from typing import Any, Self

from keras_sharedfeed.plan.generators import SeededGenerator, controls, global_targets
from keras_sharedfeed.plan.order import key_of
from keras_sharedfeed.plan.search import search

NOT_RESTORED = (
    "The state does not hold the random generators that the {} has now, so the resumed run "
    "will not make the draws that it would have made. Draw from an `rng` parameter instead."
)
_STARTS_KEPT = 256

_thread = threading.local()


def leave_globals_alone() -> None:
    """In this thread, from now on: another thread draws from them meanwhile."""
    _thread.shares_globals = True


class Randomness:
    """Some generators, each with the number that its seeds are keyed to."""

    def __init__(self, numbered: list[tuple[int, SeededGenerator]]) -> None:
        shares = getattr(_thread, "shares_globals", False)
        self.numbered = [(n, one) for n, one in numbered if not (shares and one.is_global)]

    @classmethod
    def of(cls, *roots: Any) -> Self:
        """The global generators, and those found inside `roots`."""
        python, numpy, *torch = filter(None, map(controls, global_targets()))
        first, second = search(roots)
        numbered = [*enumerate([python, numpy, *first])]
        # Torch's number is fixed, and no other may depend on whether torch happens to be loaded.
        return cls(
            [*numbered, *_following(len(numbered), second), *((len(numbered), t) for t in torch)]
        )

    @classmethod
    def held_by(cls, *roots: Any) -> Self:
        """Without the global ones."""
        return cls([(n, one) for n, one in cls.of(*roots).numbered if not one.is_global])

    def __len__(self) -> int:
        return len(self.numbered)

    def unseeded(self) -> "Randomness":
        """Those that may differ among the workers of a cluster."""
        return Randomness([(n, one) for n, one in self.numbered if one.origin != "seed"])

    def add_new(self, later: "Randomness") -> bool:
        """Take on what a later search has found besides. The result is whether there is any."""
        if len(later) <= len(self):
            return False
        known = {id(one.target) for _, one in self.numbered}
        new = [(n, one) for n, one in later.numbered if id(one.target) not in known]
        start = max((n + 1 for n, one in self.numbered if not one.is_global), default=2)
        self.numbered += _following(start, [one for _, one in new if not one.is_global])
        self.numbered += [(n, one) for n, one in new if one.is_global]
        return True

    def seed(self, key: int) -> None:
        for number, generator in self.numbered:
            generator.seed(key_of(key, number))

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        states = [(generator, generator.get()) for _, generator in self.numbered]
        try:
            yield
        finally:
            for generator, state in states:
                generator.set(state)

    @contextlib.contextmanager
    def seeded(self, key: int) -> Iterator[None]:
        with self.preserved():
            self.seed(key)
            yield

    def save(self) -> str | None:
        """Their states as text, since many readers of JSON round a number of 128 bits."""
        states = [[one.kind, one.to_json()] for _, one in self.numbered]
        return json.dumps(states, separators=(",", ":")) if states else None

    def load(self, saved: str | None) -> bool:
        """False, with nothing changed, if these are not the generators that were saved."""
        generators = [generator for _, generator in self.numbered]
        before = [generator.get() for generator in generators]
        try:
            for generator, (kind, state) in zip(generators, json.loads(saved or "[]"), strict=True):
                if kind != generator.kind:
                    raise TypeError(kind)
                generator.from_json(state)
        except (ValueError, TypeError, LookupError):
            for generator, state in zip(generators, before, strict=True):
                generator.set(state)
            return False
        return True


class PassStarts(dict[int, str]):
    """By pass, what `Randomness.save` gave as it began. Pass 0 stays, since validation reads it."""

    def note(self, pass_: int, saved: str | None) -> None:
        if saved is not None:
            self[pass_] = saved
        if len(self) > _STARTS_KEPT:
            del self[next(filter(None, self))]


def _following(start: int, generators: list[SeededGenerator]) -> list[tuple[int, SeededGenerator]]:
    """Numbers from `start`, which torch's has too: a twister like it would repeat its draws."""
    twister = bool(generators) and generators[0].kind in ("numpy.RandomState", "torch.Generator")
    return [*enumerate(generators, start + twister)]
