"""Keeps batches in reused slots of shared memory, where they are written once and read in place.

A slot is only a number, which stands for an offset in one sparse file. The offsets are far apart,
so a slot's writer can grow it to fit. A slot is written again only when no array points into it.
"""

import contextlib
import heapq
import itertools
import math
import struct
import time
from collections import deque
from typing import Any, TypeAlias

import numpy as np

from keras_sharedfeed.batches.arrays import TEXT, dtype_name, numpy_dtype
from keras_sharedfeed.batches.batch import ALIGNMENT, Array, Heap, copy_to, on_heap
from keras_sharedfeed.batches.composite import Composite
from keras_sharedfeed.errors import OutOfMemory, megabytes
from keras_sharedfeed.system import cuda
from keras_sharedfeed.system.memory import (
    PAGE,
    LentMappings,
    MemoryMap,
    SharedFile,
    check_room,
    file_size_limit,
    finalizer,
    over_file_limit,
    shortage,
)

_STRIDE = 1 << 38
_LEVELS, _FIRST_LEVEL = 8, 16  # `Arena.extent` uses these under a limit on the size of files.
MAX_LENT = 8  # A consumer may hold so many slots before its batches become copies.
_MAPPINGS_KEPT = 1024
_SIZES = struct.Struct("qq")

# A field is (dtype, shape, offset). Text is stored as its size, each string's end, and the bytes.
# A `Composite` is (origin, shape, its parts).
Field: TypeAlias = tuple[str, tuple[int, ...], "int | list[Field]"]
_WORTH_IT = 1 << 18  # The allocator keeps blocks of fewer bytes itself.
_BLOCKS_KEPT = 8


