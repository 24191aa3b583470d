"""Sends a source or a transform to the producers, with one shared copy of its arrays.

The pickle and its large buffers lie side by side in shared memory, which producers map
copy-on-write.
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
from keras_sharedfeed.plan.generators import reachable
from keras_sharedfeed.producers.contents import Contents
from keras_sharedfeed.producers.pickles.data import THIS_MACHINE, Destination
from keras_sharedfeed.producers.pickles.pickler import dump, load
from keras_sharedfeed.sources.shared_list import shared
from keras_sharedfeed.sources.source import Source
from keras_sharedfeed.system.memory import SharedFile, over_file_limit

# It says whether the rest is written, how large all of it is, and where the table of parts starts.
_HEADER = struct.Struct("?qq")

_sources: "WeakKeyDictionary[object, weakref.ref[SharedPickle]]" = WeakKeyDictionary()
_packing = threading.Lock()


class PickleLayout:
    """Lays a pickle and its buffers out for a file. It refers to the arrays, and copies none."""

    def __init__(self, value: object, what: str, to: Destination = THIS_MACHINE) -> None:
        """`what` names the value in messages."""
        self.what, self.lists = what, lists_in(value)
        packed = {id(values): one for values in self.lists if (one := shared(values))}
        parts, self.inherited, self.needs_keras = dump(value, what, packed, to)
        spans, end = [], _HEADER.size
        for part in parts:
            start = -(-end // ALIGNMENT) * ALIGNMENT
            end = start + part.nbytes
            spans.append((start, end))
        contents = memoryview(pickle.dumps(spans))
        self.size = end + contents.nbytes
        header = memoryview(_HEADER.pack(False, self.size, end))
        placed = ((start, part) for (start, _), part in zip(spans, parts, strict=True))
        # Each part has its offset. They are written in this order, so the header's flag comes last.
        self.parts = [(0, header), *placed, (end, contents), (0, memoryview(b"\1"))]


def lists_in(value: object) -> list[list[object]]:
    """Returns the lists nearest to a value, among which are those that hold a source's samples."""
    return [one for one in reachable([value]) if type(one) is list]


def make_room(
    size: int, what: str, slots: Arena | None = None, slot: int = 0
) -> tuple[SharedFile, int]:
    """Returns the file and the offset for a pickle of this size: a slot, or else a new file."""
    file, (at, room) = (slots.file, slots.extent(slot)) if slots else (SharedFile(), (0, math.inf))
    if slots and size > room:
        raise over_file_limit(f"the shared copy of the {what} of {megabytes(size)}", slots.limit)
    return file, at


class SharedPickle:
    """A pickled value in shared memory, which any number of producers can `unpack`."""

    contents: Contents | None = None  # These are the source's, as it was copied.

    def __init__(self, value: object, what: str, slots: Arena | None = None, slot: int = 0) -> None:
        """Call `write` next. Producers may start before that, and then wait for it."""
        layout = PickleLayout(value, what)
        self.inherited, self.needs_keras = layout.inherited, layout.needs_keras
        self._size, self._what, self._unwritten = layout.size, layout.what, layout.parts
        self.file, self._at = make_room(layout.size, layout.what, slots, slot)

    def write(self) -> None:
        with _packing:
            if self._unwritten:
                self.file.reserve(self._at, self._size, f"the shared copy of the {self._what}")
            for start, part in self._unwritten:
                self.file.write(self._at + start, part)
            self._unwritten = []


def unpack(file: SharedFile, at: int = 0) -> Any:
    """Waits until a `SharedPickle` has been written at this offset, and returns its value."""
    while file.read(at, 1) != b"\1":
        time.sleep(0.005)
    _, size, contents = _HEADER.unpack(file.read(at, _HEADER.size))
    memory = memoryview(file.map(at, size, private=True)).cast("B")
    stream, *buffers = (memory[start:end] for start, end in pickle.loads(memory[contents:]))
    return load(stream, buffers)


def share_source(source: Source, contents: Contents) -> SharedPickle:
    """Returns a shared copy of the source. The sides of a split use one, while it is current."""
    with _packing:
        copy = _sources[source]() if source in _sources else None
        if copy is None or copy.contents != contents:
            copy = SharedPickle(source, "source")
            copy.contents, _sources[source] = contents, weakref.ref(copy)
        return copy
