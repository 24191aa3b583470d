"""Ships a source or a transform to the producers, with one shared copy of its arrays.

It is a cloudpickle whose large buffers lie beside it in shared memory. Producers map them
copy-on-write. Memmaps and HDF5 datasets travel as their paths.
"""

import math
import pickle
import struct
import threading
import time
import weakref
from typing import Any
from weakref import WeakKeyDictionary

from keras_sharedfeed.batches.batch import ALIGNMENT
from keras_sharedfeed.batches.slots import Arena
from keras_sharedfeed.errors import megabytes
from keras_sharedfeed.plan.search import reachable
from keras_sharedfeed.producers.contents import Contents
from keras_sharedfeed.producers.pickles.data import THIS_MACHINE, Destination
from keras_sharedfeed.producers.pickles.pickler import dump, load
from keras_sharedfeed.sources.shared_list import shared
from keras_sharedfeed.sources.source import Source
from keras_sharedfeed.system.memory import SharedFile, over_file_limit

_HEADER = struct.Struct("?qq")  # whether it is written, its size, and where its contents start

_sources: "WeakKeyDictionary[object, weakref.ref[SharedPickle]]" = WeakKeyDictionary()
_packing = threading.Lock()


class Image:
    """A pickle as it lies in a file. It refers to the user's arrays, and has not copied them."""

    def __init__(self, value: object, what: str, to: Destination = THIS_MACHINE) -> None:
        """`what` names the value in messages."""
        self.what, self.lists = what, lists_in(value)
        packed = {id(values): one for values in self.lists if (one := shared(values))}
        parts, self.inherited = dump(value, what, packed, to)
        spans, end = [], _HEADER.size
        for part in parts:
            start = -(-end // ALIGNMENT) * ALIGNMENT
            end = start + part.nbytes
            spans.append((start, end))
        contents = memoryview(pickle.dumps(spans))
        self.size = end + contents.nbytes
        header = memoryview(_HEADER.pack(False, self.size, end))
        placed = ((start, part) for (start, _), part in zip(spans, parts, strict=True))
        # Each with its offset, in the order of writing.
        self.parts = [(0, header), *placed, (end, contents), (0, memoryview(b"\1"))]


def lists_in(value: object) -> list[list[object]]:
    """The nearest ones, among which are those that hold a source's samples."""
    return [one for one in reachable([value]) if type(one) is list]


def make_room(
    size: int, what: str, slots: Arena | None = None, slot: int = 0
) -> tuple[SharedFile, int]:
    """Where an image of that size goes: into a file of its own, unless into a slot."""
    file, (at, room) = (slots.file, slots.extent(slot)) if slots else (SharedFile(), (0, math.inf))
    if slots and size > room:
        raise over_file_limit(f"the shared copy of the {what} of {megabytes(size)}", slots.limit)
    return file, at


class SharedPickle:
    contents: Contents | None = None  # These are the source's, as it was copied.

    def __init__(self, value: object, what: str, slots: Arena | None = None, slot: int = 0) -> None:
        """Call `write` next. Producers may start meanwhile, and wait for it."""
        image = Image(value, what)
        self.inherited = image.inherited
        self._size, self._what, self._unwritten = image.size, image.what, image.parts
        self.file, self._at = make_room(image.size, image.what, slots, slot)

    def write(self) -> None:
        with _packing:
            if self._unwritten:
                self.file.reserve(self._at, self._size, f"the shared copy of the {self._what}")
            for start, part in self._unwritten:
                self.file.write(self._at + start, part)
            self._unwritten = []


def unpack(file: SharedFile, at: int = 0) -> Any:
    while file.read(at, 1) != b"\1":
        time.sleep(0.005)
    _, size, contents = _HEADER.unpack(file.read(at, _HEADER.size))
    memory = memoryview(file.map(at, size, private=True)).cast("B")
    stream, *buffers = (memory[start:end] for start, end in pickle.loads(memory[contents:]))
    return load(stream, buffers)


def share_source(source: Source, contents: Contents) -> SharedPickle:
    """The sides of a split use one copy, for as long as either holds it and it is current."""
    with _packing:
        copy = _sources[source]() if source in _sources else None
        if copy is None or copy.contents != contents:
            copy = SharedPickle(source, "source")
            copy.contents, _sources[source] = contents, weakref.ref(copy)
        return copy
