"""The `rng` of each key: `Generator(PCG64(key))`, made for many keys at once.

NumPy spends most of its 16 microseconds on turning the key into a state, which shows beside a
cached image. Here the same arithmetic, that of `SeedSequence`, runs on an array of keys.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.random import PCG64, Generator, SeedSequence
from numpy.random.bit_generator import ISpawnableSeedSequence

from keras_sharedfeed.batches.batch import Array

_WORTH_IT = 16  # keys
_POOL = 4  # words of 32 bits
_MIXING, _OUTPUT = (0x43B0D7E5, 0x931E8875), (0x8B51F9DD, 0x58F38DED)  # a start, and its factor
_KEPT, _TAKEN = np.uint32(0xCA01F9DD), np.uint32(0x4973F715)
_HALF = np.uint32(16)


def generators(keys: Sequence[int]) -> list[Generator]:
    """For keys of 64 bits."""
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
    """For each key, what `SeedSequence(key).generate_state(4, np.uint64)` gives."""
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
    """For each run of hashes, two columns: the running constant before each hash, and after it."""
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
