"""Ships a source or a transform to the producers, with one shared copy of its arrays.

It is a cloudpickle whose large buffers lie beside it in shared memory. Producers map them
copy-on-write. Memmaps and HDF5 datasets travel as their paths.
"""

import io
import mmap
import os
import pickle
import struct
import sys
import threading
import weakref
from typing import Any
from weakref import WeakKeyDictionary

import cloudpickle
import numpy as np

from keras_sharedfeed.batches.batch import ALIGNMENT, Array
from keras_sharedfeed.errors import BadType
from keras_sharedfeed.system.memory import SharedFile

_HEADER = struct.Struct("qq")  # the size of the whole, and where its table of contents starts
_WORTH_SHARING = 512

_sources: "WeakKeyDictionary[object, weakref.ref[SharedPickle]]" = WeakKeyDictionary()
_packing = threading.Lock()


class SharedPickle:
    def __init__(self, value: Any, what: str, file: SharedFile | None = None, at: int = 0) -> None:
        self.file = file or SharedFile()
        parts = dump(value, what)
        spans, end = [], _HEADER.size
        for part in parts:
            start = -(-end // ALIGNMENT) * ALIGNMENT
            end = start + part.nbytes
            spans.append((start, end))
        contents = memoryview(pickle.dumps(spans))
        self.file.reserve(at, end + contents.nbytes, f"the shared copy of the {what}")
        self.file.write(at, memoryview(_HEADER.pack(end + contents.nbytes, end)))
        for (start, _), part in zip(spans, parts, strict=True):
            self.file.write(at + start, part)
        self.file.write(at + end, contents)


def unpack(file: SharedFile, at: int = 0) -> Any:
    size, contents = _HEADER.unpack(os.pread(file.fd, _HEADER.size, at))
    memory = memoryview(file.map(at, size, private=True)).cast("B")
    stream, *buffers = (memory[start:end] for start, end in pickle.loads(memory[contents:]))
    return pickle.loads(stream, buffers=buffers)


def dump(value: Any, what: str) -> list[memoryview]:
    """The pickle, then the buffers that it refers to. Those are not copied."""
    stream, buffers = io.BytesIO(), []

    def keep_inline(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _WORTH_SHARING:
            return True
        buffers.append(buffer.raw())
        return False

    try:
        _Pickler(stream, protocol=5, buffer_callback=keep_inline).dump(value)
    except Exception as error:
        raise BadType(
            f"The {what} must be picklable to reach the producers, but is not: {error}. Open files "
            "and connections where they are first used, or pass workers=0 to stay in this process."
        ) from error
    return [stream.getbuffer(), *buffers]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            return _reduce_array(value)
        if "h5py" in sys.modules and isinstance(value, sys.modules["h5py"].HLObject):
            if value.file.mode != "r":
                value.file.flush()
            return _open_hdf5, (os.path.abspath(value.file.filename), value.name, type(value))
        return super().reducer_override(value)


def _reduce_array(array: Array) -> Any:
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    on_disk = isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap) and root.mode != "c"
    if on_disk and isinstance(root, np.memmap) and root.filename and os.path.exists(root.filename):
        offset = root.offset + array.ctypes.data - root.ctypes.data
        return _open_memmap, (root.filename, array.shape, array.dtype, offset, array.strides)
    plain = np.asarray(array)
    return (plain if plain.flags.forc else plain.copy()).__reduce_ex__(5)


def _open_memmap(
    path: str, shape: tuple[int, ...], dtype: np.dtype[Any], offset: int, strides: tuple[int, ...]
) -> Array:
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, "r"), offset, strides)


def _open_hdf5(path: str, name: str, kind: type) -> Any:
    import h5py

    # No lock, since the trainer may hold the file open for writing.
    file = h5py.File(path, "r", locking=False)
    return file if kind is h5py.File else file[name]


def share_source(source: object) -> SharedPickle:
    """The sides of a split use one copy, for as long as either holds it."""
    with _packing:
        shared = _sources[source]() if source in _sources else None
        if shared is None:
            shared = SharedPickle(source, "source")
            _sources[source] = weakref.ref(shared)
        return shared
