"""One pass over any source, in order and in this process, as blocks of columns of bounded size.

No `batch_size` says whether the source's items are batches or samples, so that is found out first.
"""

import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Array, on_heap, to_numpy
from keras_sharedfeed.batches.collate import Block, RaggedStacker, as_objects, nbytes
from keras_sharedfeed.batches.composite import RAGGED, Composite, Foreign
from keras_sharedfeed.bridge import compat
from keras_sharedfeed.dataset import SharedQueueDataset
from keras_sharedfeed.delivery.pipeline import pipeline_of
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.plan.order import Rows, Shard
from keras_sharedfeed.plan.reading import Reading
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.sources.detect import as_source
from keras_sharedfeed.sources.interleaved import Interleaved
from keras_sharedfeed.sources.mixed import Mixed
from keras_sharedfeed.sources.source import FailedSample, Indexed, Iteration, Source
from keras_sharedfeed.sources.tf_data import TFData

_BLOCK_BYTES = 1 << 23
_FIRST_ROWS, _MOST_ROWS = 16, 1 << 16


def gives_batches(source: Source) -> bool:
    if isinstance(source, Interleaved | Mixed):
        answers = [*map(gives_batches, source.sources)]
        if len(set(answers)) > 1:
            raise BadValue(
                "Interleaved sources must all give samples or all give batches, but source "
                f"{answers.index(True)} gives batches and source {answers.index(False)} samples. "
                "Unbatch the one, or batch the other."
            )
        return answers[0]
    if not isinstance(source, TFData):
        return source.traits.item == "batch"
    sizes = _first_sizes(source.dataset)
    if 0 in sizes or len(sizes - {None}) > 1:  # Its fields have no rows in common.
        return False
    if (is_batched := _is_batched(source.dataset)) is None:
        raise BadValue(
            "A tf.data.Dataset may give batches or samples, and neither its steps nor its shapes "
            f"tell which: {source.dataset.element_spec!r:.300}. End it with .unbatch() if they are "
            "batches, or with .batch(1) if they are samples."
        )
    return is_batched


def _is_batched(dataset: Foreign) -> bool | None:
    """Asks the last step that decides it, if any. A shape cannot tell: (4, 3) may be one sample."""
    dataset = compat.without_v1_wrapper(dataset)
    sizes, name = _first_sizes(dataset), _step_name(type(dataset).__name__)
    if name in compat.TF_DATA_STEPS:
        return compat.TF_DATA_STEPS[name]
    if sizes == {0}:
        return False
    inputs = compat.member(dataset, "_inputs")()
    # A function that leaves the first axis open may load a sequence, or a whole batch.
    of_a_sample = None if _has_open_axis(dataset) else False
    for function in compat.member(dataset, "_functions")():
        if type(compat.member(function, "output_structure")).__name__ == "DatasetSpec":
            # Batching a window is the usual way to make one sample of a series.
            is_window = any(type(s).__name__ == "DatasetSpec" for i in inputs for s in _specs(i))
            inner = None if is_window else _makes_batches(function)
            return of_a_sample if inner is False else inner
    # Counters, seeds and selectors say nothing about what they are zipped with.
    inputs = [one for one in inputs if _first_sizes(one) != {0}] or inputs
    if (answers := set(map(_is_batched, inputs))) == {True}:
        return sizes <= {None, 0}.union(*map(_first_sizes, inputs)) or None
    if answers == {False}:
        return False if all(map(_has_open_axis, inputs)) else of_a_sample
    return None


def _makes_batches(function: Foreign) -> bool | None:
    """Tells whether the dataset that a function makes, as in `interleave`, gives batches."""
    operations = compat.member(function, "function").graph.get_operations()
    for name in [_step_name(one.type) for one in reversed(operations) if "Dataset" in one.type]:
        if name in compat.TF_DATA_STEPS or name.endswith(("Generator", "FlatMap", "Interleave")):
            return compat.TF_DATA_STEPS.get(name)
    return None


def _step_name(name: str) -> str:
    """Returns a name that is the same for a step's class and for its operation."""
    return re.sub(r"^_|Dataset(V\d)?$", "", name)


def _specs(dataset: Foreign) -> list[Foreign]:
    return trees.flatten(dataset.element_spec)[1]


def _shapes(dataset: Foreign) -> list[Foreign]:
    return [spec.shape for spec in _specs(dataset) if hasattr(spec, "shape")]


def _first_sizes(dataset: Foreign) -> set[int | None]:
    """Returns the size of each field's first axis, or 0 for a field that has none."""
    return {0 if shape.rank == 0 else shape[0] for shape in _shapes(dataset)} or {0}


def _has_open_axis(dataset: Foreign) -> bool:
    """Whether each field is known to have a first axis, and not its size."""
    return all(shape.rank and shape[0] is None for shape in _shapes(dataset))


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
            source = self.source
            return (
                source.rows().pass_length
                if isinstance(source, Indexed) and not source.hooks
                else source.length()
            )
        return None if self._pipeline.settings.whole_batches else self._pipeline.samples

    @property
    def is_transformed(self) -> bool:
        """Whether its columns may be other than those of `source`."""
        return self._pipeline is not None and self._pipeline.settings.runs_user_code

    def __iter__(self) -> Iterator[Block]:
        source = self.source
        if self._pipeline is not None:
            with contextlib.closing(self._pipeline.derive()) as whole:
                for batch in whole.iterate(Reading.for_evaluation(shuffle=False, steps=None)):
                    yield Block(batch.tree, [*map(_column, batch.leaves)])
            return
        start, rows, stacker = 0, _FIRST_ROWS, RaggedStacker("sample {}".format)
        items = source.items(Iteration(0, False, Shard()))  # It begins only if it is read.
        every = source.rows() if isinstance(source, Indexed) else Rows(0)
        order, length = every.in_order(), every.pass_length
        while True:
            if isinstance(source, Indexed):
                block = _read(source, order(start, min(length, start + rows)), stacker)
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
    """Returns a copy, in which ragged rows keep their lengths."""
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
