"""Several indexed sources as one, which is what `interleave` makes of them."""

import bisect
import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from keras_sharedfeed.batches.batch import Allocate, Array, Batch, on_heap
from keras_sharedfeed.batches.composite import Foreign
from keras_sharedfeed.plan.mixing import MixedRows, grouped_by
from keras_sharedfeed.plan.order import Rows, key_of
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.sources.interleaved import Interleaved
from keras_sharedfeed.sources.source import (
    AnySource,
    Division,
    Indexed,
    Iteration,
    Subscriptable,
    Traits,
)

_WORTH_A_CALL = 32  # With fewer rows from each source, a batch is quicker to read one by one.


class Mixed(Subscriptable):
    """Its indices count through the first source, then the second. Its `rows` do the mixing."""

    def __init__(
        self, sources: Sequence[Indexed], weights: Sequence[float] | None, repeat: bool
    ) -> None:
        self.sources, self.weights, self.repeat = sources, weights, repeat
        self.traits = Traits(
            Division.BY_INDEX,
            is_mutable=any(source.traits.is_mutable for source in sources),
            gives_copies=all(source.traits.gives_copies for source in sources),
            is_mixed=True,
        )
        self.has_preload = any(source.has_preload for source in sources)
        # Otherwise one source would often read its part of a batch in vain.
        self._are_alike = len({*map(type, sources)}) == 1
        self._starts = [0, *itertools.accumulate(map(len, sources))]

    def __len__(self) -> int:
        return self._starts[-1]

    def refresh(self) -> None:
        for source in self.sources:
            source.refresh()
        self._starts = [0, *itertools.accumulate(map(len, self.sources))]

    def rows(self) -> Rows:
        parts = [source.rows() if len(source) else None for source in self.sources]
        return MixedRows(parts, self.weights or [1] * len(parts), self.repeat)

    def in_pass(self, key: int) -> Self:
        own = copy.copy(self)
        own.sources = [one.in_pass(key_of(key, number)) for number, one in enumerate(self.sources)]
        return own

    def parts(self, indices: Array) -> Iterator[tuple[Indexed, Array, Array]]:
        """Yields each source that has some of these samples, their places, and its indices."""
        for number, places in grouped_by(np.searchsorted(self._starts, indices, "right") - 1):
            yield self.sources[number], places, indices[places] - self._starts[number]

    def sample(self, index: int) -> Foreign:
        number = bisect.bisect_right(self._starts, index) - 1
        return self.sources[number].sample(index - self._starts[number])

    def preload(self, indices: Array) -> None:
        for source, _, own in self.parts(indices) if self.has_preload else ():
            source.preload(own)

    def samples(self, indices: Array) -> Sequence[Foreign] | None:
        if not self._are_alike:
            return None
        found: dict[int, Foreign] = {}
        for source, places, own in self.parts(indices):
            if (samples := source.samples(own)) is None:
                return None
            found.update(zip(places.tolist(), samples, strict=True))
        return [found[place] for place in range(len(indices))]

    def gather(self, indices: Array, allocate: Allocate) -> Batch | None:
        if not self._are_alike or len(indices) < _WORTH_A_CALL * len(self.sources):
            return None
        parts: list[tuple[Array, Batch]] = []
        for source, places, own in self.parts(indices):
            batch = source.gather(own, on_heap)
            if batch is None or (parts and _form(batch) != _form(parts[0][1])):
                return None
            if not all(type(leaf) is np.ndarray and leaf.dtype != object for leaf in batch.leaves):
                return None
            parts.append((places, batch))
        first = parts[0][1]
        leaves = [allocate((len(indices), *leaf.shape[1:]), leaf.dtype) for leaf in first.leaves]
        for places, batch in parts:
            for column, leaf in zip(leaves, batch.leaves, strict=True):
                column[places] = leaf
        return Batch.of(first.tree, leaves)

    def label(self, index: int) -> str:
        number = bisect.bisect_right(self._starts, index) - 1
        return f"{self.sources[number].name(index - self._starts[number])} of source {number}"

    def user_code(self) -> object | None:
        return [code for one in self.sources if (code := one.user_code()) is not None] or None

    # As a stream, it reads each of its sources as one.

    @property
    def stream(self) -> Interleaved:
        return Interleaved(self.sources, self.weights, self.repeat)

    def read_with(self, settings: Settings) -> AnySource:
        return self.stream if settings.shuffle_buffer or settings.max_age else self

    def items(self, iteration: Iteration) -> Iterator[object]:
        return self.stream.items(iteration)

    def length(self) -> int | None:
        return self.stream.length()

    def identity(self) -> dict[str, object]:
        return self.stream.identity()

    def given(self) -> object:
        return [source.given() for source in self.sources]

    def classes(self) -> Sequence[str]:
        return self.stream.classes()


def _form(batch: Batch) -> object:
    return batch.tree, [(leaf.dtype, leaf.shape[1:]) for leaf in batch.leaves]