class Arena:
    """One process's view of the slots. It maps each slot when that is first used."""

    def __init__(self, file: SharedFile, limit: int | None) -> None:
        """`limit` is the largest size that the owner's files may have, if there is one."""
        self.file, self.limit = file, limit
        self.mapping_seconds = 0.0  # This adds up the time spent on mapping slots.
        self.lent: set[int] = set()
        self._lent_mappings = LentMappings()  # It has the slots that are lent to this process.
        self.free: deque[int] = deque()  # These were given back, and can be written again.
        self._mappings: dict[int, MemoryMap] = {}

    def extent(self, slot: int) -> tuple[int, int]:
        """Returns where a slot starts, and how large it may grow.

        A limited file is cut into equal levels, each with twice the slots of the one before. So a
        few slots may be large, or many small.
        """
        if self.limit is None:
            return slot * _STRIDE, _STRIDE
        level = (slot // _FIRST_LEVEL + 1).bit_length() - 1
        if level >= _LEVELS:
            raise over_file_limit(f"a queue of over {slot} batches", self.limit)
        level_size = self.limit // _LEVELS // PAGE * PAGE
        room = level_size // (_FIRST_LEVEL << level) // PAGE * PAGE
        return level * level_size + (slot + _FIRST_LEVEL - (_FIRST_LEVEL << level)) * room, room

    def buffer(self, slot: int, size: int, *, grow: bool = False) -> Any:
        """Maps at least `size` bytes of a slot. Only the slot's writer may `grow` it."""
        mapped = self._mappings.get(slot)
        if mapped is None or len(mapped) < size:
            size, began = max(size, 1), time.perf_counter()
            start, room = self.extent(slot)
            if size > room and self.limit is None:
                raise shortage(size, "a batch")
            if size > room:
                raise over_file_limit(f"a batch of {megabytes(size)}", self.limit)
            if grow:
                size = min(room, size + min(size // 4, 1 << 20))
                held = 0 if mapped is None else len(mapped)
                self.file.reserve(start + held, size - held, "a batch")
            if len(self._mappings) >= _MAPPINGS_KEPT:
                self._mappings.clear()
            mapped = self._mappings[slot] = self._map(start, size)
            self.mapping_seconds += time.perf_counter() - began
        return mapped

    def lend(self, slot: int, size: int, max_lent: int = MAX_LENT) -> Array:
        """Returns a written slot's bytes in place, or a copy if `max_lent` slots are lent already.

        Either way `give_back` is called, in any thread, once nothing points into the slot.
        """
        # NumPy makes this array the base of all views, since it is the last array of the chain.
        memory = np.frombuffer(buffer := self.buffer(slot, size), np.uint8, size)
        if len(self.lent) < max_lent:
            self.lent.add(slot)
            self._lent_mappings[slot] = buffer, size
            finalizer(memory, self.give_back, slot)
        else:
            memory = copy_to(on_heap, memory)
            self.give_back(slot)
        return memory

    def give_back(self, slot: int) -> None:
        """Marks a slot as free to be written again. It is safe to call in a finalizer."""
        self.lent.discard(slot)
        self._lent_mappings.pop(slot, None)
        self.free.append(slot)

    def _map(self, start: int, size: int) -> MemoryMap:
        return self.file.map(start, size)


class Slots(Arena):
    """The view of the process that owns the slots, and hands them out to be written."""

    def __init__(self) -> None:
        super().__init__(SharedFile(), file_size_limit())
        self._numbers = itertools.count()
        self._discarded: list[int] = []  # It is a heap, so that offsets stay low.
        self._in_use: set[int] = set()  # These are all the slots that hold memory.

    def take(self, *, fresh: bool = False) -> int:
        if self.free and not fresh:
            return self.free.pop()
        slot = heapq.heappop(self._discarded) if self._discarded else next(self._numbers)
        self._in_use.add(slot)
        return slot

    def discard(self, slot: int) -> None:
        """Frees a slot's memory."""
        self._in_use.discard(slot)
        cuda.withdraw(self._mappings.pop(slot, None))
        with contextlib.suppress(OutOfMemory):  # A slot beyond the limit never had memory.
            self.file.discard(*self.extent(slot))
        heapq.heappush(self._discarded, slot)

    def trim(self, keep: int) -> None:
        while len(self.free) > keep:
            self.discard(self.free.popleft())

    def close(self) -> None:
        # A batch that the user keeps holds the whole file open, so empty the rest of it.
        for slot in self._in_use - self.lent.copy():
            self.discard(slot)
        self._mappings.clear()
        self.file.close()

    def _map(self, start: int, size: int) -> MemoryMap:
        cuda.offer(mapping := super()._map(start, size))
        return mapping


class SlotWriter:
    """Lays arrays out in one slot, one after another."""

    def __init__(self, arena: Arena, slot: int) -> None:
        self._arena, self._slot = arena, slot
        self._offsets: dict[int, tuple[int, Array]] = {}
        self.size = 0

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        if dtype.hasobject:
            return np.empty(shape, dtype)
        offset = -(-self.size // ALIGNMENT) * ALIGNMENT
        self.size = offset + math.prod(shape) * dtype.itemsize
        buffer = self._arena.buffer(self._slot, self.size, grow=True)
        array: Array = np.ndarray(shape, dtype, buffer, offset)
        self._offsets[id(array)] = offset, array
        return array

    def store(self, array: Array | Composite) -> Field:
        """Says where `array` lies in the slot, after copying it in if it was made elsewhere."""
        if isinstance(array, Composite):
            return array.origin, array.shape, [*map(self.store, array.parts)]
        if array.dtype.hasobject:
            name, data = dtype_name(array), _encode(array)
        else:
            # `str` is much the quicker, but says only "void" of bfloat16 and its like.
            name, data = array.dtype.name if array.dtype.kind == "V" else array.dtype.str, array
        if id(data) not in self._offsets:
            data = copy_to(self.allocate, data)
        return name, array.shape, self._offsets[id(data)][0]


def load(buffer: Array, field: Field) -> Any:
    """Returns the field that `SlotWriter.store` described. Numbers are not copied."""
    name, shape, offset = field
    if isinstance(offset, list):
        return Composite.from_parts(name, shape, [load(buffer, part) for part in offset])
    if name in TEXT:
        return _decode(buffer[offset:], shape, name)
    return np.ndarray(shape, numpy_dtype(name), buffer, offset)


def _encode(text: Array) -> Array:
    """Turns text into bytes. Strings without NUL are joined by it, which needs no Python loop."""
    values = text.ravel().tolist()
    if dtype_name(text) == "str":
        joined = "\0".join(values)
        if joined.count("\0") == len(values) - 1:
            data = joined.encode(errors="surrogatepass")
            return np.frombuffer(_SIZES.pack(0, len(data)) + data, np.uint8)
        values = [value.encode(errors="surrogatepass") for value in values]
    ends = np.cumsum([0, *map(len, values)], dtype=np.int64).tobytes()
    size = sum(map(len, values))
    return np.frombuffer(b"".join([_SIZES.pack(len(ends), size), ends, *values]), np.uint8)


def _decode(buffer: Array, shape: tuple[int, ...], name: str) -> Array:
    ends_size, size = _SIZES.unpack_from(buffer.data)
    start = _SIZES.size + ends_size
    data = buffer[start : start + size].tobytes()
    values: list[Any]
    if ends_size:
        ends = buffer[_SIZES.size : start].view(np.int64).tolist()
        values = [data[first:last] for first, last in itertools.pairwise(ends)]
        values = values if name == "bytes" else [v.decode(errors="surrogatepass") for v in values]
    else:
        values = data.decode(errors="surrogatepass").split("\0")
    return np.fromiter(values, object, len(values)).reshape(shape)


class Recycler:
    """Allocates for any thread. A block comes back when no array points into it."""

    def __init__(self) -> None:
        # As an array, a block would become the base of all views, and be given back too early.
        self._free: deque[bytearray] = deque(maxlen=_BLOCKS_KEPT)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize + ALIGNMENT
        if size < _WORTH_IT or dtype.hasobject:
            return on_heap(shape, dtype)
        block = self._take(size)
        lent = Heap(len(block), np.uint8, block)
        finalizer(lent, self._give_back, block)
        return np.ndarray(shape, dtype, lent, -lent.ctypes.data % ALIGNMENT)

    def close(self) -> None:
        self._free = deque(maxlen=0)

    def _give_back(self, block: bytearray) -> None:
        self._free.append(block)

    def _take(self, size: int) -> bytearray:
        for _ in range(len(self._free)):
            try:
                block = self._free.popleft()
            except IndexError:  # Another thread was quicker.
                break
            if size <= len(block) <= 2 * size:
                return block
            self._free.append(block)
        check_room(size, "a batch")
        return bytearray(size)
