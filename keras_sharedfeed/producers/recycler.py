"""Private memory for batches, used again. Fresh pages would cost more than filling them."""

import math
from collections import deque
from typing import Any

import numpy as np

from keras_sharedfeed.batches.batch import ALIGNMENT, Array, Heap, on_heap
from keras_sharedfeed.system.memory import check_room, finalizer

_WORTH_IT = 1 << 18  # The allocator keeps blocks of fewer bytes itself.
_KEPT = 8


class Recycler:
    """Allocates for any thread. A block comes back when no array points into it."""

    def __init__(self) -> None:
        # Not arrays: NumPy would make one the base of all views, and let the loan end early.
        self._free: deque[bytearray] = deque(maxlen=_KEPT)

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
