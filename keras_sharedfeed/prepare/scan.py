"""One pass over any source, in order and in this process, as blocks of columns of bounded size."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_sharedfeed.batches.batch import Array, on_heap, to_numpy
from keras_sharedfeed.batches.blocks import Block, nbytes
from keras_sharedfeed.batches.collate import RaggedStacker
from keras_sharedfeed.dataset import SharedQueueDataset
from keras_sharedfeed.plan.order import Shard
from keras_sharedfeed.plan.plan import ReadOptions
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.sources.detect import as_source
from keras_sharedfeed.sources.source import Indexed, Stream, Visit

_BLOCK_BYTES = 1 << 23
_FIRST_ROWS, _MOST_ROWS = 16, 1 << 16


class Blocks:
    """It can be gone through any number of times."""

    def __init__(self, source: Any) -> None:
        self._dataset: SharedQueueDataset | None = None
        if not isinstance(source, SharedQueueDataset):
            self.source = as_source(source)
            if self.source.traits.item == "sample":
                self.source.check(Settings(batch_size=1))
                return
            source = SharedQueueDataset(self.source, workers=0)
        self.source, self._dataset = source._pipeline.source, source

    @property
    def length(self) -> int | None:
        """In samples, where that is known."""
        if self._dataset is not None:
            pipeline = self._dataset._pipeline
            return None if pipeline.settings.whole_batches else pipeline.samples()
        return len(self.source) if isinstance(self.source, Indexed) else None

    def __iter__(self) -> Iterator[Block]:
        source = self.source
        if self._dataset is not None:
            with self._dataset._derive(drop_remainder=False) as whole:
                for batch in whole._pass(ReadOptions(rewind=True, ahead=False)):
                    yield Block(batch.tree, [np.array(to_numpy(leaf)) for leaf in batch.leaves])
            return
        start, rows, stacker = 0, _FIRST_ROWS, RaggedStacker("sample {}".format)
        items = source.items(Visit(0, False, Shard())) if isinstance(source, Stream) else None
        while True:
            if isinstance(source, Indexed):
                block = _read(source, np.arange(start, min(len(source), start + rows)), stacker)
            else:
                block = stacker.stack(itertools.islice(items or (), rows), start)
            if block is None:
                return
            yield block
            start += block.rows
            rows = min(_MOST_ROWS, max(1, block.rows * _BLOCK_BYTES // (nbytes(block) + 1)))


def _read(source: Indexed, indices: Array, stacker: RaggedStacker) -> Block | None:
    if not len(indices):
        return None
    source.preload(indices)
    if batch := source.gather(indices, on_heap):
        return Block(batch.tree, batch.leaves)
    return stacker.stack(
        source.samples(indices) or map(source.sample, indices.tolist()), indices[0]
    )
