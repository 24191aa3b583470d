"""Seeds the random generators that user code can reach, by the batch or the pass being made.

Without this, a generator that travels inside a transform would repeat the same draws in every
producer, and which batch got which draws would depend on timing.

Code that may build any batch at any time has all its generators seeded. Code that runs in order,
such as a stream or a sampler, has only the global ones seeded. Its own generators keep running, and
a dataset's state saves theirs.
"""

import contextlib
import functools
import itertools
import json
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.random import PCG64, Generator, SeedSequence
from numpy.random.bit_generator import ISpawnableSeedSequence

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.plan.generators import SeededGenerator, controls, global_targets, search
from keras_sharedfeed.plan.order import key_of

NOT_RESTORED = (
    "The state does not hold the random generators that the {} has now, so the resumed run "
    "will not make the draws that it would have made. Draw from an `rng` parameter instead."
)
_STARTS_KEPT = 256

_thread = threading.local()

_WORTH_IT = 16  # With fewer keys than this, NumPy's own way is faster.
_POOL = 4  # This and the constants below are those of NumPy's `SeedSequence`.
_MIXING, _OUTPUT = (0x43B0D7E5, 0x931E8875), (0x8B51F9DD, 0x58F38DED)  # Each is (start, factor).
_KEPT, _TAKEN = np.uint32(0xCA01F9DD), np.uint32(0x4973F715)
_HALF = np.uint32(16)


def leave_globals_alone() -> None:
    """Stops this thread from seeding the global generators, which another thread draws from."""
    _thread.shares_globals = True


def is_among_threads() -> bool:
    """Tells whether this thread has been told to leave the global generators alone."""
    return getattr(_thread, "shares_globals", False)


class Randomness:
    """A set of generators that are seeded, saved and restored together.

    Each has a number, which goes into its seeds so that no two draw alike.
    """

    def __init__(self, numbered: list[tuple[int, SeededGenerator]]) -> None:
        shares = is_among_threads()
        self.numbered = [(n, one) for n, one in numbered if not (shares and one.is_global)]

    @classmethod
    def of(cls, *roots: Any) -> Self:
        """Collects the global generators, and those found inside `roots`."""
        python, numpy, *torch = filter(None, map(controls, global_targets()))
        first, second = search(roots)
        numbered = [*enumerate([python, numpy, *first])]
        # Torch's number is fixed, and no other may depend on whether torch happens to be loaded.
        return cls(
            [*numbered, *_following(len(numbered), second), *((len(numbered), t) for t in torch)]
        )

    @classmethod
    def held_by(cls, *roots: Any) -> Self:
        """Collects the generators inside `roots`, without the global ones."""
        return cls([(n, one) for n, one in cls.of(*roots).numbered if not one.is_global])

    def __len__(self) -> int:
        return len(self.numbered)

    def unseeded(self) -> "Randomness":
        """Returns those that the user has not seeded, which may differ among workers."""
        return Randomness([(n, one) for n, one in self.numbered if one.origin != "seed"])

    def add_new(self, later: "Randomness") -> bool:
        """Adds what a later search has found besides, and returns whether it found more."""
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
        """Returns the states as text, since many readers of JSON round a number of 128 bits."""
        states = [[one.kind, one.to_json()] for _, one in self.numbered]
        return json.dumps(states, separators=(",", ":")) if states else None

    def load(self, saved: str | None) -> bool:
        """Restores the states. It returns False and changes nothing if the generators differ."""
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
    """The result of `Randomness.save` at the start of each recent pass.

    Pass 0 is always kept, since validation reads it.
    """

    def note(self, pass_: int, saved: str | None) -> None:
        if saved is not None:
            self[pass_] = saved
        if len(self) > _STARTS_KEPT:
            del self[next(filter(None, self))]


def _following(start: int, generators: list[SeededGenerator]) -> list[tuple[int, SeededGenerator]]:
    """Numbers generators from `start`, which is also the number of torch's global one.

    A Mersenne Twister with that number would repeat torch's draws, so it gets the next.
    """
    twister = bool(generators) and generators[0].kind in ("numpy.RandomState", "torch.Generator")
    return [*enumerate(generators, start + twister)]


def rngs_for(keys: Sequence[int]) -> list[Generator]:
    """Returns `Generator(PCG64(key))` for each key of 64 bits. These are the samples' `rng`.

    NumPy spends most of its 16 microseconds on turning a key into a state, which shows beside a
    cached image. So the same arithmetic, that of `SeedSequence`, runs here on all keys at once.
    """
    if len(keys) < _WORTH_IT:
        return [Generator(PCG64(key)) for key in keys]
    seeds: Any = map(_Seed, keys, _states(keys))
    return [Generator(PCG64(seed)) for seed in seeds]


class _Seed(ISpawnableSeedSequence):
    """Stands for `SeedSequence(key)`, which is made only if more is asked of it."""

    def __init__(self, key: int, state: Array) -> None:
        self._key, self._state = key, state

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sequence, name)

    def __reduce__(self) -> Any:
        return self._sequence.__reduce__()

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Array:
        is_known = n_words == len(self._state) and dtype is np.uint64
        return self._state if is_known else self._sequence.generate_state(n_words, dtype)

    def spawn(self, n_children: int) -> Any:
        return self._sequence.spawn(n_children)

    @functools.cached_property
    def _sequence(self) -> SeedSequence:
        return SeedSequence(self._key)


def _states(keys: Sequence[int]) -> Array:
    """Returns for each key what `SeedSequence(key).generate_state(4, np.uint64)` gives."""
    pool = np.zeros((_POOL, len(keys)), np.uint32)
    pool[:2] = np.array(keys, "<u8").view("<u4").reshape(-1, 2).T
    first, *rounds = _constants(*_MIXING, (_POOL, *[_POOL - 1] * _POOL))
    pool = _hashed(pool, first)
    for source, constants in enumerate(rounds):
        others = [word for word in range(_POOL) if word != source]
        pool[others] = _folded(pool[others] * _KEPT - _hashed(pool[source], constants) * _TAKEN)
    words = _hashed(np.concatenate([pool, pool]), *_constants(*_OUTPUT, (2 * _POOL,)))
    return np.ascontiguousarray(words.T, "<u4").view("<u8").astype(np.uint64)


@functools.cache
def _constants(start: int, factor: int, counts: tuple[int, ...]) -> list[Array]:
    """Returns for each count two columns: the running constant before each hash, and after it."""
    running: Iterator[int] = itertools.accumulate(
        itertools.repeat(factor), lambda value, by: value * by & 0xFFFFFFFF, initial=start
    )
    pairs = itertools.pairwise(running)
    return [np.array([*itertools.islice(pairs, n)], np.uint32).T[..., None] for n in counts]


def _hashed(words: Array, constants: Array) -> Array:
    return _folded((words ^ constants[0]) * constants[1])


def _folded(words: Array) -> Array:
    folded: Array = words ^ (words >> _HALF)
    return folded
