"""Rows of one length, cut from token sequences that are laid end to end."""

import copy
import itertools
from collections.abc import Sequence
from typing import Self

import numpy as np

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Allocate, Array, Batch, as_array, on_heap
from keras_sharedfeed.batches.composite import Foreign
from keras_sharedfeed.errors import BadValue, NotRepeatable
from keras_sharedfeed.plan.mixing import counting
from keras_sharedfeed.plan.order import (
    CHUNKS_A_WINDOW,
    RUN,
    ChunkedRows,
    Order,
    Rows,
    end_to_end,
    key_of,
    permuted,
)
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.plan.subsets import digest
from keras_sharedfeed.sources.source import Division, Indexed, Subscriptable, Traits

TOKEN = np.dtype(np.int32)


def token_count(sample: object) -> int:
    """Checks a sample. An error has `{}` in place of its name."""
    given = _tokens(sample)
    tokens = None if isinstance(given, str | bytes) else as_array(given)
    if tokens is None or tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
        raise BadValue(
            f"pack needs samples that are each one sequence of token ids, but {{}} is "
            f"{sample!r:.120}. Make them in a cache, as in "
            '`sf.cache(rows, lambda row: tokenizer(row["text"])["input_ids"])`.'
        )
    if not np.can_cast(tokens.dtype, TOKEN) and (tokens.astype(TOKEN) != tokens).any():
        raise BadValue(f"A token id must fit in int32, but {{}} holds {abs(tokens).max()}.")
    return len(tokens)


def _tokens(sample: Foreign) -> Foreign:
    """A sample of one field, such as a row of a file with one column, stands for that field."""
    if type(sample) in (np.ndarray, list):
        return sample
    leaves = trees.flatten(sample, lists_are_leaves=True)[1]
    return leaves[0] if len(leaves) == 1 else sample


