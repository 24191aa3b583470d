"""A plan lists the indices of each batch in one pass over an indexed source."""

from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.plan.order import RUN, Rows, key_of
from keras_sharedfeed.plan.reading import Reading
from keras_sharedfeed.plan.settings import Settings


def order_key(reading: Reading, pass_: int) -> int | None:
    """Returns the key by which a pass is shuffled, or None if it is not."""
    return key_of(reading.seed, "order", pass_) if reading.shuffle else None


class Plan:
    """A pass in batches of `batch_size`, which are computed wherever they are needed."""

    def __init__(self, rows: Rows, settings: Settings, reading: Reading, pass_: int) -> None:
        self._rows = rows
        # Whole batches cannot be cut without loading them, so each worker takes one in turn.
        self._size = size = settings.batch_size or settings.shard.count
        self._order = rows.order(order_key(reading, pass_), size)
        self._length = settings.batches_in(rows.pass_length, size, reading.every_sample)
        self.block_batches = rows.block_batches(size)

    def __len__(self) -> int:
        return self._length

    def listed(self, batch: int, count: int) -> None:
        """Returns the indices that a producer must be sent: none, since it computes them."""

    def whole(self, batch: int) -> Array:
        """Returns the indices of a batch, before it is cut into shards."""
        start, rows = batch * self._size, self._rows
        return rows.resolve(self._order(start, min(start + self._size, rows.pass_length)))


class ListedPlan:
    """A pass whose batches the trainer has listed. Each job is sent its indices."""

    def __init__(self, indices: Array, bounds: Array, block_batches: int = 1) -> None:
        """`bounds` has a row for each batch, with its start and its stop among the `indices`."""
        self._indices, self._bounds, self.block_batches = indices, bounds, block_batches

    @classmethod
    def of(cls, batches: Sequence[Array], rows: Rows | None = None) -> Self:
        """The batches hold places among the `rows`, or else indices."""
        flat = np.concatenate([np.zeros(0, np.int64), *batches])
        ends = np.cumsum([0, *map(len, batches)])
        return cls(rows.resolve(flat) if rows else flat, np.c_[ends[:-1], ends[1:]])

    def __len__(self) -> int:
        return len(self._bounds)

    def listed(self, batch: int, count: int) -> list[Array]:
        return [self._indices[start:stop] for start, stop in self._bounds[batch : batch + count]]


def sampled(rows: Rows, settings: Settings, batches: list[Array], every_sample: bool) -> ListedPlan:
    """Returns the pass in the batches that the user's sampler has given."""
    size = settings.batch_size or max(map(len, batches))
    if every_sample:
        batches = np.split(np.arange(len(rows)), range(size, len(rows), size))
    elif settings.drop_remainder:
        batches = [batch for batch in batches if len(batch) >= size]
    return ListedPlan.of(batches, rows)


def arranged(rows: Rows, settings: Settings, reading: Reading, pass_: int) -> ListedPlan:
    """Returns a pass that is balanced, or in buckets, or both. A prediction is neither."""
    size, balance, buckets = settings.batch_size or 1, settings.balance, settings.buckets
    key, multiple = order_key(reading, pass_), settings.pad_to_multiple
    if balance and not reading.every_sample:
        indices, window = balance.listed(rows, None if key is None else reading.seed, pass_)
    else:
        indices, window = rows.listed(key), rows.window()
    indices = indices[: size * settings.batches_in(len(indices), size, reading.every_sample)]
    if buckets and not reading.every_sample:
        indices, bounds = buckets.cut(indices, window, key, size, multiple)
    else:
        if buckets and buckets.max_tokens:
            size = buckets.rows_for(buckets.lengths[indices].max().item(), multiple)
        bounds = np.arange(0, len(indices), size)[:, None] + [0, size]
    is_chunked = rows.block_batches(RUN) > 1
    return ListedPlan(indices, bounds, max(1, is_chunked * window * len(bounds) // len(indices)))


def listed(drawn: Iterable[object], length: int) -> list[Array]:
    """Checks and lists what a sampler gave for one pass over `length` samples."""
    if not (batches := [_checked(batch, length) for batch in drawn]):
        raise BadValue("A sampler must give at least one batch in each pass, but gave none.")
    return batches


def _checked(batch: object, length: int) -> Array:
    indices = np.array(batch)
    if indices.ndim != 1 or not indices.size or indices.dtype.kind not in "iu":
        raise BadValue(
            "A sampler must give batches, each a non-empty list of whole numbers. "
            f"Received a batch {batch!r:.80}."
        )
    outside = indices[(indices < 0) | (indices >= length)]
    if outside.size:
        raise BadValue(
            f"A sampler's indices must lie in range({length}), the number of samples. "
            f"Received: {outside[0]}."
        )
    return indices.astype(np.int64)
