"""Pins mappings of shared memory, so that a GPU reads them at the full speed of its bus.

The GPU goes on reading the pages that were pinned, whatever is mapped there later. So only a
mapping's owner may offer it, and must withdraw it before freeing its pages.
"""

import contextlib
import ctypes
import functools
import os
import weakref

from keras_sharedfeed.system import cuda, machine
from keras_sharedfeed.system.launchers import local_ranks
from keras_sharedfeed.system.memory import finalizer

_MOST_BYTES = 1 << 32
_SHARE_OF_FREE = 1 / 8


class _Pin:
    def __init__(self, address: int, size: int) -> None:
        self.address, self.size = address, size
        self.gpu: int | None = None  # through which it is pinned
        self._pid = os.getpid()

    def release(self) -> None:
        """Safe in a finalizer. A forked child must not touch its parent's CUDA."""
        gpu, self.gpu = self.gpu, None
        if gpu is not None and self._pid == os.getpid():
            with contextlib.suppress(cuda.CudaError):  # the context is gone, and its pins with it
                cuda.unregister(self.address, gpu)
            _pinned.pop(self.address, None)


_offered: "weakref.WeakValueDictionary[int, _Pin]" = weakref.WeakValueDictionary()
_pinned: dict[int, int] = {}  # sizes, by address


def offer(mapping: "ctypes.Array[ctypes.c_ubyte]") -> None:
    entry = _offered[id(mapping)] = _Pin(ctypes.addressof(mapping), len(mapping))
    finalizer(mapping, entry.release)  # the newest runs first: this, and then munmap


def withdraw(mapping: object) -> None:
    if entry := _offered.pop(id(mapping), None):
        entry.release()


def pin(array: object, gpu: int) -> None:
    """Pin the mapping that an array lies in, once, if it was offered and fits under the cap."""
    while (base := getattr(array, "base", getattr(array, "obj", None))) is not None:
        array = base
    entry = _offered.get(id(array))
    if entry and entry.gpu is None and sum(_pinned.copy().values()) + entry.size <= cap():
        cuda.register(entry.address, entry.size, gpu)
        entry.gpu, _pinned[entry.address] = gpu, entry.size


@functools.cache
def cap() -> int:
    """Pinned memory cannot be swapped out, so the rest of the machine must keep enough."""
    return min(_MOST_BYTES, int(machine.free_memory() * _SHARE_OF_FREE) // local_ranks())
