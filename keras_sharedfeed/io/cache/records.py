"""A cache's records, and the file that holds them in memory or on a disk.

A record is a value as one run of bytes: its arrays, a pickle that points into them, and where that
starts. Loading copies nothing, so a record that was read into fresh memory is the reader's own.

This is version 2 of the file's format:

    | header | an entry for each sample: offset, size, checksum | records, as they came |

The header holds the generation, the end of the records, and which dataset has last checked them.
Dropping the records begins a new generation. A record counts only if it matches its entry's
checksum, which is keyed to the place, the generation and the sample. So no crash, race or damage
can make a wrong one count.
"""

import contextlib
import functools
import io
import itertools
import operator
import os
import pickle
import struct
import sys
from collections.abc import Iterator
from typing import NamedTuple

import cloudpickle
import numpy as np

from keras_sharedfeed.batches.batch import ALIGNMENT, Array
from keras_sharedfeed.batches.composite import Foreign
from keras_sharedfeed.errors import BadType, megabytes
from keras_sharedfeed.io.cache.places import CachePlace
from keras_sharedfeed.io.storage.disk import checksum, locked
from keras_sharedfeed.sources.copies import LARGE
from keras_sharedfeed.system.memory import map_copy

# A record ends with where its pickle starts, and whether it holds only plain values.
_TAIL = struct.Struct("<Q?")
_WHOLE = pickle.PickleBuffer(bytearray(1))  # This stands for the record in its own pickle.
_is_inline = functools.partial(operator.is_not, _WHOLE)

VERSION = 2
_TABLE = 64  # It starts at this offset. In memory, the file's first 16 bytes are its own.
_HEADER_AT, _TRIPLE, _CHECKSUM_AT = 16, struct.Struct("<3Q"), 16
_WRITING, _CHECKING, _FIRST_CLAIM = 1, 2, 3  # These are the numbers of locks.
_PATIENCE = 5.0  # So many seconds are waited for a lock.
_BLOCK = 1 << 18  # So many entries are read at once.


def dump(value: object) -> memoryview:
    try:
        with contextlib.suppress(pickle.PicklingError, AttributeError):
            return _Pickler().record(value)
        return _ByValue().record(value)  # Its class has no name to be found by.
    except Exception as error:
        raise BadType(f"a cached sample must be picklable, but is not: {error}") from error


def load(record: memoryview) -> Foreign:
    start, _ = _TAIL.unpack_from(record, len(record) - _TAIL.size)
    return pickle.loads(record[start:], buffers=itertools.repeat(record))


def is_plain(record: memoryview) -> bool:
    """Whether it holds only arrays, numbers and text, in Python's own containers."""
    return bool(record[-1])


def empty(size: int) -> memoryview:
    return np.empty(size, np.uint8).data


class _Pickler(pickle.Pickler):
    """Writes a value as a record, with its arrays outside the pickle."""

    def __init__(self) -> None:
        self._stream, self._end, self._is_plain = io.BytesIO(), 0, True
        self._arrays: list[tuple[int, Array]] = []
        super().__init__(self._stream, 5, buffer_callback=_is_inline)

    def record(self, value: object) -> memoryview:
        self.dump(value)
        tail = self._stream.getvalue() + _TAIL.pack(self._end, self._is_plain)
        record = empty(self._end + len(tail))
        for offset, array in self._arrays:
            np.ndarray(array.shape, array.dtype, record, offset)[...] = array
            end, gap = offset + array.nbytes, -array.nbytes % ALIGNMENT
            record[end : end + gap] = bytes(gap)
        record[self._end :] = tail
        return record

    def reducer_override(self, value: Foreign) -> Foreign:
        """Numbers load several times as fast this way as by their libraries' own."""
        kind = type(value)
        if kind is np.ndarray and value.dtype.kind in "fiub":
            self._arrays.append((offset := self._end, value))
            self._end += value.nbytes + -value.nbytes % ALIGNMENT
            return np.ndarray, (value.shape, value.dtype.str, _WHOLE, offset)
        if issubclass(kind, np.generic) and value.dtype.kind in "fiub" and value.itemsize <= 8:
            return kind, (value.item(),)
        # A type, such as that of an array, is plain.
        self._is_plain = self._is_plain and kind is type
        if (torch := sys.modules.get("torch")) and kind is torch.Tensor:
            with contextlib.suppress(TypeError, RuntimeError):  # NumPy may have no such array.
                return torch.from_numpy, (value.numpy(),)
        return getattr(super(), "reducer_override", lambda _: NotImplemented)(value)


