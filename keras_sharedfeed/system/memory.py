"""Provides shared memory that has no name, lies outside /dev/shm, and goes with its last holder."""

import contextlib
import ctypes
import errno
import mmap
import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

from keras_sharedfeed.errors import OutOfMemory, megabytes
from keras_sharedfeed.system import machine
from keras_sharedfeed.system.machine import HAS_POSIX

if HAS_POSIX:
    import resource

    # Python's own mmap keeps a descriptor open for each mapping, and there may be hundreds.
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.restype = ctypes.c_ssize_t
    _libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    _libc.malloc.restype = ctypes.c_void_p
    _libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]

MemoryMap: TypeAlias = ctypes.Array[ctypes.c_ubyte]

PAGE = mmap.ALLOCATIONGRANULARITY
_PUNCH_HOLE = 0x03  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE
_MAP_FIXED = 0x10
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC
_WORTH_CHECKING = 1 << 24

_all_lent_mappings: "weakref.WeakValueDictionary[int, LentMappings]" = weakref.WeakValueDictionary()
_forking = threading.local()


class SharedFile:
    """A sparse file in memory. Mappings of it outlive `close`."""

    def __init__(self, fd: int | None = None) -> None:
        self.fd = anonymous_file() if fd is None else fd
        self.close = finalizer(self, os.close, self.fd)

    def reserve(self, offset: int, size: int, purpose: str) -> None:
        """Allocates the pages now. If that waited until they are touched, a shortage would be a
        SIGBUS.
        """
        check_room(size, purpose)
        try:
            if sys.platform == "linux":
                os.posix_fallocate(self.fd, offset, size)
            else:
                last = offset + size - 1
                os.pwrite(self.fd, os.pread(self.fd, 1, last) or b"\0", last)
        except OSError as error:
            if error.errno == errno.EFBIG:
                raise over_file_limit(
                    f"{purpose} of {megabytes(size)}", file_size_limit()
                ) from error
            if error.errno in (errno.ENOSPC, errno.ENOMEM):
                raise shortage(size, purpose) from error
            raise

    def discard(self, offset: int, size: int) -> None:
        """Frees these pages, whoever has them mapped."""
        if sys.platform == "linux" and self.close.alive:
            _libc.fallocate(self.fd, _PUNCH_HOLE, ctypes.c_int64(offset), ctypes.c_int64(size))

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self.fd, size, offset)

    def write(self, offset: int, data: memoryview) -> None:
        while data:
            written = os.pwrite(self.fd, data, offset)
            offset, data = offset + written, data[written:]

    def map(self, offset: int, size: int, *, private: bool = False) -> MemoryMap:
        """Returns a writable buffer that is unmapped when collected. `private` is copy-on-write."""
        flags = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
        try:
            return _map(self.fd, offset, size, mmap.PROT_READ | mmap.PROT_WRITE, flags)
        except OSError as cause:
            raise shortage(size, "a mapping of shared memory") from cause


def map_for_reading(fd: int, size: int) -> memoryview:
    """Maps a file that may yet grow to `size`. The view is empty if the system cannot map it."""
    if HAS_POSIX:
        with contextlib.suppress(OSError, OverflowError):
            mapping = _map(fd, 0, size, mmap.PROT_READ, mmap.MAP_SHARED)
            return memoryview(mapping).cast("B").toreadonly()
    return memoryview(b"")


def map_copy(fd: int, offset: int, size: int) -> memoryview:
    """Returns a part of a file as a copy, of which only the pages that are written to are made."""
    before, protection = offset % PAGE, mmap.PROT_READ | mmap.PROT_WRITE
    mapping = _map(fd, offset - before, before + size, protection, mmap.MAP_PRIVATE)
    return memoryview(mapping).cast("B")[before:]


def _map(fd: int, offset: int, size: int, protection: int, flags: int) -> MemoryMap:
    address = _libc.mmap(None, size, protection, flags, fd, offset)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    buffer = (ctypes.c_ubyte * size).from_address(address)
    finalizer(buffer, _libc.munmap, address, size)
    return buffer


class LentMappings(dict[int, tuple[MemoryMap, int]]):
    """Mappings, each with the bytes of it that are lent. A forked child gets copies of those.

    The parent writes to them again as soon as it has let go, and it cannot know of the child.
    """

    def __init__(self) -> None:
        _all_lent_mappings[id(self)] = self


def _copy_lent_mappings() -> None:
    lent = [one for held in list(_all_lent_mappings.values()) for one in list(held.values())]
    _forking.copies = [(buffer, bytes(memoryview(buffer)[:size])) for buffer, size in lent if size]


def _detach_lent_mappings() -> None:
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    for buffer, data in vars(_forking).pop("copies"):
        _libc.mmap(buffer, len(data), mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
        ctypes.memmove(buffer, data, len(data))


def file_size_limit() -> int | None:
    """Returns the limit that `ulimit -f` sets, which holds for files in memory too."""
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    return None if limit == resource.RLIM_INFINITY else limit


def over_file_limit(what: str, limit: int | None) -> OutOfMemory:
    return OutOfMemory(
        f"Shared memory is a file, and a limit of {megabytes(limit or 0)} on the size of files "
        f'leaves no room for {what}. Raise `ulimit -f`, or pass executor="threads".'
    )


def keep_freed_buffers() -> None:
    """Stops glibc from freeing, and so paging in anew, the copies that each RPC makes.

    glibc keeps twice the size of the largest block, up to 32 MB, that it has seen freed.
    """
    if sys.platform == "linux":
        _libc.free(ctypes.c_void_p(_libc.malloc(31 << 20)))


def finalizer(
    owner: object, function: Callable[..., object], *args: object
) -> "weakref.finalize[Any, Any]":
    """Calls `function` when `owner` is collected, but not at exit, when it may still be in use."""
    finalize = weakref.finalize(owner, function, *args)
    finalize.atexit = False
    return finalize


def anonymous_file() -> int:
    if sys.platform == "linux":  # A Python built against an old libc has no `os.memfd_create`.
        if (fd := int(_libc.memfd_create(b"keras_sharedfeed", _CLOSE_ON_EXEC))) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return fd
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def check_room(size: int, purpose: str) -> None:
    """Raises if a large allocation would not fit. A container enforces its limit by killing."""
    if size >= _WORTH_CHECKING and size > machine.free_memory():
        raise shortage(size, purpose)


def shortage(size: int, purpose: str) -> OutOfMemory:
    return OutOfMemory(
        f"Out of memory: {purpose} needs {megabytes(size)}, and {megabytes(machine.free_memory())} "
        "is free. Lower batch_size, capacity or max_bytes, or keep the source on disk as a memmap."
    )


if HAS_POSIX:
    os.register_at_fork(
        before=_copy_lent_mappings,
        after_in_parent=lambda: vars(_forking).clear(),
        after_in_child=_detach_lent_mappings,
    )
