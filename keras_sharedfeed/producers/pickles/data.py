"""Pickles arrays and open files without copying their data.

An array travels as one buffer, and its views stay views. A memmap, an HDF5 dataset or a text file
that is open for reading travels as its path. The producer checks that the path still leads to the
same file.
"""

import gc
import io
import mmap
import os
import pickle
import sys
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from keras_sharedfeed.batches.arrays import root_of
from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.batches.composite import Foreign
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.system import files, machine

_NPY_HEADERS = {1: np.lib.format.read_array_header_1_0, 2: np.lib.format.read_array_header_2_0}
_NEWLINES = ("", "\n", "\r", "\r\n")


class Destination:
    """Says where a pickle will be loaded. This base class stands for a process on this machine."""

    is_far = False  # If True, it does not share this machine's page cache.

    def identity(self, path: str) -> int | None:
        """Returns the inode that `path` must have there, or None if it is checked otherwise."""
        return files.Stamp.of(path).inode

    def reduce(self, value: object) -> tuple[object, ...] | None:
        """Returns a reduction of its own for the value, or None to pickle it as usual."""
        return None


THIS_MACHINE = Destination()


def _has_identity(path: str, identity: int | None) -> bool:
    """Tells, where the pickle is loaded, whether the path leads to the file that was sent."""
    return identity is None or files.Stamp.of(path).inode == identity


class MappedFile(NamedTuple):
    """Describes a memmap's file, as it was when it was mapped."""

    path: str
    identity: int | None
    start: int
    nbytes: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def check(self) -> None:
        """Raises if the file has been written over in place with another dtype or shape."""
        if os.path.getsize(self.path) < self.start + self.nbytes:
            raise self.replaced()
        with open(self.path, "rb") as file:
            try:
                shape, _, dtype = _NPY_HEADERS[np.lib.format.read_magic(file)[0]](file)
            except (ValueError, KeyError):  # It is no .npy file.
                return
            # Only rows may differ, as they do when the file has grown or a part of it is mapped.
            differs = dtype != self.dtype or (len(self.shape) > 1 and shape[1:] != self.shape[1:])
            if file.tell() == self.start and differs:
                raise self.replaced()

    def replaced(self) -> BadValue:
        return BadValue(
            f"A memmap's file must stay the same, but {self.path} has been replaced since it was "
            "mapped. Load it again, and make a new dataset."
        )

    def open(self) -> Array:
        if not _has_identity(self.path, self.identity):
            raise self.replaced()
        self.check()
        return np.memmap(self.path, np.uint8, "r")


class _Mapping:
    """Stands for a memmap, so that it is pickled once for all views. It arrives as its bytes."""

    def __init__(self, file: MappedFile) -> None:
        self._file = file

    def __reduce__(self) -> Any:
        return MappedFile.open, (self._file,)


class ArrayReducer:
    """Reduces the arrays of one pickle, and remembers which memory it has sent already."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._mappings: dict[int, _Mapping] = {}  # The keys are the ids of memmaps.
        self._sent: Counter[int] = (
            Counter()
        )  # It counts the bytes of views, by the id of their base.
        self._roots: list[Array] = []  # They are kept alive, so that no id is used again.

    def reduce(self, array: Array) -> Any:
        root = root_of(array)
        self._roots.append(root)
        offset = array.ctypes.data - root.ctypes.data
        if id(root) not in self._mappings and (file := mapped_file(root, must_be_current=True)):
            if isinstance(root, np.memmap) and self._destination.is_far:
                root.flush()
            identity = self._destination.identity(file.path)
            self._mappings[id(root)] = _Mapping(file._replace(identity=identity))
        if mapping := self._mappings.get(id(root)):
            start = offset + getattr(root, "offset", 0)
            return _view, (mapping, array.shape, array.dtype, start, array.strides, False)
        # Once views have taken more bytes than their base has, the base is sent in their place.
        self._sent[id(root)] += array.nbytes
        if root is not array and root.flags.forc and self._sent[id(root)] > root.nbytes:
            layout = array.shape, array.dtype, offset, array.strides
            return _view, (root, *layout, array.flags.writeable)
        plain = np.asarray(array)
        return (plain if plain.flags.forc else plain.copy()).__reduce_ex__(5)


def mapped_file(root: Array, *, must_be_current: bool = False) -> MappedFile | None:
    """Returns the file of a memmap whose path leads to its bytes, and None for any other array."""
    if not (isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap)) or root.mode == "c":
        return None
    if not (root.filename and os.path.exists(path := os.fspath(root.filename))):
        return None
    inode = files.Stamp.of(path).inode
    file = MappedFile(path, inode, root.offset, root.nbytes, root.dtype, root.shape)
    start = root.ctypes.data - root.offset % mmap.ALLOCATIONGRANULARITY
    if files.is_replaced(start, len(root.base), path):
        if must_be_current:
            raise file.replaced()
        return None  # This process still has the old file's bytes.
    file.check()
    return file


def _view(
    base: Array,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    offset: int,
    strides: tuple[int, ...],
    writeable: bool,
) -> Array:
    view: Array = np.ndarray(shape, dtype, base, offset, strides)
    view.flags.writeable &= writeable
    return view


def reduce_text(file: io.TextIOWrapper, destination: Destination) -> Any:
    """Reduces a text file. cloudpickle would make it a `StringIO`, which has other offsets."""
    if file in (sys.stdout, sys.stderr):
        return NotImplemented
    is_plain = type(file.buffer) is io.BufferedReader and isinstance(file.name, str | os.PathLike)
    # The file has no attribute for its `newline`, but refers to it right after its encoding.
    encoding, newline, *_ = [part for part in gc.get_referents(file) if isinstance(part, str)]
    if not (
        is_plain and files.is_same_file(file.fileno(), file.name) and encoding == file.encoding
    ):
        raise pickle.PicklingError(f"{file.name!r} is open, and cannot be opened again as it is")
    path = os.path.abspath(file.name)
    options = {"encoding": encoding, "errors": file.errors}
    options["newline"] = newline if newline in _NEWLINES else None
    return _open_text, (path, destination.identity(path), file.tell(), options)


def reduce_hdf5(value: Foreign, destination: Destination) -> Any:
    """Reduces an HDF5 file, group or dataset to its file's path and its name."""
    file, path = value.file, os.path.abspath(value.file.filename)
    if file.driver in ("core", "fileobj"):
        raise pickle.PicklingError(f"the HDF5 file {file.filename!r} has no path to open it by")
    if (
        file.driver == "sec2"
        and machine.HAS_POSIX
        and not files.is_same_file(file.id.get_vfd_handle(), path)
    ):
        raise _replaced(path)
    if file.mode != "r":
        file.flush()
    return _open_hdf5, (path, destination.identity(path), value.name, type(value))


def _open_text(path: str, identity: int | None, position: int, options: dict[str, Any]) -> Any:
    _check(path, identity)
    file = open(path, **options)  # noqa: SIM115 (the user's code keeps it)
    file.seek(position)
    return file


def _open_hdf5(path: str, identity: int | None, name: str, kind: type) -> Any:
    import h5py

    _check(path, identity)
    # It takes no lock, since the trainer may hold the file open for writing.
    file = h5py.File(path, "r", locking=False)
    return file if kind is h5py.File else file[name]


def _check(path: str, identity: int | None) -> None:
    if not _has_identity(path, identity):
        raise _replaced(path)


def _replaced(path: str) -> BadValue:
    return BadValue(
        f"A source's file must stay the same, but {path} has been removed or replaced since it "
        "was opened. Open it again, and make a new dataset."
    )