class _ByValue(_Pickler, cloudpickle.Pickler):  # type: ignore[misc]
    """A `_Pickler` for classes that cannot be found by their names."""


class _Header(NamedTuple):
    """The start of a cache's file."""

    generation: int
    end: int
    checked_by: int


class CacheFile:
    """Reads and writes the records of one cache, which other processes may be using too."""

    def __init__(self, place: CachePlace, length: int) -> None:
        self.place, self._length = place, length
        self.is_checked = False
        self._generation = 0
        self._table_end = _TABLE + length * _TRIPLE.size
        self._size = 0  # The file had this size when it was last seen.
        self._shortage = ""

    def __reduce__(self) -> tuple[type["CacheFile"], tuple[CachePlace, int]]:
        return CacheFile, (self.place, self._length)

    @contextlib.contextmanager
    def checking(self) -> Iterator[int]:
        """Takes up the file's generation, and gives the dataset that has last checked it."""
        with locked(self.place.file, _CHECKING, _PATIENCE):
            header = self._header()
            self._generation = self._generation if self.is_checked else header.generation
            yield header.checked_by

    def note_checked_by(self, dataset: int) -> None:
        with self._writing() as header:
            if header:
                self._write(header._replace(checked_by=dataset), _HEADER_AT)
        self.is_checked = True

    def drop(self) -> None:
        """Whoever is still in the generation before finds no record, and stores none."""
        with self._writing() as header:
            self._generation = int.from_bytes(os.urandom(8))
            if header:  # Samples that someone still holds may show what lies under them.
                end = header.end * self._is_mapped(int(self._sizes(0).max(initial=0)), header.end)
                self._write((self._generation, end, 0), _HEADER_AT)
                self.place.file.write(np.zeros(3 * self._length, "<u8").data.cast("B"), _TABLE)

    def get(self, index: int) -> memoryview | None:
        """Returns the sample's record in memory of its own, if there is a whole one."""
        offset, size, expected = self._read(_TABLE + index * _TRIPLE.size)
        if offset + size > self._size:
            self._size = self.place.file.size()
        if not size or offset + size > self._size:
            return None
        if self._is_mapped(size, offset + size):
            is_whole = expected and self._header().generation == self._generation
            return map_copy(self.place.file.fd, offset, size) if is_whole else None
        is_read = self._read_into(record := empty(size), offset)
        return record if is_read and self._checksum(index, record) == expected else None

    def views(self, indices: Array) -> list[memoryview] | None:
        """Returns the records in place, if all are there and in memory, which nothing damages."""
        file = self.place.file
        if (mapped := file.mapped(self._table_end)) is None:
            return None
        table = np.ndarray((self._length, 3), "<u8", mapped, _TABLE)
        if not table[indices, 2].all():  # An entry's checksum is written last.
            return None
        starts, sizes, _ = table[indices].T
        is_there = file.mapped(int((ends := starts + sizes).max())) is not None
        if not is_there or self._header().generation != self._generation:
            return None
        return [*map(mapped.__getitem__, map(slice, starts.tolist(), ends.tolist()))]

    def lacking(self, indices: Array) -> Array:
        return indices.compress(
            [not self._read(_TABLE + n * _TRIPLE.size)[1] for n in indices.tolist()]
        )

    def stored(self) -> Iterator[int]:
        """Yields the samples that have an entry, in a new order each time."""
        rng = np.random.default_rng(int.from_bytes(os.urandom(8)))
        for start in rng.permutation(range(0, self._length, _BLOCK)).tolist():
            yield from map(int, start + rng.permutation(np.flatnonzero(self._sizes(start))))

    def put(self, index: int, record: memoryview) -> bool:
        """Stores a record, and returns False if there is no room."""
        file, at = self.place.file, _TABLE + index * _TRIPLE.size
        if self.place.refusal:
            return False
        # On a disk it takes the place of an outdated one. In memory, a batch may be reading that.
        outdated = self.get(index) if self._read(at)[1] and file.mapped(0) is None else None
        own = self._checksum(index, record)
        with self._writing() as header:
            if not header:
                return False
            if outdated is not None and len(record) <= len(outdated):
                offset = self._read(at)[0]
            else:
                offset = max(self._table_end, min(header.end, file.size()))
                if not self.place.has_room(offset, len(record)):
                    return False
                self._write(header._replace(end=offset + len(record)), _HEADER_AT)
            file.write(record, offset)
            entry = memoryview(_TRIPLE.pack(offset, len(record), own))
            file.write(entry[:_CHECKSUM_AT], at)
            file.write(entry[_CHECKSUM_AT:], at + _CHECKSUM_AT)
            return True
        return False

    def claimed(self, index: int) -> contextlib.AbstractContextManager[object]:
        """Waits while another computes this sample, unless it could not be stored anyway."""
        is_useless = self.place.refusal or self.place.is_full
        return (
            contextlib.nullcontext()
            if is_useless
            else locked(self.place.file, _FIRST_CLAIM + index, _PATIENCE)
        )

    def needed(self, size: int = 0) -> int:
        """Returns the bytes for all samples, if they are like those so far, or else of `size`."""
        sizes = self._sizes(0)
        sizes = sizes[(sizes > 0) & (sizes <= self.place.limit)]
        return self._table_end + int(self._length * (sizes.mean() if len(sizes) else size))

    def bytes_to_come(self) -> int:
        return max(0, min(self.place.limit, self.needed()) - self.place.file.size())

    def shortage(self, size: int) -> str:
        """Returns the notice for a record of `size` that found no room."""
        place = self.place
        self._shortage = self._shortage or (
            f"The cache {place.refusal or f'is full at {megabytes(place.limit)}'}, so the samples "
            "that it lacks are computed each pass. It needs about "
            f"{megabytes(self.needed(size))} for all {self._length:,}. {place.remedy}."
        )
        return self._shortage

    def _is_mapped(self, size: int, end: int) -> bool:
        """Whether such a record is read only where it is touched. On a disk, all is checked."""
        return size > LARGE and self.place.file.mapped(end) is not None

    def _sizes(self, start: int) -> Array:
        entries = np.zeros((min(self._length - start, _BLOCK), 3), "<u8")
        self._read_into(entries.reshape(-1).view(np.uint8).data, _TABLE + start * _TRIPLE.size)
        return entries[:, 1]

    def _header(self) -> _Header:
        return _Header(*self._read(_HEADER_AT))

    def _read_into(self, buffer: memoryview, offset: int) -> bool:
        with contextlib.suppress(OSError):
            return self.place.file.read_into(buffer, offset)
        return False

    def _read(self, offset: int) -> tuple[int, ...]:
        triple = memoryview(bytearray(_TRIPLE.size))
        return _TRIPLE.unpack(triple) if self._read_into(triple, offset) else (0, 0, 0)

    def _write(self, triple: tuple[int, int, int], offset: int) -> None:
        self.place.file.write(memoryview(_TRIPLE.pack(*triple)), offset)

    def _checksum(self, index: int, record: memoryview) -> int:
        return checksum(record, self.place.key ^ self._generation ^ index)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[_Header | None]:
        """Gives the header if this process may write. A failure to do so only ends its writing."""
        place = self.place
        with locked(place.file, _WRITING, _PATIENCE) as is_locked:
            if place.refusal or not is_locked:
                place.refusal = place.refusal or "is locked by a process that does not go on"
            elif (header := self._header()).generation != self._generation:
                place.refusal = "has been emptied by a run that computes other samples"
            try:
                yield None if place.refusal else header
            except OSError as error:
                place.refuse(error)
