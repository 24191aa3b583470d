"""The file that holds a cache's records, in memory or on a disk. This is version 1 of its format.

    | 64 bytes, unused | an entry for each sample: offset, size, checksum | records, as they came |

A record counts only if it matches its entry's checksum, which is keyed to the store and the sample.
So no crash, race or damage can make a wrong one count. Locks only save work.
"""

import contextlib
import struct
import time

import numpy as np
import xxhash

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.errors import megabytes
from keras_sharedfeed.sources.cache import records
from keras_sharedfeed.sources.cache.places import Place
from keras_sharedfeed.system.random_access import RandomAccessFile

VERSION = 1
_HEADER = 64
_ENTRY, _CHECKSUM_AT = struct.Struct("<3Q"), 16
_GROWTH_LOCK, _FIRST_CLAIM = 1, 2
_PATIENCE = 5.0  # seconds to wait for another's lock. Its holder may have been suspended
_SURVEYED = 1 << 18  # entries, for an estimate


class Store:
    def __init__(self, place: Place, length: int) -> None:
        self.place, self._length = place, length
        self._table_end = _HEADER + length * _ENTRY.size
        self._size = 0  # of the file, when last seen
        self._shortage = ""

    def get(self, index: int) -> memoryview | None:
        """The sample's record in memory of its own, if there is a whole one."""
        try:
            offset, size, checksum = self._entry(index)
            if not size or not (file := self.place.file):
                return None
            if offset + size > self._size:
                self._size = file.size()
            if offset + size > self._size or not file.read_into(
                record := records.empty(size), offset
            ):
                return None
        except OSError:
            return None
        return record if self._checksum(index, record) == checksum else None

    def views(self, indices: Array) -> list[memoryview] | None:
        """The records where they lie, if all are there and in memory, which nothing damages."""
        file = self.place.file
        if not file or (mapped := file.mapped(self._table_end)) is None:
            return None
        table = np.ndarray((self._length, 3), "<u8", mapped, _HEADER)
        if not table[indices, 2].all():  # an entry's checksum is written last
            return None
        starts, sizes, _ = table[indices].T
        if file.mapped(int((ends := starts + sizes).max())) is None:
            return None
        return [
            mapped[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)
        ]

    def lacking(self, indices: Array) -> Array:
        try:
            found: Array = indices[[not self._entry(index)[1] for index in indices.tolist()]]
        except OSError:
            return indices
        return found

    def put(self, index: int, record: memoryview, outdated: memoryview | None) -> bool:
        """It takes the place of the `outdated` one if it fits. False if there is no room."""
        if self.place.refusal or not (file := self.place.file):
            return False
        try:
            offset = None if outdated is None else self._offset_of(index, outdated, len(record))
            if not (offset := offset or self._grow(file, len(record))):
                return False
            file.write(record, offset)
            entry = _ENTRY.pack(offset, len(record), self._checksum(index, record))
            at, parts = _HEADER + index * _ENTRY.size, memoryview(entry)
            file.write(parts[:_CHECKSUM_AT], at)
            file.write(parts[_CHECKSUM_AT:], at + _CHECKSUM_AT)
        except OSError as error:
            self.place.refuse(error)
            return False
        return True

    def claim(self, index: int) -> bool:
        """Waits while another computes this sample, unless it could not be stored anyway."""
        place = self.place
        has_use = not (place.refusal or place.is_full)
        return has_use and place.file is not None and _lock(place.file, _FIRST_CLAIM + index)

    def release(self, index: int) -> None:
        if file := self.place.file:
            file.unlock(_FIRST_CLAIM + index)

    def needed(self, size: int = 0) -> int:
        """Bytes for all samples, if they are like those so far, or else like one of `size`."""
        entries = np.zeros((min(self._length, _SURVEYED), 3), "<u8")
        with contextlib.suppress(OSError):
            if file := self.place.file:
                file.read_into(entries.data.cast("B"), _HEADER)
        sizes = entries[:, 1][(entries[:, 1] > 0) & (entries[:, 1] <= self.place.limit)]
        return self._table_end + int(self._length * (sizes.mean() if len(sizes) else size))

    def size(self) -> int:
        return self.place.file.size() if self.place.file else 0

    def shortage(self, size: int) -> str:
        """The notice for a record of `size` that found no room."""
        place = self.place
        self._shortage = self._shortage or (
            f"The cache {place.refusal or f'is full at {megabytes(place.limit)}'}, so the samples "
            "that it lacks are computed each pass. It needs about "
            f"{megabytes(self.needed(size))} for all {self._length:,}. {place.remedy}."
        )
        return self._shortage

    def _entry(self, index: int) -> tuple[int, ...]:
        entry, file = memoryview(bytearray(_ENTRY.size)), self.place.file
        is_whole = file and file.read_into(entry, _HEADER + index * _ENTRY.size)
        return _ENTRY.unpack(entry) if is_whole else (0, 0, 0)

    def _checksum(self, index: int, record: memoryview) -> int:
        return xxhash.xxh3_64_intdigest(record, self.place.key ^ index)

    def _offset_of(self, index: int, outdated: memoryview, needed: int) -> int | None:
        offset, size, checksum = self._entry(index)
        return offset if needed <= size and checksum == self._checksum(index, outdated) else None

    def _grow(self, file: RandomAccessFile, size: int) -> int | None:
        """The offset of so many new bytes."""
        if not _lock(file, _GROWTH_LOCK):
            self.place.refusal = "is locked by a process that does not go on"
            return None
        try:
            if not self.place.has_room(end := max(file.size(), self._table_end), size):
                return None
            file.resize(end + size)
            return end
        finally:
            file.unlock(_GROWTH_LOCK)


def _lock(file: RandomAccessFile, number: int) -> bool:
    began = time.perf_counter()
    while not file.try_lock(number):
        if (waited := time.perf_counter() - began) > _PATIENCE:
            return False
        time.sleep(waited / 4)
    return True
