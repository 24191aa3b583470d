"""Calls NVIDIA's driver, on which every backend's CUDA is built, to pin shared memory.

A GPU reads pinned memory at the full speed of its bus. It goes on reading the pages that were
pinned, whatever is mapped there later. So only a mapping's owner may `offer` it, and must
`withdraw` it before freeing its pages.
"""

import contextlib
import ctypes
import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterator

from keras_sharedfeed.system import machine
from keras_sharedfeed.system.launchers import local_ranks
from keras_sharedfeed.system.memory import MemoryMap, finalizer

_PORTABLE = 1  # CU_MEMHOSTREGISTER_PORTABLE pins the memory for every GPU.

_MOST_BYTES = 1 << 32
_SHARE_OF_FREE = 1 / 8


class CudaError(Exception):
    """NVIDIA's driver is missing, or a call to it has failed."""


def bus_id(gpu: int) -> str:
    """Returns a GPU's PCI address. NVML knows it by that too, though by another number."""
    text = ctypes.create_string_buffer(32)
    _call("cuDeviceGetPCIBusId", text, len(text), _device(gpu))
    return text.value.decode()


@contextlib.contextmanager
def _current(gpu: int) -> Iterator[None]:
    """Makes the GPU's context current in this thread, and puts the former one back afterwards."""
    _call("cuCtxPushCurrent_v2", _context(gpu))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


@functools.cache
def _context(gpu: int) -> ctypes.c_void_p:
    """Returns the context that the backend uses too, so it takes no more of the GPU's memory."""
    context = ctypes.c_void_p()
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), _device(gpu))
    return context


def _device(gpu: int) -> ctypes.c_int:
    device = ctypes.c_int()
    _call("cuInit", 0)
    _call("cuDeviceGet", ctypes.byref(device), gpu)
    return device


def _call(name: str, *arguments: object) -> None:
    try:
        status = getattr(driver(), name)(*arguments)
    except (OSError, AttributeError) as error:
        raise CudaError(f"NVIDIA's driver cannot be used: {error}") from None
    if status:
        raise CudaError(f"{name} gave CUDA error {status}")


@functools.cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


# Both are keyed by the id of a mapping. A pinned one has its size, and the call that unpins it.
_offered: "weakref.WeakValueDictionary[int, MemoryMap]" = weakref.WeakValueDictionary()
_pinned: dict[int, tuple[int, Callable[[], object]]] = {}


def offer(mapping: MemoryMap) -> None:
    """Allows `pin` to pin this mapping."""
    _offered[id(mapping)] = mapping


def withdraw(mapping: MemoryMap | None) -> None:
    """Unpins a mapping if it is pinned, and keeps it from being pinned again."""
    _offered.pop(id(mapping), None)
    if pinned := _pinned.get(id(mapping)):
        pinned[1]()


def pin(array: object, gpu: int) -> None:
    """Pins the mapping that an array lies in, once, if it was offered and fits under the cap."""
    while (base := getattr(array, "base", getattr(array, "obj", None))) is not None:
        array = base
    if (key := id(array)) in _pinned or (mapping := _offered.get(key)) is None:
        return
    address, size = ctypes.addressof(mapping), len(mapping)
    if size + sum(other for other, _ in _pinned.copy().values()) <= cap():
        with _current(gpu):
            _call(
                "cuMemHostRegister_v2", ctypes.c_void_p(address), ctypes.c_size_t(size), _PORTABLE
            )
        # The newest finalizer runs first, so the mapping is unpinned before it is unmapped.
        _pinned[key] = size, finalizer(mapping, _unpin, key, address, gpu, os.getpid())


def _unpin(key: int, address: int, gpu: int, pid: int) -> None:
    del _pinned[key]
    if pid == os.getpid():  # A forked child must not touch its parent's CUDA.
        # If the context is gone, so are its pins.
        with contextlib.suppress(CudaError), _current(gpu):
            _call("cuMemHostUnregister", ctypes.c_void_p(address))


@functools.cache
def cap() -> int:
    """Returns the most bytes to pin. They cannot be swapped out, so others must keep enough."""
    return min(_MOST_BYTES, int(machine.free_memory() * _SHARE_OF_FREE) // local_ranks())
