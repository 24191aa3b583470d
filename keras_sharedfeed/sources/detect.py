"""Decides how to read whatever the user passed as a source."""

import inspect
import os
import sys
from collections.abc import Iterator
from typing import Any

from keras_sharedfeed.batches.tree import is_mapping
from keras_sharedfeed.errors import BadType
from keras_sharedfeed.queues.shared_queue import SharedQueue
from keras_sharedfeed.sources.columns import Columns, is_table
from keras_sharedfeed.sources.generator import GeneratorFunction
from keras_sharedfeed.sources.iterables import Iterated, can_start_again, is_stream
from keras_sharedfeed.sources.py_dataset import from_py_dataset
from keras_sharedfeed.sources.sequence import (
    HuggingFaceRows,
    Samples,
    check_is_one_split,
    is_hugging_face,
)
from keras_sharedfeed.sources.shared_queue import QueueSource
from keras_sharedfeed.sources.source import AnySource
from keras_sharedfeed.sources.tf_data import TFData


def as_source(value: Any) -> AnySource:
    if isinstance(value, AnySource):
        return value
    if isinstance(value, SharedQueue):
        return QueueSource(value)
    # A framework that has not been imported cannot have made the value.
    keras, tf = sys.modules.get("keras"), sys.modules.get("tensorflow")
    if keras and isinstance(value, keras.utils.PyDataset):
        return from_py_dataset(value)
    if tf and isinstance(value, tf.data.Dataset):
        return TFData(value)
    if isinstance(value, str | bytes | os.PathLike):
        raise BadType(
            f"A source must hold samples, but received the path or text {value!r:.80}. Use "
            "sf.read_images, sf.read_csv, sf.read_parquet, sf.read_jsonl, sf.read_tfrecord or "
            'np.load(path, mmap_mode="r").'
        )
    check_is_one_split(value)
    if isinstance(value, tuple) or is_mapping(value) or is_table(value):
        return Columns(value)
    if is_stream(value):
        return Iterated(value)
    if hasattr(type(value), "__len__") and hasattr(type(value), "__getitem__"):
        return HuggingFaceRows(value) if is_hugging_face(value) else Samples(value)
    if isinstance(value, Iterator) and not can_start_again(value):
        function = value.__name__ if inspect.isgenerator(value) else "<genexpr>"
        named = f"`{function}` without calling it"
        remedy = "a function that makes it" if "<" in function else named
        raise BadType(
            f"A source is read anew each pass, but a {type(value).__name__} object can be read "
            f"only once. Pass the generator function: {remedy}, or `lambda: ...` for arguments."
        )
    if callable(value) and not isinstance(value, type):
        return GeneratorFunction(value)
    if isinstance(value, set | frozenset):
        raise BadType(
            "A source must have an order, but a set's differs from process to process. Pass "
            "`sorted(source)`, or `lambda: iter(source)` to stream it as it comes."
        )
    if can_start_again(value):
        return Iterated(value)
    raise BadType(
        "A source must be arrays, an object with __len__ and __getitem__, an iterable or a "
        f"generator function. Received: {type(value).__name__}."
    )
