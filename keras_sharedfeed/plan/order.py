"""Decides which samples form which batch, by arithmetic on the seed, the pass and the position.

The arithmetic is part of the saved state's format. It uses no generator of NumPy's, whose streams
may change between releases.
"""

import functools
import hashlib
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from keras_sharedfeed.batches.batch import Array

# Given a start and a stop, an order returns the rows that stand at those places of a pass.
Order: TypeAlias = Callable[[int, int], Array]

_TABLE_LIMIT = 1 << 14
_BLOCK = 1 << 12
_ROUNDS = 8

RUN = 64  # This is the batch size for which rows are shuffled, where they form no batches.
CHUNKS_A_WINDOW = 32
_CHUNKS_FOR_GROUPS = 8  # With fewer chunks, the only window is shuffled freely.
_GOLDEN = (5**0.5 - 1) / 2


class Shard(NamedTuple):
    """One of `count` parts into which workers or producers divide a dataset."""

    index: int = 0  # type: ignore[assignment]
    count: int = 1  # type: ignore[assignment]

    def bounds(self, rows: int) -> tuple[int, int]:
        """Returns this part's range of `rows` rows. Parts differ by one at most, longest first."""
        size, extra = divmod(rows, self.count)
        start = self.index * size + min(self.index, extra)
        return start, start + size + (self.index < extra)

    def batch_size(self, whole: int) -> int:
        """Returns this part's share of a batch, for a stream that it reads alone.

        It is one row at least, or the stream would never be read.
        """
        return max(1, len(range(*self.bounds(whole))))


def key_of(*parts: int | str) -> int:
    """Returns a 64-bit key. Different parts give unrelated keys."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def scramble(values: Array, key: int) -> Array:
    """Returns a keyed hash of each value (the SplitMix64 finaliser), one-to-one on 64 bits."""
    x: Array = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    x ^= x >> np.uint64(31)
    return x


def shuffled_range(length: int, key: int) -> Array:
    return np.argsort(scramble(np.arange(length), key))


def end_to_end(length: int, order_of: Callable[[int], Order]) -> Order:
    """Joins numbered orders of `length` places each into one, and keeps only the latest."""
    latest = functools.lru_cache(1)(order_of)

    def order(start: int, stop: int) -> Array:
        number, offset = divmod(start, length)
        if stop - start <= length - offset:
            return latest(number)(offset, offset + stop - start)
        cuts = [start, *range(start - offset + length, stop, length), stop]
        return np.concatenate([*map(order, cuts, cuts[1:])])

    return order


def buffered(order: Order, length: int, block: int = _BLOCK) -> Order:
    """Makes an order work a block ahead, since each NumPy call has a fixed cost."""
    first, held = 0, np.zeros(0, np.int64)

    def between(start: int, stop: int) -> Array:
        nonlocal first, held
        if start < first or stop > first + len(held):
            first, held = start, order(start, min(length, max(stop, start + block)))
        return held[start - first : stop - first]

    return between


def permuted(length: int, key: int) -> Order:
    """Returns the order of a `Permutation`."""
    at = Permutation(length, key).at
    return buffered(lambda start, stop: at(np.arange(start, stop)), length)


class Permutation:
    """A keyed shuffle of range(length) whose memory does not grow with the length.

    A short range is a table. A long one is a Feistel network over the next power of two, applied
    again to the values that fall outside the range.
    """

    def __init__(self, length: int, key: int) -> None:
        self._length = length
        self._keys = [key_of(key, round_) for round_ in range(_ROUNDS)]
        self._table = shuffled_range(length if length <= _TABLE_LIMIT else 0, key)

    def at(self, places: Array) -> Array:
        if self._length <= _TABLE_LIMIT:
            found: Array = self._table[places]
            return found
        values = self._encrypt(places.astype(np.uint64))
        while (outside := np.flatnonzero(values >= self._length)).size:
            values[outside] = self._encrypt(values[outside])
        return values.astype(np.int64)

    def _encrypt(self, values: Array) -> Array:
        bits = (self._length - 1).bit_length()
        low, high = np.uint64(bits // 2), np.uint64(bits - bits // 2)
        one = np.uint64(1)
        for key in self._keys:
            right = values & ((one << low) - one)
            left = ((values >> low) ^ scramble(right, key)) & ((one << high) - one)
            values = (right << high) | left
        return values


class Rows:
    """The samples of a source that a dataset reads: all of them, or one side of a split.

    Attributes:
        resolve: It turns places among these rows into indices in the source.
        pass_length: The samples in a pass, which are more than the rows if a mixture repeats some.
        has_own_order: Whether a pass that is not shuffled has an order other than that of the rows.
    """

    has_repeats = has_own_order = False

    def __init__(self, length: int, resolve: Callable[[Array], Array] = np.asarray) -> None:
        self._length = self.pass_length = length
        self.resolve = resolve

    def __len__(self) -> int:
        return self._length

    def indices(self) -> Array:
        """Returns the source's index of each row."""
        return self.resolve(np.arange(len(self)))

    def order(self, key: int | None, batch_size: int) -> Order:
        """Returns the order of a pass, which is shuffled if it has a key."""
        return self.in_order() if key is None else self.shuffled(key, batch_size)

    def in_order(self) -> Order:
        return np.arange

    def shuffled(self, key: int, batch_size: int) -> Order:
        return permuted(len(self), key)

    def listed(self, key: int | None) -> Array:
        """Returns the indices of a whole pass, in an order of its own for each key."""
        length, step = self.pass_length, 4 * _BLOCK  # Such a block fits the CPU's cache.
        blocks = [(start, min(start + step, length)) for start in range(0, length, step)]
        if key is None or self.has_own_order or self.window() < length:
            order = self.order(key, RUN)
            return self.resolve(np.concatenate([order(*block) for block in blocks]))
        # Sorting hashes, each with its place in the lowest bits, is the quickest whole shuffle.
        bits, tagged = np.uint64(length.bit_length()), np.empty(length, np.uint64)
        for start, stop in blocks:
            places = np.arange(start, stop, dtype=np.uint64)
            tagged[start:stop] = scramble(places, key) << bits | places
        tagged.sort()
        tagged &= np.uint64((1 << length.bit_length()) - 1)
        return self.resolve(tagged.view(np.int64))

    def block_batches(self, batch_size: int) -> int:
        """Returns how many consecutive batches are cheaper to build together."""
        return 1

    def window(self) -> int:
        """Returns how many consecutive samples of a pass may change places at no cost."""
        return RUN * blocks if (blocks := self.block_batches(RUN)) > 1 else self.pass_length

    def grouped(self, places: Array) -> tuple["Rows", Array] | None:
        """Groups some of the rows as all of them are, by chunk or by source.

        The result is rows that know those groups, and where each of them stands in `places`.
        """
        return None

    def split(self, count: int, key: int | None) -> tuple["Rows", "Rows"]:
        """Returns `count` rows and the rest. They are drawn by `key`, or else come first."""
        draw = np.asarray if key is None else Permutation(len(self), key).at
        first = Rows(count, lambda places: self.resolve(draw(places)))
        return first, Rows(len(self) - count, lambda places: self.resolve(draw(places + count)))


