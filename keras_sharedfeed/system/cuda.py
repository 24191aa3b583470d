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
from collections.abc import Iterator

from keras_sharedfeed.system import machine
from keras_sharedfeed.system.launchers import local_ranks
from keras_sharedfeed.system.memory import finalizer

_PORTABLE = 1  # CU_MEMHOSTREGISTER_PORTABLE: pinned for every GPU

_MOST_BYTES = 1 << 32
_SHARE_OF_FREE = 1 / 8


class CudaError(Exception):
    pass


def bus_id(gpu: int) -> str:
    """Where a GPU is plugged in. NVML knows it by that too, though by another number."""
    text = ctypes.create_string_buffer(32)
    _call("cuDeviceGetPCIBusId", text, len(text), _device(gpu))
    return text.value.decode()


def register(address: int, size: int, gpu: int) -> None:
    with _current(gpu):
        _call("cuMemHostRegister_v2", ctypes.c_void_p(address), ctypes.c_size_t(size), _PORTABLE)


def unregister(address: int, gpu: int) -> None:
    with _current(gpu):
        _call("cuMemHostUnregister", ctypes.c_void_p(address))


@contextlib.contextmanager
def _current(gpu: int) -> Iterator[None]:
    """Any thread may call, and keeps the context that it had."""
    _call("cuCtxPushCurrent_v2", _context(gpu))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


@functools.cache
def _context(gpu: int) -> ctypes.c_void_p:
    """The one that the backend uses, so it takes no more of the GPU's memory."""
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


class _Pin:
    def __init__(self, address: int, size: int) -> None:
        self.address, self.size = address, size
        self.gpu: int | None = None  # through which it is pinned
        self._pid = os.getpid()

    def release(self) -> None:
        """Safe in a finalizer. A forked child must not touch its parent's CUDA."""
        gpu, self.gpu = self.gpu, None
        if gpu is not None and self._pid == os.getpid():
            with contextlib.suppress(CudaError):  # the context is gone, and its pins with it
                unregister(self.address, gpu)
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
        register(entry.address, entry.size, gpu)
        entry.gpu, _pinned[entry.address] = gpu, entry.size


@functools.cache
def cap() -> int:
    """Pinned memory cannot be swapped out, so the rest of the machine must keep enough."""
    return min(_MOST_BYTES, int(machine.free_memory() * _SHARE_OF_FREE) // local_ranks())
