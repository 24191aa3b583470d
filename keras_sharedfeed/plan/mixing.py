"""Mixes the rows of several sources in fixed proportions, by arithmetic on the position.

Like that of `order.py`, the arithmetic is part of the saved state's format.
"""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.plan.order import RUN, Order, Rows, buffered, end_to_end, key_of
from keras_sharedfeed.plan.subsets import Subset, first_side

_BLOCK = 1 << 12
_MOST_PLACES = 1 << 50  # Beyond this, floats would not tell the times of two items apart.
_LEAST_WINDOWS = 64  # The proportions hold in each of so many stretches of a pass.


def quotas(lengths: Sequence[int], weights: Sequence[float]) -> list[int]:
    """Returns how many items each source gives until all have been through once."""
    pairs = list(zip(lengths, weights, strict=True))
    longest = max(length / weight for length, weight in pairs)
    return [length and max(length, round(longest * weight)) for length, weight in pairs]


def counting(sizes: Array) -> Array:
    """Counts from 0 for each size: (2, 3) gives (0, 1, 0, 1, 2)."""
    counts: Array = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return counts


def grouped_by(numbers: Array) -> Iterator[tuple[int, Array]]:
    """Yields each number that occurs, with the places at which it does."""
    order = np.argsort(numbers, kind="stable")
    found, starts = np.unique(numbers[order], return_index=True)
    return zip(found.tolist(), np.split(order, starts[1:]), strict=False)


class Turns:
    """Tells whose turn it is at any place of a mixture, without counting up to there.

    Item `k` of a source is due at the time `(k + 0.5) / weight`. Items come in the order in which
    they are due, and a source drops out when it has given its total.
    """

    def __init__(self, weights: Sequence[float], totals: Sequence[int]) -> None:
        # The rounding gives (0.6, 0.2) the ties of (3, 1).
        least = min(weights)
        self._weights = np.array([float(f"{float(weight / least):.12g}") for weight in weights])
        self._totals = np.array(totals, np.int64)
        # Between the times at which sources drop out, places grow in proportion to time.
        order = np.argsort(ends := self._totals / self._weights)
        self._times = np.r_[0, ends[order]]
        rates = np.r_[np.cumsum(self._weights[order][::-1])[::-1], 0]
        self._places = np.r_[0, np.cumsum(self._totals[order])] + self._times * rates

    def between(self, start: int, stop: int) -> tuple[Array, Array]:
        """Returns the source at each of these places, and which of its items stands there."""
        margin = len(self._totals) + 1  # An estimate is off by half an item for each source.
        before, after = self._due_before(start - margin), self._due_before(stop + margin)
        sources = np.repeat(np.arange(len(before)), after - before)
        items = before[sources] + counting(after - before)
        order = np.argsort((items + 0.5) / self._weights[sources], kind="stable")
        order = order[start - before.sum() : stop - before.sum()]
        return sources[order], items[order]

    def given(self, place: int) -> Array:
        """Returns how many items each source has given before that place."""
        before = self._due_before(place - len(self._totals) - 1)
        sources, _ = self.between(int(before.sum()), place)
        counts: Array = before + np.bincount(sources, minlength=len(before))
        return counts

    def _due_before(self, place: int) -> Array:
        """Returns how many items of each source are due before about that place."""
        time = np.interp(place, self._places, self._times)
        counts = np.clip(np.floor(time * self._weights) - 1, 0, self._totals)
        for _ in range(3):  # The rest are counted by the very division that orders them.
            counts += ((counts + 0.5) / self._weights < time) & (counts < self._totals)
        exact: Array = counts.astype(np.int64)
        return exact


class MixedRows(Rows):
    """The rows of several sources, numbered end to end. A pass takes from them in turns.

    Each source is shuffled on its own. With `repeat`, one that runs out begins a new round.
    """

    has_own_order = True

    def __init__(self, parts: Sequence[Rows | None], weights: Sequence[float], repeat: bool):
        """A source that has no rows is None."""
        self._parts, self._weights, self._repeat = parts, weights, repeat
        self._starts = np.cumsum([0, *(len(part or ()) for part in parts)])
        super().__init__(int(self._starts[-1]))
        lengths = [part.pass_length if part else 0 for part in parts]
        self._totals = quotas(lengths, weights) if repeat else lengths
        self.pass_length = sum(self._totals)
        if self.pass_length > _MOST_PLACES:
            raise BadValue(
                f"A pass has at most 2**50 samples, but the weights {[*weights]!r:.80} give it "
                f"{self.pass_length:.1e}. Raise the lowest weight."
            )
        self.has_repeats = repeat or any(part.has_repeats for part in parts if part)

    def shuffled(self, key: int, batch_size: int) -> Order:
        return self._mixed(key)

    def in_order(self) -> Order:
        return self._mixed(None)

    def block_batches(self, batch_size: int) -> int:
        """A block takes about one shuffle window of the file that is read the fastest."""
        total = sum(self._weights)
        blocks = (part.block_batches(RUN) if part else 1 for part in self._parts)
        samples = (b * RUN * total / w for b, w in zip(blocks, self._weights, strict=True) if b > 1)
        return math.ceil(min(samples, default=1) / batch_size)

    def window(self) -> int:
        return min(super().window(), -(-self.pass_length // _LEAST_WINDOWS))

    def grouped(self, places: Array) -> tuple[Rows, Array]:
        parts: list[Rows | None] = [None] * len(self._parts)
        groups = [*grouped_by(self._sources_of(places))]
        for number, own in groups:
            part = self._parts[number]
            assert part is not None
            parts[number] = Subset(part, places[own] - self._starts[number])
        rows = MixedRows(parts, self._weights, self._repeat)
        return rows, np.concatenate([own for _, own in groups])

    def split(self, count: int, key: int | None) -> tuple[Rows, Rows]:
        """Each source gives its share to both sides."""
        first = first_side(count, key, self._sources_of(np.arange(len(self))), None)
        return Subset(self, np.flatnonzero(first)), Subset(self, np.flatnonzero(~first))

    def _sources_of(self, places: Array) -> Array:
        return np.searchsorted(self._starts, places, "right") - 1

    def _mixed(self, key: int | None) -> Order:
        """Returns the order of one pass. It works further ahead if there are more sources."""
        turns = Turns(self._weights, self._totals)

        @functools.cache
        def items_of(number: int) -> Order:
            part = self._parts[number]
            assert part is not None
            return end_to_end(
                part.pass_length,
                lambda round_: part.order(
                    None if key is None else key_of(key, number, round_), RUN
                ),
            )

        def order(start: int, stop: int) -> Array:
            sources, items = turns.between(start, stop)
            rows: Array = self._starts[sources]
            for number, own in grouped_by(sources):
                rows[own] += items_of(number)(first := int(items[own[0]]), first + len(own))
            return rows

        return buffered(order, self.pass_length, max(_BLOCK, 16 * len(self._parts)))