class ChunkedRows(Rows):
    """Rows that lie in chunks. A shuffled pass is well mixed, yet reads each chunk about once.

    The chunks are shuffled and laid end to end, and that sequence is cut into shuffle windows of
    about 32 chunks. Think of a window as a table with a row for each batch. Its columns form
    groups, and each group is filled, in random order, from its own stretch of the window. So every
    batch draws on all chunks of its window, while a shard, which takes adjacent columns, reads only
    its share of them.
    """

    def __init__(self, counts: Array, resolve: Callable[[Array], Array] = np.asarray) -> None:
        super().__init__(int(counts.sum()), resolve)
        self._counts = counts[counts > 0]
        self._starts = np.cumsum(self._counts) - self._counts

    def block_batches(self, batch_size: int) -> int:
        windows, batches = -(-len(self._counts) // CHUNKS_A_WINDOW), -(-len(self) // batch_size)
        return -(-batches // windows)

    def grouped(self, places: Array) -> tuple[Rows, Array]:
        chunks = np.searchsorted(self._starts, places, "right") - 1
        return ChunkedRows(np.bincount(chunks)), np.argsort(chunks, kind="stable")

    def shuffled(self, key: int, batch_size: int) -> Order:
        chunks = shuffled_range(len(self._counts), key)
        ends = np.cumsum(self._counts[chunks])
        shifts = self._starts[chunks] - (ends - self._counts[chunks])
        width = self.block_batches(batch_size) * batch_size
        groups = min(CHUNKS_A_WINDOW, batch_size) if len(chunks) >= _CHUNKS_FOR_GROUPS else 1

        def window(number: int) -> Order:
            sequence = np.arange(number * width, min(len(self), (number + 1) * width))
            group = (sequence % batch_size * groups // batch_size).astype(np.uint64)
            hashes = scramble(sequence, key_of(key, "rows")) >> np.uint64(6)
            ranks = group << np.uint64(58) | hashes
            places = np.empty_like(sequence)
            places[np.argsort(ranks)] = sequence + shifts[np.searchsorted(ends, sequence, "right")]
            return lambda start, stop: places[start:stop]

        return end_to_end(width, window)

    def split(self, count: int, key: int | None) -> tuple[Rows, Rows]:
        """Each chunk gives its share to both sides, evenly spread over its rows."""
        counts, ends = self._counts, np.cumsum(self._counts)
        if key is None:
            taken, strides, offsets = np.minimum(ends, count), np.ones_like(counts), 0 * counts
        else:
            taken = np.array([end * count // len(self) for end in ends.tolist()])
            hashes = scramble(np.arange(len(counts)), key) >> np.uint64(1)
            offsets = hashes.astype(np.int64) % counts
            strides = (counts * _GOLDEN).astype(np.int64)
            while (shared := np.gcd(strides, counts) > 1).any():
                strides[shared] += 1
        firsts = np.diff(taken, prepend=0)

        def side(own: Array, skipped: Array) -> Rows:
            own_ends = np.cumsum(own)

            def resolve(places: Array) -> Array:
                chunk = np.searchsorted(own_ends, places, "right")
                turn = places - own_ends[chunk] + own[chunk] + skipped[chunk]
                row = (turn * strides[chunk] + offsets[chunk]) % counts[chunk]
                return self.resolve(self._starts[chunk] + row)

            return ChunkedRows(own, resolve)

        return side(firsts, 0 * firsts), side(counts - firsts, firsts)
