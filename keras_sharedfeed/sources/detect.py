"""Decides how to read whatever the user passed as a source."""

import inspect
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from keras_sharedfeed.errors import BadType
from keras_sharedfeed.queues.shared_queue import SharedQueue
from keras_sharedfeed.sources.arrays.columns import Columns, is_table
from keras_sharedfeed.sources.generator import GeneratorFunction
from keras_sharedfeed.sources.py_dataset import from_py_dataset
from keras_sharedfeed.sources.sequence import Samples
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
            'sf.read_csv, sf.read_parquet, sf.read_tfrecord or np.load(path, mmap_mode="r").'
        )
    if isinstance(value, tuple | Mapping) or is_table(value):
        return Columns(value)
    if hasattr(type(value), "__len__") and hasattr(type(value), "__getitem__"):
        return Samples(value)
    if isinstance(value, Iterator):
        function = value.__name__ if inspect.isgenerator(value) else "<genexpr>"
        named = f"`{function}` without calling it"
        remedy = "a function that makes it" if "<" in function else named
        raise BadType(
            f"A source is read anew each pass, but a {type(value).__name__} object can be read "
            f"only once. Pass the generator function: {remedy}, or `lambda: ...` for arguments."
        )
    if callable(value) and not isinstance(value, type):
        return GeneratorFunction(value)
    remedy = " To stream it, pass `lambda: iter(source)`." if isinstance(value, Iterable) else ""
    raise BadType(
        "A source must be arrays, an object with __len__ and __getitem__, a generator function, "
        f"a PyDataset or a tf.data.Dataset. Received: {type(value).__name__}.{remedy}"
    )
