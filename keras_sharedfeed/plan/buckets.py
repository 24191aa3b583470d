"""Cuts a pass into batches whose samples have about one length.

Lengths within a tenth of each other share a bucket. A pass is sorted by bucket alone, so samples
keep their shuffled order within one, and meet other samples in each pass.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.plan.order import key_of, shuffled_range

_RATIO = 1.1
_LEAST_BATCHES = 64  # So many are sorted together, even if the shuffle window is shorter.
_MOST_SAMPLES = 1 << 18  # Sorting more together would save no padding, and miss the CPU's cache.


class Buckets(NamedTuple):
    """What `dataset.bucket` has found out.

    Attributes:
        lengths: The length of each sample, by its index in the source.
        max_tokens: The most that a padded batch may hold. None: it has `batch_size` rows.
        digest: It tells these buckets from others in a saved state.
    """

    lengths: Array
    max_tokens: int | None
    digest: str

    def rows_for(self, length: float, multiple: int) -> int:
        """Returns how many samples fit in `max_tokens`, if they are padded to that length."""
        assert self.max_tokens is not None
        padded = -(-length // multiple) * multiple if multiple > 1 else length
        return int(self.max_tokens // (padded or 1))

    def check(self, indices: Array, multiple: int, name: Callable[[int], str]) -> None:
        """Raises if one of these samples does not fit in `max_tokens`."""
        longest = int(indices[self.lengths[indices].argmax()])
        if not self.rows_for(length := self.lengths[longest].item(), multiple):
            padding = f", which is padded to a multiple of {multiple}" * (multiple > 1)
            raise BadValue(
                f"A sample must fit in max_tokens={self.max_tokens}, but {name(longest)} has the "
                f"length {length}{padding}. Raise max_tokens, shorten such samples, or leave them "
                "out with `subset`."
            )

    def cut(
        self, indices: Array, window: int, key: int | None, size: int, multiple: int
    ) -> tuple[Array, Array]:
        """Returns the indices sorted within each window, and each batch's start and stop in them.

        The batches of a window are shuffled by `key`. With none, the longest come first.
        """
        if self.max_tokens:
            size = self.rows_for(self.lengths[indices].mean(), multiple)
        width = size * max(-(-min(window, _MOST_SAMPLES) // size), _LEAST_BATCHES)
        ordered, bounds = [], []
        for first in range(0, len(indices), width):
            lengths = self.lengths[own := indices[first : first + width]]
            buckets = np.floor(
                np.log(np.maximum(lengths, 1e-9, dtype=float)) / -np.log(_RATIO)
            ).astype(np.int16)
            order = np.argsort(buckets, kind="stable")
            ordered.append(own[order])
            starts = np.arange(0, len(own), size)
            if self.max_tokens:
                starts = self._starts(lengths[order], buckets[order], multiple)
            pairs = first + np.c_[starts, np.r_[starts[1:], len(own)]]
            turns = slice(None) if key is None else shuffled_range(len(pairs), key_of(key, first))
            bounds.append(pairs[turns])
        return np.concatenate(ordered), np.concatenate(bounds)

    def _starts(self, lengths: Array, buckets: Array, multiple: int) -> Array:
        """A batch is sized for the bucket in which it begins, and filled up from the next."""
        edges = np.r_[0, np.flatnonzero(np.diff(buckets)) + 1]
        longest = np.maximum.reduceat(lengths, edges).tolist()
        start, starts = 0, []
        for length, stop in zip(longest, [*edges[1:], len(lengths)], strict=True):
            starts.append(np.arange(start, stop, rows := self.rows_for(length, multiple)))
            start += len(starts[-1]) * rows
        return np.concatenate(starts)
