"""One pass over any source, in order and in this process, as blocks of columns of bounded size."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Array, as_arrays, on_heap, to_numpy
from keras_sharedfeed.batches.blocks import Block, as_objects, nbytes
from keras_sharedfeed.batches.tree import Tree
from keras_sharedfeed.dataset import SharedQueueDataset
from keras_sharedfeed.errors import BadBatch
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
            if not self.source.gives_batches:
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
        tree = None
        dtypes: dict[int, str] = {}
        for block in self._blocks():
            tree = tree or block.tree
            columns = _aligned(tree, block.tree, block.columns)
            for number, column in enumerate(columns):
                if column.size and column.dtype != object:
                    dtypes.setdefault(number, column.dtype.name)
                    _check_dtypes(tree, number, {dtypes[number], column.dtype.name})
            yield Block(tree, columns)

    def _blocks(self) -> Iterator[Block]:
        source = self.source
        if self._dataset is not None:
            with self._dataset._derive(drop_remainder=False) as whole:
                for batch in whole._pass(ReadOptions(rewind=True, ahead=False)):
                    yield Block(batch.tree, [np.array(to_numpy(leaf)) for leaf in batch.leaves])
            return
        start, rows = 0, _FIRST_ROWS
        items = source.items(Visit(0, False, Shard())) if isinstance(source, Stream) else None
        while True:
            if isinstance(source, Indexed):
                block = _read(source, np.arange(start, min(len(source), start + rows)))
            else:
                block = _stacked(itertools.islice(items or (), rows), start)
            if block is None:
                return
            yield block
            start += block.rows
            rows = min(_MOST_ROWS, max(1, block.rows * _BLOCK_BYTES // (nbytes(block) + 1)))


def _read(source: Indexed, indices: Array) -> Block | None:
    if not len(indices):
        return None
    source.preload(indices)
    if batch := source.gather(indices, on_heap):
        return Block(batch.tree, batch.leaves)
    return _stacked(source.samples(indices) or map(source.sample, indices.tolist()), indices[0])


def _stacked(samples: Iterable[Any], first: int) -> Block | None:
    tree, rows = None, []
    for index, sample in enumerate(samples, first):
        own, leaves = trees.flatten(sample)
        tree = tree or own
        rows.append(
            [a.copy() for a in as_arrays(tree, _aligned(tree, own, leaves), f"sample {index}")]
        )
    if not rows:
        return None
    columns = []
    for number, values in enumerate(zip(*rows, strict=True)):
        dtypes = sorted({value.dtype.name for value in values if value.size})
        _check_dtypes(tree, number, set(dtypes))
        arrays = [value.astype(dtypes[0], copy=False) if dtypes else value for value in values]
        alike = len({array.shape for array in arrays}) == 1
        columns.append(np.stack(arrays) if alike else as_objects(arrays))
    return Block(tree, columns)


def _aligned(tree: Tree, own: Tree, leaves: list[Any]) -> list[Any]:
    aligned = trees.align(tree, own, leaves)
    if aligned is None:
        raise BadBatch(
            f"Samples must have one structure, but {trees.sketch(own)} follows "
            f"{trees.sketch(tree)}. Give every sample the same fields."
        )
    return aligned


def _check_dtypes(tree: Tree, number: int, dtypes: set[str]) -> None:
    if len(dtypes) > 1:
        raise BadBatch(
            f"Samples must agree in dtype, but {trees.field_name(tree, number)} is "
            f"{' and '.join(sorted(dtypes))}. Cast it in the source."
        )
