"""`write_shards`: any source to a folder of balanced files.

Rows are dealt to shards in one pass, so that sizes and each class's counts differ by one at most.
"""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any, Literal, cast

import numpy as np
from tqdm.auto import tqdm

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.batches.collate import Block, join, nbytes
from keras_sharedfeed.batches.tree import Tree
from keras_sharedfeed.checks import Default, check_choice, whole_number
from keras_sharedfeed.errors import BadValue, empty_source
from keras_sharedfeed.io.storage.paths import StorageOptions
from keras_sharedfeed.io.tables.table import spelt
from keras_sharedfeed.plan.mixing import counting
from keras_sharedfeed.prepare.scan import Blocks
from keras_sharedfeed.prepare.shard_files import ParquetShard, TfRecordShard, check_float32_will_do
from keras_sharedfeed.prepare.shard_folders import ShardFolder

_MOST_CLASSES = 100_000

_FORMATS: dict[str, type] = {"tfrecord": TfRecordShard, "parquet": ParquetShard}
_TFRECORD = cast(Literal["tfrecord"], Default("tfrecord"))
_BUFFER_BYTES = 1 << 25


def deal(blocks: Iterable[Block], shards: int, column: int | None) -> Iterator[tuple[Block, Array]]:
    """Yields blocks, and the shard of each of their rows. `column` holds the classes.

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
        turn[order] = counting(counts)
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


def write_shards(
    source: Any,
    folder: str | os.PathLike[str],
    num_shards: int,
    *,
    stratify: str | bool | None = None,
    format: Literal["tfrecord", "parquet"] = _TFRECORD,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> list[str]:
    """Writes a source as files whose sizes differ by one sample at most, and returns their paths.

    ```python
    sf.write_shards(sf.read_csv("sales.csv", label="bought"), "shards", 16, stratify="bought")
    rows = sf.read_tfrecord("shards", label="bought")
    ```

    Dict keys name the columns. Otherwise they are "x", "label" and "weight", by their place in the
    sample. The shards appear only when all are complete.

    Args:
        source: Any source, or a `SharedQueueDataset`, whose transforms then apply.
        folder: Where to write: a path or a URL. It is made if need be.
        num_shards: How many files.
        stratify: A column's name, or True for the label: each class is spread evenly too.
        format: "tfrecord" (`tf.train.Example`, in which floats are float32) or "parquet". You must
            choose if float32 would spoil a column, as it does Unix times.
        overwrite: Whether to replace shards that are there already.
        storage_options: For fsspec, if `folder` is a URL: keys, an endpoint. The shards are then
            written to the temporary folder first, which needs room for all of them.
    """
    count = whole_number("num_shards", num_shards, 1)
    check_choice("format", format, tuple(_FORMATS))
    target = ShardFolder(folder, storage_options)
    if not overwrite and target.has_shards():
        raise BadValue(
            f"{target.name} holds shards already. Pass overwrite=True, or another folder."
        )
    blocks = Blocks(source)
    rest = iter(blocks)
    if (first := next(rest, None)) is None:
        raise empty_source()
    names = _column_names(first.tree, blocks.source)
    column = _class_column(stratify, first.tree, names)
    dealt = deal(itertools.chain([first], rest), count, column)
    files = [f"shard-{number:05}-of-{count:05}.{format}" for number in range(count)]
    with target.staged(files) as partials, contextlib.ExitStack() as stack:
        opened = (_FORMATS[format](partial, names, first) for partial in partials)
        shards = [stack.enter_context(contextlib.closing(shard)) for shard in opened]
        bar = tqdm(total=blocks.length, unit=" samples", desc="Writing shards")
        progress = stack.enter_context(bar)
        for block, numbers in _buffered(dealt):
            if format is _TFRECORD:
                check_float32_will_do(names, block)
            order = np.argsort(numbers, kind="stable")
            by_shard = np.split(order, np.cumsum(np.bincount(numbers)))
            for shard, rows in zip(shards, by_shard, strict=False):
                if len(rows):
                    shard.append(block.take(rows))
                    progress.update(len(rows))
    return [*map(target.address, files)]


def _buffered(dealt: Iterator[tuple[Block, Array]]) -> Iterator[tuple[Block, Array]]:
    """Joins blocks into fewer and larger ones, since each makes a write to every shard."""
    held, size = [], 0
    for item in itertools.chain(dealt, [None]):
        if item and item[0].rows:
            held.append(item)
            size += nbytes(item[0])
        if held and (item is None or size >= _BUFFER_BYTES):
            blocks, numbers = zip(*held, strict=True)
            yield join([*blocks]), np.concatenate(numbers)
            held, size = [], 0


def _column_names(tree: Tree, source: Any) -> list[str]:
    selection = getattr(source, "selection", None)
    roles = ["x", selection.labels[0] if selection and selection.labels else "label", "weight"]
    parts = tree[1] if tree != trees.LEAF and tree[0] == "tuple" else [tree]
    roles += [f"x{number}" for number in range(3, len(parts))]
    pairs = zip(parts, roles, strict=False)
    names = [name for part, role in pairs for name in _names(part, role, top=True)]
    if len(set(names)) < len(names):
        raise BadValue(f"Columns need names of their own, but would be {names}. Rename a key.")
    return names


def _names(tree: Tree, prefix: str, *, top: bool = False) -> list[str]:
    if tree is None or tree == trees.LEAF:
        return [prefix] * (tree is not None)
    keys = tree[2] if tree[0] == "dict" else range(len(tree[1]))
    stem = "" if top and tree[0] == "dict" else f"{prefix}."
    pairs = zip(keys, tree[1], strict=True)
    return [name for key, part in pairs for name in _names(part, f"{stem}{key}")]


def _class_column(stratify: Any, tree: Tree, names: list[str]) -> int | None:
    if stratify is None or stratify is False:
        return None
    if isinstance(stratify, str):
        return names.index(spelt([stratify], names, "The source")[0])
    paths = trees.paths(tree)
    if stratify is not True or "[1]" not in paths:
        raise BadValue(
            "stratify must be a column's name, or True if samples are (features, label). "
            f"Received: stratify={stratify!r:.80}; the columns are {names!r:.600}."
        )
    return paths.index("[1]")
