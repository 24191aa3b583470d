"""The few calls that we make to NVIDIA's driver. Every backend's CUDA lies on top of it."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator

_PORTABLE = 1  # CU_MEMHOSTREGISTER_PORTABLE: pinned for every GPU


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
