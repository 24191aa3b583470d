"""One pass over any source, in order and in this process, as blocks of columns of bounded size."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_sharedfeed.batches.batch import Array, on_heap, to_numpy
from keras_sharedfeed.batches.collate import Block, RaggedStacker, as_objects, nbytes
from keras_sharedfeed.batches.composite import RAGGED, Composite
from keras_sharedfeed.dataset import SharedQueueDataset
from keras_sharedfeed.delivery.pipeline import pipeline_of
from keras_sharedfeed.delivery.position import ReadOptions
from keras_sharedfeed.plan.order import Shard
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.prepare.batching import gives_batches
from keras_sharedfeed.sources.detect import as_source
from keras_sharedfeed.sources.source import FailedSample, Indexed, Visit

_BLOCK_BYTES = 1 << 23
_FIRST_ROWS, _MOST_ROWS = 16, 1 << 16


class Blocks:
    """It can be gone through any number of times."""

    def __init__(self, source: Any) -> None:
        if pipeline_of(source) is None and gives_batches(source := as_source(source)):
            source = SharedQueueDataset(source, workers=0)
        given = pipeline_of(source)
        self._pipeline = given and given.derive(drop_remainder=False)
        self.source = given.source if given else as_source(source)
        if self._pipeline is None:
            self.source.check(Settings(batch_size=1))

    @property
    def length(self) -> int | None:
        """In samples, where that is known."""
        if self._pipeline is None:
            return self.source.length()
        return None if self._pipeline.settings.whole_batches else self._pipeline.samples

    @property
    def is_transformed(self) -> bool:
        """Whether its columns may be other than those of `source`."""
        return self._pipeline is not None and self._pipeline.settings.runs_user_code

    def __iter__(self) -> Iterator[Block]:
        source = self.source
        if self._pipeline is not None:
            with contextlib.closing(self._pipeline.derive()) as whole:
                for batch in whole.iterate(ReadOptions.for_evaluation(shuffle=False, steps=None)):
                    yield Block(batch.tree, [*map(_column, batch.leaves)])
            return
        start, rows, stacker = 0, _FIRST_ROWS, RaggedStacker("sample {}".format)
        items = source.items(Visit(0, False, Shard()))  # begun only if it is read
        while True:
            if isinstance(source, Indexed):
                block = _read(source, np.arange(start, min(len(source), start + rows)), stacker)
            else:
                block = stacker.stack(map(_checked, itertools.islice(items, rows)), start)
            if block is None:
                return
            yield block
            start += block.rows
            rows = min(_MOST_ROWS, max(1, block.rows * _BLOCK_BYTES // (nbytes(block) + 1)))


def _checked(item: object) -> object:
    return item.throw() if isinstance(item, FailedSample) else item


def _column(leaf: Any) -> Array:
    """A copy, in which ragged rows keep their lengths."""
    if type(leaf) is Composite and leaf.origin == RAGGED:
        return as_objects([np.array(leaf[row], leaf.dtype) for row in range(len(leaf))])
    return np.array(to_numpy(leaf))


def _read(source: Indexed, indices: Array, stacker: RaggedStacker) -> Block | None:
    if not len(indices):
        return None
    source.preload(indices)
    if (batch := source.gather(indices, on_heap)) and Composite not in map(type, batch.leaves):
        return Block(batch.tree, batch.leaves)
    samples = source.samples(indices) or map(source.sample, indices.tolist())
    return stacker.stack(samples, indices[0])
