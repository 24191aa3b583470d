"""Ships a source or a transform to the producers, with one shared copy of its arrays.

It is a cloudpickle whose large buffers lie beside it in shared memory. Producers map them
copy-on-write. Memmaps and HDF5 datasets travel as their paths.
"""

import math
import pickle
import struct
import threading
import weakref
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from keras_sharedfeed.batches.batch import ALIGNMENT
from keras_sharedfeed.batches.slots import Arena
from keras_sharedfeed.errors import megabytes
from keras_sharedfeed.producers.changes import source_roots
from keras_sharedfeed.producers.pickles.pickler import dump, load
from keras_sharedfeed.producers.snapshot import Snapshot
from keras_sharedfeed.sources.shared_list import shared
from keras_sharedfeed.sources.source import Source
from keras_sharedfeed.system.memory import SharedFile, over_file_limit

_HEADER = struct.Struct("qq")  # the size of the whole, and where its table of contents starts

_sources: "WeakKeyDictionary[object, weakref.ref[SharedPickle]]" = WeakKeyDictionary()
_packing = threading.Lock()


class SharedPickle:
    def __init__(
        self, value: Any, roots: Mapping[str, object], slots: Arena | None = None, slot: int = 0
    ) -> None:
        """`roots` are the user's objects in `value`. It arrives with what they have imported."""
        lists: list[list[Any]] = []
        self.snapshot, what = Snapshot(roots, lists), next(iter(roots))
        packed = {id(values): one for values in lists if (one := shared(values))}
        self.file, (at, room) = (
            (slots.file, slots.extent(slot)) if slots else (SharedFile(), (0, math.inf))
        )
        parts, self.inherited = dump((value, self.snapshot.imported), what, packed)
        spans, end = [], _HEADER.size
        for part in parts:
            start = -(-end // ALIGNMENT) * ALIGNMENT
            end = start + part.nbytes
            spans.append((start, end))
        contents = memoryview(pickle.dumps(spans))
        if slots and end + contents.nbytes > room:
            raise over_file_limit(f"the shared copy of the {what} of {megabytes(end)}", slots.limit)
        self.file.reserve(at, end + contents.nbytes, f"the shared copy of the {what}")
        self.file.write(at, memoryview(_HEADER.pack(end + contents.nbytes, end)))
        for (start, _), part in zip(spans, parts, strict=True):
            self.file.write(at + start, part)
        self.file.write(at + end, contents)


def unpack(file: SharedFile, at: int = 0) -> Any:
    size, contents = _HEADER.unpack(file.read(at, _HEADER.size))
    memory = memoryview(file.map(at, size, private=True)).cast("B")
    stream, *buffers = (memory[start:end] for start, end in pickle.loads(memory[contents:]))
    return load(stream, buffers)


def share_source(source: Source) -> SharedPickle:
    """The sides of a split use one copy, for as long as either holds it and it is current."""
    with _packing:
        copy = _sources[source]() if source in _sources else None
        if copy is None or Snapshot(source_roots(source)).changes_since(copy.snapshot):
            copy = SharedPickle(source, source_roots(source))
            _sources[source] = weakref.ref(copy)
        return copy