class Packed(Subscriptable):
    """It has the rows of the sequences in their own order. `in_pass` gives those of another."""

    traits = Traits(Division.BY_INDEX, gives_copies=True)

    def __init__(self, source: Indexed, lengths: Array, length: int, separator: int | None) -> None:
        """`lengths` are those of the source's samples."""
        self._source, self._lengths = source, lengths
        self._length, self._separator = length, separator
        self.has_preload, self._digest = source.has_preload, digest(lengths)
        self._order, self._ends = self._laid_out(source.rows().listed(None))
        if not len(self):
            raise BadValue(
                f"A row needs {length} tokens, but the source has {self._ends.max(initial=0)} in "
                "all. Pass a lower length."
            )

    def __len__(self) -> int:
        return int(self._ends[-1]) // self._length if len(self._ends) else 0

    def in_pass(self, key: int) -> Self:
        own, rows = copy.copy(self), self._source.rows()
        order = rows.listed(key_of(key, "pack"))
        if rows.has_repeats:
            # Each pass needs the same number of tokens, so the same samples must repeat in each.
            order[np.argsort(order, kind="stable")] = np.sort(rows.listed(None))
        own._order, own._ends = self._laid_out(order)  # noqa: SLF001
        return own

    def rows(self) -> Rows:
        rows = self._source.rows()
        window = -(-len(self) * rows.window() // rows.pass_length)
        return _PackedRows(len(self), window, is_chunked=rows.block_batches(RUN) > 1)

    def sample(self, index: int) -> Array:
        row: Array = self.gather(np.array([index]), on_heap).leaves[0][0]
        return row

    def samples(self, indices: Array) -> Sequence[Array]:
        return list(self.gather(indices, on_heap).leaves[0])

    def preload(self, indices: Array) -> None:
        if self.has_preload and len(indices):
            self._source.preload(self._order[self._pieces(indices)[1]])

    def gather(self, indices: Array, allocate: Allocate) -> Batch:
        rows, places = self._pieces(indices)
        order = np.argsort(self._order[places], kind="stable")  # So each sample is read once.
        rows, places = rows[order], places[order]
        samples = self._order[places]
        lengths = self._lengths[samples]
        # This is where each sequence begins in its row, which may be before the row does.
        begins = self._ends[places] - self._sizes(lengths) - indices[rows] * self._length
        skipped, stops = np.maximum(-begins, 0), np.minimum(lengths, self._length - begins)
        targets = rows * self._length + begins
        batch = allocate((len(indices), self._length), TOKEN)
        (flat := batch.reshape(-1))[:] = self._separator or 0
        wanted, counts = np.unique(samples, return_counts=True)
        read = self._source.samples(wanted) or map(self._source.sample, wanted.tolist())
        pieces = zip(targets.tolist(), skipped.tolist(), stops.tolist(), strict=True)
        for index, sample, count in zip(wanted.tolist(), read, counts.tolist(), strict=True):
            if len(tokens := _tokens(sample)) != self._lengths[index]:
                raise NotRepeatable(
                    f"A packed sample must keep its length, but {self._source.name(index)} had "
                    f"{self._lengths[index]} tokens and now has {len(tokens)}. Call sf.pack again "
                    "after a change, and draw no random numbers in its source."
                )
            for target, start, stop in itertools.islice(pieces, count):
                flat[target + start : target + stop] = tokens[start:stop]
        return Batch.of(trees.LEAF, [batch])

    def label(self, index: int) -> str:
        first = self._order[self._pieces(np.array([index]))[1][0]]
        return f"the row that begins in {self._source.name(int(first))}"

    def check(self, settings: Settings) -> None:
        super().check(settings)
        if settings.whole_batches:
            raise BadValue("Packed rows are single samples. Pass a batch_size.")

    def refresh(self) -> None:
        self._source.refresh()
        if len(self._source) != len(self._lengths):
            raise BadValue(
                f"A packed source must keep its samples, but had {len(self._lengths)} and now has "
                f"{len(self._source)}. Call sf.pack again."
            )

    def identity(self) -> dict[str, object]:
        own = {"length": self._length, "separator": self._separator, "lengths": self._digest}
        return {"pack": own | self._source.identity()}

    def given(self) -> object:
        return self._source.given()

    def user_code(self) -> object | None:
        return self._source.user_code()

    def _sizes(self, lengths: Array) -> Array:
        return lengths + int(self._separator is not None)

    def _laid_out(self, order: Array) -> tuple[Array, Array]:
        """Returns the samples that take up room, in this order, and where each one ends."""
        sizes = self._sizes(self._lengths[order])
        return order[sizes > 0], np.cumsum(sizes[sizes > 0])

    def _pieces(self, indices: Array) -> tuple[Array, Array]:
        """Returns, for each piece of these rows, its row and the place of its sequence."""
        first = self._ends.searchsorted(indices * self._length, "right")
        counts = self._ends.searchsorted((indices + 1) * self._length) - first + 1
        return np.arange(len(indices)).repeat(counts), first.repeat(counts) + counting(counts)


class _PackedRows(Rows):
    """Rows are shuffled too, or those of a long sequence would follow each other.

    They stay within a window, so that files are read in their windows and mixtures keep their
    proportions.
    """

    def __init__(self, length: int, window: int, *, is_chunked: bool) -> None:
        super().__init__(length)
        self._window, self._is_chunked = window, is_chunked

    def shuffled(self, key: int, batch_size: int) -> Order:
        width = -(-self._window // batch_size) * batch_size

        def window(number: int) -> Order:
            first = number * width
            order = permuted(min(width, len(self) - first), key_of(key, first))
            return lambda start, stop: first + order(start, stop)

        return end_to_end(width, window)

    def block_batches(self, batch_size: int) -> int:
        return -(-self._window // batch_size) if self._is_chunked else 1

    def window(self) -> int:
        return self._window

    def grouped(self, places: Array) -> tuple[Rows, Array] | None:
        return self._as_chunks().grouped(places)

    def split(self, count: int, key: int | None) -> tuple[Rows, Rows]:
        return self._as_chunks().split(count, key)

    def _as_chunks(self) -> Rows:
        """A part keeps the rows of the sequences in their own order, which lie as those do."""
        if not self._is_chunked:
            return Rows(len(self))
        starts = np.arange(0, len(self), -(-self._window // CHUNKS_A_WINDOW))
        return ChunkedRows(np.diff(starts, append=len(self)))
