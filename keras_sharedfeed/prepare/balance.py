"""Deals rows to shards in one pass, so that sizes and each class's counts differ by one at most."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.batches.collate import Block, join
from keras_sharedfeed.errors import BadValue

_MOST_CLASSES = 100_000


def deal(blocks: Iterable[Block], shards: int, column: int | None) -> Iterator[tuple[Block, Array]]:
    """Blocks, and the shard of each of their rows. `column` holds the classes.

    A class is dealt in whole rounds, one row to every shard. What is left of the classes waits for
    more, and in the end goes round the shards class after class.
    """
    if column is None:
        dealt = 0
        for block in blocks:
            yield block, np.arange(dealt, dealt := dealt + block.rows) % shards
        return
    ids: dict[Any, int] = {}
    waiting: list[Block] = []
    classes = np.zeros(0, np.int64)
    for block in blocks:
        classes = np.concatenate([classes, _class_ids(block.columns[column], ids)])
        block = join([*waiting, block])
        counts, order = np.bincount(classes), np.argsort(classes, kind="stable")
        turn = np.empty_like(order)
        turn[order] = np.arange(len(order)) - np.repeat(np.cumsum(counts) - counts, counts)
        ready = turn < (counts - counts % shards)[classes]
        yield block.take(ready), turn[ready] % shards
        waiting, classes = [block.take(~ready)], classes[~ready]
    for block in waiting:
        yield block.take(np.argsort(classes, kind="stable")), np.arange(block.rows) % shards


def _class_ids(labels: Array, ids: dict[Any, int]) -> Array:
    """Labels may be one-hot, and all missing ones are one class."""
    numeric = labels.dtype != object
    axis = 0 if labels.ndim > 1 and numeric else None
    values, places = np.unique(labels, return_inverse=True, axis=axis)
    keys = [repr(value.tolist() if numeric else value) for value in values]
    known = np.array([ids.setdefault(key, len(ids)) for key in keys])
    if len(ids) > _MOST_CLASSES:
        raise BadValue(
            f"stratify needs classes, but found over {_MOST_CLASSES:,} values. Bin them."
        )
    found: Array = known[places.reshape(len(labels))]
    return found
