"""Arrays travel as one shared buffer, and memmaps as their paths."""

import mmap
import os
from typing import Any

import numpy as np

from keras_sharedfeed.batches.batch import Array


def reduce_array(array: Array) -> Any:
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
