"""The order of rows that lie in chunks: well mixed, yet each chunk is read about once a pass.

The chunks are shuffled and laid end to end, and that sequence is cut into windows of some 32
chunks. A window is a table with a row for each batch. Its columns are grouped into lanes, each
filled, in random order, from its own stretch of the window. So every batch draws on all chunks of
its window, and a shard, which takes adjacent columns, on only its share of them.
"""

from collections.abc import Callable

import numpy as np

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.plan.order import Order, Rows, key_of, scramble, shuffled_range

CHUNKS_A_WINDOW = 32
_CHUNKS_FOR_LANES = 8  # with fewer, the one window is shuffled freely
_GOLDEN = (5**0.5 - 1) / 2


class ChunkedRows(Rows):
    def __init__(self, counts: Array, resolve: Callable[[Array], Array] = np.asarray) -> None:
        super().__init__(int(counts.sum()), resolve)
        self._counts = counts[counts > 0]
        self._starts = np.cumsum(self._counts) - self._counts

    def span(self, batch_size: int) -> int:
        windows, batches = -(-len(self._counts) // CHUNKS_A_WINDOW), -(-len(self) // batch_size)
        return -(-batches // windows)

    def chunks_of(self, places: Array) -> Array:
        return np.searchsorted(self._starts, places, "right") - 1

    def shuffled(self, key: int, batch_size: int) -> Order:
        chunks = shuffled_range(len(self._counts), key)
        ends = np.cumsum(self._counts[chunks])
        shifts = self._starts[chunks] - (ends - self._counts[chunks])
        width = self.span(batch_size) * batch_size
        lanes = min(CHUNKS_A_WINDOW, batch_size) if len(chunks) >= _CHUNKS_FOR_LANES else 1
        latest: dict[int, Array] = {}

        def window(number: int) -> Array:
            if number not in latest:
                sequence = np.arange(number * width, min(len(self), (number + 1) * width))
                lane = (sequence % batch_size * lanes // batch_size).astype(np.uint64)
                lots = scramble(sequence, key_of(key, "rows")) >> np.uint64(6)
                ranks = lane << np.uint64(58) | lots
                places = np.empty_like(sequence)
                chunk = np.searchsorted(ends, sequence, "right")
                places[np.argsort(ranks)] = sequence + shifts[chunk]
                latest.clear()
                latest[number] = places
            return latest[number]

        def order(start: int, stop: int) -> Array:
            """Within one window, as every batch is."""
            number, offset = divmod(start, width)
            return window(number)[offset : offset + stop - start]

        return order

    def split(self, count: int, key: int | None) -> tuple[Rows, Rows]:
        """Each chunk gives its share to both sides, evenly spread over its rows."""
        counts, ends = self._counts, np.cumsum(self._counts)
        if key is None:
            taken, strides, offsets = np.minimum(ends, count), np.ones_like(counts), 0 * counts
        else:
            taken = np.array([end * count // len(self) for end in ends.tolist()])
            lots = scramble(np.arange(len(counts)), key) >> np.uint64(1)
            offsets = lots.astype(np.int64) % counts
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
